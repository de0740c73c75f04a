"""A Triton kernel with its tiles chosen, and a fast path for launching it again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from triton import knobs
from triton.runtime import driver

from packattn.backends.triton.kernels.records import KernelConfig
from packattn.backends.triton.tiles import TileConfig


class CachedKernel:
    """Keeps compiled kernels by a specialisation key that the caller supplies.

    Triton finds its compiled kernel by inspecting every argument, which takes longer than the rest
    of an attention call. The caller knows the few things that can vary.
    """

    def __init__(self, function: Any, config: KernelConfig, tile: TileConfig) -> None:
        self.function, self.config, self.tile = function, config, tile
        self.options = {
            "num_warps": tile.num_warps,
            "num_stages": tile.num_stages,
            "enable_fp_fusion": True,  # Triton 3.9 warns if this is not given
        }
        self._compiled: dict[Hashable, Any] = {}

    def launch(
        self, programs: int, key: Hashable | None, device: int | None, arguments: tuple[object, ...]
    ) -> None:
        """Launches with equal keys must specialise alike. With None, Triton does the lookup.

        `device` is the index of the current device.
        """
        compiled = self._compiled.get(key)
        if compiled is None or _has_launch_hooks():
            compiled = self.function[(programs,)](*arguments, self.config, **self.options)
            if key is not None:
                self._compiled[key] = compiled
            return
        # Straight to the launcher, as Inductor goes. The three Nones are for hooks.
        compiled.run(
            programs, 1, 1, driver.active.get_current_stream(device), compiled.function,
            compiled.packed_metadata, None, None, None, *arguments, self.config,
        )  # fmt: skip


def _has_launch_hooks() -> bool:
    """A profiler such as Proton adds to these chains, and older code replaces them."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))
