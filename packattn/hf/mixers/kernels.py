"""Whether a mixer can keep documents apart by itself, given their boundaries.

It can if each of its kernels comes from a package that takes boundaries, and if its `forward`
passes them on. That is read from its source: transformers drops a keyword that a kernel does not
name, so a wrong guess would leak and not raise. In doubt the answer is no, which is always safe.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from packattn.hf import transformers_private
from packattn.hf.transformers_private import PackageKernel

_CONV = {"causal_conv1d_fn": "seq_idx"}  # causal-conv1d
_MAMBA2 = {"mamba_chunk_scan_combined": "seq_idx", "mamba_split_conv1d_scan_combined": "seq_idx"}
# By the end of a mixer's name: all its kernels, and the parameter in which each takes boundaries.
_KERNELS = {
    "ShortConv(olution)?$": _CONV,
    "GatedDeltaNet$": _CONV | {"chunk_gated_delta_rule": "cu_seqlens"},  # flash-linear-attention
    "DeltaAttention$": _CONV | {"chunk_kda": "cu_seqlens"},
    "(Mixer|MambaLayer)$": _CONV | _MAMBA2,  # mamba-ssm. Mamba 1's scan takes no boundaries
}


class _KernelCall(NamedTuple):
    kernel: PackageKernel
    keywords: dict[str | None, str]  # the source of each; `**kwargs` is under None


@functools.cache
def boundary_keywords(kind: Any, device: torch.device) -> frozenset[str]:
    """Those to give a mixer of this class. With none, it must get a row for each document."""
    needed = next((x for name, x in _KERNELS.items() if re.search(name, kind.__name__)), {})
    try:
        calls = (
            [x for x in _kernel_calls(kind.forward) if x.kernel.name in needed] if needed else []
        )
    except OSError:  # transformers is installed without its source
        return frozenset()
    keywords = {_keyword_for(call, needed[call.kernel.name], device) for call in calls}
    if None in keywords or {call.kernel.name for call in calls} != needed.keys():
        return frozenset()
    return frozenset(filter(None, keywords))


def _keyword_for(call: _KernelCall, parameter: str, device: torch.device) -> str | None:
    """The mixer's keyword that arrives in this parameter of the kernel."""
    if parameter not in call.kernel.parameters or not call.kernel.runs_on(device):
        return None
    if (given := call.keywords.get(parameter)) is None:
        return parameter if None in call.keywords else None
    return next((name for name in ("cu_seq_lens_q", parameter) if name in given), None)


def _kernel_calls(function: Any, has_keywords: bool = True) -> Iterator[_KernelCall]:
    """Those of `function`, and of the helpers in its file. Some helpers are passed no keywords."""
    function = inspect.unwrap(function)
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            continue
        callee = transformers_private.plain_function(function.__globals__.get(node.func.id))
        keywords = {x.arg: ast.unparse(x.value) for x in node.keywords if has_keywords}
        if kernel := transformers_private.package_kernel(callee):
            yield _KernelCall(kernel, keywords)
        elif inspect.isfunction(callee) and callee.__module__ == function.__module__:
            yield from _kernel_calls(callee, None in keywords)
