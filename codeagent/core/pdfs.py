"""The one way to decode a PDF: in a process of its own, under limits of time and memory.

`name` begins the message of an error. Pages are counted from 0 here.
"""

from __future__ import annotations

import json
import math
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, TimeoutExpired
from typing import Any, NamedTuple

from codeagent.core.errors import InputError, needs_extra
from codeagent.core.processes import output_of, start_python

MOST_BYTES = 100_000_000
MOST_PAGES = 2000
MOST_MEMORY = 2**30
SECONDS = 120.0
SECONDS_FOR_TABLES = 300.0  # pdfplumber is written in Python, and takes far longer over a page.

_CHILD = Path(__file__).with_name("pdf_child.py")
_turns = threading.BoundedSemaphore(min(os.cpu_count() or 1, 4))  # So a batch cannot multiply the limit of memory.


class Page(NamedTuple):
    """What a scan says is in a picture, and not in its `text`. A blank page is no scan."""

    text: str
    is_scan: bool


def pdf_bytes(source: Path | bytes, name: str = "It") -> bytes:
    if isinstance(source, Path):
        try:
            if source.exists() and not source.is_file():  # Opening a pipe could block for ever.
                raise InputError(f"{name} is not a file.")
            with source.open("rb") as file:
                source = file.read(min(source.stat().st_size, MOST_BYTES) + 1)
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    if len(source) > MOST_BYTES:
        raise InputError(f"{name} is larger than the limit of {MOST_BYTES:,} bytes. Split it.")
    if b"%PDF-" not in source[:1024]:
        raise InputError(f"{name} cannot be read as a PDF: it does not begin with %PDF-.")
    return source


def read_pages(source: Path | bytes, name: str = "It") -> list[Page]:
    return [Page(*each) for each in _decoded("text", source, name, SECONDS, most_pages=MOST_PAGES)]


def page_images(data: bytes, pages: Sequence[int], side: int, most_bytes: int, name: str = "It") -> list[str]:
    """A JPEG in base64 for each of these pages, at most `side` pixels each way."""
    return list(_decoded("images", data, name, SECONDS, pages=list(pages), side=side, most_bytes=most_bytes))


def pdf_excerpt(data: bytes, pages: Sequence[int], name: str = "It") -> str:
    """A PDF of only these pages, in base64."""
    return str(_decoded("excerpt", data, name, SECONDS, pages=list(pages)))


def page_tables(data: bytes, most_pages: int, name: str = "It") -> list[list[dict[str, Any]]]:
    """For each page, the tables that are drawn with lines: their `rows`, and the lines `above` and `below` them."""
    return list(_decoded("tables", data, name, SECONDS_FOR_TABLES, most_pages=most_pages))


def _decoded(job: str, source: Path | bytes, name: str, seconds: float, **options: Any) -> Any:
    request = {"job": job, "options": options, "memory": MOST_MEMORY, "cpu": math.ceil(seconds) + 1}
    sent = json.dumps(request).encode() + b"\n" + pdf_bytes(source, name)
    # The decoder gets none of the host's keys. NumPy, if it is loaded, would reserve memory for each thread.
    environment = {key: os.environ[key] for key in ("SYSTEMROOT", "LD_LIBRARY_PATH", "HOME") if key in os.environ}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        with _turns:
            child = start_python(["-P", str(_CHILD)], environment, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
            output, _ = output_of(child, MOST_MEMORY, sent, seconds)
    except TimeoutExpired:
        raise InputError(f"{name} was not decoded within the limit of {seconds:g} s. Split it.") from None
    if child.returncode:
        raise InputError(
            f"{name} stopped the PDF decoder: it is damaged, or needs more than {MOST_MEMORY // 2**20:,} MB of memory. "
            "Split it, or export it again."
        )
    reply = json.loads(output)
    if "missing" in reply:
        with needs_extra("data", "Reading this PDF"):
            raise ModuleNotFoundError(name=reply["missing"])
    if "refused" in reply:
        raise InputError(f"{name} {reply['refused']}.")
    return reply["result"]
