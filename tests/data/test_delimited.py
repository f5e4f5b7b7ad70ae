import csv
import io
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from codeagent.core.errors import InputError
from codeagent.data import ReadWarning, delimited, read_table
from codeagent.data.options import AmbiguousFile
from tests.support.cases import CASES, needs_cases
from tests.support.reading import table_in

pytestmark = pytest.mark.filterwarnings("error")

BODY = '007,"Müller, Anna",2025-01-31,1234.5\n012,NA,2025-02-03,-20.25\n113,Cy,2025-03-04,\n'
CLEAN = "id,name,day,amount\n" + BODY
EXPECTED = pd.DataFrame(
    {
        "id": ["007", "012", "113"],
        "name": ["Müller, Anna", "NA", "Cy"],
        "day": pd.to_datetime(["2025-01-31", "2025-02-03", "2025-03-04"]),
        "amount": [1234.5, -20.25, None],
    }
)


@pytest.fixture(autouse=True, params=["as a short file", "as a long file"])
def _either_parser(request, monkeypatch):
    if request.param == "as a long file":
        monkeypatch.setattr(delimited, "_SHORT_TEXT", 0)


def separated(separator):
    return CLEAN.replace(",", separator).replace(f"Müller{separator}", "Müller,")


def values(frame, name):
    return [None if pd.isna(cell) else cell for cell in frame[name]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n012", "\n\n,,,\n  \n012"),
        CLEAN.replace("04,\n", "04,N/A\n\n\n"),
        CLEAN.replace("ü", "u\u0308").replace(", A", ",\u00a0A"),
        CLEAN.replace("name,", " name ,").replace("Cy", " Cy\u00a0"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        *map(separated, [";", "\t", "|", ", "]),
        "sep=;\n" + separated(";"),
        separated(";").replace("1234.5", "1.234,5").replace("20.25", "20,25"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(save, text):
    assert_frame_equal(read_table(save(text)), EXPECTED)


@pytest.mark.parametrize(
    ("text", "left_out"),
    [
        (CLEAN.replace("04,\n", "04"), "row 4, end early"),
        ("Sales report\n" + CLEAN, "Sales report"),
        ("Sales, first quarter\nExported,2025-04-01\n\n" + CLEAN, "Sales"),
        ("Customer,,Order,\n" + CLEAN, "Customer"),
        ("Customer,Customer,Order,Order\n" + CLEAN, "Customer"),
        ("id,name,day,amount\n,,,EUR\n" + BODY, "EUR"),
        ("id,name,day,amount\n,,,USD thousands\n" + BODY, "USD thousands"),
        ("id,name,day,amount\n,,,(bar)\n" + BODY, "bar"),
        ("id,name,day,amount\n[code],[text],[date],[kg]\n" + BODY, "kg"),
        (CLEAN + "Total sales,All,,1214.25\n", "Total sales"),
        ("id,name,day,amount\n,,-,-\n" + BODY, "units"),
        (CLEAN + "Total,,,1214.25\n", "Total"),
        (CLEAN + "\n,Grand total,,1214.25\n\nSource: the ledger, 2025\n", "Grand total"),
        (CLEAN + "Figures are provisional\n", "provisional"),
        (CLEAN + ",,,1214.25\n", "1214.25"),
    ],
)
def test_rows_around_the_table_are_left_out_and_named(save, text, left_out):
    with pytest.warns(ReadWarning) as notes:
        assert_frame_equal(read_table(save(text)), EXPECTED)
    assert any(left_out in str(note.message) for note in notes)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.234,2.500\n",
        ",x,y\nr1,a,b\nr2,c,d\n",
        "a,a,a.1,\n1,2,3,4\n",
        "name,age,town\nAnn,30,Rome\nBob,41,Oslo\nMary Lou,,\n",
        "name,first,second\nAnn,absent,absent\nBob,x,y\n",
        "country,2019,2020\nChad,1,2\nPeru,3,4\n",
        "0,1,2\n5,6,7\n",
        "name,tags\nAnn,a;b;c\nBob,d;e;f\n",
        'note,n\n"two\nlines",1\n5" pipe,2\n',
        "only\nx\ny;z\nw\n",
        "a,b,c\n1,,\n2,,\n3,,x\n",
        "name,year,\nAnn,2024,x\nBob,2023,y\n",
        "name,n,\nAnn,NA,x\nBob,2,y\nCy,3,z\n".replace("NA", "N/A"),
        "name,n,\nAnn,1,\nBob,2,\nCy,3,x\nDi,4,y\n",
        "name,town,\nAnn,Rome,\nBob,Oslo,x\nCy,Bern,y\n",
        "version,n\n1.2.10,1\n1.3.11,2\n",
        "hex,flag\n0x1F,True\n0x20,false\n",
    ],
)
def test_a_well_formed_file_reads_as_in_pandas(save, text):
    assert_frame_equal(read_table(save(text)), pd.read_csv(io.StringIO(text)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "12"], [1234.5, 12]),
        (["1,234,567", "1,000"], [1234567, 1000]),
        (["12,34,567.5", "1"], [1234567.5, 1]),
        (["1 234,5", "1\u202f000"], [1234.5, 1000]),
        (["1'234.50", "2"], [1234.5, 2]),
        (["(5.5)", "6-", "−7", "８"], [-5.5, -6, -7, 8]),
        (["１２．５", "1"], [12.5, 1]),
        (["$1,200.50", "-$3.00"], [1200.5, -3]),
        ([" $1.50 ", " $-   ", " $(3.00)", "-"], [1.5, 0, -3, None]),
        (["$1.5", "€2.5"], ["$1.5", "€2.5"]),
        (["1", "NA", "null", "#DIV/0!", "-"], [1, None, None, None, None]),
        (["1", "-"], [1, None]),
        (["NA", "None", "N/A"], ["NA", "None", None]),
        (["12E3", "40E1", "77"], ["12E3", "40E1", "77"]),
        (["1.2E+04", "4E-1"], [12000.0, 0.4]),
        (["9007199254740993", ""], [9007199254740993, None]),
        (["9007199254740993", "NaN"], [9007199254740993, None]),
        (["123456789012345678901", "1"], ["123456789012345678901", "1"]),
        (["+4915112345678", "+4915187654321"], ["+4915112345678", "+4915187654321"]),
        (["10"] * 100 + ["01"], ["10"] * 100 + ["01"]),
        (["0", "0.5", "1e-05", "inf"], [0, 0.5, 1e-05, float("inf")]),
        (["192.168.100.101", "10.120.200.150"], ["192.168.100.101", "10.120.200.150"]),
        (["912 345 678", "555 123 456"], ["912 345 678", "555 123 456"]),
        (["101,102,103", "201,202,203"], ["101,102,103", "201,202,203"]),
        (["1.234.567", "12.345"], [1234567, 12345]),
        (["12345678901234567", "1.5"], ["12345678901234567", "1.5"]),
        (["+44", "+1"], ["+44", "+1"]),
        (["(212)", "(415)"], ["(212)", "(415)"]),
        (["3.10", "3.1", "3.9"], ["3.10", "3.1", "3.9"]),
        (["3.10", "3.1", "3.05"], [3.1, 3.1, 3.05]),
        (["20-11-45", "30-09-12"], ["20-11-45", "30-09-12"]),
        (["10.11.12", "10.11.13"], ["10.11.12", "10.11.13"]),
        (["14-Mar-65", "30-Jan-80"], ["14-Mar-65", "30-Jan-80"]),
        (["a", "N/A", "null"], ["a", "N/A", "null"]),
        (["a", "N/A", ""], ["a", "N/A", None]),
        (["TRUE", "", "false"], [True, None, False]),
    ],
)
def test_values(save, cells, expected):
    assert values(table_in(save("k;v\n" + "".join(f"x;{cell}\n" for cell in cells))).frame, "v") == expected


