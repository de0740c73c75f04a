"""The steps to time. Each builds its own model, so that it can be built twice."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.auto_pack import bert
from examples import text

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
_DECODER_SHAPE = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
}  # fmt: skip
_TINY = {"vocab_size": 256, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1}
_TINY_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1}
PROMPT, RESPONSE, GROUP = (150, 250), (25, 75), 8  # lengths are uniform in these ranges
_BETA = 0.1


class ModelSetup(NamedTuple):
    device: torch.device
    weights: Literal["pretrained", "random", "tiny"]

    @property
    def scale(self) -> int:
        """Of a batch. A GPU needs more rows than a CPU to be busy."""
        return 8 if self.device.type == "cuda" else 1

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32


class Step(NamedTuple):
    target: Any  # for `auto_pack`
    run: Callable[[], Tensor]  # returns what must not change: a gradient, or the embeddings


def _decoder(setup: ModelSetup) -> Any:
    auto = transformers.AutoModelForCausalLM
    if setup.weights == "pretrained":
        model = auto.from_pretrained(DECODER, attn_implementation="sdpa")
    else:
        shape = _TINY | _TINY_HEADS if setup.weights == "tiny" else _DECODER_SHAPE
        model = auto.from_config(transformers.LlamaConfig(**shape), attn_implementation="sdpa")
    return model.to(setup.device, setup.dtype).train()


def _groups(prompts: int, responses: int) -> tuple[list[Tensor], list[Tensor]]:
    """A prompt and a response for each row. The ids are random, and 0 is for padding."""
    lengths = random.Random(0)

    def draw(bounds: tuple[int, int]) -> Tensor:
        return torch.randint(1, _TINY["vocab_size"], (lengths.randint(*bounds),))

    repeated = [x for x in (draw(PROMPT) for _ in range(prompts)) for _ in range(responses)]
    return repeated, [draw(RESPONSE) for _ in repeated]


def _pad(rows: list[Tensor], setup: ModelSetup, side: str = "right") -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_side=side).to(setup.device)


def _training(target: Any, model: Any, loss: Callable[[], Tensor]) -> Step:
    def run() -> Tensor:
        model.zero_grad()
        loss().backward()
        gradient: Tensor = model.get_input_embeddings().weight.grad
        return gradient

    return Step(target, run)


def _log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """`[rows]`: the sum over the targets that are not 0. Only their logits are normalised."""
    chosen = targets != 0
    losses = F.cross_entropy(logits[chosen].float(), targets[chosen], reduction="none")
    return -torch.zeros_like(targets, dtype=losses.dtype).masked_scatter(chosen, losses).sum(1)


def dpo(setup: ModelSetup) -> Step:
    """Pairs, padded on the right. The reference's log-probabilities count as precomputed."""
    pairs = list(zip(*_groups(4 * setup.scale, 2), strict=True))
    ids = _pad([torch.cat(pair) for pair in pairs], setup)
    targets = _pad([torch.cat([prompt * 0, response]) for prompt, response in pairs], setup)
    model, reference = _decoder(setup), None

    def loss() -> Tensor:
        nonlocal reference
        logits = model(ids, attention_mask=ids != 0, use_cache=False).logits
        log_probs = _log_probs(logits, F.pad(targets[:, 1:], (0, 1)))
        reference = log_probs.detach() if reference is None else reference
        chosen, rejected = (log_probs - reference).view(-1, 2).T
        return -F.logsigmoid(_BETA * (chosen - rejected)).mean()

    return _training(model, model, loss)


def _rollouts(setup: ModelSetup) -> tuple[Tensor, Tensor, Tensor]:
    """Prompts padded on the left, responses on the right, and an advantage for each."""
    prompts, responses = _groups(2 * setup.scale, GROUP)
    advantages = torch.randn(len(prompts)).to(setup.device)
    return _pad(prompts, setup, "left"), _pad(responses, setup), advantages


def grpo(setup: ModelSetup) -> Step:
    """The stock model projects only the responses' columns, by `logits_to_keep`."""
    prompts, responses, advantages = _rollouts(setup)
    model, ids, keep = _decoder(setup), torch.cat([prompts, responses], 1), responses.shape[1] + 1

    def loss() -> Tensor:
        logits = model(ids, attention_mask=ids != 0, use_cache=False, logits_to_keep=keep).logits
        return -(_log_probs(logits, F.pad(responses, (0, 1))) * advantages).mean()

    return _training(model, model, loss)


