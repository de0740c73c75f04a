"""The GPUs that kernels are compiled for or emulated on, and the limits of a launch on each."""

from __future__ import annotations

from typing import NamedTuple

MAX_THREADS = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65_535, 65_535)
REGISTER_FILE = 65_536  # 32-bit registers that one block can hold
DEFAULT_SHARED_MEMORY = 49_152  # what a kernel gets unless it opts in to more


class GpuModel(NamedTuple):
    arch: str
    model: str
    multiprocessors: int
    shared_memory: int  # the most bytes that one block can opt in to

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def capability(self) -> int:
        """80 for sm_80. Only NVIDIA's GPUs have one."""
        return int(self.arch.removeprefix("sm_"))

    def runs(self, ptx_target: str) -> bool:
        """PTX runs on its own architecture and on later ones, unless it has a suffix, as sm_90a."""
        number = ptx_target.removeprefix("sm_")
        return int(number) <= self.capability if number.isdigit() else ptx_target[:-1] == self.arch


GPU_MODELS = {
    gpu.arch: gpu
    for gpu in (
        GpuModel("sm_80", "A100", multiprocessors=108, shared_memory=166_912),
        GpuModel("sm_86", "A10", multiprocessors=72, shared_memory=101_376),
        GpuModel("sm_89", "L4", multiprocessors=58, shared_memory=101_376),
        GpuModel("sm_90", "H100", multiprocessors=132, shared_memory=232_448),
        GpuModel("sm_100", "B200", multiprocessors=148, shared_memory=232_448),
        GpuModel("sm_120", "RTX 5090", multiprocessors=170, shared_memory=101_376),
        GpuModel("gfx942", "MI300X", multiprocessors=304, shared_memory=65_536),
    )
}
# Those that can be emulated. The others can only be compiled for.
TARGETS = {arch: GPU_MODELS[arch] for arch in ("sm_80", "sm_89", "sm_90")}
