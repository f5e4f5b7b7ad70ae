"""Files to tables."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from codeagent.core.extras import needs_extra
from codeagent.data.options import ReadOptions


def read_table(path: str | Path, **options: Any) -> Any:
    with needs_extra("data", "Reading a table"):
        import pandas as pd
    chosen, suffix = ReadOptions(**options), Path(path).suffix.lower()
    if suffix == ".parquet":
        return pd.read_parquet(path)
    if suffix == ".xlsx":
        return pd.read_excel(path, sheet_name=chosen.sheet or 0, engine="calamine")
    if suffix in (".json", ".jsonl"):
        return pd.read_json(path, lines=suffix == ".jsonl")
    separator = chosen.separator or ("\t" if suffix == ".tsv" else ",")
    return pd.read_csv(path, sep=separator, encoding=chosen.encoding, float_precision="round_trip")
