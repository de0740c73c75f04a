"""Every place where a backend can run in this process."""

import os
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from packattn.backend_checks.config import BackendConfig
from packattn.backends import BACKENDS
from tests.skips import needs
from tools.prerequisites import TO_EMULATE

# Triton reads this as it defines a kernel, so the interpreter needs a pytest run of its own.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


class Target(NamedTuple):
    backend: str
    level: str  # "cpu", "interpreted", "emulated" or "gpu"
    arch: str = ""  # of an emulated GPU

    def __str__(self):
        return f"{self.backend}-{self.arch or self.level}"

    def matches(self, *names):
        return not {self.backend, self.level, str(self)}.isdisjoint(names)

    def config(self, dtype=torch.bfloat16, head_dim=64, heads=2, kv_heads=1, head_dim_v=None):
        if self.level == "interpreted" and dtype == torch.bfloat16:
            dtype = torch.float16
        device = torch.device("cuda", 0) if self.level == "gpu" else torch.device("cpu")
        return BackendConfig(
            self.backend,
            device,
            dtype,
            head_dim=head_dim,
            heads=heads,
            kv_heads=kv_heads,
            head_dim_v=head_dim_v,
        )

    @contextmanager
    def running(self, seed=0):
        """Yields the emulated GPU, if there is one. `seed` orders its warps."""
        with ExitStack() as stack:
            gpu = None
            if self.level == "interpreted":
                needs("triton")
            if self.level == "emulated":
                needs(*TO_EMULATE[self.backend])
                import emulator

                gpu = stack.enter_context(emulator.gpu(self.arch, seed=seed))
                if self.backend == "cuda":
                    from emulator import extension

                    stack.enter_context(extension.installed())
            yield gpu


def all_targets():
    if INTERPRETING:
        return [Target("triton", "interpreted")]
    targets = [Target("torch", "cpu")]
    targets += [Target("triton", "emulated", arch) for arch in ("sm_80", "sm_90")]
    targets += [Target("cuda", "emulated", arch) for arch in ("sm_80", "sm_89", "sm_90")]
    if torch.cuda.is_available():
        targets += [Target(name, "gpu") for name in BACKENDS]
    return targets
