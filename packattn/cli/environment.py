"""The device that a command works on, and what it says about this machine."""

from __future__ import annotations

import argparse
import platform
from importlib import metadata

import torch

import packattn
from packattn.backends import gpu


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="such as cpu or cuda:1 (default: the GPU, if there is one)"
    )


def find_device(name: str | None) -> torch.device:
    name = name or str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from None


def describe(device: torch.device) -> str:
    facts = gpu.driver.describe(device)
    hardware = platform.machine() if facts is None else f"{facts.name}, {facts.arch}"
    try:
        triton = f"Triton {metadata.version('triton')}"
    except metadata.PackageNotFoundError:
        triton = "no 'triton' distribution"
    return (
        f"packattn {packattn.__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, {triton}\ndevice {device} ({hardware})"
    )
