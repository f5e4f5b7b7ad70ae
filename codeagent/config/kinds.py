"""The agent file: a model for each kind, which also makes that kind's agent."""

from __future__ import annotations

from abc import abstractmethod
from operator import methodcaller
from typing import Any, Literal, Self, get_args

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator

from codeagent.config import parts
from codeagent.config.document import Document, Section, closest, hint
from codeagent.config.parts import Count, ModelName, RunLimits, Sampling, Size, Version
from codeagent.core.errors import ConfigurationError, InputError
from codeagent.typed.problems import Path as Location


class AgentFile(Section):
    version: Version
    kind: str
    name: str | None = None
    """By default, the file's name without its suffix."""
    project: str | None = None
    """The project file. By default, the nearest codeagent.yaml in this folder or above."""
    model: ModelName | None = None
    """provider:name or backend:name. By default the project's, else $CODEAGENT_MODEL."""
    fallback_model: ModelName | None = None
    variables: parts.Variables = Field(default_factory=parts.Variables)
    prompt: str = Field(default="", validate_default=True)
    """The system prompt, in which `{{name}}` stands for a variable."""
    sampling: Sampling = Field(default_factory=Sampling)
    limits: RunLimits = Field(default_factory=RunLimits)
    tools: list[parts.ToolEntry] = Field(default_factory=list)
    mcp_servers: list[parts.McpEntry] = Field(default_factory=list)
    skills: list[parts.SkillFile] = Field(default_factory=list)
    """Markdown files, or folders with a SKILL.md."""
    tuning: str | dict[str, str] | None = None
    """A file that `codeagent optimize` wrote. For a proxy, one for each method's name."""
    memory: parts.KeptIn = None
    """A SQLite file, $VARIABLE with a store's URL, or the import path of a Memory."""
    insights: parts.KeptIn = None
    """A SQLite file, $VARIABLE with a store's URL, or the import path of an Insights."""
    prompts: parts.KeptIn = None
    """A SQLite file or $VARIABLE whose versions have the agent's name, or the import path of a Prompts."""

    @abstractmethod
    def make(self, document: Document, options: dict[str, Any]) -> Any:
        """The agent. `options` are those that all agents share, and the models."""

    def agent_files(self) -> dict[Location, str]:
        """The other agent files that this one is made of, by where it names them. `make` gets them as `agents`."""
        return {}

    @property
    def calls_a_model(self) -> bool:
        return True

    def how_to_read_a_skill(self) -> str | None:
        return "read it with the tool load_skill"

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if kinds := [name for name, kind in KINDS.items() if key in kind.model_fields]:
            return f"This key is only for these kinds: {', '.join(kinds)}."
        for name, section in (("sampling", Sampling), ("limits", RunLimits)):
            if key in section.model_fields:
                return f"This key goes under `{name}`."
        return super().explain_unknown(key)

    @field_validator("kind", mode="before")
    @classmethod
    def _known_kind(cls, kind: Any) -> Any:
        if str(kind) not in KINDS:
            raise ValueError(f"Unknown kind. {hint(str(kind), KINDS)}")
        return str(kind)

    @field_validator("prompt")
    @classmethod
    def _uses_its_variables(cls, prompt: str, info: ValidationInfo) -> str:
        if "variables" not in info.data:
            return prompt
        used, declared = parts.variables_in(prompt), info.data["variables"].names
        meant = {name: closest(name, declared) for name in used[:100] if name not in declared}
        problems = [
            f"{{{{{name}}}}} is not listed under `variables`. "
            + (f"Did you mean {match!r}?" if match else "List it, or write \\{{ for the braces themselves.")
            for name, match in meant.items()
        ]
        problems += [
            f"It does not use the variable {name}." for name in declared if name not in (*used, *meant.values())
        ]
        if problems:
            raise ValueError(" ".join(problems))
        return prompt

    @field_validator("skills")
    @classmethod
    def _distinct_skills(cls, skills: list[Any]) -> list[Any]:
        names = [skill.name for skill in skills]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two skills are named {twice[0]}. Give one another `name` in its front matter.")
        return skills


class ChatFile(AgentFile):
    """Text in, text out."""

    kind: Literal["chat"]
    examples: list[parts.Turn] = Field(default_factory=list)

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.agents.chat import ChatAgent

        return ChatAgent(examples=[(turn.input, turn.output) for turn in self.examples], **options)


