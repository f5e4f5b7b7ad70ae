"""The agent behind `codeagent extract`. It has its own module because its base class is slow to import."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from codeagent.agents.images.input import ImageAndText
from codeagent.agents.images.parsed import ParsedImageAgent
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.core.messages import Message
from codeagent.core.model import Model
from codeagent.core.run import Run
from codeagent.documents.document import Document

MAX_TEXT_BYTES = 10_000_000
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".gif", ".bmp", ".webp", ".tif", ".tiff", ".avif", ".heic")


class Extractor(ParsedImageAgent[Any]):
    """Takes a file's `Path`. The file is read within the run, so an unreadable file fails only its own run."""

    def __init__(self, output_type: object, model: Model, prompt: str, encoding: str | None) -> None:
        super().__init__(output_type, model, prompt=prompt, name="Extracting")
        self.encoding = encoding or "utf-8-sig"
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ConfigurationError(f"--encoding {encoding} is not a known encoding, such as cp1252.") from None

    def input_messages(self, input: Any, run: Run) -> list[Message]:
        if input.suffix.lower() == ".pdf":
            return [Message.user(Document(input).part())]
        content = ImageAndText("", input) if input.suffix.lower() in _IMAGE_SUFFIXES else self._text_in(input)
        return super().input_messages(content, run)

    def _text_in(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_TEXT_BYTES + 1)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        if len(data) > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes. Split it.")
        if data.startswith(b"%PDF-"):
            raise InputError(f"{path} is a PDF. Give it a name that ends in .pdf.")
        if data.startswith(b"PK\x03\x04"):
            raise InputError(f"{path} is an Office file or an archive. Turn it into a PDF, text or images first.")
        try:
            text = data.decode(self.encoding)
        except UnicodeError:
            raise InputError(
                f"{path} is not {self.encoding.removesuffix('-sig')} text. Name its encoding with --encoding."
            ) from None
        if "\0" in text:
            raise InputError(f"{path} is not text, or is in another encoding. Name its encoding with --encoding.")
        if not text.strip():
            raise InputError(f"{path} is empty.")
        return text
