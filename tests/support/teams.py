"""Teams, trees and triggers whose models answer from the request alone, so that they work in any process."""

import itertools
import json
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial
from operator import attrgetter

from codeagent import ChatAgent, ParsedAgent
from codeagent.teams import Interventions, Team, TreeOfThought, Trigger
from codeagent.testing import ScriptedModel, calls


def says(name, *replies, **options):
    return ChatAgent(ScriptedModel(replies), name=name, **options)


def to(name):
    return calls((f"transfer_to_{name}", {}))


def _always(reply, request):
    return reply


def _delegating(request):
    last = request.messages[-1]
    return last.parts[0].content if last.role == "tool" else calls(("second", {"task": "Do it."}))


def _pair(first, second, strategy, **options):
    scripts = {"first": first, "second": second}
    models = {name: each if callable(each) else partial(_always, each) for name, each in scripts.items()}
    return Team([ChatAgent(ScriptedModel(each), name=name) for name, each in models.items()], strategy, **options)


def _voters(**options):
    return Team([ParsedAgent(int, ScriptedModel(partial(_always, each))) for each in "677"], "vote", **options)


# The Game of 24. A step reads "4 + 8 = 12 (left: 6 12 12)".


def moves(numbers):
    for first, second in itertools.permutations(range(len(numbers)), 2):
        a, b = numbers[first], numbers[second]
        rest = [each for at, each in enumerate(numbers) if at not in (first, second)]
        for sign, value in {"+": a + b, "-": a - b, "*": a * b, "/": b and a / b}.items():
            if (sign in "-/" or a <= b) and (b or sign != "/") and value >= 0:
                left = tuple(sorted([*rest, value]))
                yield f"{a} {sign} {b} = {value} (left: {' '.join(map(str, left))})", left


def numbers_after(text):
    return tuple(sorted(map(Fraction, re.findall(r"(?:Numbers|left): ([\d/ ]+)", text)[-1].split())))


def propose_moves(request):
    """Every legal move, with no idea of which is good."""
    return json.dumps([step for step, _ in moves(numbers_after(request.messages[-1].text))])


@cache
def _nearest(numbers):
    return abs(numbers[0] - 24) if len(numbers) == 1 else min(_nearest(left) for _, left in moves(numbers))


def score_move(thought):
    """Checks the arithmetic, and looks one move ahead. With three numbers left it guesses, and can be misled."""
    before = numbers_after(thought.parent.text or thought.problem)
    if (left := dict(moves(before)).get(thought.text)) is None:
        raise ValueError("That is no legal move.")
    if len(left) == 3:
        return 0.2 + 0.2 * sum(each != 0 and 24 % each == 0 for each in left)
    return 0.0 if _nearest(left) else 1.0 if len(left) == 1 else 0.9


def game_of_24(**options):
    settings = {"branch_factor": 36, "max_depth": 3, "max_nodes": 400, "score": score_move}
    return TreeOfThought(ScriptedModel(propose_moves), **settings | options)


@dataclass
class Visit:
    friction: float = 0.0
    is_stuck: bool = False


def _helper(**options):
    trigger = Trigger("assist", attrgetter("is_stuck"), "Need a hand?")
    return Interventions([trigger], ScriptedModel(partial(_always, "Stuck?")), cooldown=0, state_type=Visit, **options)


# How to make each, an input, and a part of its answer.
EVERY_KIND = {
    "handoff": (partial(_pair, to("second"), "Done.", "handoff"), "Help.", "Done."),
    "supervisor": (partial(_pair, _delegating, "Done.", "supervisor"), "Help.", "Done."),
    "review": (partial(_pair, "Done.", "ACCEPT", "review"), "Help.", "Done."),
    "vote": (_voters, "How many?", "7"),
    "tree": (game_of_24, "Numbers: 4 6", "4 * 6 = 24"),
    "interventions": (_helper, {"is_stuck": True}, "Stuck?"),
}
