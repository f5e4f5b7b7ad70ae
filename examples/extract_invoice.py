"""Turn the text of an invoice into a checked object.

python examples/extract_invoice.py openai:NAME [invoice.txt]
"""

import sys
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, model_validator

from codeagent import AgentError, ParsedAgent

SAMPLE = """Birch Supply AS. Invoice A-0017, issued 9 January 2025.
2 x toner at 31.50
5 x copy paper at 4.20
Total before tax: 84.00"""


class Line(BaseModel):
    item: str
    quantity: int = Field(ge=1)
    unit_price: Decimal


class Invoice(BaseModel):
    number: str
    vendor: str
    issued: date
    lines: list[Line]
    total: Decimal = Field(description="Before tax, as printed")

    @model_validator(mode="after")
    def lines_add_up(self) -> Self:
        added = sum(line.quantity * line.unit_price for line in self.lines)
        if added != self.total:
            raise ValueError(f"the lines add up to {added} and not {self.total}; read them again")
        return self


def main(model: str | None = None, path: str | None = None) -> None:
    text = Path(path).read_text(encoding="utf-8") if path else SAMPLE
    try:
        response = ParsedAgent(Invoice, model=model, prompt="Extract the invoice.").answer(text)
    except AgentError as error:
        sys.exit(str(error))
    print(response.obj.model_dump_json(indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
