"""The stream between host and relay, and a relay that lies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from codeagent.sandbox import SandboxLimits
from codeagent.sandbox.docker.worker import ContainerWorker
from codeagent_guest.container.messages import CHUNK, HEADER, MessageKind, Splitter, pack


@given(st.lists(st.tuples(st.sampled_from(MessageKind), st.integers(0, 2**40), st.binary())), st.integers(1, 40))
def test_messages_survive_any_cutting(messages, step):
    stream, splitter = b"".join(pack(*message) for message in messages), Splitter(HEADER)
    pieces = [stream[at : at + step] for at in range(0, len(stream), step)]
    assert [message for piece in pieces for message in splitter.feed(piece)] == messages


def test_an_oversized_message_is_refused_by_its_header():
    with pytest.raises(ValueError, match="too large"):
        list(Splitter(HEADER).feed(HEADER.pack(MessageKind.DATA, 1, 2**31)))


@pytest.mark.parametrize(
    "messages",
    [
        [(MessageKind.DATA, bytes(CHUNK))] * 5,
        [(MessageKind.TAKEN, b"")],
        [(MessageKind.USAGE, b'["many", 0, 0]')],
        [(MessageKind.ENDED, b"[]")],
        [(MessageKind.OPEN, b"")],
    ],
    ids=["past its window", "false credit", "usage", "ending", "the host's message"],
)
def test_a_relay_that_breaks_the_protocol_is_caught(messages):
    worker = ContainerWorker(1, [].append, list, None, SandboxLimits())
    with pytest.raises((ValueError, TypeError)):
        for message in messages:
            worker.receive(*message)