def _trl(kind: str, setup: ModelSetup, rows: dict[str, Any], options: Any, **keywords: Any) -> Any:
    import datasets
    import trl

    on_gpu = setup.device.type == "cuda"
    options = options | {"use_cpu": not on_gpu, "bf16": on_gpu, "gradient_checkpointing": False}
    return getattr(trl, f"{kind}Trainer")(
        _decoder(setup),
        args=getattr(trl, f"{kind}Config")(tempfile.gettempdir(), report_to="none", **options),
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(DECODER),
        **keywords,
    )


def trl_dpo(setup: ModelSetup) -> Step:
    """`DPOTrainer`'s collator and loss, which runs the reference model too."""
    prompts, responses = _groups(4 * setup.scale, 2)
    columns = {"prompt_ids": prompts[::2], "chosen_ids": responses[::2]}
    columns["rejected_ids"] = responses[1::2]
    examples = [{key: x[i].tolist() for key, x in columns.items()} for i in range(4 * setup.scale)]
    unused = {"prompt": ["a"], "chosen": [" b"], "rejected": [" c"]}
    trainer = _trl("DPO", setup, unused, {}, ref_model=_decoder(setup))
    batch = {key: x.to(setup.device) for key, x in trainer.data_collator(examples).items()}
    return _training(trainer, trainer.model, lambda: trainer.compute_loss(trainer.model, batch))


def trl_grpo(setup: ModelSetup) -> Step:
    """`GRPOTrainer`'s loss, without the generation before it."""
    prompts, responses, advantages = _rollouts(setup)
    options = {"num_generations": GROUP, "loss_type": "grpo"}
    trainer = _trl("GRPO", setup, {"prompt": ["a"]}, options, reward_funcs=lambda **_: [])
    trainer.current_gradient_accumulation_steps = 1
    batch = {"prompt_ids": prompts, "completion_ids": responses, "advantages": advantages}
    batch |= {"prompt_mask": (prompts != 0).long(), "completion_mask": (responses != 0).long()}
    return _training(trainer, trainer.model, lambda: trainer.compute_loss(trainer.model, batch))


def encode(setup: ModelSetup) -> Step:
    """Python's docstrings. sentence-transformers sorts them by length, into batches of 32."""
    from sentence_transformers import SentenceTransformer

    sentences = [x.decode() for x in random.Random(0).sample(text.python_docstrings(), 256)]
    options = {"attn_implementation": "sdpa", "dtype": setup.dtype}
    model = SentenceTransformer(ENCODER, device=str(setup.device), model_kwargs=options)
    return Step(model, lambda: model.encode(sentences, convert_to_tensor=True))


def nothing_to_drop(setup: ModelSetup) -> Step:
    """Full rows of 256 tokens, whose first tokens differ."""
    ids = torch.randint(1, _TINY["vocab_size"], (2 * setup.scale, 256)).to(setup.device)
    ids[:, 0] = torch.arange(len(ids))
    model, batch = _decoder(setup), {"attention_mask": torch.ones_like(ids), "labels": ids}
    return _training(model, model, lambda: model(ids, **batch, use_cache=False).loss)


def bert_base(setup: ModelSetup) -> Step:
    """Masked-LM and next-sentence losses, on Wikipedia's lengths padded to 512."""
    config = transformers.BertConfig(**bert.NO_DROPOUT, attn_implementation="sdpa")
    if setup.weights == "tiny":
        config.update(_TINY | {"num_attention_heads": 3})
    model = transformers.BertForPreTraining(config).to(setup.device, setup.dtype).train()
    words = torch.randint(bert.FIRST_WORD, config.vocab_size, (100_000,))
    batches = bert.batches(bert.PRETRAINING, words, packs=4 * setup.scale)
    batch = {key: x.to(setup.device) for key, x in next(batches).items()}
    return _training(model, model, lambda: model(**batch).loss)


class TimedCase(NamedTuple):
    build: Callable[[ModelSetup], Step]
    target: float | None  # the least speed-up
    downloads: bool = False  # whatever the weights


CASES = {
    "dpo": TimedCase(dpo, 1.6),
    "grpo": TimedCase(grpo, 2.5),
    "nothing-to-drop": TimedCase(nothing_to_drop, 1 / 1.03),
    "bert-base": TimedCase(bert_base, None),
    "encode": TimedCase(encode, 1.0, downloads=True),
    "trl-dpo": TimedCase(trl_dpo, None, downloads=True),
    "trl-grpo": TimedCase(trl_grpo, None, downloads=True),
}
