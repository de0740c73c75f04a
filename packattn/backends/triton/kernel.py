"""One kernel for one size class, and a short way to launch it again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from packattn.backends.triton.kernels.records import Shape
from packattn.backends.triton.tiles import Tiles


class Kernel:
    """Triton finds its compiled code by inspecting every argument, which takes longer than the
    rest of a call. The caller knows the few things that can vary, and names them in a `form`.
    """

    def __init__(self, function: Any, shape: Shape, tiles: Tiles) -> None:
        self.function, self.shape, self.tiles = function, shape, tiles
        self.options = {
            "num_warps": tiles.warps,
            "num_stages": tiles.stages,
            "enable_fp_fusion": True,  # Triton 3.9 warns if this is left unsaid
        }
        self._compiled: dict[Hashable, Any] = {}

    def launch(self, programs: int, form: Hashable | None, arguments: tuple[object, ...]) -> None:
        """Calls of one `form` must specialise alike. With None, Triton looks for itself."""
        if (compiled := self._compiled.get(form)) is not None:
            compiled[programs, 1, 1](*arguments, self.shape)
            return
        compiled = self.function[(programs,)](*arguments, self.shape, **self.options)
        if form is not None:
            self._compiled[form] = compiled
