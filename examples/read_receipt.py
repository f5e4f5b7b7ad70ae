"""Read a photo of a receipt into typed values. Set CODEAGENT_MODEL to a vision model.

Usage: python read_receipt.py [PHOTO]
"""

import sys
from decimal import Decimal
from pathlib import Path

from PIL import Image, ImageDraw
from pydantic import BaseModel

from codeagent import AgentError, ImageAndText, ParsedImageAgent


class Item(BaseModel):
    name: str
    price: Decimal


class Receipt(BaseModel):
    shop: str
    items: list[Item]
    total: Decimal


def sample_receipt() -> Image.Image:
    paper = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(paper).text((24, 24), "Corner Cafe\n\nTea  2.50\nScone  3.20\n\nTOTAL  5.70", "black", font_size=26)
    return paper


photo = Path(sys.argv[1]) if len(sys.argv) > 1 else sample_receipt()
try:
    receipt = ParsedImageAgent(Receipt).answer(ImageAndText("Read this receipt.", photo)).obj
except AgentError as error:  # NoAnswer, for one, if the photo is too blurry to read.
    sys.exit(error.message)

print(receipt.shop)
for item in receipt.items:
    print(f"  {item.name}: {item.price}")
print(f"Total: {receipt.total}")
