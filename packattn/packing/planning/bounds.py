"""Lower bounds on the number of packs that need no solver. All arithmetic is exact."""

from __future__ import annotations

from packattn.packing.planning.plan import Histogram, Limits, count_tokens


def divide_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def counting_bound(histogram: Histogram, limits: Limits) -> int:
    """The best of three arguments, each applied to the documents of at least some length `k`.

    They need room for their tokens. No pack holds more than `capacity // k` of them. And one that
    is longer than `capacity - k` shares with none of them, so it uses up a whole pack (Martello
    and Toth's bound L2).
    """
    longest_first = sorted(histogram.items(), reverse=True)
    bound, documents, tokens = 0, sum(histogram.values()), count_tokens(longest_first)
    alone = wasted = 0  # how many lengths leave less room than `k`, and the room that they leave
    for k, count in reversed(longest_first):
        if 2 * k <= limits.tokens:
            while longest_first[alone][0] > limits.tokens - k:
                wasted += (limits.tokens - longest_first[alone][0]) * longest_first[alone][1]
                alone += 1
            bound = max(bound, divide_up(tokens + wasted, limits.tokens))
        most = min(limits.tokens // k, limits.documents) if k else limits.documents
        bound = max(bound, divide_up(documents, most))
        documents -= count
        tokens -= k * count
    return bound
