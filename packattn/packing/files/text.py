"""Text to token ids, for the three forms of data set that TRL knows."""

from __future__ import annotations

from typing import Any

from packattn.packing.files.rows import Row

TEXT_COLUMNS = ("text", "messages", "prompt")


def tokenise(rows: list[Row], column: str, tokenizer: Any) -> list[dict[str, Any]]:
    """Plain text gets an end token, and messages the chat template. A prompt is no target."""
    if column != "prompt":
        whole = _encode(rows, [row.values[column] for row in rows], tokenizer, finished=True)
        return [{"input_ids": ids} for ids in whole]
    for row in rows:
        form = str if isinstance(row.values["prompt"], str) else list
        if not all(isinstance(row.values.get(key), form) for key in ("prompt", "completion")):
            raise ValueError(f"{row.where}: a prompt needs a completion of the same form")
    prompts = [row.values["prompt"] for row in rows]
    joined = [row.values["prompt"] + row.values["completion"] for row in rows]
    examples = []
    for prompt, ids in zip(
        _encode(rows, prompts, tokenizer, finished=False),
        _encode(rows, joined, tokenizer, finished=True),
        strict=True,
    ):
        # A token may span the join. It holds part of the completion, so it is a target.
        differ = (i for i, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b)
        shared = next(differ, min(len(prompt), len(ids)))
        mask = [0] * shared + [1] * (len(ids) - shared)
        examples.append({"input_ids": ids, "completion_mask": mask})
    return examples


def _encode(rows: list[Row], values: list[Any], tokenizer: Any, finished: bool) -> list[list[int]]:
    plain = isinstance(values[0], str)
    for row, value in zip(rows, values, strict=True):
        if not (isinstance(value, str) if plain else _is_chat(value)):
            form = "text" if plain else "text, or messages that each have a role and content"
            raise ValueError(f"{row.where}: expected {form}, got {str(value)[:60]!r}")
    if not plain:
        values = [
            _render(row, chat, tokenizer, finished) for row, chat in zip(rows, values, strict=True)
        ]
    encoded: list[list[int]] = tokenizer(values, add_special_tokens=plain, verbose=False).input_ids
    end = tokenizer.eos_token_id
    if plain and finished and end is not None:
        return [ids if ids[-1:] == [end] else [*ids, end] for ids in encoded]
    return encoded


def _is_chat(value: Any) -> bool:
    messages = value if isinstance(value, list) else []
    return bool(messages) and all(isinstance(entry, dict) and "role" in entry for entry in messages)


def _render(row: Row, chat: list[Any], tokenizer: Any, finished: bool) -> Any:
    try:
        return tokenizer.apply_chat_template(
            chat, tools=row.values.get("tools"), tokenize=False, add_generation_prompt=not finished
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"{row.where}: the chat template failed: {error}") from None
