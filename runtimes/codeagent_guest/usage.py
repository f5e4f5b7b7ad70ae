"""What a worker is using, as far as resource limits leave it to the host."""

from typing import NamedTuple


class Usage(NamedTuple):
    threads: int
    disk_bytes: int
    cpu_seconds: float
