"""PDFs written by hand, and a stand-in model that reads invoices from what each request holds."""

import base64
import io
import json
import re
import zlib

import PIL.Image
from pydantic import BaseModel

from codeagent import Cited, ErrorCode, ModelError
from codeagent.testing import ScriptedModel

SCAN = "q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"


def drawn(lines):
    """A line is a string, or a dict of strings by their distance from the left."""
    cells = [
        (left, 760 - 12 * row, text)
        for row, line in enumerate(lines)
        for left, text in (line if isinstance(line, dict) else {40: line}).items()
    ]
    return "\n".join(f"BT /F 9 Tf {left} {top} Td <{text.encode('cp1252').hex()}> Tj ET" for left, top, text in cells)


def pdf(*pages, trailer="", page_keys=""):
    """A page is a list of lines, or its content as operators, or that already deflated."""
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>"
    kids = " ".join(f"{3 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [b"<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] >>".encode()]
    for page in pages:
        data = (
            page
            if isinstance(page, bytes)
            else zlib.compress((page if isinstance(page, str) else drawn(page)).encode())
        )
        keys = f"/Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << /F {font} >> >> {page_keys}"
        objects.append(f"<< /Type /Page {keys} /Contents {len(objects) + 2} 0 R >>".encode())
        objects.append(b"<< /Length %d /Filter /FlateDecode >>\nstream\n%s\nendstream" % (len(data), data))
    file, table = b"%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return file + (table + end).encode()


def picture(part):
    return PIL.Image.open(io.BytesIO(base64.b64decode(part.base64)))


class Line(BaseModel):
    sku: str
    quantity: int
    price: float


class Invoice(BaseModel):
    number: str
    lines: list[Cited[Line]]
    total: float


def invoice(pages, per_page=5):
    """Its pages, and its lines with the page on which each begins.

    A line takes two rows. Every third page ends between them, and runs of identical lines go on from page to page.
    """
    rows, expected = [[] for _ in range(pages)], []
    for at in range(pages * per_page):
        page, kind = at // per_page, at if at % 40 < 25 else at // 40
        line = Line(sku=f"A-{kind:04}", quantity=kind % 7 + 1, price=kind + 0.25)
        is_split = at % per_page == per_page - 1 and page % 3 == 0 and page < pages - 1
        rows[page].append(f"Item {line.sku}: a box of galvanised bolts, as in the catalogue")
        rows[page + is_split].append(f"{line.quantity} at {line.price}")
        expected.append((line, page + 1))
    rows[-1].append("Total 99.5")
    return [["Invoice INV-7", *own, f"Sheet {at + 1} of {pages}"] for at, own in enumerate(rows)], expected


def read_invoice(text):
    """What someone who has seen only this text would say, fragments at its ends included."""
    found, lines, page = {}, [], 1
    for row in text.splitlines():
        if match := re.search(r"\[Page (\d+)\]$", row):
            page = int(match[1])
        elif match := re.match(r"Invoice (\S+)", row):
            found["number"] = match[1]
        elif match := re.match(r"Total (\S+)", row):
            found["total"] = float(match[1])
        elif match := re.match(r"Item (\S+):", row):
            lines.append({"value": {"sku": match[1]}, "page": page, "quote": match[0]})
        elif match := re.match(r"(\d+) at (\S+)$", row):
            lines = lines or [{"value": {}, "page": page, "quote": row}]
            lines[-1]["value"] |= {"quantity": int(match[1]), "price": float(match[2])}
    return found | {"lines": lines}


def reader(window, read=read_invoice, *, tells_window=True):
    """Like a server, it refuses a request that with its reply is longer than `window`, at 3.5 characters a token."""

    def reply(request):
        answer = read("\n".join(each.text for each in request.messages if each.role == "user"))
        answer = json.dumps({"answer": answer}) if request.output else answer
        if sum(len(each.text) for each in request.messages) + len(answer) > 3.5 * window:
            return ModelError("Too long.", code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED)
        return answer

    model = ScriptedModel(reply)
    model.context_window = window if tells_window else None
    return model
