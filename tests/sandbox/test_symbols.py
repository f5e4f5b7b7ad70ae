"""Conformance: data, paths, functions and objects, into a sandbox and back."""

import asyncio
import functools
import json
import threading
from collections import namedtuple
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum, StrEnum
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from PIL import Image
from pydantic import BaseModel, Field, SecretStr, TypeAdapter, computed_field

from codeagent import CodeAgent
from codeagent.agents.symbol_descriptions import describe_symbol
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.sandbox import expose
from codeagent.sandbox.symbols import host_functions, symbol_kind
from codeagent.tools import RunContext, Tool
from tests.support import tables
from tests.support.code import everything_sent, writes
from tests.support.runtimes import run, value_of


class Size(StrEnum):
    LARGE = "l"


class Colour(Enum):
    RED = 1


@dataclass(frozen=True)
class Item:
    name: str
    size: Size
    colour: Colour


class Order(BaseModel, extra="forbid"):
    order_id: int = Field(alias="orderId")
    items: list[Item]
    due: date
    price: Decimal

    @computed_field
    def count(self) -> int:
        return len(self.items)


ORDER = Order(orderId=7, items=[Item("pen", Size.LARGE, Colour.RED)], due=date(2024, 2, 29), price=Decimal("1.10"))


class Shelf:
    secret = "hidden"

    def get(self, key: str) -> str:
        return key.upper()

    def itself(self):
        return self

    @property
    def dangerous(self):
        raise AssertionError("a property was read")

    def _private(self):
        return self.secret


@settings(max_examples=100)
@given(frame=tables.frames())
def test_frames_return_equal(runtime, frame):
    pd.testing.assert_frame_equal(value_of(runtime, "df", df=frame), frame, check_exact=True)


@settings(max_examples=60)
@given(value=tables.values)
def test_plain_values_return_equal(runtime, value):
    back = value_of(runtime, "value", value=value)
    assert (back, type(back)) == (value, type(value))


@pytest.mark.parametrize(
    "expression",
    [
        "df.describe(include='all')",
        "pd.cut(df.x, 2).value_counts().to_frame()",
        "df.pivot_table(index='k', columns='t', values=['x', 'n'], margins=False)",
        "df.groupby(['k', df.t.dt.to_period('Q')]).agg({'x': ['min', 'max']})",
        "pd.concat([df, df], axis=1)",
        "df.set_index('t').resample('W').n.sum().to_frame()",
        "df.T",
        "df.convert_dtypes(dtype_backend='pyarrow')",
        "pd.DataFrame(np.ones((2, 300)))",
    ],
)
def test_what_analysts_compute_returns_equal(runtime, expression):
    df = pd.DataFrame({"k": list("aab"), "x": [1.5, None, 3], "n": [1, 2, 3], "t": pd.date_range("2024", periods=3)})
    back = value_of(runtime, f"import numpy as np, pandas as pd\n{expression}", df=df)
    pd.testing.assert_frame_equal(back, eval(expression))


def test_numpy_scalars_come_back_as_python_ones(runtime):
    back = value_of(
        runtime, "import numpy as np\n[np.int8(1), np.float32(0.5), np.True_, np.str_('a'), {np.int64(1): 2}]"
    )
    assert repr(back) == "[1, 0.5, True, 'a', {1: 2}]"


def test_data_is_a_writable_copy_made_at_open(runtime):
    frame, array = pd.DataFrame({"x": [1], "s": ["a"]}), np.zeros(2)
    with runtime.open({"df": frame, "array": array}) as sandbox:
        array[1] = 5
        assert sandbox.run("df.loc[0] = [9, 'b']; array[0] = 1; [df.x[0], array.sum()]").value == [9, 1]
    assert (frame.x[0], array[0]) == (1, 0)


def test_an_image_keeps_its_pixels_and_palette(runtime):
    image = Image.linear_gradient("L").convert("RGB").quantize(8)
    assert value_of(runtime, "image.rotate(180).rotate(180)", image=image).convert("RGB") == image.convert("RGB")


