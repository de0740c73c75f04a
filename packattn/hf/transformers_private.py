"""Every private detail of transformers that packattn depends on, each with a check."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils


def _changed(detail: str) -> RuntimeError:
    return RuntimeError(
        f"packattn.hf depends on a private detail that is different in transformers "
        f"{transformers.__version__}: {detail}. Upgrade packattn, or use a version of transformers "
        "that it supports"
    )


def attn_implementation_of(config: Any) -> Any:
    return config._attn_implementation


def set_attn_implementation(config: Any, name: str | None) -> None:
    """Of this config alone. The model's own method would switch its image and audio towers too."""
    config._attn_implementation_internal = name


def may_use_attention_interface(model: Any) -> bool:
    """False for one of transformers' models whose layers have attention code of their own."""
    if not hasattr(model, "_can_set_attn_implementation"):
        raise _changed("`_can_set_attn_implementation` should say if a model uses the interface")
    # It reads the class's source file, which for a composite model holds only the towers' layers.
    is_stock = type(model).__module__.startswith("transformers.")
    return (
        not is_stock or bool(model.config.sub_configs) or bool(model._can_set_attn_implementation())
    )


def check_config() -> None:
    config = PreTrainedConfig(attn_implementation="any")
    if getattr(config, "_attn_implementation", None) != "any":
        raise _changed("`config._attn_implementation` should name the model's attention")
    set_attn_implementation(config, "other")
    if attn_implementation_of(config) != "other":
        raise _changed("`config._attn_implementation_internal` should hold that name")


def add_model_methods(methods: Mapping[str, Callable[..., Any]]) -> None:
    """Sets methods that `PreTrainedModel` only inherits, so that none of its own is replaced."""
    for name, method in methods.items():
        if vars(PreTrainedModel).get(name, method) is not method:
            raise _changed(
                f"`PreTrainedModel` should inherit `{name}`, but transformers or another library "
                "has defined it"
            )
    for name, method in methods.items():
        setattr(PreTrainedModel, name, method)


class MaskPattern(NamedTuple):
    """What a mask function allows inside a document."""

    causal: bool = False
    window: int | None = None  # how many keys a query sees on each side of itself
    chunk_size: int | None = None  # attention stays inside chunks of the row
    block_ids: torch.Tensor | None = None  # [rows, length]: tokens of one id >= 0 see each other
    window_spares_blocks: bool = False  # they do so at any distance
    overlay: str | None = None  # names a part that the other fields cannot express


def read_mask_function(function: Any) -> MaskPattern:
    """transformers describes a mask only as nested closures, which this takes apart.

    Calling the function on samples could miss an overlay. Here every part is either known or named.
    """
    return _narrow(MaskPattern(), function)


def _narrow(pattern: MaskPattern, function: Any) -> MaskPattern:
    """What both `pattern` and `function` allow."""
    match name := _maker_of(function):
        case "and_masks":
            for part in _closure_value(function, "mask_functions"):
                pattern = _narrow(pattern, part)
            return pattern
        case "or_masks":
            parts = _closure_value(function, "mask_functions")
            parts = [part for part in parts if not _is_empty_image_overlay(part)]
            if len(parts) == 1:
                return _narrow(pattern, parts[0])
            return _with_blocks(pattern, parts)
        case "remap_positions_for_packed_sequence":
            return _narrow(pattern, _closure_value(function, "mask_function"))
        case "causal_mask_function" if pattern.block_ids is None:
            return pattern._replace(causal=True)
        case "sliding_window_overlay":
            window = _closure_value(function, "sliding_window") - 1
            return pattern._replace(causal=True, window=window)
        case "sliding_window_bidirectional_overlay":
            return pattern._replace(window=_closure_value(function, "sliding_window"))
        case "chunked_overlay":
            return pattern._replace(chunk_size=_closure_value(function, "chunk_size"))
        case "bidirectional_mask_function" | "packed_sequence_mask_function":
            return pattern  # the second keeps documents apart, which the layout does
    return pattern._replace(overlay=name)


def _with_blocks(pattern: MaskPattern, parts: Sequence[Any]) -> MaskPattern:
    """What `pattern` allows, of a causal mask with bidirectional blocks laid over it."""
    if [_maker_of(part) for part in parts[1:]] != ["blockwise_overlay"] or pattern.causal:
        return pattern._replace(overlay="or_masks")
    under = _narrow(pattern, parts[0])
    if not under.causal or under.block_ids is not None:
        return under._replace(overlay="or_masks")
    block_ids = _closure_value(parts[1], "block_sequence_ids")
    return under._replace(block_ids=block_ids, window_spares_blocks=under.window is not None)


def _maker_of(function: Any) -> str:
    """The name of the function in `masking_utils` that is, or that made, this one."""
    name: str = getattr(function, "__qualname__", repr(function)).split(".")[0]
    module = getattr(function, "__module__", None)
    return name if module == masking_utils.__name__ else f"{module}.{name}"


def _closure_value(function: Any, name: str) -> Any:
    values = inspect.getclosurevars(function).nonlocals
    if name not in values:
        raise _changed(f"the closure from `{_maker_of(function)}` should hold `{name}`")
    return values[name]


def _is_empty_image_overlay(function: Any) -> bool:
    """Multimodal models add an overlay for images even to a batch that has none."""
    if _maker_of(function) != "blockwise_overlay":
        return False
    return bool((_closure_value(function, "block_sequence_ids") < 0).all())


