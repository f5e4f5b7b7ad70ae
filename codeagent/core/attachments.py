"""The form in which one model gets a request's PDFs and its tools' images.

It is chosen at each call, below the journal. So a fallback, or another model later in a thread, gets its own.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from codeagent.core.actions import Io, Steps
from codeagent.core.errors import ErrorCode, InputError, ModelError
from codeagent.core.history import TOKENS_PER_IMAGE, TOKENS_PER_PAGE, TOKENS_PER_PART, estimate_tokens, text_tokens
from codeagent.core.messages import Image, Message, Part, Pdf, Text, ToolResult
from codeagent.core.model import Model, ModelRequest
from codeagent.core.summaries import FULLEST

Form = Literal["native", "pictured", "text"]  # In "text", only scanned pages have an image.

# Every provider takes this many images of this size in one request.
MOST_IMAGES = 20
IMAGE_SIDE = 1568
IMAGE_BYTES = 750_000


def presented(request: ModelRequest, model: Model) -> Steps[ModelRequest]:
    if pdfs_in(request.messages):
        request = replace(request, messages=(yield from Io(partial(_with_pdfs_written, request.messages, model))))
    if any(each.role == "tool" and _images_in([each]) for each in request.messages):
        request = replace(request, messages=_with_latest_tool_images(request.messages, model))
    return request


def pdfs_in(messages: Iterable[Message]) -> list[Pdf]:
    """Those that came from a `Document`. Any other is sent as it is."""
    return [part for message in messages for part in message.parts if isinstance(part, Pdf) and part.texts]


def best_form(model: Model) -> Form:
    return "native" if model.pdf_limits else "pictured" if model.reads_images else "text"


def page_tokens(text: str, form: Form) -> int:
    tokens = text_tokens(text) + TOKENS_PER_PART
    return tokens if form == "text" else max(tokens + TOKENS_PER_IMAGE, TOKENS_PER_PAGE * (form == "native"))


def fits(messages: Sequence[Message], form: Form, model: Model) -> bool:
    """Whether the model takes these messages with their PDFs in this form."""
    pdfs, window = pdfs_in(messages), model.context_window
    if form == "text" or not pdfs:
        has_room = sum(len(pdf.scans) for pdf in pdfs) <= MOST_IMAGES * model.reads_images
        # The estimate errs high by about a third. Within that margin, the model's server is left to judge.
        return has_room and (window is None or estimate_tokens(messages) * 3 // 4 <= window)
    if not all(pdf.base64 for pdf in pdfs):
        return False
    pages, size = sum(pdf.pages for pdf in pdfs), sum(len(pdf.base64) * 3 // 4 for pdf in pdfs)
    if form == "native":
        has_room = (limits := model.pdf_limits) is not None and pages <= limits.max_pages and size <= limits.max_bytes
    else:
        has_room = pages <= MOST_IMAGES * model.reads_images
    rest = estimate_tokens(messages) - estimate_tokens([Message.user(*pdfs)])
    tokens = rest + sum(page_tokens(text, form) for pdf in pdfs for text in pdf.texts)
    return has_room and (window is None or tokens <= FULLEST * window)


def require_readable(pdf: Pdf, model: Model) -> None:
    if best_form(model) != "text" or not (pdf.scans or (pdf.base64 and not "".join(pdf.texts).strip())):
        return
    listed = ", ".join(map(str, pdf.scans[:10])) + ", ..." * (len(pdf.scans) > 10)
    which = f"is a scan or a picture on page {listed}" if pdf.scans else "has no text"
    raise InputError(
        f"{pdf.name} {which}, and {model.id} reads only text. Use a model that sees images (for one on your own "
        "server, get_model(..., reads_images=True)), or add text to the file with OCR."
    )


def _with_pdfs_written(messages: Sequence[Message], model: Model) -> tuple[Message, ...]:
    """In the richest form that fits."""
    pdfs = pdfs_in(messages)
    for pdf in pdfs:
        require_readable(pdf, model)
    forms: tuple[Form, ...] = ("native", "pictured", "text")
    if (form := next((each for each in forms if fits(messages, each, model)), None)) is None:
        raise ModelError(
            f"{' and '.join(pdf.name for pdf in pdfs)} ({sum(pdf.pages for pdf in pdfs):,} pages) is more than "
            f"{model.id} can read at once, and no page is ever left out. Use a model with a larger context, or give "
            "one document at a time, which is then read in parts.",
            code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED,
        )
    return tuple(
        Message(each.role, tuple(new for part in each.parts for new in _written(part, form))) for each in messages
    )


def _written(pdf: Part, form: Form) -> list[Part]:
    if not (isinstance(pdf, Pdf) and pdf.texts):
        return [pdf]
    numbers = range(pdf.first_page, pdf.first_page + pdf.pages)
    if form == "native":
        note = f"The pages of this file are pages {numbers[0]} to {numbers[-1]} of the document. Use those numbers.\n"
        return [pdf] if pdf.first_page == 1 else [Text(note), pdf]
    images: dict[int, str] = {}
    if pictured := numbers if form == "pictured" else pdf.scans:
        from codeagent.core.pdfs import page_images

        places = [number - pdf.first_page for number in pictured]
        files = page_images(base64.b64decode(pdf.base64), places, IMAGE_SIDE, IMAGE_BYTES, pdf.name)
        images = dict(zip(pictured, files, strict=True))
    parts: list[Part] = []
    lines = [f'<document name="{pdf.name}">\n']
    for number, text in zip(numbers, pdf.texts, strict=True):
        lines.append(f"[Page {number}]\n{text.rstrip()}\n")
        if number in images:
            parts += [Text("".join(lines)), Image(images[number], "image/jpeg")]
            lines = []
    return [*parts, Text("".join(lines) + "</document>\n")]


def _images_in(messages: Iterable[Message]) -> int:
    return sum(isinstance(part, Image) for message in messages for part in message.parts)


def _with_latest_tool_images(messages: Sequence[Message], model: Model) -> tuple[Message, ...]:
    """Those for which there is no room are left out from the oldest on, and the model is told of each."""
    extra = _images_in(messages) - MOST_IMAGES * model.reads_images
    why = "only the latest images are kept" if model.reads_images else "you are sent only text"
    written = []
    for message in messages:
        parts: list[Part] = []
        for part in message.parts:
            if extra > 0 and isinstance(part, Image) and parts and isinstance(result := parts[-1], ToolResult):
                parts[-1] = replace(result, content=f"{result.content}\n[An image is not shown: {why}.]")
                extra -= 1
            else:
                parts.append(part)
        written.append(Message(message.role, tuple(parts)))
    return tuple(written)
