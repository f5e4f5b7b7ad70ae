"""A model that mistralrs runs in this process. Its weights are downloaded once, and loaded once per process."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from codeagent.core.actions import Cancelled
from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError, ErrorCode, InputError, ModelError, needs_extra
from codeagent.core.messages import Image
from codeagent.core.model import ModelRequest, Reply
from codeagent.core.text import clip
from codeagent.core.usage import Usage
from codeagent.models import schemas
from codeagent.models.base import Deliver, ThreadedModel
from codeagent.models.dialects import Json, chat, function_tool, present
from codeagent.models.local_replies import CALL_START, LocalDecoder
from codeagent.models.receiver import ReportedFailure

DEFAULT_MAX_TOKENS = 1024
DEFAULT_MAX_TOKENS_WITH_THINKING = 8192
_DOWNLOADED_FILES: dict[str, Any] = {
    "allow_patterns": ["*.json", "*.jinja", "*.safetensors"],
    "ignore_patterns": ["*/*"],
}
_NEXT_TURN = "<|im_start|>"  # A small model may go on to write the next turn without ending its own.
_SMALL_WEIGHTS = 10**9  # In bytes. Larger weights are quantised.
_KEPT_PROMPTS = 4  # The engine keeps the state of 16 by default, which adds gigabytes with a 3B model.


@dataclass(frozen=True, slots=True)
class _Engine:
    runner: Any
    chat_template: str
    in_use: threading.Lock = field(default_factory=threading.Lock)

    @property
    def tags_calls(self) -> bool:
        """Whether the model writes a call as JSON in `<tool_call>` tags. Some put XML there."""
        return CALL_START in self.chat_template and "<function=" not in self.chat_template


_lock = threading.Lock()
_loading_pid: int | None = None


class LocalModel(ThreadedModel):
    def load(self) -> None:
        """Download and load the weights now, so that the first run does not spend its time limit on that."""
        _load_engine(self.name)

    def cost(self, usage: Usage) -> float:
        return 0.0

    def generate(self, request: ModelRequest, streaming: bool, stop: CancelSignal, deliver: Deliver) -> Reply:
        if any(isinstance(part, Image) for message in request.messages for part in message.parts):
            raise InputError(f"{self.id} reads text only. For images, use a vision model on Ollama or at a vendor.")
        engine = _load_engine(self.name)
        if request.tools and "tools" not in engine.chat_template:
            raise ConfigurationError(f"{self.id} would never see the tools: its chat template has no place for them.")
        with engine.in_use:  # The runner refuses a second thread, and quantised weights fail on a batch of prompts.
            return self._reply(engine, request, stop, deliver)

    def _reply(self, engine: _Engine, request: ModelRequest, stop: CancelSignal, deliver: Deliver) -> Reply:
        if stop.is_set():
            raise Cancelled
        decoder = LocalDecoder(self.name, reads_calls=bool(request.tools) and engine.tags_calls)
        try:
            # The engine stops when its stream is dropped. A variable for the stream would live on in a traceback.
            for chunk in engine.runner.send_chat_completion_request(self._engine_request(engine, request)):
                if stop.is_set():
                    raise Cancelled
                decoder.feed_to(deliver, _as_event(chunk))
            for delta in decoder.flush():
                deliver(delta)
            reply = decoder.end()
            # Once the engine has read a call, it reports even a reply that was cut off as finished.
            return replace(reply, finish="length") if reply.usage.output_tokens >= self._max_tokens else reply
        except (ValueError, ReportedFailure) as error:
            raise self._failure(str(error), engine) from None

    @property
    def _effort(self) -> str:
        """The engine's own default is to think, which takes minutes on a CPU."""
        return self.settings.reasoning_effort or "none"

    @property
    def _max_tokens(self) -> int:
        default = DEFAULT_MAX_TOKENS if self._effort == "none" else DEFAULT_MAX_TOKENS_WITH_THINKING
        return self.settings.max_tokens or default

    def _engine_request(self, engine: _Engine, request: ModelRequest) -> Any:
        import mistralrs

        settings = self.settings
        schema = schemas.native_schema(request, schemas.GRAMMAR)
        # If the engine reads tagged calls, its grammar allows nothing after a call and a line break but another call.
        # With `NoTools` the template still shows the tools, and the model is free to stop.
        choice = mistralrs.ToolChoice.NoTools if engine.tags_calls else mistralrs.ToolChoice.Auto
        next_turn = [_NEXT_TURN] if _NEXT_TURN in engine.chat_template else []
        fields = present(
            model="default",
            messages=[_plain_turn(turn, engine) for turn in chat.encode_messages(request)],
            stream=True,
            max_tokens=self._max_tokens,
            temperature=settings.temperature_for(request) or 0.0,  # Small models ramble at the default of 1.0.
            top_p=settings.top_p,
            stop_seqs=[*(settings.stop or ()), *next_turn],
            reasoning_effort=self._effort,
            grammar=schema and json.dumps(schema),
            grammar_type=schema and "json_schema",
            tool_schemas=[json.dumps(function_tool(tool)) for tool in request.tools],
            tool_choice=choice if request.tools else None,
        )
        return mistralrs.ChatCompletionRequest(**fields)

    def _failure(self, reason: str, engine: _Engine) -> ModelError:
        if "sequence length is greater" in reason:
            return ModelError(
                f"The prompt is longer than the {engine.runner.max_sequence_length():,} tokens that {self.id} can "
                "read. Shorten the input, or use a model with a larger context.",
                code=ErrorCode.LLM_CONTEXT_LENGTH_EXCEEDED,
            )
        return ModelError(f"{self.id} failed: {clip(reason, 600)}", code=ErrorCode.LLM_BAD_REQUEST)


