"""Headless Chromium, driven over its DevTools socket on loopback."""

import base64
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import count

import psutil
import pytest
from websockets.sync.client import connect

PATIENCE = 90
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --remote-debugging-port=0"
)


class Tab:
    """`requests` and `complaints` are those of the page that was opened last."""

    def __init__(self, socket):
        self._socket, self._ids, self._events, self._session = socket, count(1), [], {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self._call(f"{domain}.enable")

    def open(self, path, *, scheme="light", width=900, height=700, media="screen"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._call("Emulation.setEmulatedMedia", media=media, features=features)
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self._events.clear()
        self._call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._receive()
        return self

    def evaluate(self, expression):
        reply = self._call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="node.textContent"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(node => {expression})")

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    @property
    def requests(self):
        urls = [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]
        return [url for url in urls[1:] if not url.startswith("data:")]

    @property
    def complaints(self):
        return [event["entry"]["text"] for event in self._seen("Log.entryAdded")]

    def _seen(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _call(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params, **self._session}))
        while (message := self._receive()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        self._events.append(json.loads(self._socket.recv(PATIENCE)))
        return self._events[-1]


@contextmanager
def chromium(profile):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("Chromium is not on PATH")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [program, *_FLAGS.split(), *as_root, f"--user-data-dir={profile}"]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        announcement, deadline = profile / "DevToolsActivePort", time.monotonic() + PATIENCE
        while not (announcement.exists() and len(address := announcement.read_text().split()) == 2):
            assert process.poll() is None and time.monotonic() < deadline, "Chromium did not start"
            time.sleep(0.05)
        with connect(f"ws://127.0.0.1:{''.join(address)}", max_size=None, proxy=None, open_timeout=PATIENCE) as socket:
            yield Tab(socket)
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()
