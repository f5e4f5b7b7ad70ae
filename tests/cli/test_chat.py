import os
import pty
import signal

from tests.support.cli import codeagent, coding_server, start


def test_variables_and_history_outlast_a_failed_question(rides):
    replies = [
        "oslo = df[df.city == 'Oslo']\nresult = len(oslo)",
        "del oslo\nraise NoAnswer('no tips')",
        "result = oslo.price.sum()",
    ]
    ended = codeagent("chat", rides, replies=replies, stdin="How many in Oslo?\n\nTips?\nTheir total?\nexit\nUnasked\n")
    assert "Answer:\n2\n" in ended.out and "Answer:\n9.5\n" in ended.out
    assert (ended.code, len(ended.requests)) == (1, 3)
    assert "no tips" in ended.err and "How many in Oslo?" in str(ended.requests[-1].body)


def test_a_private_chat_does_not_repeat_its_answers_to_the_model(rides):
    ended = codeagent("chat", rides, "--private", replies=["result = df.city[0]"], stdin="First?\nAgain?\n")
    assert (ended.code, len(ended.requests)) == (0, 2)
    assert "Oslo" in ended.out and "Oslo" not in ended.sent


def test_stdin_is_for_the_questions(rides):
    assert codeagent("chat", "-", replies=["1"]).code == 2


def test_at_a_keyboard_ctrl_c_stops_only_the_question(rides):
    keyboard, terminal = pty.openpty()
    replies = ["result = x = 1", "x = 2\nprint('started', flush=True)\nwhile True: pass", "result = x * 100"]
    with coding_server(*replies) as server, start(server, "chat", rides, stdin=terminal) as process:
        os.write(keyboard, b"First\nSlow\n")
        assert "started\n" in process.stdout
        process.send_signal(signal.SIGINT)
        os.write(keyboard, b"Third\n\x04")
        out, err = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0 and "Stopped" in err and "Answer:\n100\n" in out
