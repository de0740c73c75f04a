"""What `PackedTrainer` does with each of `Trainer`'s arguments: honour it, refuse it, or warn."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING

from packattn.hf import transformers_private
from packattn.hf.implementations import NAME, uses_packattn


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# `Trainer`'s own code applies these, and packing does not change what they do.
UNAFFECTED = _names("""
    model args eval_dataset processing_class model_init compute_metrics callbacks optimizers
    optimizer_cls_and_kwargs preprocess_logits_for_metrics

    num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps
    optim optim_args optim_target_modules weight_decay adam_beta1 adam_beta2 adam_epsilon
    max_grad_norm bf16 fp16 bf16_full_eval fp16_full_eval tf32 full_determinism use_cpu
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode
    torch_empty_cache_steps logging_strategy logging_steps logging_first_step log_on_each_node
    logging_nan_inf_filter log_level log_level_replica disable_tqdm report_to run_name project
    trackio_space_id trackio_bucket_id trackio_static_space_id debug skip_memory_metrics
    eval_strategy eval_steps eval_delay eval_on_start eval_do_concat_batches eval_use_gather_object
    eval_accumulation_steps per_device_eval_batch_size prediction_loss_only include_for_metrics
    batch_eval_metrics output_dir save_only_model save_strategy save_steps save_on_each_node
    save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id
    hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model
    greater_is_better restore_callback_states_from_checkpoint resume_from_checkpoint do_train
    do_eval do_predict local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed

    accelerator_config gradient_accumulation_kwargs use_configured_state
""")

# `PackedTrainer`'s code applies these.
HONOURED = _names("""
    train_dataset per_device_train_batch_size auto_find_batch_size gradient_accumulation_steps seed
    data_seed ignore_data_skip remove_unused_columns neftune_noise_alpha use_liger_kernel
    liger_kernel_config include_num_input_tokens_seen dataloader_num_workers dataloader_pin_memory
    dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
    length_column_name
""")

# No value of these would change what is learnt from packs, so they apply to evaluation only.
EVALUATION_ONLY = _names("""
    use_cache dataloader_in_order dispatch_batches even_batches use_seedable_sampler non_blocking
""")

# Whether a trainer has each at a value that packing cannot honour.
REFUSED: dict[str, Callable[[Any], Any]] = {
    "compute_loss_func": lambda t: t.compute_loss_func is not None,
    "label_smoothing_factor": lambda t: t.args.label_smoothing_factor,
    "dataloader_drop_last": lambda t: t.args.dataloader_drop_last,
    "train_sampling_strategy": lambda t: t.args.train_sampling_strategy != "random",
    "label_names": lambda t: set(t.args.label_names or ()) - {"labels"},
    "average_tokens_across_devices": lambda t: (
        t.args.world_size > 1 and not t.args.average_tokens_across_devices
    ),
    "split_batches": lambda t: t.args.world_size > 1 and t.accelerator.split_batches,
    "parallelism_config": lambda t: (
        t.get_tp_size() > 1
        or getattr(t.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
    ),
}
CLASSIFIED = UNAFFECTED | HONOURED | EVALUATION_ONLY | REFUSED.keys() | {"data_collator"}

_WRAPPERS = ("torch", "peft", "deepspeed")


def unwrap(model: nn.Module) -> Any:
    """The model below the wrappers of PEFT, `torch.compile`, DDP and FSDP."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) or not type(module).__module__.startswith(_WRAPPERS):
            return module
    return model


def check_trainer(trainer: Any) -> None:
    args, config = trainer.args, trainer.model.config.get_text_config()
    if not uses_packattn(config):
        raise ValueError(
            f'PackedTrainer needs attn_implementation="{NAME}"; '
            f'"{transformers_private.attn_implementation_of(config)}" may let documents mix'
        )
    if not trainer.model.can_generate():
        raise ValueError("PackedTrainer trains causal language models only")
    if args.n_gpu > 1:
        raise ValueError("PackedTrainer cannot honour DataParallel; launch with torchrun")
    found = [name for name, is_refused in REFUSED.items() if is_refused(trainer)]
    model = unwrap(trainer.model)
    if isinstance(model, PreTrainedModel) and model.loss_function != LOSS_MAPPING["ForCausalLM"]:
        found.append("model.loss_function")
    if found:
        raise ValueError(
            f"PackedTrainer cannot honour {', '.join(found)}. Leave each at its default"
        )
    warn_of_unknown(_changed_fields(args) + _changed_fields(args.accelerator_config))


def warn_of_unknown(names: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in CLASSIFIED]:
        warnings.warn(
            f"PackedTrainer does not know {', '.join(unknown)}, and may not honour that. Leave "
            "each at its default, or check its effect",
            stacklevel=3,
        )


def _changed_fields(options: Any) -> list[str]:
    """Those set away from their defaults. The fields of a user's subclass are the user's."""
    libraries = ("transformers.", "trl.")
    kind = next(base for base in type(options).__mro__ if base.__module__.startswith(libraries))
    changed = []
    for field in dataclasses.fields(kind):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if getattr(options, field.name, None) not in (None, default):
            changed.append(field.name)
    return changed