@pytest.mark.parametrize(
    "spelling",
    [
        "%d.%m.%y",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%d %b %Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_date_spellings(save, spelling):
    text = "k;day\n" + "".join(f"x;{day:{spelling}}\n" for day in EXPECTED.day)
    order = "dmy" if spelling == "%d.%m.%y" else None
    assert table_in(save(text), date_order=order).frame.day.tolist() == EXPECTED.day.tolist()


def test_a_shared_offset_is_kept_and_mixed_ones_become_utc(save):
    frame = read_table(
        save("a,b\n2025-01-01T09:00+02:00,2025-01-01T09:00+02:00\n2025-01-02T09:00+02:00,2025-01-02T09:00Z\n")
    )
    assert (frame.a.dt.hour.tolist(), frame.b.dt.hour.tolist()) == ([9, 9], [7, 9])


@pytest.mark.parametrize(
    ("text", "named", "options", "first"),
    [
        ("v,k\n03/04/2025,x\n", "'v'.*'03/04/2025'.*--date-order dmy", {"date_order": "dmy"}, pd.Timestamp(2025, 4, 3)),
        ("v,k\n25/01/15,x\n", "--date-order ymd", {"date_order": "ymd"}, pd.Timestamp(2025, 1, 15)),
        ("v;k\n1.234;x\n5;y\n", "'v'.*'1.234'.*--decimal ','", {"decimal": ","}, 1234),
        ("v\tk\n1,234\tx\n", "'v'.*'1,234'.*--decimal '.'", {"decimal": "."}, 1234),
        ("v,k\né,x\n".encode("cp1252"), "line 2.*--encoding", {"encoding": "cp1252"}, "é"),
        ("v,k\ne,x\n".encode("utf-16-le"), "--encoding", {"encoding": "utf-16-le"}, "e"),
        ("5,Ann\n7,Bob\n", "Row 1.*--header-row 0", {"header_row": 0}, 5),
        ("5,,Ann\n7,,Bob\n8,101,Cy\n", "Row 1.*--header-row 0", {"header_row": 0}, 5),
        ("5,,Ann\n7,101,Bob\n8,,Cy\n9,,Di\n", "Row 1.*--header-row 0", {"header_row": 0}, 5),
        ("v,k,n\n1,x,5\n2,y,6\n\na,b,c,d\nx,1,2,3\n", "more than one table", {"header_row": 1}, 1),
        ("By,Ann\nFor,Bob\n\nv,k\n1,x\n2,y\n", "--header-row 4", {"header_row": 4}, 1),
        ('v,k\n1.250,"1,2"\n2.375,"3,4"\n', "'1.250'.*--decimal", {"decimal": "."}, 1.25),
        ('v,k\n1.250,"0,1"\n2.375,"101,204"\n', "'1.250'.*--decimal", {"decimal": "."}, 1.25),
        ("v\tk\n1.250\t0,2\n2.375\t1,3\n", "'1.250'.*--decimal", {"decimal": "."}, 1.25),
        ("v;chapter\n1,250;3.1\n2,375;3.2\n", "'1,250'.*--decimal", {"decimal": ","}, 1.25),
        ("v,k\né,x\n".encode("utf-32"), "UTF-32.*--encoding", {"encoding": "utf-32"}, "é"),
        ("v;k\n1.250;1,2\n2.375;10,12\n", "'1.250'.*--decimal", {"decimal": "."}, 1.25),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(save, text, named, options, first):
    with pytest.raises(InputError, match=named) as refusal:
        read_table(save(text))
    assert isinstance(refusal.value, AmbiguousFile) == bool(options.keys() & {"decimal", "date_order"})
    assert table_in(save(text), **options).frame.iloc[0, 0] == first


def test_a_point_before_an_exponent_is_no_thousands_mark(save):
    assert read_table(save("a;b;c\n1.200E+03;0,5;1,5E+02\n")).iloc[0].tolist() == [1200, 0.5, 150]


def test_one_column_settles_another(save):
    frame = read_table(save("a;b;c;d\n1.234;0,5;03/04/2025;30/04/2025\n"))
    assert (frame.a[0], frame.c[0]) == (1234, pd.Timestamp(2025, 4, 3))


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "empty"),
        (" \n,,\n", {}, "empty"),
        ("a,b\n1,x\n2,Smith, Bob\n3,y\n", {}, "Row 3.*3 fields"),
        ("a,b\n1,x,p\n2,y,q\n", {}, "Row 2.*3 fields"),
        ('a,b\n1,"x\n2,y\n3,z\n', {}, "Row 2.*quote"),
        ('a,b\n1,x\n2,"y\n', {}, "Row 3.*quote"),
        ('a,b\n"Big box,3\nnail 5",4\nrope,5\n', {}, "Row 2.*quote"),
        ("a,b\n01/31/2025,x\n", {"date_order": "dmy"}, "not in the order dmy"),
        ("a,b\n1,2\n".encode("utf-16")[:-1], {}, "utf-16.*damaged"),
        ("a,b\n1,2\n", {"header_row": 9}, "Row 9"),
        ("a,b\n1,2\n", {"encoding": "klingon"}, "klingon"),
        ("a,b\n1,2\n", {"separator": "::"}, "separator"),
        pytest.param("a,b\n" + "1,2\n" * 5000 + "," * 5000, {}, "5,001 fields", id="one very wide row"),
    ],
)
def test_refusals_name_their_cause(save, text, options, cause):
    with pytest.raises(InputError, match=cause):
        read_table(save(text), **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.csv.*No such file"):
        read_table(tmp_path / "gone.csv")


@pytest.mark.parametrize(
    ("text", "note", "rows"),
    [
        ("firm,sales\nShell,5\nBP,4\nTotal,3\n", "Kept the row 'Total, 3'", 3),
        ("k,v\na,1\nb,2\nSubtotal,5\nc,4\n", "'Subtotal, 5'", 4),
        ("k,v\na,about 3\nb,4\nc,5\n", "'about 3' is not a number", 3),
        ("k,v\na,3 kg\nb,4 kg\n", "unit", 2),
        ("k,v\na,2025-02-30\nb,2025-02-01\n", "real dates", 2),
        ("firm,sales,fines\nNorda,380,0\nPetra,240,0\nTotal,260,0\n", "Kept the row 'Total", 3),
        ("firm,rank,sales\nNorda,1,9\nPetra,2,7\nTotal,3,5\n", "Kept the row 'Total", 3),
        ("id,firm\n7,\n8,Total\n", "Kept the row '8, Total", 2),
        ("firm,sales\nNorda,5\nTotal,5\n", "Kept the row 'Total", 2),
        ("firm,land,n\nNorda,UK,1\nPetra,US,2\nTotal,France,3\n", "Kept the row 'Total", 3),
        ("firm,n\nNorda,100000\nPetra,160100\nTotal,260000\n", "Kept the row 'Total", 3),
        ("firm,n\nNorda,100\nPetra,160\nTotal,260\nOlio,5\n", "Kept the row 'Total", 4),
        ("film,n\nUp,2\nJaws,3\nTotal Recall,5\n", "Kept the row 'Total Recall", 3),
        ("shop,n\n1,5\n2,6\nTotal Wine,30\n", "Kept the row 'Total Wine", 3),
        ("item,n\nSoap,1\nComb,1\n,2\n", "Kept the row '2'", 3),
        ("item,n\nMug,1\nCup,2\n\nPlate,\n", "may be a footnote", 3),
        ("name score\nAnn 1\nBob 2\n", "--separator ' '", 2),
        ('a\tb\tc\n"x\t1\tp\ny\t3\t4"\nz\t5\tq\n', "quotes", 3),
        ('a|b\n"Big box|x\nnail 5"|y\nrope|z\n', "quotes", 3),
        ("rating,n\nGood,10\nPoor,20\nAverage,15\n", "Kept the row 'Average", 3),
        ("item,n\nMug,1\nTowel,2\nPrinted on both sides,\n", "may be a footnote", 3),
        ("When,What\nn,m\n1,2\n3,4\n", "Kept row 2.*--header-row 2", 3),
        ("Staff\n\nname\nAnn\nBob\n", "Kept row 3.*--header-row 3", 3),
        ("Title\n\nk,v\na,1\nb,2\n\nAll reports,9\n", "sets them apart", 3),
        ("k,v,,x\na,1,,5\nb,2,,6\n", "side by side", 2),
        ("k,v\na,1\nb,-\n", "'-', which were read as missing", 2),
        ("k,v\na,14-Mar-75\nb,30-Jan-20\n", "1975 to 2020", 2),
        ('k,v\na,"1,2"\nb,"3,4"\n', "list", 2),
        ('title\tn\n"Big box\t3\nnail 5"\t4\nrope\t5\n', "quotes", 3),
        ('title\tn\n"Big" box\t3\nrope\t5\n', "quotes", 2),
        ("tags\na;b\nc;d\n", "one column", 2),
        ("v\n1,5\n2,5\n", "--decimal ','", 2),
        ("k,date\na,45306\n", "serial date", 1),
    ],
)
def test_what_is_doubtful_is_kept_as_written_and_named(save, text, note, rows):
    table = table_in(save(text))
    assert re.search(note, "\n".join(table.notes))
    assert len(table.frame) == rows


@pytest.mark.parametrize("header_row", [None, 1])
@pytest.mark.parametrize(
    "text",
    [
        "item,n,price,remark\nMug,3,4.5,boxed\nTowel,4,3.0,blue\nPrinted mug,5,6.5,\n",
        "item,n,price,remark\nMug,3,4.5,boxed\nTowel,4,3.0,blue\nNote: book,5,6.5,\n",
        "sample,lead,zinc\nS1,<0.5,<0.1\nS2,1.2,3\nS3,1.5,4\nS4,2.2,5\n",
        "sample,,zinc\nS1,pending,absent\nS2,1.2,3\nS3,1.5,4\nS4,2.2,5\n",
        "sample,x,x\nS1,pending,absent\nS2,1.2,3\nS3,1.5,4\nS4,2.2,5\n",
        "name,,town\nAnn,x,Rome\nBob,y,Oslo\n",
        "name,,,town,\nAnn,x,p,Rome,u\nBob,y,q,Oslo,v\n",
        "name,\nAnn,x\nBob,y\n",
        "name,,\nAnn,red,x\nBob,blue,y\nCy,red,z\n",
        ",,score\nAnn,Lee,absent\nBob,Ray,1\nCy,Orr,2\n",
        "name,q1,q2,q2,q3\nAnn,no,no,yes,yes\nBob,1,2,3,4\nCy,1,2,3,4\n",
        "site,lead,zinc\n,ND,ND\nS2,1,2\nS3,3,4\n",
        "site,lead,zinc\n(none),(lost),(blank)\nS2,1,2\nS3,3,4\n",
        "item,n\nMug,1\nCup,2\n# 2 pencil,\n",
        "room,guest\n1,Ann\n2,Bob\nAnnex 3,\n",
        "name,,,age\nAnn,Lee,x,unknown\nBob,Ray,y,4\nCy,Orr,z,5\n",
        "id,x,x,x\nS1,low,high,trace\nS2,1,2,3\nS3,1,2,3\n",
        "name,lead\n,pending\nS2,1.2\nS3,1.4\n",
        'name\nAnn\n""\nBob\n""\n',
        "a,,\n1,2,3\n4,5,6\n",
        'id,address\n1,"Main St\nRome, Italy"\n2,x\n',
        "full name\nAnn Lee\nBob Ray\n",
        "street address\n12 High\n7 Low\n",
    ],
)
def test_no_row_of_data_is_taken_for_a_header_or_a_footnote(save, text, header_row):
    assert_frame_equal(table_in(save(text), header_row=header_row).frame, pd.read_csv(io.StringIO(text)))


@pytest.mark.parametrize("above", ["Account,12345\n", "Account,12345,,,\n", "Holder,Ann\nOpened,2020-01-05\n\n"])
def test_details_above_repeated_names_are_not_joined_to_them(save, above):
    table = table_in(save(above + "Date,Amount,Unit,Balance,Unit\n2024-01-02,5,EUR,10,EUR\n2024-01-03,6,EUR,16,EUR\n"))
    assert list(table.frame) == ["Date", "Amount", "Unit", "Balance", "Unit.1"]
    assert table.context[0] == ", ".join(above.split(",")[:2]).splitlines()[0]


@pytest.mark.parametrize("header_row", [None, 4])
def test_what_stands_around_a_table_is_its_context(save, header_row):
    text = "Sales (USD thousands)\n\n,,Net\nshop,kg,sum\n,(t),\nA,1,$2\nB,3,$4\n\n* Provisional\n"
    assert table_in(save(text), header_row=header_row).context == [
        "Sales (USD thousands)",
        "Headings over groups of columns: 'Net' starts at column 'sum'",
        "Units: kg: (t)",
        "* Provisional",
        "Column 'sum' is in $.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "name n price\nAnn 200 3.5\nBob 1 4.5\n",
        "name   n  price\nAnn  200    3.5\nBob    1    4.5\n",
        "# From the till\nname     n    price\n-------  ---  -----\nAnn Lee  200  3.5\nBob      1    4.5\n",
        "name     n      price\nAnn Lee  1,200  3.5\n         1,000  4.5\n",
    ],
)
def test_columns_aligned_by_spaces(save, text):
    table = table_in(save(text, "a.txt"), decimal=".")
    assert (list(table.frame), table.frame.price.tolist()) == (["name", "n", "price"], [3.5, 4.5])
    assert_frame_equal(table_in(save(text, "a.txt"), **table.options.to_dict()).frame, table.frame)


def test_a_table_of_words_in_a_code_fence(save):
    assert table_in(save("```csv\nname,town\nAnn,Rome\nBob,Oslo\n```\n")).frame.town.tolist() == ["Rome", "Oslo"]


def test_chosen_columns_stay_text(save):
    table = table_in(save("a,b\n7,1\n3.10,2\n"), as_text=["a"])
    assert table.frame.to_dict("list") == {"a": ["7", "3.10"], "b": [1, 2]}


def test_repeated_names_take_their_group(save):
    frame = read_table(save("Shop,Q1,,Q2,\n,sales,cost,sales,cost\nA,1,2,3,4\nB,5,6,7,8\n"))
    assert list(frame) == ["Shop", "Q1 sales", "Q1 cost", "Q2 sales", "Q2 cost"]


def test_a_survey_with_choices_under_its_questions(save):
    frame = read_table(save("Id,Wave,Fruit?,,Age\n,,Apple,Pear,Response\n114,1,Apple,,34\n115,1,,Pear,44\n"))
    assert list(frame) == ["Id", "Wave", "Fruit? Apple", "Fruit? Pear", "Age Response"]
    assert frame["Age Response"].tolist() == [34, 44]


@pytest.mark.parametrize("title", ["", "Costs\n"])
@pytest.mark.parametrize("count", [2, 100])
def test_of_two_tables_the_chosen_one_ends_where_the_other_begins(save, title, count):
    path = save("item,sales\n" + "a,1\n" * count + f"\n{title}item,cost\nx,5\ny,6\n")
    second = count + 3 + bool(title)
    with pytest.raises(InputError, match=f"--header-row 1 .*--header-row {second} "):
        read_table(path)
    with pytest.warns(ReadWarning, match="another table"):
        assert read_table(path, header_row=1).sales.tolist() == [1] * count
    assert read_table(path, header_row=second).cost.tolist() == [5, 6]


@pytest.mark.parametrize(
    "rows",
    [
        "N,a,1\nN,b,2\nN Total,,3\nS,c,4\nS Total,,4\nGrand Total,,7\n",
        "N,a,1\nN,b,2\nSubtotal,,3\nS,c,4\nSubtotal,,4\nTotal,,7\n",
        "N,a,1\n,Total for a,1\nN,b,2\n,Total for b,2\nTotal for N,,3\nS,c,4\n",
        "N,a,1\nN,b,2\nSubtotal,,3\nS,c,4\n",
    ],
)
def test_subtotals_that_add_up_are_left_out(save, rows):
    with pytest.warns(ReadWarning, match="Left out"):
        assert read_table(save("region,city,n\n" + rows)).n.tolist() == [1, 2, 4]


@pytest.mark.parametrize("label", ["Subtotal", "Zwischensumme"])
def test_subtotals_are_found_in_a_long_table_too(save, label):
    group = "a,2\n" * 30_000
    with pytest.warns(ReadWarning, match="Left out 3 row"):
        assert read_table(save("shop,n\n" + f"{group}{label},60000\n" * 3 + group)).n.sum() == 240_000


def test_a_name_with_total_in_it_is_data(save):
    assert len(read_table(save("id,item,n\n1,Soap,5\n2,Comb,4\n3,Paste Total,2\n4,Wax,1\n"))) == 4


def test_a_long_table_can_be_changed_in_place(save):
    frame = read_table(save(CLEAN + BODY * 10_000))
    frame.loc[0, ["day", "amount"]] = [pd.Timestamp(2000, 1, 1), 1.0]
    assert_frame_equal(frame.tail(3).reset_index(drop=True), EXPECTED)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from(".,"))
