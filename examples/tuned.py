"""Gets a GPU ready for `backend="auto"`, and finds what `auto` then chooses."""

import json
import subprocess
import sys
from pathlib import Path

import torch

from packattn import backends
from packattn.arguments import build_call
from packattn.backends import gpu, tuning
from packattn.backends.cuda import extension


def tune_once(device: torch.device) -> None:
    """Build the CUDA kernels, and tune unless this build is tuned. A failure is only reported."""
    target = gpu.driver.describe(device)
    assert target is not None
    try:
        extension.build(target.arch)
    except extension.BuildError as error:
        print(f"Going on without the CUDA kernels: {error}.\n")
        return
    own = tuning.user_file(target)
    if any(_is_current(path, target) for path in (own, tuning.KEPT / own.name)):
        return
    print(f"Running `packattn tune`, once for the {target.name}.\n", flush=True)
    tune = subprocess.run([sys.executable, "-m", "packattn", "tune", "--device", str(device)])
    tuning.load.cache_clear()
    if tune.returncode:
        print("\n`packattn tune` failed. Going on with what `auto` chooses.")
    print()


def chosen_backend(
    device: torch.device, heads: int, head_dim: int, dtype: torch.dtype = torch.bfloat16
) -> str:
    """What `auto` takes for causal attention."""
    x = torch.empty(1, heads, head_dim, dtype=dtype, device=device)
    chosen = backends.choose(build_call(x, x, x, [0, 1]))
    return next(name for name, backend in backends.BACKENDS.items() if backend is chosen)


def _is_current(path: Path, target: gpu.Gpu) -> bool:
    """Whether the tuning file was made with this build, and `auto` follows it."""
    try:
        record = json.loads(path.read_bytes())
        found = record["kernels"], set(record["cuda"])
    except (OSError, ValueError, LookupError, TypeError):
        return False
    in_use = {key.stored_name for key in tuning.load(target).cuda}
    return found == (extension.load().SOURCE_DIGEST, in_use)