def test_records_read_as_attributes_and_validate_on_return(runtime):
    code = "item = order.items[0]\n[order.order_id, order.count, item.size == 'l', item.colour.name, order['due'].day]"
    assert value_of(runtime, code, order=ORDER) == [7, 1, True, "RED", 29]
    assert Order.model_validate(value_of(runtime, "order", order=ORDER)) == ORDER
    assert value_of(runtime, "import pandas as pd\nlist(pd.DataFrame(order.items).name)", order=ORDER) == ["pen"]
    assert value_of(runtime, "point.y + point[0]", point=namedtuple("Point", "x y")(1, 2)) == 3


@pytest.mark.parametrize(
    "definition",
    [
        "@dataclasses.dataclass\nclass Made:\n    name: str\n    size: Size\n    colour: Colour",
        "class Made(pydantic.BaseModel):\n    name: str\n    size: Size\n    colour: Colour",
        "Made = types.SimpleNamespace",
    ],
)
def test_instances_of_the_codes_classes_validate_into_the_users(runtime, definition):
    code = f"""
import dataclasses, enum, pydantic, types
Size, Colour = enum.Enum("Size", {{"LARGE": "l"}}), enum.IntEnum("Colour", "RED")
{definition}
Made(name="pen", size=Size.LARGE, colour=Colour.RED)
"""
    assert TypeAdapter(Item).validate_python(value_of(runtime, code)) == ORDER.items[0]


def test_a_named_tuple_comes_back_with_its_names(runtime):
    back = value_of(runtime, "import collections\ncollections.namedtuple('P', 'x y')(1, 2)")
    assert (back, back.y, back._asdict()) == ((1, 2), 2, {"x": 1, "y": 2})
    assert TypeAdapter(NamedTuple("Point", [("x", int), ("y", int)])).validate_python(back).x == 1


