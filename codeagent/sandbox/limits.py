"""What one sandbox may use."""

from dataclasses import asdict, dataclass

from codeagent.core.errors import ConfigurationError

MB = 2**20
ENTRY_BYTES = 4096  # What even an empty file costs, so that `disk_mb` also bounds their number.


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxLimits:
    """`seconds`, `result_mb` and `output_chars` apply to each run, and the rest to the sandbox as a whole.

    `seconds` leaves out time spent in host functions. `memory_mb` is on top of the preloaded libraries and includes
    the symbols. `result_mb` covers the value and the artifacts together.
    """

    seconds: float = 60
    memory_mb: int = 2048
    disk_mb: int = 1024
    threads: int = 64
    result_mb: int = 256
    output_chars: int = 100_000

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            kind, noun = (int | float, "number") if name == "seconds" else (int, "whole number")
            if isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < 2**32:
                raise ConfigurationError(f"SandboxLimits({name}={value!r}) must be a positive {noun} below 2**32.")
