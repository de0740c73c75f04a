"""Everything that importing `packattn.hf` changes. docs/transformers.md lists the same.

transformers has registries for the attention and mask functions. Neither sees a model's arguments,
and some models accept any name and call neither. So `PreTrainedModel` also overrides the method
that `model(...)` ends in, and goes by the config at each call. Nothing is stored on a model, and it
makes no difference when the model was built or how its attention was set.
"""

from __future__ import annotations

from typing import Any

from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from packattn import torch_private
from packattn.hf import attention, forward, hooks, masks, transformers_private
from packattn.hf.auto import install
from packattn.hf.implementations import NAME, OPTIONS_BY_NAME, uses_packattn
from packattn.layout import Layout
from packattn.parallel import SplitLayout

_IMPORT_ON_LOAD = "_imports_packattn_hf"


def register() -> None:
    """Pickles name this function, so it has to stay here."""
    transformers_private.check_config()
    transformers_private.check_mask_functions()
    torch_private.check_module_call()
    transformers_private.add_model_methods(
        {torch_private.MODULE_CALL: _call, "__getstate__": _getstate, "__setstate__": _setstate}
    )
    for name, options in OPTIONS_BY_NAME.items():
        AttentionInterface.register(name, attention.with_options(**options))
        AttentionMaskInterface.register(name, masks.make_mask)


@torch_private.skip_frame  # so that compiling any model starts at its `forward`, as it would have
def _call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    inherited = getattr(super(PreTrainedModel, model), torch_private.MODULE_CALL)
    if uses_packattn(model.config):
        if install.is_left_to_backbone(model, args, kwargs):
            return inherited(*args, **kwargs)
        return forward.run(model, inherited, args, kwargs)
    # A model with sub-configs may be handing the layout on to an inner model that uses packattn.
    if isinstance(kwargs.get("layout"), (Layout, SplitLayout)) and not model.config.sub_configs:
        raise ValueError(
            f'layout needs attn_implementation="{NAME}", but {type(model).__name__} has '
            f'"{transformers_private.attn_implementation_of(model.config)}", which would ignore it'
        )
    return inherited(*args, **kwargs)


def _getstate(model: Any) -> Any:
    """The pickle of a packattn model names this module, so that loading it imports packattn.hf."""
    state = super(PreTrainedModel, model).__getstate__()
    if not isinstance(state, dict):  # a mixin's own format
        return state
    state = {key: value for key, value in state.items() if key != _IMPORT_ON_LOAD}
    config = state.get("config")
    if isinstance(config, PreTrainedConfig) and uses_packattn(config):
        state[_IMPORT_ON_LOAD] = register
    return state


def _setstate(model: Any, state: Any) -> None:
    super(PreTrainedModel, model).__setstate__(state)
    vars(model).pop(_IMPORT_ON_LOAD, None)
    torch_private.remove_forward_hooks(model, (hooks._before, hooks._after))
    install.after_loading(model)
