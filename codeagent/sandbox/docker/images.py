"""The image that containers start from: found, built or pulled."""

from __future__ import annotations

import hashlib
import io
import json
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import docker

from codeagent.core.errors import SandboxError
from codeagent.core.text import printable

_SHIPPED = ("data", "slim")
_PROGRESS = ("Step ", "Collecting ", "Processing ", "Installing ", "Pulling from ", "Pull complete")


class Recipe(NamedTuple):
    image: str
    packages: tuple[str, ...]
    build_args: dict[str, str]

    def obtain(self, api: docker.APIClient) -> str:
        """The image's name. What is built is tagged by a digest of its inputs, and so built once."""
        base = self._shipped(api) if self.image in _SHIPPED else self._named(api)
        if not self.packages:
            return base
        install = ["python3", "-m", "pip", "install", "--no-cache-dir", *sorted(self.packages)]
        declarations = "".join(f"ARG {name}\n" for name in self.build_args)
        # In this form no shell reads the requirements.
        dockerfile = f"FROM {base}\n{declarations}USER 0\nRUN {json.dumps(install)}\n".encode()
        inputs = [dockerfile, api.inspect_image(base)["Id"].encode()]
        return self._built(api, "packages", inputs, fileobj=io.BytesIO(dockerfile))

    def has_base(self, api: docker.APIClient) -> bool:
        return _exists(api, self._tag(self.image, self._sources()) if self.image in _SHIPPED else self.image)

    def _shipped(self, api: docker.APIClient) -> str:
        return self._built(api, self.image, self._sources(), path=str(_dockerfiles() / self.image))

    def _sources(self) -> list[bytes]:
        return [file.read_bytes() for file in sorted((_dockerfiles() / self.image).iterdir())]

    def _tag(self, name: str, inputs: list[bytes]) -> str:
        digest = hashlib.sha256(repr([inputs, sorted(self.build_args.items())]).encode()).hexdigest()
        return f"codeagent-{name}:{digest[:16]}"

    def _named(self, api: docker.APIClient) -> str:
        if not _exists(api, self.image):
            _follow(f"Pulling the image {self.image}", api.pull(self.image, stream=True, decode=True))
        return self.image

    def _built(self, api: docker.APIClient, name: str, inputs: list[bytes], **source: Any) -> str:
        tag = self._tag(name, inputs)
        if not _exists(api, tag):
            events = api.build(tag=tag, buildargs=dict(self.build_args), rm=True, forcerm=True, decode=True, **source)
            _follow(f"Building the sandbox image {tag}", events)
        return tag


def _dockerfiles() -> Path:
    """In the wheel, or else at the top of the checkout."""
    here = Path(__file__).parent
    return here / "dockerfiles" if (here / "dockerfiles").is_dir() else here.parents[2] / "images"


def _exists(api: docker.APIClient, name: str) -> bool:
    with suppress(docker.errors.NotFound):
        return bool(api.inspect_image(name))
    return False


def _follow(work: str, events: Iterable[dict[str, Any]]) -> None:
    """Show the main steps on standard error, and raise with the last of the log if the work fails."""
    print(f"{work}. This happens once, and can take a few minutes.", file=sys.stderr)
    log: deque[str] = deque(maxlen=8)
    for event in events:
        if "error" in event:
            raise SandboxError(printable("\n".join([f"{work} failed: {event['error']}", *log])))
        text = (event.get("stream") or event.get("status") or "").replace("\x1b[91m", "").replace("\x1b[0m", "")
        for line in filter(str.strip, text.splitlines()):
            log.append(line[:300])
            if line.startswith(_PROGRESS):
                print(f"  {printable(line[:100])}", file=sys.stderr)
