"""Two steps of each of TRL's trainers, on a tiny model."""

import copy
from dataclasses import dataclass

import torch
import transformers

from tests.hf import tiny, trainers
from tests.hf.auto import batches

TRL_TRAINERS = "DPO", "Reward", "KTO", "RLOO", "GRPO"
VARIANTS = {
    "plain": ("qwen3", {"layer_types": ["full_attention"] * 2}),
    "window": ("mistral", {}),  # of 5 tokens, and no prompt is shorter
    "experts": ("mixtral", {"router_aux_loss_coef": 0.5, "sliding_window": None}),
    "lora": ("llama", {}),
}


def words(*lengths):
    return [" ".join(f"w{x - 5}" for x in ids.tolist()) for ids in tiny.documents(lengths)]


PROMPTS = [f"w1 w2 w3 {text}" for text in words(9, 3, 6, 4)]  # under one system prompt
ANSWERS = [f" {text}" for text in words(2, 7, 4, 3, 8, 1, 5, 6)]


def rows_for(kind):
    if kind in ("DPO", "Reward"):
        return {"prompt": PROMPTS, "chosen": ANSWERS[:4], "rejected": ANSWERS[4:]}
    if kind == "KTO":
        return {"prompt": PROMPTS * 2, "completion": ANSWERS, "label": [True] * 4 + [False] * 4}
    return {"prompt": PROMPTS}


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def trl_trainer(kind, variant, **options):
    import datasets
    import peft
    import trl

    model_type, changes = VARIANTS[variant]
    head, labels = ("SequenceClassification", 1) if kind == "Reward" else ("CausalLM", 2)
    if variant == "experts" and kind == "Reward":  # the others ask for router logits themselves
        changes = changes | trainers.EXPERTS
    model = tiny.model(model_type, "sdpa", head, num_hidden_layers=2, num_labels=labels, **changes)
    model.save_pretrained("model")  # on rank 0
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    model.config.name_or_path = "model"  # from which GRPO and RLOO load their reference
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "bf16": False} | options
    keywords = {}
    if kind in ("GRPO", "RLOO"):
        options |= {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
        keywords["reward_funcs"] = reward
    if variant == "lora":
        lora = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        keywords["peft_config"] = lora
    elif kind in ("DPO", "KTO"):
        keywords["ref_model"] = copy.deepcopy(model)
    options = trainers.QUIET | trainers.SGD | {"output_dir": "out", "report_to": "none"} | options
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(**options),
        train_dataset=datasets.Dataset.from_dict(rows_for(kind)),
        processing_class=tiny.tokenizer(),
        **keywords,
    )


def updates(trainer):
    before = copy.deepcopy(trainers.weights(trainer.model))
    transformers.set_seed(0)
    return {name: after - before[name] for name, after in trainers.trained(trainer).items()}


def assert_same_updates(actual, expected):
    """To 1e-4 of the update itself, which is far smaller than the weights."""
    assert actual.keys() == expected.keys()
    actual, expected = (torch.cat([x.flatten() for x in y.values()]) for y in (actual, expected))
    assert expected.norm() > 1e-3
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


@dataclass
class Call:
    backbone: int
    rows: list
    reached: int = 0  # the tokens in its first layer


def watch_backbones(trainer):
    """The list that gains each call of a backbone, other than those of `generate`."""
    calls, active = [], []

    def enter(backbone, args, kwargs):
        if not kwargs.get("use_cache"):
            batch = dict(zip(["input_ids"], args, strict=False)) | kwargs
            calls.append(Call(id(backbone), batches.real_rows(batch)))
            active.append(calls[-1])

    def reach(layer, args):
        if active:
            active.pop().reached = args[0].shape[:-1].numel()

    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        backbone = next(x for x in model.modules() if hasattr(x, "layers"))
        backbone.register_forward_pre_hook(enter, with_kwargs=True)
        backbone.layers[0].register_forward_pre_hook(reach)
    return calls
