"""Seeds the global random generators, NumPy's too, whenever it gets imported."""

import os
import random
import sys

from codeagent_guest.importing import when_imported


def seed_generators(seed: int) -> None:
    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed % 2**32))


def reseed_after_fork() -> None:
    """A fork starts with its template's state. `random` sees to this itself."""
    if module := sys.modules.get("numpy.random"):
        module.seed(memoryview(os.urandom(32)).cast("I").tolist())  # Quicker than leaving the entropy to NumPy.