def _plain_turn(turn: Json, engine: _Engine) -> dict[str, str]:
    """The engine gives the template only a role and a text, so earlier calls are written into the text."""
    form = "<tool_call>\n{}\n</tool_call>" if "<tool_call>" in engine.chat_template else "{}"
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    calls = [form.format(f'{{"name": "{each["name"]}", "arguments": {each["arguments"]}}}') for each in functions]
    text = "\n".join(filter(None, [turn["content"], *calls]))
    # Some templates show a result as the user's own words. The model then answers it, or calls the tool again.
    if turn["role"] == "tool" and engine.tags_calls and "<tool_response>" not in engine.chat_template:
        text = f"<tool_response>\n{text}\n</tool_response>"
    return {"role": turn["role"], "content": text.encode(errors="replace").decode()}  # Rust refuses lone surrogates.


def _as_event(chunk: Any) -> Json:
    """The engine's chunk, as a Chat Completions server would send it."""
    choice, usage = chunk.choices[0], chunk.usage
    delta = {
        "content": choice.delta.content,
        "reasoning_content": choice.delta.reasoning_content,
        "tool_calls": [
            {"id": call.id, "function": {"name": call.function.name, "arguments": call.function.arguments}}
            for call in choice.delta.tool_calls or ()
        ],
    }
    counts = usage and {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": getattr(usage.prompt_tokens_details, "cached_tokens", 0)},
    }
    return {"choices": [{"delta": delta, "finish_reason": choice.finish_reason}], "usage": counts}


def _load_engine(name: str) -> _Engine:
    """The engine for a hub name or a folder."""
    global _loading_pid
    _loading_pid = _loading_pid or os.getpid()
    if _loading_pid != os.getpid():  # A fork loses the engine's threads, and even a new engine would wait for them.
        raise ConfigurationError(
            "A local model cannot run in a process that was forked after one was loaded. "
            'Make the first call after forking, or start workers with the "spawn" method.'
        )
    with _lock:
        return _start(name)


@cache
def _start(name: str) -> _Engine:
    with needs_extra("local", "A local model"):
        with _logging_off():
            import mistralrs
        folder = weights_folder(name)
    # On a CPU, plain floats read a prompt three times as fast as 8-bit weights do, but take four times the memory.
    small = sum(path.stat().st_size for path in folder.glob("*.safetensors")) <= _SMALL_WEIGHTS
    dtype = mistralrs.ModelDType.F32 if small else mistralrs.ModelDType.Auto
    which: Any = mistralrs.Which.Plain(model_id=str(folder), dtype=dtype)
    try:
        runner = mistralrs.Runner(which=which, in_situ_quant=None if small else "Q8_0", prefix_cache_n=_KEPT_PROMPTS)
    except ValueError as error:
        raise ConfigurationError(f"The model in {folder} cannot be loaded: {clip(str(error), 600)}") from None
    return _Engine(runner, _chat_template(folder))


@contextmanager
def _logging_off() -> Iterator[None]:
    """Keep mistralrs from logging on the program's stdout. It reads its log level once, as it is imported."""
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
    """The folder that `name` is, or the one that holds its download."""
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
        if _is_complete(folder := Path(snapshot_download(name, local_files_only=True, **_DOWNLOADED_FILES))):
            return folder
    print(f"Downloading {name} from Hugging Face. This happens once.", file=sys.stderr)
    try:
        folder = Path(snapshot_download(name, **_DOWNLOADED_FILES))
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
