"""One training step through the kernels that an H100 would run, on the emulator."""

import copy
import os
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from examples.gpt import GPT, TransformerLayer
from packattn import tables
from tools.prerequisites import TO_EMULATE, why_missing

# bfloat16 keeps 8 bits, so one rounding is up to 4e-3 of a value. The loss averages many of them.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 2e-2
LossOn = Callable[[GPT, str], Tensor]  # of a model and a backend


def print_row(*cells: str) -> None:
    print(tables.row(cells, [13, 8, 19, 8], left=0), flush=True)


def compare_kernels(model: GPT, loss_on: LossOn) -> bool:
    """Whether each backend that can run here gives the loss and gradients of `torch`."""
    os.environ.setdefault("PACKATTN_CUDA_ARCHS", "90")  # the others would double the build
    model = with_attention_in_bfloat16(model)
    loss, gradients = step(model, loss_on, "torch")
    print_row("backend", "loss", "gradients differ by", "launches")
    print_row("torch", f"{loss:.5f}")
    agree = True
    for backend, tools in TO_EMULATE.items():
        if reason := why_missing(*tools):
            print_row(backend, f"not run: {reason}")
            continue
        import emulator
        from emulator import extension

        with (
            emulator.gpu("sm_90") as gpu,
            extension.installed() if backend == "cuda" else nullcontext(),
        ):
            its_loss, its_gradients = step(model, loss_on, backend)
        pairs = zip(its_gradients, gradients, strict=True)
        gap = torch.stack(
            [(found - wanted).norm() / wanted.norm() for found, wanted in pairs]
        ).max()
        print_row(backend, f"{its_loss:.5f}", f"{gap:.1e}", str(len(gpu.launches)))
        agree &= abs(its_loss - loss) <= LOSS_TOLERANCE and bool(gap <= GRADIENT_TOLERANCE)
    print(
        f"The difference is the worst tensor's, over its norm. The limit is {GRADIENT_TOLERANCE}."
    )
    return agree


def with_attention_in_bfloat16(model: GPT) -> GPT:
    """The rest stays in float32, so that its rounding cannot hide a fault of the kernels."""
    model = copy.deepcopy(model)
    for layer in _layers(model):
        layer.qkv.register_forward_hook(lambda _, __, qkv: qkv.bfloat16())
        layer.mix.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return model


def step(model: GPT, loss_on: LossOn, backend: str) -> tuple[float, list[Tensor]]:
    """The loss, and each parameter's gradient. Those that project to q, k and v also come apart."""
    model.zero_grad()
    loss = loss_on(model, backend)
    loss.backward()
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    for layer in _layers(model):
        projection = layer.qkv.get_parameter("1.weight").grad
        assert projection is not None
        gradients += projection.chunk(3)
    return loss.item(), gradients


def _layers(model: GPT) -> list[TransformerLayer]:
    return [module for module in model.modules() if isinstance(module, TransformerLayer)]