def test_a_path_is_readable_and_nothing_beside_it(runtime, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("shared.txt", "beside.txt", "folder/inner.txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "folder" / "link").symlink_to(tmp_path / "beside.txt")
    symbols = {"file": tmp_path / "shared.txt", "folders": [tmp_path / "folder"], "mixed": [1, tmp_path / "beside.txt"]}
    with runtime.open(symbols) as sandbox:
        assert sandbox.run("file.read_text(), (folders[0] / 'inner.txt').read_text()").value == (
            "shared.txt",
            "folder/inner.txt",
        )
        for code in ("mixed[1].read_text()", "(folders[0] / 'link').read_text()"):
            assert sandbox.run(code).error.type in ("PermissionError", "FileNotFoundError")
        sandbox.run("file.write_text('changed')")
        sandbox.run("import os; os.open(file, os.O_RDONLY | os.O_TRUNC)")
        sandbox.run("(folders[0] / 'new').touch()")
    assert ((tmp_path / "shared.txt").read_text(), (tmp_path / "folder" / "new").exists()) == ("shared.txt", False)


def test_a_shared_path_means_the_same_file_to_a_host_function(runtime, tmp_path):
    def read(path):
        return Path(path).read_text()

    (tmp_path / "note").write_text("kept")
    code = "read(folder / 'note'), folder"
    assert value_of(runtime, code, folder=tmp_path, read=read) == ("kept", PurePosixPath(tmp_path.as_posix()))


@pytest.mark.parametrize("in_loop", [False, True], ids=["run", "run_async"])
def test_functions_run_on_the_host_with_validated_arguments(runtime, in_loop):
    def weekday(day: date, context: RunContext) -> int:
        return day.weekday()

    async def total(order: Order) -> Decimal:
        return order.price * 2

    symbols = {"weekday": weekday, "total": total, "order": ORDER, "size": Tool(len), "shelf": Shelf()}
    code = "[weekday('2024-02-29'), total(order=order), size('x' * 10**6), shelf.get('a')]"
    with runtime.open(symbols) as sandbox:
        done = asyncio.run(sandbox.run_async(code)) if in_loop else sandbox.run(code)
        assert done.value == [3, Decimal("2.20"), 10**6, "A"]
        assert "day" in sandbox.run("weekday('soon')").error.message
        assert "takes only data" in sandbox.run("size(iter([]))").error.message


@pytest.mark.parametrize(
    ("error", "caught_as"),
    [
        (KeyError("secret"), "LookupError"),
        (json.JSONDecodeError("secret", "", 0), "Exception"),
        (UnicodeDecodeError("secret", b"", 0, 1, "secret"), "ValueError"),
    ],
)
def test_only_the_type_of_a_host_exception_crosses(runtime, error, caught_as):
    def fail():
        raise error

    name, text = value_of(
        runtime, f"try: fail()\nexcept {caught_as} as e: seen = type(e).__name__, repr(e)\nseen", fail=fail
    )
    assert name == type(error).__name__ and "secret" not in text


def test_a_tool_errors_message_crosses(runtime):
    def fail():
        raise ToolError("No such customer.")

    error = run(runtime, "\nfail()", fail=fail).error
    assert (error.type, error.message, error.line) == ("ToolError", "No such customer.", 2)


def test_an_object_offers_methods_and_no_way_into_the_host(runtime):
    with runtime.open({"shelf": Shelf(), "narrow": expose(Shelf(), "get")}) as sandbox:
        for code in ("shelf.secret", "shelf._private()", "shelf.dangerous", "narrow.itself()"):
            assert sandbox.run(code).error.type == "AttributeError"
        assert "Shelf is not data" in sandbox.run("shelf.itself()").error.message
        assert sandbox.run("narrow.get('b')").value == "B"


def test_host_calls_from_many_threads_each_get_their_own_answer(runtime):
    code = "from concurrent.futures import ThreadPoolExecutor\nlist(ThreadPoolExecutor(8).map(double, range(300)))"
    assert value_of(runtime, code, double=lambda n: 2 * n) == list(range(0, 600, 2))


def test_a_thread_left_running_makes_its_call_during_the_next_run(runtime):
    code = "import threading\ngot = []\nlate = threading.Timer(0.02, lambda: got.append(double(4)))\nlate.start()"
    with runtime.open({"double": lambda n: 2 * n}) as sandbox:
        sandbox.run(code)
        threading.Event().wait(0.1)
        assert sandbox.run("late.join(); got").value == [8]


def test_kinds_and_host_functions():
    kinds = {
        "data": [None, ORDER, Size.LARGE, pd.DataFrame(), np.float64(1), {1: 2}.keys(), Image.new("L", (1, 1))],
        "path": [Path()],
        "function": [len, Shelf().get, Tool(len), functools.partial(max, 1), functools.cache(lambda: 1)],
        "object": [Shelf(), expose(ORDER, "model_dump")],
    }
    for kind, values in kinds.items():
        assert [symbol_kind(value) for value in values] == [kind] * len(values)
    assert list(host_functions({"n": 1, "size": len, "db": Shelf()})) == ["size", "db.get", "db.itself"]


def test_telling_the_kind_of_a_bulky_value_does_not_read_it(monkeypatch):
    values = [pd.DataFrame({"n": [1]}), np.array([None]), Image.new("L", (1, 1))]
    for reader in ("pandas.DataFrame.items", "numpy.ascontiguousarray", "PIL.Image.Image.tobytes"):
        monkeypatch.delattr(reader)
    assert [symbol_kind(value) for value in values] == ["data"] * 3


@pytest.mark.parametrize(
    ("symbols", "message"),
    [
        ({"my data": 1}, "'my data' is not a Python identifier"),
        ({1: 1}, "not a Python identifier"),
        ({"class": 1}, "reserved"),
        ({"__builtins__": {}}, "reserved"),
        ({"file": Path("no-such-file.csv")}, "no-such-file.csv, which is not a file"),
        ({"j": json}, "'j' is a module"),
        ({"kind": Order}, "'kind' is a class"),
        ({"fine": 1, "tools": {"f": [len]}}, "'tools' cannot be copied.*builtin_function"),
        ({"login": {"password": SecretStr("x")}}, "SecretStr is not data but a secret"),
        ({"key": SecretStr("x")}, "never enters a sandbox"),
        ({"thing": object()}, "no methods"),
        ({"rows": (row for row in ())}, "as a list"),
        ({"groups": pd.DataFrame({"k": [1]}).groupby("k")}, "cannot be copied"),
        ([1], "must map names"),
    ],
)
def test_a_bad_symbol_is_refused_at_open(runtime, symbols, message):
    with pytest.raises(ConfigurationError, match=message):
        runtime.open(symbols)


def test_exposing_a_missing_method_names_the_real_ones():
    with pytest.raises(ConfigurationError, match=r"no method 'fetch'.*get, itself"):
        expose(Shelf(), "fetch")


def test_a_path_from_the_code_is_a_real_one_only_where_the_function_asks_for_that(runtime, tmp_path):
    (file := tmp_path / "notes.txt").write_text("notes")
    received = []

    def read(path: Path, more: dict[str, list[Path | None]], text: str, untyped):
        received.extend([path, more["k"][0], text, untyped])
        return path.read_text()

    def count(number: int): ...

    assert value_of(runtime, "read(file, {'k': [file]}, file, file)", read=read, file=file) == "notes"
    assert [Path(each) for each in received] == [file] * 4
    assert [type(each) for each in received] == [type(file), type(file), str, PurePosixPath]
    assert "valid integer" in run(runtime, "count(file)", count=count, file=file).error.message


class Orders:
    """Newest first."""

    def list(self, status: str) -> list:
        return [status]

    def delete(self): ...


@dataclass
class Client:
    """The shop's API.

    Amounts are in cents.
    """

    orders: Orders
    v2: object = None

    def ping(self) -> str:
        return "pong"


def test_nested_methods_are_offered_only_by_name(runtime):
    client = Client(Orders(), v2=Client(Orders()))
    with runtime.open({"api": expose(client, "orders.list", "v2.orders.list"), "top": expose(client)}) as sandbox:
        assert sandbox.run("api.orders.list('a') + api.v2.orders.list('b'), top.ping()").value == (["a", "b"], "pong")
        for code in ("api.orders.delete()", "api.ping()", "api.v2.ping()", "top.orders.list('a')"):
            assert sandbox.run(code).error.type == "AttributeError"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("orders", "as in 'orders.delete'"),
        ("orders.lst", "Orders has no method 'lst'.*delete, list"),
        ("order.list", "Client has no attribute 'order'"),
        ("", "no method ''"),
    ],
)
def test_a_wrong_nested_name_is_refused(name, message):
    with pytest.raises(ConfigurationError, match=message):
        expose(Client(Orders()), name)


def test_an_agent_reads_class_docstrings_and_calls_nested_methods(runtime, driver):
    model = writes("api.orders.list('open')")
    agent = CodeAgent(model, runtime=runtime, symbols={"api": expose(Client(Orders()), "orders.list")})
    assert driver.answer(agent, "?").value == ["open"]
    notes = "# api: The shop's API. Amounts are in cents.\n# api.orders: Newest first.\ndef api.orders.list(status"
    assert notes in everything_sent(model)


def test_a_class_docstring_is_bounded_and_never_an_automatic_one():
    def describe(value):
        return describe_symbol("it", value, private=False)

    def find() -> Client: ...

    assert "Amounts are in cents" in describe(find) and "Amounts are in cents" in describe(Client(None))
    assert len(describe(type("Wordy", (Orders,), {"__doc__": "word " * 10_000})())) < 800
    for value in (expose(ORDER, "model_dump_json"), expose(ORDER.items[0], "__eq__"), expose({}, "get"), Shelf()):
        assert describe(value).startswith("def it.")
    assert describe(namedtuple("Point", "x")(1)) == "it: Point with (.x: int = 1)"
