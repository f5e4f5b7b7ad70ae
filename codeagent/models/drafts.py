"""A request that is not yet encoded, and the changes that `adjustments.py` can make to one."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

from codeagent.core.messages import Message, Pdf, Reasoning, ToolResult
from codeagent.core.model import ModelRequest
from codeagent.models import schemas
from codeagent.models.dialects import Json, present, results_as_text
from codeagent.models.flat_tools import flat_tool
from codeagent.models.providers import Settings

# The tokens of thinking at each effort, for models that take only a budget. Anthropic takes none below the first.
BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384, "xhigh": 24_576, "max": 24_576}

Edit = Callable[[Json], object]


@dataclass(frozen=True, slots=True)
class Draft:
    """`edits` change the encoded body in place. They must leave its schemas alone, since those are shared."""

    request: ModelRequest
    settings: Settings
    edits: tuple[Edit, ...] = ()

    def asking(self, **changes: Any) -> Draft:
        return replace(self, request=replace(self.request, **changes))

    def set(self, **changes: Any) -> Draft:
        return replace(self, settings=replace(self.settings, **changes))

    def edited(self, edit: Edit) -> Draft:
        return replace(self, edits=(*self.edits, edit))


def signature_of(message: Message) -> int | None:
    """Stands for what a provider gave with the message and wants back, if anything."""
    kept = [(part, part.native) for part in message.parts if not isinstance(part, ToolResult | Pdf) and part.native]
    return hash(repr(kept)) if kept else None


def without_thinking(draft: Draft, signatures: Container[object]) -> Draft:
    """Those messages go as if another provider had written them."""

    def plain(message: Message) -> Message:
        said = (part for part in message.parts if not isinstance(part, Reasoning))
        parts = (part if isinstance(part, ToolResult | Pdf) else replace(part, native=None) for part in said)
        return Message(message.role, tuple(parts))

    messages = draft.request.messages
    return draft.asking(messages=tuple(plain(each) if signature_of(each) in signatures else each for each in messages))


def with_flat_tools(draft: Draft) -> Draft:
    return draft.asking(tools=tuple(map(flat_tool, draft.request.tools)))


def with_images_after_results(draft: Draft) -> Draft:
    messages = []
    for message in draft.request.messages:
        results, others = results_as_text(message)
        messages.append(Message(message.role, (*results, *others)))
    return draft.asking(messages=tuple(messages))


def with_thinking_budget(draft: Draft) -> Draft:
    """Anthropic's budget must leave room for the answer. Where it cannot, the model does not think."""
    budget = BUDGETS.get(draft.settings.reasoning_effort or "")

    def edit(body: Json) -> None:
        if "generationConfig" in body:
            body["generationConfig"]["thinkingConfig"] = {"thinkingBudget": budget, "includeThoughts": True}
        elif budget and body.pop("thinking", None):
            if (tokens := min(budget, body["max_tokens"] // 2)) >= BUDGETS["minimal"]:
                body["thinking"] = {"type": "enabled", "budget_tokens": tokens}
            body |= present(output_config=present(format=body.pop("output_config").get("format")))

    return draft.edited(edit) if budget else draft


def with_strict_schema(draft: Draft) -> Draft:
    """The strict form has no optional fields, so it is not the first choice: a model must write null for each."""
    schema = schemas.native_schema(draft.request, schemas.OPENAI)

    def edit(body: Json) -> None:
        if "response_format" in body:
            body["response_format"]["json_schema"] |= {"schema": schema, "strict": True}

    return draft.edited(edit) if schema else draft


def drop_strict(body: Json) -> None:
    body.get("response_format", {}).get("json_schema", {}).pop("strict", None)


def drop(name: str) -> Edit:
    return lambda body: body.pop(name, None)


def rename_max_tokens(body: Json) -> None:
    body |= present(max_completion_tokens=body.pop("max_tokens", None))


def think_between_tools(body: Json) -> None:
    if body.get("thinking") == {"type": "disabled"}:
        body["thinking"] = {"type": "between_tools"}


def think_at_any_level(body: Json) -> None:
    if body.get("think"):
        body["think"] = True


def fill_in_reasoning(body: Json) -> None:
    """For turns that another model wrote, or that had no thinking. Some servers take an empty text for none."""
    for turn in body.get("messages", ()):
        if turn["role"] == "assistant":
            turn.setdefault("reasoning_content", turn.pop("reasoning", " "))


def drop_reasoning(body: Json) -> None:
    for turn in body.get("messages", ()):
        for name in ("reasoning_content", "reasoning", "reasoning_details"):
            turn.pop(name, None)
