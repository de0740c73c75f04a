"""How packattn sees PEFT's wrapper and its arguments, without importing PEFT."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from packattn import torch_private
from packattn.hf import callers
from packattn.hf.batch import ModelArguments


class WrapperCall(NamedTuple):
    wrapper: Any
    # As the user gave them. None after `wrapper.forward(...)`, which changes its own.
    arguments: ModelArguments | None
    had_positions: bool


def wrapper_call(model: Any) -> WrapperCall | None:
    """The call of the `PeftModel` that is running `model`, if there is one."""
    if (kind := getattr(sys.modules.get("peft"), "PeftModel", None)) is None:
        return None
    for wrapper, variables in callers.around(model, torch_private.MODULE_CALL, kind):
        if not {"args", "kwargs"} <= variables.keys():
            raise RuntimeError(
                f"packattn.hf depends on a private detail that is different here: a PeftModel's "
                f"`{torch_private.MODULE_CALL}` should hold `args` and `kwargs`. Upgrade packattn"
            )
        arguments = ModelArguments(wrapper, variables["args"], variables["kwargs"])
        return WrapperCall(wrapper, arguments, arguments.get("position_ids") is not None)
    for wrapper, variables in callers.around(model, "forward", kind):
        return WrapperCall(wrapper, None, "position_ids" in variables.get("kwargs", ()))
    return None