class TypedFile(AgentFile):
    output: parts.Output
    """A type such as list[str], module:Type, a JSON Schema, or the file of one."""
    examples: list[parts.TypedTurn] = Field(default_factory=list)
    retries: Count = 2
    single_stage: bool = True
    parser_model: ModelName | None = None
    parser_prompt: str | None = None

    def arguments(self, document: Document) -> dict[str, Any]:
        from codeagent.agents.parsed import example_reply
        from codeagent.typed.output import output_type

        with document.at("output"):
            output = output_type(self.output)
            for index, turn in enumerate(self.examples):
                with document.at("examples", index, "output"):
                    example_reply(output, turn.output)
        document.check()
        examples = [(turn.input, turn.output) for turn in self.examples]
        return {"output_type": output, "examples": examples, **self.given("retries", "single_stage", "parser_prompt")}


class ParsedFile(TypedFile):
    """Text in, a validated value out."""

    kind: Literal["parsed"]

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.agents.parsed import ParsedAgent

        return ParsedAgent(**self.arguments(document), **options)


class ParsedImageFile(TypedFile):
    """Images in, a validated value out."""

    kind: Literal["parsed_image"]

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.agents.images.parsed import ParsedImageAgent

        return ParsedImageAgent(**self.arguments(document), **options)


class CodeFile(AgentFile):
    """Answers by writing code and running it in a sandbox."""

    kind: Literal["code"]
    output: parts.Output = None
    """A type such as float or table, module:Type, a JSON Schema, or the file of one."""
    files: list[str] = Field(default_factory=list)
    """Files, folders, globs, database URLs, or $VARIABLE holding one. Paths start at this file's folder."""
    definitions: str = ""
    """What the user's terms mean. It needs `files`, as `row_model` does."""
    row_model: ModelName | None = None
    """A model that the code can ask about each value of a column."""
    symbols: dict[str, parts.Imported] = Field(default_factory=dict)
    """Further variables in the sandbox, each as module:name."""
    runtime: parts.RuntimeEntry | None = None
    approve: bool = False
    """Whether each piece of code needs approval."""
    private: bool = False
    show_figures: bool = False
    eval_format: bool = False
    code_prefix: str = ""
    fix_iterations: Count = 3
    fix_retries: Count = 1
    checks: bool = True
    samples: Size = 1
    _of_command: dict[str, Any] = PrivateAttr(default_factory=dict)

    def on_command_line(self, files: list[str] | None, read_options: object, *, reusable: bool) -> Self:
        """With other files, whose paths start at the working folder, and with the command's settings."""
        other = self.model_copy()
        other._of_command = {"sources": files, "read_options": read_options, "reusable": reusable}
        return other

    def how_to_read_a_skill(self) -> str | None:
        sees_output = (self.output is not None or self.files) and not self.private
        is_sql = self.runtime and self.runtime.language == "sql"
        code = "SELECT load_skill('name')` under the line `-- look" if is_sql else "print(load_skill(name))"
        return f"read it by running only `{code}`" if sees_output else None

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.agents.code.agent import CodeAgent

        with document.at("runtime"):
            options["runtime"] = self.runtime and self.runtime.build()
        document.check()
        options |= self.given("symbols", "approve", "private", "show_figures", "eval_format", "code_prefix")
        options |= self.given("fix_iterations", "fix_retries", "checks", "samples") | {"output_type": self.output}
        options |= self._of_command
        sources, read_options = options.pop("sources", None), options.pop("read_options", None)
        if not (sources or self.files):
            if self.definitions or self.row_model:
                raise ConfigurationError("`definitions` and `row_model` need `files`.")
            return CodeAgent(**options)
        from codeagent.analysis.analyst import Analyst
        from codeagent.data.finding import from_folder

        options |= self.given("definitions") | {"read_options": read_options}
        if sources:
            return Analyst(*sources, **options)
        try:
            return Analyst(
                *(each if "://" in each else from_folder(document.folder, each) for each in self.files), **options
            )
        except InputError as error:
            document.mistake(("files",), error.message)
            raise document.error() from None


class ProxyFile(AgentFile):
    """Implements the methods of a Protocol."""

    kind: Literal["proxy"]
    protocol: parts.Imported
    """module:Name or file.py:Name."""
    examples: list[parts.Call] = Field(default_factory=list)
    retries: Count = 2
    stateful: bool = False

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.agents.proxy.agent import ProxyAgent

        agent: ProxyAgent[Any] = ProxyAgent(self.protocol, **self.given("retries", "stateful"), **options)
        methods = agent.interface.methods
        for index, call in enumerate(self.examples):
            with document.at("examples", index):
                if (method := methods.get(call.method)) is None:
                    raise ConfigurationError(f"There is no method {call.method}. {hint(call.method, methods)}")
                bound = method.signature.bind_partial()
                bound.arguments.update(method.check(call.arguments))
                agent.add_example(call.output, methodcaller(call.method, *bound.args, **bound.kwargs))
        return agent


