"""Guards against keys chosen to make a hash table slow."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from codeagent_guest.wire.types import TooLarge

_MAX_ALIKE = 200
_BATCH = 64
_COLLIDING = "the keys of a set or dict collide too often"


def check_hashes(keys: list[Any]) -> None:
    """Keys with equal hashes are compared with each other, so they must be few and quick to compare."""
    hashes = list(map(hash, keys))
    ordered = sorted(hashes)  # Counting them all in a hash table would be open to the same attack.
    repeated = Counter(str(left) for left, right in pairwise(ordered) if left == right)
    if not repeated:
        return
    alike = (key for key, hashed in zip(keys, hashes, strict=True) if str(hashed) in repeated)
    if max(repeated.values()) > _MAX_ALIKE or not all(map(_compares_quickly, alike)):
        raise TooLarge(_COLLIDING)


def _compares_quickly(key: Any, in_set: bool = False) -> bool:
    if isinstance(key, frozenset):
        return not in_set and all(_compares_quickly(item, True) for item in key)
    if isinstance(key, tuple):
        return all(_compares_quickly(item, in_set) for item in key)
    parts = (getattr(key, "numerator", 0), getattr(key, "denominator", 0))
    return all(abs(part) < 2**8192 for part in parts)


class HashingBudget:
    """Limits the time spent inserting keys, since distinct hashes can still share a probe sequence."""

    def __init__(self) -> None:
        self._seconds = 0.5

    def batches(self, keys: list[Any]) -> Iterator[slice]:
        """Slices of `keys` to insert, for as long as inserting them goes at a sane pace."""
        check_hashes(keys)
        self._seconds += len(keys) * 5e-6
        started = time.thread_time()
        for start in range(0, len(keys), _BATCH):
            yield slice(start, start + _BATCH)
            if time.thread_time() - started > self._seconds:
                raise TooLarge(_COLLIDING)
        self._seconds -= time.thread_time() - started
