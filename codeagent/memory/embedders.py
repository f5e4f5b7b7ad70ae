"""Texts as vectors: by MiniLM in this process, or by a provider's endpoint."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Protocol, runtime_checkable

from codeagent.core.cancel import CancelSignal
from codeagent.core.errors import ConfigurationError, ModelError, needs_extra
from codeagent.core.model import CallOptions, Model
from codeagent.core.text import clip, printable
from codeagent.models.base import ProviderModel
from codeagent.models.providers import PROVIDERS
from codeagent.models.registry import get_model

with needs_extra("memory", "A Memory"):
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

MINILM, MINILM_REVISION = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
MINILM_TOKENS = 256
LONGEST_EMBEDDED = 2000  # Characters, which in any script are within what hosted models take.
TEXTS_PER_CALL = 64
_PATHS = {"openai": "/embeddings", "compatible": "/embeddings", "ollama": "/v1/embeddings"}


@runtime_checkable
class Embedder(Protocol):
    """Vectors are stored under the `id`, so another model needs another."""

    @property
    def id(self) -> str: ...

    def embed(self, texts: Sequence[str]) -> ArrayLike:
        """A row of numbers for each text."""


def get_embedder(spec: Embedder | Model | str) -> Embedder:
    if spec == "local":
        return MiniLM()
    if isinstance(spec, Embedder):
        return spec
    model = get_model(spec) if isinstance(spec, str) and spec.partition(":")[0] in _PATHS else spec
    if not isinstance(model, ProviderModel) or model.provider not in _PATHS:
        raise ConfigurationError(
            f'embedder={clip(repr(spec), 80)} cannot embed. Give "local", "openai:NAME", "ollama:NAME", '
            '"compatible:NAME", or an object with an `id` and a method `embed(texts)`.'
        )
    return RemoteEmbedder(model)


def unit_vectors(embedder: Embedder, texts: Sequence[str]) -> NDArray[Any]:
    given = embedder.embed([printable(text[:LONGEST_EMBEDDED]) for text in texts])
    try:
        rows = np.array(given, "<f4")
    except (TypeError, ValueError):
        rows = np.zeros(0, "<f4")
    if rows.ndim != 2 or len(rows) != len(texts) or not rows.size or not np.isfinite(rows).all():
        raise ModelError(f"{embedder.id} did not give a row of finite numbers for each of {len(texts)} texts.")
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return rows


class MiniLM:
    """all-MiniLM-L6-v2 in 8 bits. Its 23 MB are fetched once."""

    id = "local:all-MiniLM-L6-v2-int8"

    def embed(self, texts: Sequence[str]) -> list[NDArray[Any]]:
        """One at a time: the model scales its numbers by the batch, so a text's vector would depend on the others."""
        tokenizer, session = _load_minilm()
        found = []
        for text in texts:
            ids = np.array([tokenizer.encode(text).ids], np.int64)
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            found.append(session.run(None, inputs)[0][0].mean(axis=0))
        return found


@cache
def _load_minilm() -> tuple[Any, Any]:
    with needs_extra("embeddings", 'embedder="local"'):
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer, Truncation
    try:  # With a fixed revision, files that are here already are used without asking the hub.
        files = ("tokenizer.json", "onnx/model_quantized.onnx")
        words, weights = (hf_hub_download(MINILM, each, revision=MINILM_REVISION) for each in files)
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        raise ConfigurationError(f"{MINILM} could not be downloaded: {clip(str(error), 400)}") from None
    tokenizer = Tokenizer.from_file(words)
    tokenizer.padding, tokenizer.truncation = None, Truncation(MINILM_TOKENS)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # A pool of threads gains little on one short text, and does not survive a fork.
    return tokenizer.compile(), onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])


class RemoteEmbedder:
    """Calls OpenAI's embeddings API at the address, and with the key and retries, that `model` was given."""

    def __init__(self, model: ProviderModel) -> None:
        self.id = model.id
        self._model = model

    def embed(self, texts: Sequence[str]) -> Any:
        from codeagent.models.endpoint import Endpoint
        from codeagent.models.receiver import JsonReceiver
        from codeagent.models.transport import exchange

        model = self._model
        endpoint = Endpoint(PROVIDERS[model.provider], model.settings)
        request = endpoint.post_json(_PATHS[model.provider], {"model": model.name, "input": list(texts)})
        attempts = 0
        while True:
            attempts += 1
            try:
                receiver = JsonReceiver(self.id, request, _Decoder())
                return list(exchange(request, receiver, CallOptions(math.inf, CancelSignal())))[-1]
            except ModelError as error:
                if (delay := model.policy.retry_delay(error, attempts)) is None:
                    raise
                time.sleep(delay)


class _Decoder:
    def feed(self, event: Any) -> Iterable[list[Any]]:
        self._rows = [each["embedding"] for each in sorted(event["data"], key=lambda each: each.get("index", 0))]
        return ()

    def end(self) -> list[Any]:
        return self._rows
