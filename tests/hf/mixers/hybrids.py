"""Tiny hybrid models whose state fades slowly, so that a leak reaches the next document."""

import torch
from torch.nn.utils.rnn import pad_sequence

from tests.hf import judge, tiny

# Three are shorter than the convolution, and one is longer than a chunk of the scan.
LENGTHS = (19, 1, 2, 70, 3, 12)
DOCUMENTS = tiny.documents(LENGTHS)
IDS = torch.cat(DOCUMENTS)[None]
PADDED = pad_sequence(DOCUMENTS, batch_first=True)


def model(model_type, attention="packattn", **changes):
    config = tiny.whole_config(model_type)
    config.update(changes)
    built = tiny.build(config, attention)
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            if name.endswith("A_log"):
                parameter.fill_(-3)
    return built


def pair(model_type, **changes):
    return model(model_type, **changes), model(model_type, "eager", **changes)


def results(built, logits):
    """The logits, and the gradient of a sum of them."""
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    return logits, tiny.gradient(built, (logits * weights.to(logits)).sum())


def alone(eager, documents=DOCUMENTS):
    return results(eager, tiny.alone(eager, documents, use_cache=False))


def assert_same(actual, expected):
    for what, *both in zip(("the logits", "the gradients"), actual, expected, strict=True):
        judge.compare(*both, what)
