"""The program that opens a PDF. `pdfs.py` starts it for each job, so that a bad file harms only this process.

It reads a line of JSON and then the file, and writes JSON. It imports nothing of codeagent, so that it starts quickly.
"""

from __future__ import annotations

import base64
import io
import json
import re
import sys
from contextlib import suppress
from typing import Any

LINES_AROUND = 3
MOST_CHARACTERS = 20_000_000
CAPTION = 250  # A scanner's stamp, a page number and a footer have fewer characters than this.
OUTLINED_TEXT = 50  # With this many paths and no text, a page may have its letters drawn as shapes.
COLUMNS = 120  # A page is as wide as this many characters.


class Refused(Exception):
    pass


def text(data: bytes, most_pages: int) -> list[tuple[str, bool]]:
    document, pages, total = _opened(data, most_pages), [], 0
    for number in range(len(document)):
        page = _page(document, number)
        words = _text_of(page)
        if (total := total + len(words)) > MOST_CHARACTERS:
            raise Refused(f"has more than {MOST_CHARACTERS:,} characters of text. Split it")
        pages.append((words, _is_scan(page, "".join(words.split()))))
        page.close()
    return pages


def _text_of(page: Any) -> str:
    """A table's cells are moved to their columns. With one space between them, an empty cell would not show."""
    import pypdfium2.raw as pdfium

    letters, (page_left, page_bottom, page_right, page_top) = page.get_textpage(), page.get_bbox()
    codes = (pdfium.FPDFText_GetUnicode(letters.raw, index) for index in range(letters.count_chars()))
    lines = []
    # The code 2 stands for a hyphen and the line break after it.
    for line in re.finditer(r"[^\r\n]+?(?:\x02|(?=[\r\n])|$)", "".join(map(chr, codes))):
        cells: list[tuple[int, str]] = []
        reach = 0.0  # A word that begins beyond this is too far from the last to continue its cell.
        for word in re.finditer(r"\S+", line[0]):
            left, bottom, _, top = letters.get_charbox(line.start() + word.start(), loose=True)
            if not (page_left - (top - bottom) < left < page_right and page_bottom < top and bottom < page_top):
                continue  # No viewer shows it.
            if cells and left <= reach:
                cells[-1] = cells[-1][0], f"{cells[-1][1]} {word[0]}"
            else:
                cells.append((int((left - page_left) / (page_right - page_left) * COLUMNS), word[0]))
            reach = left + (len(word[0]) + 2) * (top - bottom) * 0.6
        row = ""
        for column, cell in cells:
            row = (row and f"{row}  ").ljust(column if len(cells) > 1 else 0) + cell
        lines.append(row.replace("\x02", "-").replace("\0", "\ufffd"))
    # A character beyond the first 65,536 may come as two halves.
    return "\n".join(filter(None, lines)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def images(data: bytes, pages: list[int], side: int, most_bytes: int) -> list[str]:
    document, files = _opened(data), []
    for number in pages:
        page = _page(document, number)
        image = page.render(scale=(side - 1) / max(page.get_size())).to_pil().convert("RGB")
        for quality in (85, 60, 35):
            image.save(file := io.BytesIO(), "jpeg", quality=quality)
            if file.tell() <= most_bytes:
                break
        else:
            raise Refused(f"has a page whose image is over the {most_bytes:,} bytes left for it. Send fewer pages")
        files.append(base64.b64encode(file.getvalue()).decode())
        page.close()
    return files


def excerpt(data: bytes, pages: list[int]) -> str:
    import pypdfium2

    document, part = _opened(data), pypdfium2.PdfDocument.new()
    for number in pages:
        _page(document, number).close()
    part.import_pages(document, pages)
    part.save(file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def tables(data: bytes, most_pages: int) -> list[list[dict[str, Any]]]:
    import pdfplumber

    _opened(data, most_pages).close()
    with pdfplumber.open(io.BytesIO(data)) as document:
        return [_tables_on(page) for page in document.pages]


def _tables_on(page: Any) -> list[dict[str, Any]]:
    ruled = [table for table in page.find_tables() if len(table.columns) > 1]
    lines = page.extract_text_lines() if ruled else []
    lines = [line for line in lines if not any(each.bbox[1] <= line["top"] <= each.bbox[3] for each in ruled)]
    found = [
        {
            "rows": table.extract(),
            "above": [line["text"] for line in lines if line["top"] < table.bbox[1]][-LINES_AROUND:],
            "below": [line["text"] for line in lines if line["top"] > table.bbox[3]][:LINES_AROUND],
        }
        for table in ruled
    ]
    page.close()
    return found


def _opened(data: bytes, most_pages: int = sys.maxsize) -> Any:
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise Refused("is encrypted. Save a copy without its password") from None
        raise
    if len(document) > most_pages:
        raise Refused(f"has {len(document):,} pages, and the limit is {most_pages:,}. Split it")
    document.init_forms()
    return document


def _page(document: Any, number: int) -> Any:
    """The page with what was typed into its form fields and notes, which PDFium otherwise keeps apart from its text."""
    import pypdfium2.raw as pdfium

    page = document[number]
    if pdfium.FPDFPage_GetAnnotCount(page) and pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY) == 1:
        page.close()
        return document[number]
    return page


def _is_scan(page: Any, characters: str) -> bool:
    """Whether what the page says is in a picture, or in a font that does not tell its letters."""
    import pypdfium2.raw as pdfium

    if sum(each == "\ufffd" or not each.isprintable() for each in characters) > max(len(characters) / 2, 20):
        return True
    if len(characters) >= CAPTION:
        return False
    covered, paths = 0.0, 0
    for each in page.get_objects():
        paths += each.type == pdfium.FPDF_PAGEOBJ_PATH
        if pdfium.FPDFTextObj_GetTextRenderMode(each) == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE:
            return False  # OCR lays invisible text over the picture.
        if each.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            while each.container is not None:  # Only the outermost object's bounds are in the page's units.
                each = each.container
            left, bottom, right, top = each.get_bounds()
            covered += (right - left) * (top - bottom) / (page.get_width() * page.get_height())
    return covered > 0.4 if characters else covered > 0.02 or paths >= OUTLINED_TEXT


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    if sys.platform != "win32":
        import resource

        # The limit of processor time ends this process even if its parent has died.
        caps = {resource.RLIMIT_AS: request["memory"], resource.RLIMIT_CPU: request["cpu"], resource.RLIMIT_CORE: 0}
        for kind, cap in caps.items():
            with suppress(ValueError, OSError):  # A lower limit is in force already, or macOS has none of this kind.
                resource.setrlimit(kind, (cap, cap))
    jobs: dict[str, Any] = {"text": text, "images": images, "excerpt": excerpt, "tables": tables}
    try:
        reply = {"result": jobs[request["job"]](sys.stdin.buffer.read(), **request["options"])}
    except Refused as refusal:
        reply = {"refused": str(refusal)}
    except ModuleNotFoundError as error:
        reply = {"missing": error.name}
    except MemoryError:
        sys.exit(1)
    except Exception:  # The decoders report damage with exceptions of many types.
        reply = {"refused": "is damaged, and cannot be read as a PDF. Export or download it again"}
    sys.stdout.write(json.dumps(reply))


if __name__ == "__main__":
    main()
