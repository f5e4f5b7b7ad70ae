"""The program that opens a PDF. `pdfs.py` starts it for each job, so that a bad file harms only this process.

It reads a line of JSON and then the file, and writes JSON. It imports nothing of codeagent, so that it starts quickly.
"""

from __future__ import annotations

import base64
import io
import json
import math
import re
import statistics
import sys
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

LINES_AROUND = 3
MOST_CHARACTERS = 20_000_000
CAPTION = 250  # A scanner's stamp, a page number and a footer have fewer characters than this.
OUTLINED_TEXT = 50  # With this many paths and no text, a page may have its letters drawn as shapes.
LONGEST_CELL = 30  # Longer runs of text that stand side by side are columns of prose.
RECTANGLE = 5  # The points in its path. It takes more to draw two cells of a table.
COLUMNS = 120  # A page is as wide as this many characters.

# The streams that have only these two keys are the pages' contents, and the fonts' tables of letters.
_KEY = rb"(?:\s*/Length\s+\d+(?:\s+\d+\s+R)?|\s*/Filter\s*\[?\s*/FlateDecode\s*\]?)"
_PACKED_CONTENT = re.compile(rb"<<%s{2}\s*>>\s*stream\r?\n(.*?)endstream" % _KEY, re.DOTALL)


@dataclass
class Cell:
    """`level` is the height of its middle on the page, and `size` that of its letters."""

    text: str
    column: int
    level: float
    size: float


class Refused(Exception):
    pass


def text(data: bytes, most_pages: int) -> list[tuple[str, bool]]:
    document, pages, total = _opened(data, most_pages), [], 0
    _check_packed_content(data)
    for number in range(len(document)):
        page = _page(document, number)
        words = _text_of(page)
        if (total := total + len(words)) > MOST_CHARACTERS:
            raise Refused(f"has more than {MOST_CHARACTERS:,} characters of text. Split it")
        pages.append((words, _is_scan(page, "".join(words.split()))))
        page.close()
    return pages


def _check_packed_content(data: bytes) -> None:
    """PDFium reads a page up to the damage in it, and does not say so. zlib raises."""
    if b"/Encrypt" in data:  # A file that opens without a password may still be encrypted.
        return
    for stream in _PACKED_CONTENT.finditer(data):
        if (packed := stream[1]).strip():
            zlib.decompressobj().decompress(packed)


def _text_of(page: Any) -> str:
    """Cells are moved to their columns. With one space between them, an empty cell would not show."""
    lines, rows = _in_rows(_lines_on(page)), []
    margin = min((cell.column for cells in lines for cell in cells), default=0)
    has_table = any(len(cells) > 1 for cells in lines)
    for cells in lines:
        row, is_prose = "", len(cells) == 1 and (not has_table or len(cells[0].text) > LONGEST_CELL)
        for cell in cells:
            row = (row and f"{row}  ").ljust(0 if is_prose else cell.column - margin) + cell.text
        rows.append(row.replace("\x02", "-").replace("\0", "\ufffd"))
    # A character beyond the first 65,536 may come as two halves.
    return "\n".join(rows).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _in_rows(lines: list[list[Cell]]) -> list[list[Cell]]:
    """Lines that are level make one row, since a form's values or a table's columns may be drawn one after another.

    Columns of prose keep the order in which they were drawn.
    """
    rows: list[list[Cell]] = []
    moved = []
    for line in sorted(lines, key=lambda line: -line[0].level):
        if rows and rows[-1][0].level - line[0].level < min(rows[-1][0].size, line[0].size) / 2:
            rows[-1] += line
            moved.append(max(len(cell.text) for cell in line))
        else:
            rows.append(list(line))
    if not moved or statistics.median(moved) > LONGEST_CELL:
        return lines
    return [sorted(row, key=lambda cell: cell.column) for row in rows]


def _lines_on(page: Any) -> list[list[Cell]]:
    """The lines in the order in which they were drawn, cut into cells at wide gaps."""
    letters, bounds = page.get_textpage(), page.get_bbox()
    characters = "".join(chr(pdfium.FPDFText_GetUnicode(letters.raw, at)) for at in range(letters.count_chars()))
    # The code 2 stands for a hyphen and the line break after it.
    words = [word.span() for word in re.finditer(r"[^\s\x02]*\x02|[^\s\x02]+", characters)]
    turns = [round(pdfium.FPDFText_GetCharAngle(letters.raw, start) / (math.pi / 2)) % 4 for start, _ in words]
    usual_turn = statistics.mode(turns or [0])

    def upright(box: tuple[float, ...]) -> tuple[float, ...]:
        left, bottom, right, top = box
        for _ in range(usual_turn):
            left, bottom, right, top = -top, left, -bottom, right
        return left, bottom, right, top

    page_left, page_bottom, page_right, page_top = upright(bounds)
    lines: list[list[Cell]] = []
    last_level = reach = math.inf  # A word that begins beyond `reach` is too far from the last to continue its cell.
    for (start, end), turn in zip(words, turns, strict=True):
        first, last = (upright(letters.get_charbox(at, loose=True)) for at in (start, end - 1))
        pieces = [(characters[start:end], first, last[2])]
        if turn == usual_turn and first[1] - last[3] > 0:  # PDFium takes a column of digits for one word.
            boxes = {at: upright(letters.get_charbox(at, loose=True)) for at in range(start, end)}
            pieces = [(characters[at], box, box[2]) for at, box in boxes.items()]
        for text, (left, bottom, _, top), right in pieces:
            if right < page_left or left > page_right or top < page_bottom or bottom > page_top:
                continue  # No viewer shows it.
            column = int((left - page_left) / (page_right - page_left) * COLUMNS)
            cell = Cell(text, column, (top + bottom) / 2, top - bottom)
            if not lines or (turn == usual_turn and abs(cell.level - last_level) > cell.size * 0.6):
                lines.append([cell])
            elif left > reach:
                lines[-1].append(cell)
            else:
                lines[-1][-1].text += f" {text}"
            last_level, reach = cell.level, right + cell.size
    return lines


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
    document, part = _opened(data), pypdfium2.PdfDocument.new()
    for number in pages:
        _page(document, number).close()
    part.import_pages(document, pages)
    part.save(file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def tables(data: bytes, most_pages: int) -> list[list[dict[str, Any]]]:
    import pdfplumber

    with _opened(data, most_pages) as document:  # PDFium looks at a page many times sooner.
        unruled = {number for number, page in enumerate(document) if _points_drawn(page) <= RECTANGLE}
    with pdfplumber.open(io.BytesIO(data)) as document:
        return [[] if number in unruled else _tables_on(page) for number, page in enumerate(document.pages)]


def _points_drawn(page: Any) -> int:
    paths = page.get_objects([pdfium.FPDF_PAGEOBJ_PATH], max_depth=sys.maxsize)
    count: int = sum(map(pdfium.FPDFPath_CountSegments, paths))
    page.close()
    return count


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
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise Refused("is encrypted. Save a copy without its password") from None
        raise
    if len(document) > most_pages:
        raise Refused(f"has {len(document):,} pages, and the limit is {most_pages:,}. Split it")
    document.init_forms()
    return document


def _page(document: Any, number: int) -> Any:
    """The page with what was typed into its form fields and notes, which PDFium otherwise keeps apart from its text."""
    page = document[number]
    if pdfium.FPDFPage_GetAnnotCount(page) and pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY) == 1:
        page.close()
        return document[number]
    return page


def _is_scan(page: Any, characters: str) -> bool:
    """Whether what the page says is in a picture, or in a font that does not tell its letters."""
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
