"""The host's side of the protocol, against a guest that lies and against one on plain pipes."""

import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codeagent.core.errors import ErrorCode, SandboxError
from codeagent.sandbox import Runtime
from codeagent.sandbox.values import dumps
from codeagent.sandbox.worker import Worker
from codeagent_guest.wire.frames import FrameKind, frame
from tests.support import tables
from tests.support.runtimes import run


class OneWorker(Runtime):
    libraries = None

    def __init__(self, worker):
        super().__init__()
        self._only = worker

    def _worker(self, preloads, paths, *, wait):
        return self._only

    def _start(self):
        pass

    _stop = _start


class Scripted(Worker):
    def __init__(self, *chunks):
        self.chunks = list(chunks)
        self.closed = False

    def exchange(self, outgoing):
        outgoing.clear()
        return self.chunks.pop(0) if self.chunks else b""

    def close(self):
        self.closed = True

    kill = close


def message(kind, value):
    return b"".join(frame(kind, dumps(value)))


def done(files=(), error=None):
    return message(FrameKind.DONE, [None, False, "", list(files), error])


@pytest.mark.parametrize(
    "reply",
    [
        b"\xff" * 20,
        done()[:-1],
        message(FrameKind.RUN, ["1", None, False]),
        message(FrameKind.DONE, [1]),
        message(FrameKind.CALL, ["unknown", [], {}]),
        message(FrameKind.CALL, ["f", [], {1: 2}]),
        message(FrameKind.CALL, ["f", [], {}, -1]),
        message(FrameKind.CALL, ["<next>", ["key", "0"], {}]),
        message(FrameKind.CALL, []),
        done(error=["LLM_BILLING", "E", "", "", None]),
        *(done([[name, b""]]) for name in ("../up", "/root", "a//b", "", "a/.")),
    ],
)
def test_a_broken_reply_ends_the_sandbox(reply):
    worker = Scripted(reply)
    with OneWorker(worker).open({"f": lambda **_: 1}) as sandbox:
        assert sandbox.run("1").error.code == ErrorCode.SANDBOX_CRASHED
        assert worker.closed


@pytest.mark.parametrize("value", [None, {"x": 1}, {"x": "long" * 9}, {"not a name": "0" * 16}])
def test_a_broken_fingerprint_ends_the_sandbox(value):
    worker = Scripted(message(FrameKind.DONE, [value, False, "", [], None]))
    with OneWorker(worker).open() as sandbox:
        with pytest.raises(SandboxError, match="out of shape"):
            sandbox.fingerprint()
        assert worker.closed


def test_an_oversized_frame_is_refused_by_its_header():
    worker = Scripted(struct.pack("<BQ", FrameKind.DONE, 2**40), b"never read")
    assert run(OneWorker(worker), "1").error.code == ErrorCode.SANDBOX_LIMIT_EXCEEDED
    assert worker.chunks == [b"never read"]


def test_frames_may_arrive_a_byte_at_a_time():
    stream = b"".join(
        [*frame(FrameKind.OUTPUT, b"\xc3"), *frame(FrameKind.OUTPUT, b"\xa9"), done([["a\\b.csv", b"x"]])]
    )
    result = run(OneWorker(Scripted(*(bytes([byte]) for byte in stream))), "1")
    assert (result.stdout, result.artifacts[0].name, result.artifacts[0].media_type) == ("é", "a_b.csv", "text/csv")


@given(st.lists(st.binary(min_size=1) | st.builds(message, st.sampled_from(FrameKind), tables.values), max_size=3))
def test_any_stream_without_a_result_gives_an_error(chunks):
    error = run(OneWorker(Scripted(*chunks)), "1").error
    assert error.code in (ErrorCode.SANDBOX_CRASHED, ErrorCode.SANDBOX_LIMIT_EXCEEDED)


GUEST_ON_PIPES = """
import sys
from codeagent_guest.executor import PythonDialect
from codeagent_guest.link import Link
from codeagent_guest.session import GuestSession

class Tiny(PythonDialect):
    def builtins(self):
        return {"print": print}

reader, writer = open(0, "rb", closefd=False), open(1, "wb", closefd=False)
GuestSession(Link(reader, writer), Tiny()).serve(lambda paths: None)
"""


class Piped(Worker):
    def __init__(self, process):
        self.process = process

    def exchange(self, outgoing):
        while outgoing:
            self.process.stdin.write(outgoing.popleft())
        return self.process.stdout.read(65536)

    def kill(self):
        self.process.kill()

    close = kill


def test_the_guest_serves_on_pipes_with_other_builtins(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        subprocess.Popen([sys.executable, "-c", GUEST_ON_PIPES], cwd=tmp_path, **pipes) as process,
        OneWorker(Piped(process)).open({"double": lambda n: 2 * n}) as sandbox,
    ):
        result = sandbox.run("print('hi'); double(4)")
        assert (result.value, result.stdout, sandbox.run("len").error.type) == (8, "hi\n", "NameError")