class ImageProcessingFile(AgentFile):
    """Images in, text and an image out."""

    kind: Literal["image_processing"]
    image_model: ModelName | None = None

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.agents.images.drawing import ImageProcessingAgent

        return ImageProcessingAgent(**options)


class ImageGenerationFile(AgentFile):
    """Text in, a new image out."""

    kind: Literal["image_generation"]
    image_model: ModelName
    width: Size = 1024
    height: Size = 1024

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.agents.images.drawing import ImageGenerationAgent

        return ImageGenerationAgent(width=self.width, height=self.height, **options)


class GroupFile(AgentFile):
    """Its `model` is for those of its agents that name none."""

    @property
    def calls_a_model(self) -> bool:
        return False

    @field_validator("fallback_model", "sampling", "tools", "mcp_servers", "skills", mode="before")
    @classmethod
    def _not_its_own(cls, value: Any) -> Any:
        raise ValueError("This key belongs in the files of the agents that do the work.")


class TeamFile(GroupFile):
    """Several agents that answer as one."""

    kind: Literal["team"]
    members: list[parts.MemberEntry]
    strategy: Literal["handoff", "supervisor", "review", "vote"] = "handoff"
    max_rounds: Size = 5
    """The most handoffs in a turn, or drafts in a review."""

    def agent_files(self) -> dict[Location, str]:
        return {("members", index): each.agent for index, each in enumerate(self.members)}

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.teams.team import Team, by_distinct_name

        agents = options.pop("agents")
        names = by_distinct_name(agents)
        roles = {name: each.role for name, each in zip(names, self.members, strict=True) if each.role}
        return Team(agents, self.strategy, roles=roles, max_rounds=self.max_rounds, **options)


class PlanFile(GroupFile):
    """Tasks that depend on each other, written here or by a planner."""

    kind: Literal["plan"]
    tasks: list[parts.TaskEntry] = Field(default_factory=list)
    planner: parts.PlannerEntry | None = None
    """In place of `tasks`: the file's model writes them, following its prompt."""
    limit: Size = 8
    """How many tasks may run at once."""

    @field_validator("tuning", "insights", "prompts", mode="before")
    @classmethod
    def _has_no_prompt(cls, value: Any) -> Any:
        return cls._not_its_own(value)

    @property
    def calls_a_model(self) -> bool:
        return self.planner is not None

    def agent_files(self) -> dict[Location, str]:
        if self.planner:
            return {("planner", "agents", index): each for index, each in enumerate(self.planner.agents)}
        return {("tasks", index, "agent"): each.agent for index, each in enumerate(self.tasks)}

    def make(self, document: Document, options: dict[str, Any]) -> Any:
        from codeagent.teams import Plan, Planner, Task

        agents, prompt = options.pop("agents"), options.pop("prompt")
        if options.pop("tools"):
            raise ConfigurationError("A plan uses no tools. Give them to the agents of its tasks.")
        if bool(self.tasks) == bool(self.planner):
            raise ConfigurationError("A plan needs either `tasks` or a `planner`.")
        if self.planner:
            planner = Planner(agents, options.pop("model"), prompt=prompt, **self.planner.given("max_tasks"))
            return Plan(planner, limit=self.limit, **options)
        if prompt:
            raise ConfigurationError("A plan's `prompt` is for its planner. Give a task `instructions`.")
        tasks = [
            Task(each.name, agent, each.after, each.priority, each.instructions)
            for each, agent in zip(self.tasks, agents, strict=True)
        ]
        return Plan(tasks, limit=self.limit, **options)


AnyAgentFile = (
    ChatFile
    | ParsedFile
    | CodeFile
    | ProxyFile
    | ParsedImageFile
    | ImageProcessingFile
    | ImageGenerationFile
    | TeamFile
    | PlanFile
)
KINDS: dict[str, type[AgentFile]] = {get_args(k.model_fields["kind"].annotation)[0]: k for k in get_args(AnyAgentFile)}


def file_model_for(data: dict[str, Any]) -> type[AgentFile]:
    """If `kind` is wrong or missing, the likeliest kind's model, so that the file's other mistakes are found too."""
    if name := closest(str(data.get("kind")), KINDS):
        return KINDS[name]
    return max(KINDS.values(), key=lambda kind: len(data.keys() & kind.model_fields.keys()))
