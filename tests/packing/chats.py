"""Chats, and a small byte-level tokenizer for the chat templates that TRL ships."""

import functools
import json
from pathlib import Path

import tokenizers
import transformers
import trl

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SPECIAL = ["<|im_end|>", "<|im_start|>", "<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>"]
SPECIAL += ["<|end_header_id|>", "<think>", "</think>"]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": CITY}}
]
SHORT = [user("What is 2 + 2?"), assistant("It is 4.")]
LONG = [
    SYSTEM,
    *SHORT,
    user("And 4 + 4?"),
    assistant("\n Eight, café 🙂 \n"),
    user("4"),
    assistant("4"),
]
REASONED = [
    user("Is 7 prime?"),
    assistant("<think>\nTry 2.\n</think>\n\nYes."),
    user("And 9?"),
    assistant("No.", reasoning_content="It is 3 x 3."),
    user("Thanks."),
]
WITH_A_CALL = [
    user("How cold is Oslo?"),
    assistant("", tool_calls=[CALL]),
    {"role": "tool", "content": "3 degrees"},
    assistant("It is 3 degrees."),
    *SHORT,
]


@functools.cache
def _trained():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = bytes_ = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": bytes_.alphabet()}
    texts = [json.dumps([LONG, REASONED, WITH_A_CALL]), "a\n\nassistant\n\n\n"]
    core.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=400, **options))
    return core.to_str()


def tokenizer(template="smollm2"):
    """Llama's adds a start token to plain text, as the real one does."""
    core, start = tokenizers.Tokenizer.from_str(_trained()), SPECIAL[2]
    is_llama = "llama" in str(template)
    if is_llama:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=start,
        eos_token="<|eot_id|>" if is_llama else "<|im_end|>",
        chat_template=template and (TEMPLATES / f"{template}.jinja").read_text(),
    )
