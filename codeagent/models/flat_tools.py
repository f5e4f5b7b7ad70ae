"""Anthropic and OpenAI refuse a whole request if one tool has a union at the top of its schema, as MCP allows."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from codeagent.core.model import ToolSpec
from codeagent.models.schemas import Schema

_Gathered = tuple[dict[str, list[Any]], set[str]]

_REFUSED_AT_THE_TOP = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum")
_INTO_THE_RULE = re.compile(r'(?<="\$ref": "#/)(?=(all|any|one)Of/)')  # A reference to what is taken out.


def flat_tool(tool: ToolSpec) -> ToolSpec:
    """The tool with one object for its parameters, which allows all that a union at their top allowed.

    Its description gains the exact rule. The tool itself still checks its arguments.
    """
    root = tool.parameters
    if not (rule := {key: root[key] for key in _REFUSED_AT_THE_TOP if key in root}):
        return tool
    choices, required = _gathered(root, root, {})
    properties = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in choices.items()}
    flat = {key: value for key, value in root.items() if key not in (*rule, "unevaluatedProperties")}
    flat |= {"type": "object", "properties": properties, "required": sorted(required)}
    if _INTO_THE_RULE.search(json.dumps(flat)):
        flat["$defs"] = flat.get("$defs", {}) | {"original": rule}
        flat = json.loads(_INTO_THE_RULE.sub("$defs/original/", json.dumps(flat)))
    description = f"{tool.description}\n\nThe arguments must also fit this schema: {json.dumps(rule)}".strip()
    return replace(tool, description=description, parameters=flat)


def _gathered(node: Any, root: Schema, followed: dict[str, _Gathered]) -> _Gathered:
    """The schemas that each property has in any branch, and the names that every branch requires."""
    if not isinstance(node, dict):
        return {}, set()
    choices = {name: [each] for name, each in node.get("properties", {}).items()}
    required = set(node["required"]) if isinstance(node.get("required"), list) else set()
    unions = [[each] for each in node.get("allOf", ())] + [node[key] for key in ("anyOf", "oneOf") if node.get(key)]
    groups = [[_gathered(each, root, followed) for each in union] for union in unions]
    if pointer := node.get("$ref"):
        if pointer not in followed:
            followed[pointer] = {}, set()  # Reserved first, since a definition may refer to itself.
            followed[pointer] = _gathered(_target(pointer, root), root, followed)
        groups.append([followed[pointer]])
    own = set(choices)
    for branches in groups:
        required |= set.intersection(*(names for _, names in branches))
        for name, options in (item for found, _ in branches for item in found.items() if item[0] not in own):
            known = choices.setdefault(name, [])
            known += [each for each in options if each not in known]
    return choices, required


def _target(pointer: str, root: Schema) -> Any:
    found: Any = root
    with suppress(LookupError, ValueError, TypeError):
        for step in pointer.split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else unquote(step).replace("~1", "/").replace("~0", "~")]
        return found
    return None
