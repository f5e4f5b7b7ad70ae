"""A CodeAgent over files: what `codeagent ask` and `codeagent chat` run."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import TypeVar

from codeagent.agents.code.agent import CodeAgent
from codeagent.agents.code.fitting import read_while_starting
from codeagent.agents.code.result import CodeResult
from codeagent.core.model import Model
from codeagent.data import ReadOptions, ReadWarning, load_inputs
from codeagent.models import get_model
from codeagent.sandbox import Runtime

T = TypeVar("T", default=Any)


class Analyst(CodeAgent[T]):
    """Each table in `files` is read now and becomes a symbol. The other `settings` are those of `CodeAgent`."""

    def __init__(
        self,
        *files: str | Path,
        model: Model | str | None = None,
        runtime: Runtime | None = None,
        read_options: ReadOptions | None = None,
        **settings: Any,
    ) -> None:
        model = get_model(model)
        self.inputs, runtime = read_while_starting(partial(load_inputs, files, read_options), files, runtime)
        settings["symbols"] = self.inputs.symbols | dict(settings.get("symbols") or {})
        settings["prompt"] = "\n\n".join(filter(None, [settings.get("prompt"), *self.inputs.descriptions.values()]))
        super().__init__(model, runtime=runtime, **settings)


def ask(question: str, *files: str | Path, **settings: Any) -> CodeResult[Any]:
    """Answer one question about files, or raise. The `settings` are those of `Analyst`."""
    analyst = Analyst(*files, **settings)
    for note in analyst.inputs.notes:
        warnings.warn(note, ReadWarning, stacklevel=2)
    return analyst.answer(question)
