"""Finding, downloading and loading the weights of a local model, once for each process."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codeagent.core.errors import ConfigurationError, needs_extra
from codeagent.core.text import clip

_FILES: dict[str, Any] = {"allow_patterns": ["*.json", "*.jinja", "*.safetensors"], "ignore_patterns": ["*/*"]}
_SMALL_WEIGHTS = 10**9


@dataclass(frozen=True, slots=True)
class Engine:
    runner: Any
    chat_template: str


_lock = threading.Lock()
_engines: dict[str, Engine] = {}
_owner: int | None = None


def load_engine(name: str) -> Engine:
    """The engine for a hub name or a folder."""
    global _owner
    _owner = _owner or os.getpid()
    if _owner != os.getpid():  # The engine's threads are gone, and even a new one would wait for them for ever.
        raise ConfigurationError(
            "A local model cannot run in a process that was forked after one was loaded. "
            'Make the first call after forking, or start workers with the "spawn" method.'
        )
    with _lock:
        if name not in _engines:
            _engines[name] = _start(name)
        return _engines[name]


def _start(name: str) -> Engine:
    with needs_extra("local", "A local model"):
        with _logging_off():
            import mistralrs
        folder = weights_folder(name)
    # On a CPU, plain floats read a prompt three times as fast as 8-bit weights do, but take four times the memory.
    small = sum(path.stat().st_size for path in folder.glob("*.safetensors")) <= _SMALL_WEIGHTS
    dtype = mistralrs.ModelDType.F32 if small else mistralrs.ModelDType.Auto
    which: Any = mistralrs.Which.Plain(model_id=str(folder), dtype=dtype)
    try:
        runner = mistralrs.Runner(which=which, in_situ_quant=None if small else "Q8_0")
    except ValueError as error:
        raise ConfigurationError(f"The model in {folder} cannot be loaded: {clip(str(error), 600)}") from None
    return Engine(runner, _chat_template(folder))


@contextmanager
def _logging_off() -> Iterator[None]:
    """mistralrs logs on stdout, which is the program's own. It reads its log level once, as it is imported."""
    before = os.environ.get("RUST_LOG")
    os.environ["RUST_LOG"] = "off"
    try:
        yield
    finally:
        del os.environ["RUST_LOG"]
        if before is not None:
            os.environ["RUST_LOG"] = before


def _chat_template(folder: Path) -> str:
    for path in folder.glob("chat_template.j*"):
        return path.read_text(encoding="utf-8")
    config = folder / "tokenizer_config.json"
    return str(json.loads(config.read_bytes()).get("chat_template", "")) if config.exists() else ""


def weights_folder(name: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        if not _is_complete(folder):
            raise ConfigurationError(
                f"{folder} does not hold a whole model: config.json, tokenizer.json, *.safetensors."
            )
        return folder
    if folder.is_absolute() or folder.exists() or name.startswith("."):
        raise ConfigurationError(f"{folder} is not a folder. Name the folder that holds the model's config.json.")
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        if _is_complete(folder := Path(snapshot_download(name, local_files_only=True, **_FILES))):
            return folder
    print(f"Downloading {name} from Hugging Face. This happens once.", file=sys.stderr)
    try:
        folder = Path(snapshot_download(name, **_FILES))
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        reason = clip(str(error), 400)
        raise ConfigurationError(f"{name!r} is not a folder, and could not be downloaded: {reason}") from None
    if not _is_complete(folder):
        raise ConfigurationError(f"{name} has no safetensors weights or no tokenizer.json. Run GGUF files on Ollama.")
    return folder


def _is_complete(folder: Path) -> bool:
    """An interrupted download leaves a folder with only some of the files."""
    weights = [path.stem for path in folder.glob("*.safetensors")]
    shard_total = weights[0].partition("-of-")[2] if weights else ""
    expected = int(shard_total) if shard_total.isdigit() else 1
    return len(weights) >= expected and all((folder / name).exists() for name in ("config.json", "tokenizer.json"))
