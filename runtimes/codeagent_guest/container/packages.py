"""What is installed in the image, found without importing any of it."""

import os
import re
import sys
from contextlib import suppress


def metadata_folders() -> list[str]:
    return [name for folder in sys.path if os.path.isdir(folder) for name in os.listdir(folder) if "-info" in name]


def modules_of(requirements: list[str]) -> dict[str, str]:
    """The import names that these pip requirements provide, with their versions."""
    modules: dict[str, str] = {}
    for requirement in requirements:
        from importlib import metadata  # Slow to import, and seldom needed.

        with suppress(metadata.PackageNotFoundError):  # It was given as an address, or its marker did not apply.
            package = metadata.distribution(re.split(r"[^\w.-]", requirement)[0])
            names = (re.fullmatch(r"([A-Za-z]\w*)(/__init__)?\.py", str(file)) for file in package.files or ())
            modules |= dict.fromkeys([name[1] for name in names if name], package.version)
    return modules
