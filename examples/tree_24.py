"""The Game of 24, with steps from a model and exact scores. Set CODEAGENT_MODEL to a capable model, and run this."""

import operator
import re
from fractions import Fraction
from itertools import permutations

from codeagent.teams import NotSolved, Thought, TreeOfThought

NUMBERS = [4, 9, 10, 13]
SIGNS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def after(numbers: list[Fraction], a: Fraction, sign: str, b: Fraction) -> list[Fraction]:
    """Raises ValueError, which prunes a thought, for a move that is not allowed."""
    left = list(numbers)
    left.remove(a)
    left.remove(b)
    if sign == "/" and b == 0:
        raise ValueError("It divides by zero.")
    return [*left, SIGNS[sign](a, b)]


def can_make_24(numbers: list[Fraction]) -> bool:
    moves = ((a, sign, b) for a, b in permutations(numbers, 2) for sign in SIGNS if b or sign != "/")
    return numbers == [24] or any(can_make_24(after(numbers, *move)) for move in moves)


def score(thought: Thought) -> float:
    numbers = list(map(Fraction, NUMBERS))
    for step in thought.steps:
        if not (move := re.match(r"(\S+) ([-+*/]) (\S+) =", step)):
            raise ValueError("That is no move.")
        numbers = after(numbers, Fraction(move[1]), move[2], Fraction(move[3]))
    return 1 / len(numbers) if can_make_24(numbers) else 0


prompt = "Use each number once to make 24. A step joins two of the numbers left, as in: 2 * 3 = 6 (left: 1 6 8)"
search = TreeOfThought(prompt=prompt, score=score, strategy="best_first", branch_factor=40, max_depth=3, max_nodes=200)
try:
    print(search.answer(f"Numbers: {' '.join(map(str, NUMBERS))}").answer)
except NotSolved as error:
    print(error, error.tree, sep="\n")
