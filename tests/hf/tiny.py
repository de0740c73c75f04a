"""Tiny models and a tokenizer, built with no download."""

import tokenizers
import transformers

VOCABULARY = 64


def tokenizer():
    words = ["<pad>", "<unk>", "<end>", "user", "assistant"]
    words += [f"w{index}" for index in range(VOCABULARY - len(words))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        eos_token="<end>",
        chat_template=(
            "{% for message in messages %}{{ message.role }} {{ message.content }} <end> "
            "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
        ),
    )
