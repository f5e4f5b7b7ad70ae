"""A Chat Completions server in a process of its own, cheap enough that the client is what gets measured.

It answers with a person whose age is the number in the last message. The model's name sets its manner: "instant",
"slow" (200 ms) or "failing" (one request in five). A name such as "words-50" picks another reply from `SAYINGS`.
"""

import asyncio
import json
import random
import re
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager

FAULTS = ("429", "500", "reset", "stall", "cut", "html")
USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
_chance = random.Random(0)


@contextmanager
def model_server():
    """Gives the server's base URL."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.kill()


def person(age):
    return {"name": "Ada Lovelace", "age": age, "skills": ["mathematics", "poetry"]}


GROUPBY = "int(df.groupby('group').n.sum().max())"
SAYINGS = {
    "words": lambda count: "word " * count,
    "people": lambda count: json.dumps({"people": [person(age) for age in range(count)]}),
    "code": lambda _: f"```python\nresult = {GROUPBY}\n```",
    "smolagents": lambda _: f"<code>final_answer({GROUPBY})</code>",
}


def text_for(request):
    saying, _, count = request["model"].partition("-")
    if saying in SAYINGS:
        return SAYINGS[saying](int(count))
    return json.dumps(person(int(re.search(r"is (\d+)", str(request["messages"][-1]["content"]))[1])))


def reply_to(request):
    """The content type and the body."""
    text = text_for(request)
    head = {"id": "1", "created": 1, "model": request["model"], "usage": USAGE}
    if request.get("stream"):
        choices = [{"delta": {"content": text[start : start + 8]}} for start in range(0, len(text), 8)]
        choices.append({"delta": {}, "finish_reason": "stop"})
        events = [json.dumps({**head, "choices": [{"index": 0, **choice}]}) for choice in choices]
        return "text/event-stream", "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
    message = {"role": "assistant", "content": text}
    if tools := request.get("tools"):  # How the peers ask for a typed value.
        call = {"id": "1", "type": "function", "function": {"name": tools[0]["function"]["name"], "arguments": text}}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if tools else "stop"}
    return "application/json", json.dumps({**head, "object": "chat.completion", "choices": [choice]})


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.received = b""

    def data_received(self, data):
        self.received += data
        head, blank_line, body = self.received.partition(b"\r\n\r\n")
        if blank_line and len(body) >= int(re.search(rb"(?i)content-length: (\d+)", head)[1]):
            self.received = b""
            self.answer(json.loads(body))

    def answer(self, request):
        content_type, body = reply_to(request)
        if request["model"] == "slow":
            asyncio.get_running_loop().call_later(0.2, self.send, 200, content_type, body)
        elif request["model"] == "failing" and _chance.random() < 0.2:
            self.fail(_chance.choice(FAULTS), content_type, body)
        else:
            self.send(200, content_type, body)

    def fail(self, fault, content_type, body):
        if fault in ("429", "500"):
            self.send(int(fault), "application/json", '{"error": {"message": "Try again."}}')
        elif fault == "reset":
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self.transport.abort()
        elif fault == "cut":
            self.send(200, content_type, body[: _chance.randrange(len(body))])
        elif fault == "html":
            self.send(200, "text/html", "<html><h1>Bad gateway</h1></html>")

    def send(self, status, content_type, body):
        head = f"HTTP/1.1 {status} -\r\ncontent-type: {content_type}\r\ncontent-length: {len(body)}\r\n\r\n"
        self.transport.write((head + body).encode())


async def serve():
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
