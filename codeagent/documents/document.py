"""A PDF as a caller gives it, and the message part that stands for it whatever the model."""

from __future__ import annotations

import base64
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import core_schema

from codeagent.core.errors import InputError
from codeagent.core.messages import Pdf

_UNNAMED = "document.pdf"


@dataclass(frozen=True, slots=True, repr=False)
class Document:
    """A PDF, as a `Path` or its bytes. It is read when a run starts. The model is told its `name`, never its folder.

    As a field or a parameter that is filled from JSON, it is the file in base64.
    """

    source: Path | bytes
    name: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.source, str):
            # If a str named a file, untrusted text could have any file on this machine sent to the model.
            raise InputError("A Document cannot be a str. For a file, pass Path(...); give text to the agent as it is.")
        if not isinstance(self.source, Path | bytes):
            raise InputError(f"A Document takes a Path or bytes, not a {type(self.source).__name__}.")
        name = self.name or (self.source.name if isinstance(self.source, Path) else "")
        object.__setattr__(self, "name", re.sub(r"[^\w .,()+&-]", "_", name[:200]) or _UNNAMED)

    def __repr__(self) -> str:
        shown = f"<{len(self.source):,} bytes>" if isinstance(self.source, bytes) else repr(self.source)
        return f"Document({shown})"

    def to_dict(self) -> dict[str, str]:
        """Wherever it is written as data, as in a tool's result, neither its folder nor its bytes are."""
        return {"document": self.name}

    def part(self) -> Pdf:
        """Reads and decodes the file."""
        from codeagent.core.pdfs import pdf_bytes, read_pages

        data = pdf_bytes(self.source, self.name)
        pages = read_pages(data, self.name)
        scans = tuple(number for number, page in enumerate(pages, 1) if page.is_scan)
        return Pdf(base64.b64encode(data).decode(), self.name, len(pages), tuple(page.text for page in pages), scans)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        """pydantic's own schema for a dataclass would let a client or a model name a path."""
        named = core_schema.plain_serializer_function_ser_schema(cls.to_dict, when_used="json")
        return core_schema.no_info_plain_validator_function(_from_data, serialization=named)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": "string", "contentMediaType": "application/pdf", "contentEncoding": "base64"}


def _from_data(value: object) -> Document:
    if isinstance(value, Document):
        return value
    if isinstance(value, str) and value.startswith("JVBERi"):  # "%PDF" in base64.
        return Document(base64.urlsafe_b64decode(value))  # This takes both alphabets.
    raise ValueError("give a Document, or in JSON a PDF file in base64")
