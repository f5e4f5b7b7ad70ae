import matplotlib as mpl
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from codeagent.core.errors import InputError
from codeagent.data.pdf import pdf_pages
from tests.support.reading import tables_in

NAMES = ["shop", "sales"]


def write_pdf(path, pages):
    with mpl.rc_context({"pdf.fonttype": 42}), PdfPages(path) as document:
        for title, rows in pages:
            axes = Figure().add_subplot(title=title)
            axes.axis("off")
            if rows:
                axes.table(rows, loc="center").scale(1, 2)
            document.savefig(axes.figure)
    return path


def test_tables_run_on_over_pages_until_a_new_title(tmp_path):
    pages = [
        ("2024 (USD thousands)", [NAMES, ["Rome", "1.5"]]),
        ("", [NAMES, ["Oslo", "2.5"]]),
        ("", [["Bern", "3.5"]]),
        ("2025", [NAMES, ["Rome", "7.5"]]),
    ]
    first, second = tables_in(write_pdf(tmp_path / "a.pdf", pages))
    assert first.frame.to_dict("list") == {"shop": ["Rome", "Oslo", "Bern"], "sales": [1.5, 2.5, 3.5]}
    assert first.context == ["Above the table: 2024 (USD thousands)"]
    assert (second.options.sheet, second.frame.sales.tolist()) == ("page 4 table 1", [7.5])


def test_a_document_without_tables_still_has_its_text(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", [("Terms", []), ("Prices", [])])
    assert pdf_pages(path) == pdf_pages(path.read_bytes()) == ["Terms", "Prices"]
    with pytest.raises(InputError, match="no table"):
        tables_in(path)


def test_a_grid_that_is_one_path_is_found_after_pages_of_prose(tmp_path):
    nan = float("nan")
    with mpl.rc_context({"pdf.fonttype": 42}), PdfPages(tmp_path / "a.pdf") as document:
        document.savefig(Figure().text(0.1, 0.5, "Terms").figure)
        axes = Figure(frameon=False).add_subplot(xlim=(-1, 3), ylim=(-1, 3))
        axes.axis("off")
        axes.plot([0, 2, 2, 0, 0, nan, 1, 1, nan, 0, 2], [0, 0, 2, 2, 0, nan, 0, 2, nan, 1, 1])
        for at, cell in enumerate([*NAMES, "Rome", "1.5"]):
            axes.text(at % 2 + 0.2, 1.5 - at // 2, cell)
        document.savefig(axes.figure)
    [table] = tables_in(tmp_path / "a.pdf")
    assert (table.options.sheet, table.frame.to_numpy().tolist()) == ("page 2 table 1", [["Rome", 1.5]])
