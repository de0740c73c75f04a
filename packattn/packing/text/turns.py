"""Finds the assistant's turns in a chat template that has no `{% generation %}` markers.

A turn is what the template adds to the generation prompt when that turn is the chat's last. Most
templates keep it so as the chat goes on. Qwen3's and others drop a turn's reasoning once the user
has spoken again, so each turn is put back as it was generated, as in TRL's training templates.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from packattn.packing.text.messages import PROBE, Chat

Render: TypeAlias = Callable[..., str]  # takes a chat, and `add_generation_prompt`
Span: TypeAlias = tuple[int, int]  # of characters

_CHECKED = 16  # characters at the end of a turn, which must be the same wherever it is rendered


def common_prefix(a: Sequence[Any], b: Sequence[Any]) -> int:
    sizes = range(1, min(len(a), len(b)) + 1)
    return bisect.bisect_left(sizes, True, key=lambda size: a[:size] != b[:size])


class TurnFinder:
    """For one template, which `render` applies with no arguments of a chat's own.

    It learns the template's punctuation by rendering probes. For ChatML, with Phi-3's habit of one
    more end token after the last turn:

        ...answer<|im_end|>\\n<|im_start|>user\\nquestion<|im_end|>\\n<|im_start|>assistant\\n
                 |- _ending -|
                 |---------- _link[0] --------|        |------------ _link[1] ------------|
        ...answer<|im_end|>\\n<|endoftext|>
                 |----- _last_ending -----|

    Attributes:
        ends_turns: Whether anything follows the assistant's content, to teach a model to stop.
    """

    def __init__(self, tokenizer: Any, render: Render) -> None:
        def after_probe(chat: Chat, **options: Any) -> str:
            return render(chat, **options).partition(PROBE)[2]

        user, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": PROBE}
        last, earlier = after_probe([user, answer]), after_probe([user, answer, user])
        both = tokenizer([last, earlier], add_special_tokens=False, return_offsets_mapping=True)
        shared = max(common_prefix(*both["input_ids"]), 1)
        # Llama 3.1's first template adds the generation prompt whether or not it is asked to.
        question = [user | {"content": PROBE}]
        prompts = last == after_probe(question) == after_probe(question, add_generation_prompt=True)
        offsets = both["offset_mapping"][1][: 1 if prompts else shared]
        self._ending = earlier[: offsets[-1][1]] if offsets else ""
        self._last_ending = self._ending if prompts else last
        self._unasked = last.removeprefix(self._last_ending)  # that generation prompt
        self.ends_turns = bool(last.strip())
        link = after_probe([user, answer, *question], add_generation_prompt=True).partition(PROBE)
        self._link = link[::2] if self._ending and link[2] else None

    def __call__(self, chat: Chat, render: Render) -> tuple[str, list[Span]]:
        """The chat's text, and where each turn of the assistant's is in it."""
        turns = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
        text, spans, so_far = "", list[Span](), ""
        for stop in sorted({*(turn + 1 for turn in turns), len(chat)}):
            part = chat[:stop]
            rendered = render(part).removesuffix(self._unasked)
            is_turn, is_rewritten = part[-1]["role"] == "assistant", not rendered.startswith(so_far)
            if is_rewritten and text.endswith(self._last_ending):
                text = text.removesuffix(self._last_ending) + self._ending
                spans[-1] = spans[-1][0], len(text)
            # From `joint` on, `rendered` is new. From `start` on, it is the assistant's.
            joint, start = len(so_far), len(rendered)
            if is_turn and spans and (found := self._link_in(rendered, part, text[: spans[0][0]])):
                joint, start = found if is_rewritten else (joint, found[1])
            else:
                start = _start_of_last_turn(part, rendered, render) if is_turn else start
                if is_rewritten:
                    turn = turns[len(spans) - 1]
                    joint = self._end_of_turn(part, turn, text, rendered[:start], render)
            if start < joint:
                raise _lost(stop - 1)
            if is_turn:
                spans.append((len(text) + start - joint, len(text) + len(rendered) - joint))
            text, so_far = text + rendered[joint:], rendered
        return text + self._unasked, spans

    def _link_in(self, rendered: str, chat: Chat, first_prompt: str) -> Span | None:
        """Spares two renderings, if one question lies between the last two turns in the usual way.

        The chat's first prompt shows whether its arguments have changed the generation prompt.
        """
        if self._link is None or [x["role"] for x in chat[-3:-1]] != ["assistant", "user"]:
            return None
        before, after = self._link
        link = f"{before}{chat[-2].get('content')}{after}"
        if not first_prompt.endswith(after) or rendered.count(link) != 1:
            return None
        return (place := rendered.index(link)) + len(self._ending), place + len(link)

    def _end_of_turn(self, chat: Chat, turn: int, text: str, rendered: str, render: Render) -> int:
        """Where `rendered` has the end of the turn that `text` ends with.

        That is the last ending before the later messages, which are found by changing them.
        """
        later = [
            x if x["role"] == "assistant" else x | {"content": PROBE} for x in chat[turn + 1 :]
        ]
        limit = common_prefix(rendered, render(chat[: turn + 1] + later))
        before, ending, _ = rendered[:limit].rpartition(self._ending or PROBE)
        answer = str(chat[turn].get("content") or "").rpartition("</think>")[2].strip()
        checked = _CHECKED if chat[turn].get("tool_calls") else min(_CHECKED, len(answer))
        expected = text.removesuffix(ending).rstrip()
        if not ending or not before.rstrip().endswith(expected[len(expected) - checked :]):
            raise _lost(turn)
        return len(before) + len(ending)


def _start_of_last_turn(chat: Chat, rendered: str, render: Render) -> int:
    *history, answer = chat
    if not history:  # a template cannot render an empty chat
        return common_prefix(rendered, render([{"role": "assistant", "content": PROBE}]))
    prompt = render(history, add_generation_prompt=True)
    if rendered.startswith(prompt):
        return len(prompt)
    # The template starts the answer otherwise than it prompts for one, or rewrites the history.
    header = prompt[common_prefix(prompt, render(history)) :]
    place = len(prompt) - len(header)
    if common_prefix(prompt, rendered) <= place:
        probed = render([*history, {"role": "assistant", "content": PROBE}])
        content, opening = common_prefix(rendered, probed), header.partition("<think>")[0]
        place = rendered.rfind(opening, 0, content) if opening else -1
        if place < 0 and answer.get("tool_calls"):
            raise _lost(len(history))
        if place < 0:
            return content
    shared = common_prefix(header, rendered[place:])
    # If the prompt closes the think block, any reasoning that the turn has in it is no target.
    rest = header[shared:]
    closed = rendered.find(rest, place + shared) if "</think>" in rest else -1
    return place + shared if closed < 0 else closed + len(rest)


def _lost(turn: int) -> ValueError:
    return ValueError(
        f"cannot tell where the chat template puts message {turn}, which is the assistant's. Give "
        "a template with {% generation %} and {% endgeneration %} around the assistant's text"
    )
