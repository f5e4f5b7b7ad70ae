"""From an agent file, its project and the caller's choices to an agent."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from codeagent.agents.options import AgentOptions, reject_unknown
from codeagent.config.document import Document
from codeagent.config.kinds import kind_of
from codeagent.config.project import Override, Project, Surroundings
from codeagent.config.prompts import fill
from codeagent.config.sections import nearest
from codeagent.config.skills import Skills
from codeagent.core.errors import ConfigurationError
from codeagent.core.limits import Limits
from codeagent.core.model import Model
from codeagent.models import get_model


class Builder:
    def __init__(self, path: Path, project: Path | None = None, base_url: str | None = None) -> None:
        self.base_url = base_url
        self.document = document = Document(path)
        if not isinstance(document.data, dict):
            document.mistake((), "An agent file has keys with values, starting with `version: 1` and a `kind`.")
            raise document.error()
        if project is None and isinstance(named := document.data.get("project"), str):
            project = document.folder / named
        self.project = Project(project, is_named=True) if project else Project.above(path)
        around = Surroundings(document.folder, tuple(self.project.file.backends))
        self.file = kind_of(document.data).read(document, around)
        self.name = self.file.name or path.stem
        self.override = self.project.file.agents.get(self.name) or Override()
        self.sampling = self.file.sampling.given() | self.override.sampling.given()

    def build(self, variables: Mapping[str, str], model: Model | str | None, options: AgentOptions) -> Any:
        reject_unknown(options, AgentOptions, "load_agent")
        prompt, tools = self._prompt(variables), self._tools()
        if self.file.skills:
            words, reader = self.file.offer(Skills(self.file.skills))
            prompt, tools = f"{prompt.rstrip()}\n\n{words}".lstrip(), tools + reader
        limits = Limits(**self.file.limits.given() | self.override.limits.given())
        shared = {"name": self.name, "prompt": prompt, "tools": tools, "limits": limits} | self._models(model)
        if isinstance(model, Model):  # Its settings are fixed, but a temperature can go with each request.
            shared["temperature"] = self.sampling.get("temperature")
        self.document.check()
        try:
            agent = self.file.make(self.document, shared | options)
        except ConfigurationError as error:
            self.document.check()  # It may be the very error that `make` raised.
            self.document.mistake(("kind",), error.message)
        self.document.check()
        return agent

    def _prompt(self, given: Mapping[str, str]) -> str:
        declared = self.file.variables
        for name in self.override.variables:
            if name not in declared.names:
                problem = f"{self.document.path} has no such variable. {nearest(name, declared.names)}"
                self.project.document.mistake(("agents", self.name, "variables", name), problem)
        self.project.document.check()
        values = {**declared.optional, **self.override.variables, **given}
        for index, name in enumerate(declared.required):
            if name not in values:
                problem = f"The variable {name} has no value. Give it with --var {name}=VALUE, or in variables=."
                self.document.mistake(("variables", "required", index), problem)
        for name, value in given.items():
            if name not in declared.names:
                problem = f"A value was given for {name}, which is not a variable. {nearest(name, declared.names)}"
                self.document.mistake(("variables",), problem)
            elif not isinstance(value, str):
                self.document.mistake(("variables",), f"The value of {name} must be text, not {type(value).__name__}.")
        return fill(self.file.prompt, {name: str(values.get(name)) for name in declared.names})

    def _tools(self) -> list[Any]:
        tools: list[Any] = []
        for index, entry in enumerate(self.file.tools):
            with self.document.at("tools", index):
                tools.append(entry.build())
        for index, server in enumerate(self.file.mcp_servers):
            with self.document.at("mcp_servers", index):
                tools.append(server.build(self.document.folder))
        return tools

    def _models(self, chosen: Model | str | None) -> dict[str, Model]:
        names = self.file.given("model", "fallback_model", "parser_model", "image_model")
        names |= self.override.given("model", "fallback_model")
        default = self.project.file.default_model or os.environ.get("CODEAGENT_MODEL")
        names["model"] = chosen or names.get("model") or default
        models: dict[str, Model] = {}
        for key, name in names.items():
            spec, options = self.project.model_options(name) if isinstance(name, str) else (name, {})
            if key == "model" and self.base_url not in (None, options.get("base_url")):
                options = options | {
                    "base_url": self.base_url,
                    "api_key": None,
                }  # A backend's key is for its own address.
            with self.document.at(key):
                if key == "image_model":
                    from codeagent.models.images import get_image_model

                    models[key] = get_image_model(spec, **options)
                else:
                    models[key] = spec if isinstance(spec, Model) else get_model(spec, **options, **self.sampling)
        return models
