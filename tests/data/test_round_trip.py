"""A clean table that pandas wrote comes back with every row, and with distinct cells still distinct."""

import io
import random
import sqlite3
from contextlib import closing, suppress

import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

from codeagent.core.errors import InputError
from codeagent.data.options import AmbiguousFile
from tests.support.reading import table_in, tables_in

TEXTS = [
    ["Total", "Shell", "Printed mug", "Average", "Grand Total", "Source code", "Mean", "Notes", "North Total"],
    ["3.1", "3.10", "3.9", "3.2", "3.20"],
    ["192.168.100.101", "10.120.200.150", "192.168.100.102"],
    ["20-11-45", "30-09-12", "16-04-77"],
    ["007", "7", "07", "70"],
    ["1,2", "1,20", "2,3", "3"],
    ["NA", "N/A", "null", "None", "nan", "Null", "x"],
    ['5" nail', '"Big box', "a,b", "a;b", "a|b", "two\nlines", "Zoë", "(none)"],
    ["<0.5", "<0.1", "1.2", "3", "pending"],
]


def clean_table(chance):
    rows = chance.choice([1, 2, 3, 4, 6, 12, 70])

    def column(is_first):
        cells = chance.choice(
            [
                *([chance.choice(words) for _ in range(rows)] for words in chance.sample(TEXTS, 4)),
                [chance.randrange(chance.choice([10**4, 10**9])) for _ in range(rows)],
                [0] * rows,
                [chance.randrange(4) for _ in range(rows)],
                [f"{chance.randint(1930, 2060)}-{chance.randint(1, 12):02}-28" for _ in range(rows)],
                [round(chance.uniform(-50, 50), chance.choice([1, 2, 3, 6])) for _ in range(rows)],
            ]
        )
        return [None if not is_first and chance.random() < 0.15 else cell for cell in cells]

    names = chance.sample(["name", "code", "total", "n", "price", "kg", "remark"], chance.randint(1, 6))
    return pd.DataFrame({name: column(name == names[0]) for name in names})


def to_sqlite(frame, path):
    with closing(sqlite3.connect(path)) as database:
        frame.to_sql("t", database, index=False, if_exists="replace")


def to_zstd(frame, path):
    with pa.output_stream(path, compression="zstd") as stream:
        stream.write(frame.to_csv(index=False).encode())


def to_csv(frame, path, **options):
    frame.to_csv(path, index=False, **options)


WRITERS = {
    "a.csv": to_csv,
    "indexed.csv": lambda frame, path: frame.to_csv(path),
    "text.xls": to_csv,
    "semicolons.csv": lambda frame, path: to_csv(frame, path, sep=";"),
    "a.tsv": lambda frame, path: to_csv(frame, path, sep="\t", encoding="utf-16"),
    **dict.fromkeys(["a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.csv.zip"], to_csv),
    "a.csv.zst": to_zstd,
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
    "filtered.json": lambda frame, path: frame.set_axis(frame.index * 2 + 1).to_json(path),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "a.ods": lambda frame, path: frame.to_excel(path, engine="odf", index=False),
    "a.parquet": pd.DataFrame.to_parquet,
    "a.feather": pd.DataFrame.to_feather,
    "a.db": to_sqlite,
    "a.dta": lambda frame, path: frame.dropna(axis=1, how="all").to_stata(path, write_index=False, version=118),
    "a.sav": pyreadstat.write_sav,
    "a.xpt": pyreadstat.write_xport,
}


def assert_whole(frame, path):
    try:
        found = table_in(path).frame
    except AmbiguousFile:
        found = table_in(path, decimal=".").frame
    assert len(found) == len(frame)
    for name, cells in frame.dropna(axis=1, how="all").items():
        assert found[name][cells.notna()].nunique(dropna=False) == cells.nunique(), name


@pytest.mark.parametrize("name", WRITERS)
def test_a_clean_table_comes_back_whole(tmp_path, name):
    chance = random.Random(name)
    for _ in range(8 if name.endswith((".xlsx", ".ods")) else 150 if name == "a.csv" else 20):
        frame = clean_table(chance)
        WRITERS[name](frame, tmp_path / name)
        assert_whole(frame, tmp_path / name)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.zip", "a.csv.zst", "a.xlsx", "a.parquet", "a.feather", "a.db"])
def test_a_damaged_file_raises_only_input_errors(tmp_path, name):
    chance, path = random.Random(name), tmp_path / name
    WRITERS[name](pd.read_csv(io.StringIO("k,v\nx,1\ny,2\n")), path)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError):
        tables_in(path)
    for at in chance.sample(range(len(data)), 6):
        path.write_bytes(data[:at] + b"\xff" + data[at + 1 :])
        with suppress(InputError):
            tables_in(path)
