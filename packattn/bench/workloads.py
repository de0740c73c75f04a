"""Document lengths like those of real data sets, drawn from their quantiles."""

from __future__ import annotations

import bisect
import random

_SHARES = (0.0, 0.10, 0.25, 0.50, 0.75, 0.90, 0.99, 1.0)

# Tokens in a document at each of those shares.
QUANTILES = {
    # SST-2 sentences (Socher et al. 2013), BERT tokens
    "sst2": (3, 10, 15, 22, 31, 38, 52, 67),
    # 5,000 rows of tatsu-lab/stanford_alpaca with the prompt template, GPT-2 tokens
    "alpaca": (37, 58, 72, 97, 137, 180, 321, 723),
    # openai/grade-school-math, question and answer, GPT-2 tokens
    "gsm8k": (50, 91, 110, 142, 185, 229, 317, 435),
    # The two histograms of Krell et al. 2021 (arXiv 2107.02027), BERT tokens
    "squad": (36, 107, 130, 159, 203, 260, 384, 384),
    "wikipedia": (5, 48, 84, 204, 484, 512, 512, 512),
    # Multi-turn chat capped at 2,048, from imoneoi/multipack_sampler
    "openchat": (24, 561, 973, 2048, 2048, 2048, 2048, 2048),
    # Requests to a reasoning model, from the distributions in alibaba/ServeGen
    "r1": (64, 562, 789, 1331, 2398, 6341, 25109, 60326),
}
SHORT_SETS = ("sst2", "alpaca", "gsm8k", "squad")
LONG_SETS = ("openchat", "r1")


def draw(name: str, tokens: int, seed: int = 0) -> list[int]:
    """Lengths that add up to exactly `tokens`. The last document is cut to fit."""
    if name not in QUANTILES:
        raise ValueError(f"the workload must be one of {', '.join(QUANTILES)}; got {name!r}")
    generator = random.Random(seed)
    lengths = []
    while tokens > 0:
        lengths.append(min(_quantile(QUANTILES[name], generator.random()), tokens))
        tokens -= lengths[-1]
    return lengths


def _quantile(known: tuple[int, ...], share: float) -> int:
    """Geometric between the known quantiles, since lengths are close to log-normal."""
    upper = bisect.bisect_right(_SHARES, share)
    part = (share - _SHARES[upper - 1]) / (_SHARES[upper] - _SHARES[upper - 1])
    return int(round(known[upper - 1] * (known[upper] / known[upper - 1]) ** part))
