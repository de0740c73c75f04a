"""The `--device` flag of every command and script, and the number of cores."""

from __future__ import annotations

import argparse
import os

import torch


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_name() -> str:
    """A CUDA or ROCm GPU if there is one, or else the CPU."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_argument(parser: argparse.ArgumentParser, *, default: str | None = None) -> None:
    """Pass the parsed value to `resolve`. With no `default`, parsing does not look for a GPU."""
    parser.add_argument(
        "--device",
        default=default,
        help=f"such as cpu, cuda:1 or mps (default: {default or 'the GPU, if there is one'})",
    )


def resolve(name: str | None = None) -> torch.device:
    """The named device, or the default one. Raises `ValueError` if it cannot hold tensors.

    A GPU gets its index and becomes the current device, on which some libraries always launch.
    """
    name = name or default_name()
    try:
        device = _open(name)
    except (RuntimeError, AssertionError, ImportError) as error:  # torch's varies with the type
        reason = str(error).partition("\n")[0]
        raise ValueError(f"--device {name} cannot be used: {reason}") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _open(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "meta":
        raise RuntimeError("its tensors hold no data")
    # The index is read from the name, because torch.device wraps it round at 128.
    if device.type == "cuda" and int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise RuntimeError(f"torch sees {torch.cuda.device_count()} GPUs")
    return torch.empty(0, device=device).device
