"""Compressed files and zip archives, which are unpacked in memory up to a limit."""

from __future__ import annotations

import io
import lzma
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath

import pyarrow as pa

from codeagent.core.errors import InputError
from codeagent.data.options import FORMATS

MAX_UNPACKED_BYTES = 500_000_000
_CHUNK = 2**22
_MAX_RATIO, _BYTES_AT_ANY_RATIO = 1100, 5_000_000  # gzip reaches 1,032. The others can make gigabytes of a kilobyte.


def unpacked(data: bytes, compression: str) -> bytes:
    raw, result = io.BytesIO(data), io.BytesIO()
    with lzma.open(raw) if compression == "xz" else pa.CompressedInputStream(raw, compression) as stream:
        while chunk := stream.read(_CHUNK):
            _check_size(result.tell() + len(chunk), len(data))
            result.write(chunk)
    return result.getvalue()


def zip_members(data: bytes, notes: list[str]) -> Iterator[tuple[str, bytes]]:
    """The table files in an archive. An archive within it is left out, so that the limit holds for the whole."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = [each for each in archive.infolist() if not each.is_dir() and not _name(each).name.startswith(".")]
        tables = [each for each in files if FORMATS.get(_name(each).suffix.lower(), "zip") != "zip"]
        if len(files) == 1 and _name(files[0]).suffix.lower() in ("", ".txt", ".dat"):
            tables = files
        if others := [each.filename for each in files if each not in tables]:
            notes.append(
                f"Left out {len(others):,} file(s) in it that are not plain table files: {', '.join(others[:10])}."
            )
        _check_size(sum(each.file_size for each in tables), len(data))
        for each in tables:
            if each.flag_bits & 1:
                raise InputError("It is protected by a password. Unpack it first.")
            with archive.open(each) as file:
                yield each.filename, file.read(each.file_size)  # Never more than it declared.


def _name(member: zipfile.ZipInfo) -> PurePosixPath:
    return PurePosixPath(member.filename)


def _check_size(size: int, packed: int) -> None:
    if size > (limit := min(MAX_UNPACKED_BYTES, _BYTES_AT_ANY_RATIO + _MAX_RATIO * packed)):
        raise InputError(f"It unpacks to more than {limit // 10**6} MB, the limit for its size. Unpack it first.")
