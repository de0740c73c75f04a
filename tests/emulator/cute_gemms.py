"""Calls the kernels of cute_gemms.cu and cutlass_gemm.cu.

Each function returns the emulated result, the right one, and the launch.
"""

import torch

import emulator
from tests.emulator import cuda_sources
from tests.emulator.triton_gemms import operand

GEMMS = [
    *("mma_f16", "mma_bf16", "mma_k8"),
    *(f"staged_x{count}{order}" for count in (1, 2, 4) for order in ("", "_trans")),
    *(f"wgmma_{major}_{s}" for major in ("K", "MN") for s in ("INTER", "SW32", "SW64", "SW128")),
    "wgmma_registers",
]
BOXES = {
    "box_2d": (8, 8),
    "box_3d": (16, 8, 2),
    "box_4d": (32, 8, 3, 2),
    "box_5d": (64, 8, 2, 3, 2),
}


def gemm(name):
    dtype = torch.bfloat16 if "bf16" in name else torch.float16
    a, b, c = operand(64, 64, dtype, False), operand(128, 64, dtype, False), torch.zeros(64, 128)
    return c, a.float() @ b.float().T, _call("cute_gemms.cu", name, (a, b, c))


def box(name):
    sizes, strides = BOXES[name], (1, 128, 2048, 8192, 32768)
    source = operand(1, 65536, torch.float16, False)
    target, seen = torch.zeros_like(source), source.new_zeros(sizes[::-1])
    launch = _call("cute_gemms.cu", name, (source, target, seen))
    expected, inside = torch.zeros_like(source), source.as_strided(sizes, strides[: len(sizes)])
    expected.as_strided(sizes, inside.stride()).copy_(inside)
    in_order = inside.permute(*reversed(range(len(sizes))))
    return (
        torch.cat([target[0], seen.flatten()]),
        torch.cat([expected[0], in_order.flatten()]),
        launch,
    )


def run_of_bytes(name):
    source, results = torch.arange(256.0), torch.ones(2, 256)
    launch = _call("cute_gemms.cu", name, (source, *results))
    return results, torch.stack([source + 1, source]), launch


def pingpong(name):
    m, n, k = 200, 264, 328  # ragged along every axis
    a, b = operand(m, k, torch.bfloat16, False), operand(n, k, torch.bfloat16, False)
    c = a.new_zeros(m, n)
    launch = _call("cutlass_gemm.cu", name, (a, b, c), m, n, k)
    return c, (a.float() @ b.float().T).bfloat16(), launch


KERNELS = {
    **dict.fromkeys(GEMMS, gemm),
    **dict.fromkeys(BOXES, box),
    "run_of_bytes": run_of_bytes,
    "pingpong": pingpong,
}


def _call(file, name, tensors, *numbers):
    function = getattr(cuda_sources.load(file, with_cutlass=True), name)
    with emulator.gpu("sm_90") as gpu:
        function(*cuda_sources.pointers(*tensors), *numbers)
    return gpu.launches[0]