def test_floats_are_exact(tmp_path_factory, floats, mark):
    path = tmp_path_factory.getbasetemp() / "floats.csv"
    path.write_text("k;v\n" + "".join(f"x;{number!r}\n".replace(".", mark) for number in floats))
    assert read_table(path, decimal=mark).v.tolist() == floats


CELLS = [
    "",
    "a",
    "b c",
    "Total",
    "1",
    "007",
    "1,5",
    "1.234",
    "NA",
    "03/04/2025",
    "2025-01-01",
    '"',
    "\n",
    "nan",
    "é",
    "-",
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=7), st.sampled_from(",;"))
def test_any_file_is_refused_or_reads_the_same_with_its_resolved_options(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    try:
        first = table_in(path)
    except InputError:
        return
    assert_frame_equal(table_in(path, **first.options.to_dict()).frame, first.frame)


@needs_cases
def test_real_tables_keep_every_row_and_number_that_pandas_reads():
    paths = sorted((CASES / "dabench" / "da-dev-tables").iterdir())
    assert paths
    for path in paths:
        table = table_in(path)
        ours, theirs = table.frame, pd.read_csv(path, skiprows=table.options.header_row - 1).rename(columns=str.strip)
        assert len(ours) == len(theirs), path.name
        for name in theirs.select_dtypes("number").dropna(axis=1, how="all"):
            assert pd.to_numeric(ours[name]).equals(theirs[name]), (path.name, name)


def test_a_cell_with_a_long_run_of_spaces_is_read(tmp_path):
    cell = f"1{' ' * 120_000}y"
    (file := tmp_path / "a.csv").write_text(f"a,b\n1,{cell}\n2,z\n3,w\n")
    assert read_table(file).b.tolist() == [cell, "z", "w"]
