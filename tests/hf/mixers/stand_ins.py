"""The kernels of flash-linear-attention, causal-conv1d and mamba-ssm, for a CPU.

Each has its package's parameters, in their order, and enforces the limits that the package states.
It honours boundaries as the package does, by running transformers' torch code on each document.
`test_kernels.py` compares the parameters with the packages' own source.
"""

import inspect
import itertools
import sys
import types
from collections import Counter

import torch
from transformers.integrations import hub_kernels

from packattn.hf import transformers_private
from packattn.hf.mixers import kernels

VERSIONS = {"fla-core": "0.6.2", "causal-conv1d": "1.7.0", "mamba-ssm": "2.3.2.post1"}
# Each kernel's file, and its parameters.
SIGNATURES = {
    "causal_conv1d_fn": (
        "causal_conv1d/causal_conv1d_interface.py",
        "x weight bias seq_idx initial_states return_final_states final_states_out activation",
    ),
    "chunk_gated_delta_rule": (
        "fla/ops/gated_delta_rule/chunk.py",
        "q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel "
        "use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens cu_seqlens_cpu "
        "chunk_indices cp_context return_intermediate_states disable_recompute use_graph "
        "max_num_seqs",
    ),
    "chunk_kda": (
        "fla/ops/kda/chunk.py",
        "q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel "
        "use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval safe_gate lower_bound "
        "disable_recompute return_intermediate_states state_v_first cu_seqlens cu_seqlens_cpu "
        "cp_context use_graph max_num_seqs",
    ),
    "mamba_chunk_scan_combined": (
        "mamba_ssm/ops/triton/ssd_combined.py",
        "x dt A B C chunk_size D z dt_bias initial_states seq_idx cu_seqlens dt_softplus dt_limit "
        "return_final_states return_varlen_states",
    ),
    "mamba_split_conv1d_scan_combined": (
        "mamba_ssm/ops/triton/ssd_combined.py",
        "zxbcdt conv1d_weight conv1d_bias dt_bias A D chunk_size initial_states seq_idx dt_limit "
        "return_final_states activation rmsnorm_weight rmsnorm_eps outproj_weight outproj_bias "
        "headdim ngroups norm_before_gate",
    ),
}


def _offsets_of_seq_idx(seq_idx, shape):
    assert seq_idx.dtype == torch.int32
    assert seq_idx.shape == shape
    assert seq_idx.is_contiguous()
    assert seq_idx.min() >= 0  # Mamba 2's kernels take -1 for the tokens past the end
    assert (seq_idx.diff() >= 0).all()
    (row,) = seq_idx
    return [0, *itertools.accumulate(row.unique_consecutive(return_counts=True)[1].tolist())]


def _by_document(function, tensors, axis, offsets):
    if offsets is None:
        return function(*tensors)
    spans = itertools.pairwise(offsets)
    return torch.cat(
        [function(*(x.narrow(axis, a, b - a) for x in tensors)) for a, b in spans], axis
    )


def _conv(reference, x, weight, bias=None, seq_idx=None, activation=None):
    assert 2 <= weight.shape[1] <= 4
    assert activation in (None, "silu", "swish")
    offsets = None
    if seq_idx is not None:
        assert x.stride(1) == 1, "seq_idx needs the channels last"
        assert x.shape[1] % 8 == 0
        offsets = _offsets_of_seq_idx(seq_idx, x[:, 0].shape)
    return _by_document(lambda x: reference(x, weight, bias, activation), [x], 2, offsets)


def _delta_rule(reference, q, k, v, g, beta, cu_seqlens=None, **options):
    offsets = None
    if cu_seqlens is not None:
        assert len(q) == 1, "cu_seqlens needs one flat row"
        assert options.get("initial_state") is None
        assert not options.get("output_final_state")
        assert cu_seqlens.dtype in (torch.int32, torch.int64)
        offsets = cu_seqlens.tolist()
        assert (offsets[0], offsets[-1]) == (0, q.shape[1])  # other tokens are left uninitialised
    run = lambda *x: reference(*x, **options)[0]  # noqa: E731
    return _by_document(run, [q, k, v, g, beta], 1, offsets), None


def _scan(reference, x, dt, A, B, C, seq_idx=None, cu_seqlens=None, **options):
    assert cu_seqlens is None, "it only chooses which final states to return"
    offsets = None if seq_idx is None else _offsets_of_seq_idx(seq_idx, x.shape[:2])
    run = lambda x, dt, B, C: reference(x, dt, A, B, C, **options)  # noqa: E731
    return _by_document(run, [x, dt, B, C], 1, offsets)


def _fused_scan(reference, zxbcdt, seq_idx=None, **options):
    """None sends the layer on to its separate kernels, as transformers' own version does."""
    if seq_idx is not None:
        _offsets_of_seq_idx(seq_idx, zxbcdt.shape[:2])


_BODIES = dict(zip(SIGNATURES, [_conv, _delta_rule, _delta_rule, _scan, _fused_scan], strict=True))


def install(monkeypatch, model, *, only=SIGNATURES, leaky=(), devices=None):
    """As if the packages had been there when the model's file was imported.

    Returns a count of the calls of each kernel, by whether it was given boundaries.
    """
    calls = Counter()
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", devices or {}, raising=False)
    monkeypatch.setattr(kernels, "boundary_keywords", kernels.boundary_keywords.__wrapped__)
    files = {sys.modules[type(module).__module__] for module in model.modules()}
    for file, (key, function) in [(x, item) for x in files for item in vars(x).items()]:
        function = transformers_private.plain_function(function)
        if (name := _kernel_name(function)) in only:
            reference, package = inspect.unwrap(function), SIGNATURES[name][0].split("/")[0]
            kernel = _stand_in(name, reference, calls, leaks=name in leaky)
            with monkeypatch.context() as patch:
                patch.setitem(sys.modules, package, types.ModuleType(package))
                patch.setattr(hub_kernels, "resolve_internal_import", lambda *_, x=kernel: x)
                wrapped = hub_kernels.use_kernel_func_from_hub_with_fallback(name, package)(
                    reference
                )
            monkeypatch.setattr(file, key, wrapped)
    return calls


def _kernel_name(function):
    if not inspect.isfunction(function) or not hasattr(function, "__wrapped__"):
        return None
    decorators = inspect.getsource(inspect.unwrap(function)).partition("def ")[0]
    return next((name for name in SIGNATURES if f'fallback("{name}"' in decorators), None)


def _stand_in(name, reference, calls, leaks):
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(x, kind, default=None) for x in SIGNATURES[name][1].split()]

    def kernel(*args, **kwargs):
        given = kernel.__signature__.bind(*args, **kwargs).arguments
        boundaries = [key for key in ("seq_idx", "cu_seqlens") if given.get(key) is not None]
        calls[name, bool(boundaries)] += 1
        return _BODIES[name](reference, **given | dict.fromkeys(boundaries if leaks else ()))

    kernel.__name__, kernel.__signature__ = name, inspect.Signature(parameters)
    return kernel
