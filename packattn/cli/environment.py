"""The versions and the hardware that a command prints first."""

from __future__ import annotations

import platform
from importlib import metadata

import torch

import packattn
from packattn.backends import gpu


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
