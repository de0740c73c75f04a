import torch

from packattn.backend_checks import accuracy
from packattn.backend_checks.config import Inputs

# The kernel specialisations that the emulated targets compile in `make test`. G is the GQA group.
VARIANTS = {
    "bf16-64-G2": {},
    "fp16-128-G1": {"dtype": torch.float16, "head_dim": 128, "heads": 1},
    "bf16-128-G4": {"head_dim": 128, "heads": 4},
}


def probe(config, cu_seqlens, tokens, kv_tokens=None, **options):
    """With q = k = 0 and v[t] = t, each output is the mean of the keys that it saw."""
    q, k, v, d_out = map(torch.zeros_like, config.inputs(tokens, kv_tokens)[:4])
    v += torch.arange(len(v), device=v.device)[:, None, None]
    out = config.run(Inputs(q, k, v, d_out), cu_seqlens, **options)["out"]
    assert (out == out[:, :1, :1]).all()
    return out[:, 0, 0].tolist()


def matches_reference(config, inputs, cu_seqlens, **options):
    results = config.run(inputs, cu_seqlens, **options)
    accuracy.compare(results, inputs, cu_seqlens, **options)
    return results


def cut(inputs, start, stop):
    return Inputs(*(x[start:stop] for x in inputs[:4]))


def check_dropout(config, inputs, layout, seed, options):
    """The reference draws its own mask, so the oracle is the `torch` backend in float64."""
    torch.manual_seed(seed)
    found = config.run(inputs, layout, **options)
    torch.manual_seed(seed)
    precise = Inputs(*(None if x is None else x.double() for x in inputs))
    for name, exact in config._replace(backend="torch").run(precise, layout, **options).items():
        size = exact.nan_to_num(neginf=0).abs().max().clamp(min=1).item()
        roundings = 8 if name == "dsinks" else 2  # that one sums over every token
        bound = roundings * torch.finfo(config.dtype).eps * size
        accuracy.require_close(name, found[name], exact.cpu(), bound)