def check_mask_functions() -> None:
    """Builds the usual masks. Each must read as expected, and allow just what that reading says."""
    index = torch.arange(8, device="cpu")
    queries, keys, zeros = index[:, None], index[None], torch.zeros_like(index)
    cases: list[tuple[str, tuple[Any, ...] | None, MaskPattern]] = [
        ("causal_mask_function", None, MaskPattern(causal=True)),
        ("bidirectional_mask_function", None, MaskPattern()),
        ("sliding_window_causal_mask_function", (3,), MaskPattern(causal=True, window=2)),
        ("sliding_window_bidirectional_mask_function", (3,), MaskPattern(window=3)),
        ("chunked_causal_mask_function", (8, zeros), MaskPattern(causal=True, chunk_size=8)),
    ]
    for name, arguments, pattern in cases:
        if (function := getattr(masking_utils, name, None)) is None:
            raise _changed(f"`masking_utils.{name}` should exist")
        function = function if arguments is None else function(*arguments)
        expected = (queries - keys).abs() <= (pattern.window or len(index))
        if pattern.causal:
            expected &= keys <= queries
        allowed = function(0, 0, queries, keys)
        if read_mask_function(function) != pattern or (allowed != expected).any():
            raise _changed(f"`masking_utils.{name}` should give {pattern}")


class PackageKernel(NamedTuple):
    """A kernel of another package, which a model calls in place of its own torch code."""

    name: str
    parameters: Collection[str]  # any other keyword is dropped
    device_types: Collection[str] | None  # on any other, the torch code runs

    def runs_on(self, device: torch.device) -> bool:
        return self.device_types is None or device.type in self.device_types


def plain_function(callee: Any) -> Any:
    """Where the `kernels` package is installed, a function that it could replace is a module."""
    if isinstance(callee, torch.nn.Module) and hasattr(callee, "kernel_layer_name"):
        return inspect.getclosurevars(type(callee).forward).nonlocals.get("func")
    return callee


def package_kernel(function: Any) -> PackageKernel | None:
    """What `use_kernel_func_from_hub_with_fallback` found for `function`, read from its closure.

    This needs no check. If the closure changes, no kernel is found, and none is relied on.
    """
    values = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    if not (values.get("is_new_implementation") and "applicable_params" in values):
        return None
    name = getattr(values.get("implementation"), "__name__", "")
    return PackageKernel(name, values["applicable_params"], values.get("supported_devices"))


def keep_dataset_columns(trainer: Any, columns: Sequence[str]) -> None:
    """Sets the columns that `remove_unused_columns` leaves in a `Trainer`'s data sets."""
    if not hasattr(trainer, "_signature_columns"):
        raise _changed("`Trainer._signature_columns` should list the columns to keep")
    trainer._signature_columns = list(columns)


def train_batch_size(trainer: Any) -> int:
    """The size in use, which `auto_find_batch_size` or a resumed checkpoint may have changed."""
    if not hasattr(trainer, "_train_batch_size"):
        raise _changed("`Trainer._train_batch_size` should hold the batch size")
    return int(trainer._train_batch_size)


def count_input_tokens_as(trainer_class: Any, real_tokens: Callable[[Any], Any]) -> None:
    """Has `include_num_input_tokens_seen` count `real_tokens(batch)` in place of the batch."""
    if (track := getattr(trainer_class, "_track_num_input_tokens", None)) is None:
        raise _changed("`Trainer._track_num_input_tokens` should count a batch's tokens")
    trainer_class._track_num_input_tokens = lambda self, batch: track(self, real_tokens(batch))


def let_trainer_choose_start(trainer_class: Any) -> None:
    """`Trainer` finds its place in the data from the step. This has it ask `trainer._start` first.

    That is None, or has the `epoch` to begin with, and how many `batches` are left of it if that is
    known. The loader must then be in place already, since nothing is skipped.
    """
    init, run = (getattr(trainer_class, x, None) for x in ("_init_training_state", "_run_epoch"))
    counts = {"epoch", "steps_in_epoch", "num_update_steps_per_epoch"}
    if init is None or run is None or not counts <= inspect.signature(run).parameters.keys():
        raise _changed("`Trainer._init_training_state` and `_run_epoch` should place an epoch")

    def init_training_state(self: Any, *args: Any, **kwargs: Any) -> Any:
        epoch_and_skip = init(self, *args, **kwargs)
        return epoch_and_skip if self._start is None else (self._start.epoch, 0)

    def run_epoch(self: Any, **kwargs: Any) -> Any:
        if (start := self._start) and start.batches and start.epoch == kwargs["epoch"]:
            steps = -(-start.batches // self.args.gradient_accumulation_steps)
            kwargs |= {"steps_in_epoch": start.batches, "num_update_steps_per_epoch": steps}
        return run(self, **kwargs)

    trainer_class._init_training_state, trainer_class._run_epoch = init_training_state, run_epoch


def replace_neftune_hook(trainer: Any, embeddings: Any, hook: Callable[..., Any]) -> None:
    """`Trainer` then removes this hook when training ends, as it would its own."""
    if not hasattr(trainer, "neftune_hook_handle"):
        raise _changed("`Trainer.neftune_hook_handle` should hold the hook that adds the noise")
    trainer.neftune_hook_handle.remove()
    trainer.neftune_hook_handle = embeddings.register_forward_hook(hook)


@contextlib.contextmanager
def loss_function_replaced(model: Any, function: Callable[..., Any]) -> Iterator[None]:
    """The public setter cannot be undone, and would leave `function` in the model's pickles."""
    own = vars(model).pop("_loss_function", None)
    try:
        vars(model)["_loss_function"] = function
        if model.loss_function is not function:
            raise _changed("`model.loss_function` should return `model._loss_function`")
        yield
    finally:
        del vars(model)["_loss_function"]
        if own is not None:
            model.loss_function = own
