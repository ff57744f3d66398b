"""The deterministic split of cases into training, validation and test sets."""

import hashlib
from collections.abc import Iterable, Sequence

SPLITS = TRAIN, VALIDATION, TEST = ("train", "validation", "test")


def assign_splits(names: Iterable[str], sizes: Sequence[int]) -> dict[str, str]:
    """Map each of `names` to a split, in the proportions `sizes`, ordered by the names' hashes."""
    ordered_names = sorted(set(names), key=lambda name: hashlib.sha256(name.encode()).digest())
    end_ranks = [
        round(len(ordered_names) * sum(sizes[: index + 1]) / sum(sizes))
        for index in range(len(sizes))
    ]
    return {
        name: SPLITS[sum(rank >= end for end in end_ranks)]
        for rank, name in enumerate(ordered_names)
    }
