"""Instructions in Markdown files, which the model reads when it needs them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from codeagent.config.document import Document, read_text
from codeagent.config.sections import nearest
from codeagent.core.errors import ConfigurationError, ToolError
from codeagent.tools import Tool

_FRONT_MATTER = re.compile(r"(---[ \t]*\n.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    text: str


def read_skill(path: Path) -> Skill:
    """From a Markdown file, or a folder with a SKILL.md. Without front matter, the first line describes it."""
    path = path / "SKILL.md" if path.is_dir() else path
    text = read_text(path).replace("\r\n", "\n")
    about: object = {}
    if front := _FRONT_MATTER.match(text):
        document = Document(path, front[1])
        document.check()
        text, about = text[front.end() :], document.data or {}
    if not (text := text.strip()):
        raise ConfigurationError(f"{path} holds no instructions.")
    if not (isinstance(about, dict) and all(isinstance(about.get(key, ""), str) for key in ("name", "description"))):
        raise ConfigurationError(f"The front matter of {path} must give `name` and `description` as text.")
    name = about.get("name") or (path.resolve().parent.name if path.name == "SKILL.md" else path.stem)
    description = about.get("description") or text.partition("\n")[0].lstrip("# ")
    return Skill(str(name), " ".join(description.split()), text)


class Skills:
    def __init__(self, skills: Sequence[Skill]) -> None:
        self._by_name = {skill.name: skill for skill in skills}

    def listing(self, how_to_read: str) -> str:
        lines = (f"- {skill.name}: {skill.description}" for skill in self._by_name.values())
        return "\n".join([f"If one of these skills fits the task, first {how_to_read}, and follow it.", *lines])

    def in_full(self) -> str:
        return "\n\n".join(f"Skill {each.name} ({each.description}):\n{each.text}" for each in self._by_name.values())

    def tool(self) -> Tool[[str], str]:
        return Tool(self.load_skill, side_effects=False)

    def load_skill(self, name: str) -> str:
        """Read the instructions of a skill."""
        if name not in self._by_name:
            raise ToolError(f"There is no such skill. {nearest(name, self._by_name)}")
        return self._by_name[name].text
