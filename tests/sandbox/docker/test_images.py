"""DockerRuntime's settings and images, and guests that are unlike the host."""

import io
import sys
import uuid

import numpy as np
import pandas as pd
import pytest

from codeagent import CodeAgent
from codeagent.core.errors import ConfigurationError, ErrorCode, SandboxError
from codeagent.sandbox import DockerRuntime, LandlockRuntime, default, default_runtime
from codeagent.sandbox.values import dumps, loads
from codeagent.testing import ScriptedModel
from tests.support.docker_engine import BASE_IMAGE, OTHER_IMAGE, docker_runtime
from tests.support.runtimes import run, value_of

FRAME = pd.DataFrame(
    {
        "text": ["é", None, "c"],
        "objects": pd.Series([(1, 2), None, "x"], dtype=object),
        "masked": pd.array([2**53 + 1, None, 0]),
        "x": [1.5, np.nan, 3],
        "binned": pd.cut([1, 5, 9], 2),
        "when": pd.date_range("2024-03-30", periods=3, tz="Europe/Berlin"),
        "period": pd.period_range("2024", periods=3, freq="Q"),
        0: [True, False, True],
    },
)


@pytest.fixture(scope="module")
def other():
    with docker_runtime(image=OTHER_IMAGE) as runtime:
        yield runtime


@pytest.fixture
def derived(client):
    """Builds an image from the base, and removes it afterwards."""
    made = []

    def build(steps):
        made.append(f"codeagent-test-{uuid.uuid4().hex}")
        dockerfile = f"FROM {BASE_IMAGE}\nLABEL test={made[-1]}\n{steps}\n"
        client.images.build(fileobj=io.BytesIO(dockerfile.encode()), tag=made[-1], rm=True)
        return made[-1]

    yield build
    for image in made:
        client.images.remove(image, force=True)


def test_a_guest_reports_its_own_libraries(other):
    assert other.libraries.keys() == {"pandas", "numpy"} and other.libraries["pandas"] == "2.2.3" != pd.__version__
    assert value_of(other, "import sys; sys.version_info[:2]") == (3, 13)


def test_frames_cross_to_an_older_pandas_without_pyarrow_and_back(other):
    with other.open({"df": FRAME}) as sandbox:
        pd.testing.assert_frame_equal(sandbox.run("df").value, FRAME.astype({"text": object}))
        assert sandbox.run("df.text.isna().tolist(), df.text.str.upper()[0]").value == ([False, True, False], "É")
        assert sandbox.run("df.groupby('text').x.sum().to_dict()").value == {"é": 1.5, "c": 3}
        assert sandbox.run("(df.text == 'c').tolist()").value == [False, False, True]
        assert sandbox.run("df.describe(include='all')").value.loc["max", "x"] == 3


@pytest.mark.parametrize(("unit", "now", "before"), [("Y", b"Y-DEC", b"A-DEC"), ("2h", b"2h", b"2H")])
def test_periods_are_read_under_the_names_that_an_old_pandas_gives_them(unit, now, before):
    periods = pd.period_range("2024", periods=2, freq=unit)
    data = dumps([periods[0], periods])
    first, both = loads(data.replace(now, before))
    assert data.count(now) == 2 and first == periods[0] and both.equals(periods)


def test_a_symbol_that_the_image_cannot_hold_is_an_error_that_names_the_library():
    with docker_runtime(image="slim") as runtime:
        assert runtime.libraries == {}
        error = run(runtime, "df", df=FRAME).error
    assert error.code == ErrorCode.SANDBOX_EXECUTION_FAILED and "No module named 'numpy'" in error.message


def test_packages_derive_an_image_once_and_show_progress(client, derived, capsys):
    base = derived("USER 1")
    with docker_runtime(image=base, packages=["python-dateutil>=2"]) as runtime:
        assert value_of(runtime, "import dateutil.parser; dateutil.parser.parse('May 2024').month") == 5
        assert list(runtime.libraries) == ["dateutil"]
        assert "python-dateutil" in CodeAgent(ScriptedModel([]), runtime=runtime).chat_messages("?")[0].text
        progress = capsys.readouterr().err
        runtime.close()
        assert value_of(runtime, "1") == 1 and not capsys.readouterr().err
    assert "python_dateutil" in progress
    client.images.remove(progress.split()[4].rstrip("."))


def test_build_arguments_reach_pip():
    with pytest.raises(SandboxError, match="/no-such-file"):
        docker_runtime(image=BASE_IMAGE, packages=["six"], build_args={"PIP_CONSTRAINT": "/no-such-file"}).open()


def test_a_failed_build_says_why_and_no_shell_reads_the_requirement():
    with pytest.raises(SandboxError, match=r"(?s)failed.*Invalid requirement: 'six && true'"):
        docker_runtime(image="slim", packages=["six && true"]).open()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("ENV PATH=/nowhere", "It needs python3"),
        (
            "RUN echo 'import sys; sys.version_info = (3, 9)' > /usr/lib/python3.11/sitecustomize.py",
            r"has Python 3\.9, and needs 3\.11",
        ),
    ],
)
def test_an_image_without_a_fit_python_is_refused(client, derived, steps, message):
    image = derived(steps)
    with pytest.raises(SandboxError, match=message):
        docker_runtime(image=image).open()
    assert not client.api.containers(all=True, filters={"ancestor": image})


def test_an_unknown_oci_runtime_is_named():
    with pytest.raises(SandboxError, match="no-such-runtime"):
        docker_runtime(image="slim", oci_runtime="no-such-runtime").open()


def test_the_default_is_docker_where_landlock_is_missing_and_never_less(monkeypatch, tmp_path):
    monkeypatch.setattr("codeagent.sandbox.landlock.sys", type(sys)("sys"))
    monkeypatch.setattr("codeagent.sandbox.landlock.sys.platform", "darwin", raising=False)
    monkeypatch.setattr(default, "_choices", [LandlockRuntime(), DockerRuntime(engine=f"unix://{tmp_path}/none")])
    with pytest.raises(SandboxError, match=r"(?s)needs Linux.*No Docker engine answers.*RestrictedPythonRuntime"):
        default_runtime()
    with docker_runtime(image="slim") as runtime:
        monkeypatch.setattr(default, "_choices", [LandlockRuntime(), runtime])
        assert default_runtime() is runtime


@pytest.mark.parametrize(
    "setting",
    [
        {"image": ""},
        {"image": "two words"},
        {"packages": "polars"},
        {"packages": ["--index-url=x"]},
        {"build_args": {"BASE": 3}},
        {"build_args": {"A\nRUN b": ""}},
        {"cpus": 0},
        {"cpus": float("nan")},
    ],
)
def test_a_senseless_setting_is_refused(setting):
    with pytest.raises(ConfigurationError, match=next(iter(setting))):
        DockerRuntime(**setting)
