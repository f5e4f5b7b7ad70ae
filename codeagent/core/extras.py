"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from codeagent.core.errors import ConfigurationError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports of an extra, so that a missing one is an error with the install command."""
    try:
        yield
    except ModuleNotFoundError as missing:
        raise ConfigurationError(
            f"{purpose} needs the package {missing.name!r}, which comes with the `{extra}` extra. "
            f'In your clone of codeagent, run: pip install ".[{extra}]"'
        ) from missing
