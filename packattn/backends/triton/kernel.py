"""A Triton kernel with its tiles chosen, and a fast path for launching it again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from packattn.backends.triton.kernels.records import KernelConfig
from packattn.backends.triton.launcher import Launcher, launcher_for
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
        self._launchers: dict[Hashable, Launcher] = {}
        self._loaded: list[Any] = []  # Triton unloads a compiled kernel that nothing refers to

    def takes_addresses(self, key: Hashable | None) -> bool:
        """Whether `launch` can do without tensors, from which Triton would infer types."""
        return key in self._launchers

    def launch(
        self, programs: int, key: Hashable | None, stream: object, arguments: tuple[object, ...]
    ) -> None:
        """Launches with equal keys must specialise alike. With None, Triton does the lookup.

        `stream` is the current one, and the last of `arguments` is `self.config`.
        """
        if (launcher := self._launchers.get(key)) is not None:
            launcher(programs, stream, arguments)
            return
        compiled = self.function[(programs,)](*arguments, **self.options)
        if key is not None:
            self._launchers[key] = launcher_for(compiled)
            self._loaded.append(compiled)
