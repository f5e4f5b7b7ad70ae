"""What a tree search gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from codeagent.core.errors import AgentError, ErrorCode
from codeagent.core.text import clip, paragraphs

Status = Literal["open", "expanded", "pruned", "solved"]


@dataclass(eq=False)
class Thought:
    """A step towards solving `problem`, which is itself the root, with the number 0.

    `output` is what its `code` printed. `error` says why it could not be run, scored or continued.
    """

    problem: str = field(repr=False)
    number: int = 0
    parent: Thought | None = field(default=None, repr=False)
    depth: int = 0
    text: str = ""
    code: str = field(default="", repr=False)
    output: str = field(default="", repr=False)
    error: str = field(default="", repr=False)
    score: float = 0.0
    status: Status = "open"

    @property
    def path(self) -> list[Thought]:
        """The thoughts from the first step to this one."""
        thought, path = self, []
        while thought.parent:
            path.append(thought)
            thought = thought.parent
        return path[::-1]

    @property
    def steps(self) -> list[str]:
        return [each.text for each in self.path]

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "problem"}
        return own | {"parent": self.parent and self.parent.number}


@dataclass(frozen=True)
class Tree:
    """All the `thoughts`, by their numbers. Printed, it is an outline."""

    thoughts: tuple[Thought, ...] = field(repr=False)
    best: Thought

    @property
    def answer(self) -> str:
        """The steps that lead to the best thought, and what its code printed."""
        return paragraphs("\n".join(self.best.steps), self.best.output)

    def __str__(self) -> str:
        ordered = sorted(self.thoughts[1:], key=lambda thought: [each.number for each in thought.path])
        return "\n".join(
            f"{'  ' * (each.depth - 1)}{each.score:.2f} {each.status}: {' '.join(each.text.split())}"
            for each in ordered
        )


class NotSolved(AgentError):
    """The search ended with no thought that is good enough. `tree` holds what was tried."""

    code = ErrorCode.NO_ANSWER

    def __init__(self, tree: Tree, cause: str) -> None:
        errors = [each.error for each in tree.thoughts if each.error]
        last_error = f" The last error: {clip(errors[-1], 300)}" if errors else ""
        super().__init__(
            f"None of {len(tree.thoughts) - 1} thoughts solved the problem, and {cause}. "
            f"The best score was {tree.best.score:g}.{last_error}"
        )
        self.tree = tree

    def for_calling_model(self, agent: str) -> str:
        return f"{agent} found no solution."
