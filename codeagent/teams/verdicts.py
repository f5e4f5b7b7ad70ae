"""What a reviewer says of a draft."""

from __future__ import annotations

import re
from dataclasses import dataclass

from codeagent.typed.scan import without_reasoning

_ALONE = r"^[^\w\n]*(?i:accept(?:ed)?)[ .!]*$"
_LABELLED = r"(?:^[^\w\n>\"']*|(?<=[.!] ))(?:(?i:(?:final |my )?verdict\W+accept(?:ed)?)|ACCEPT(?:ED)?)"
_ACCEPTANCE = re.compile(rf"{_ALONE}|{_LABELLED}(?= *(?:$|[-\u2013\u2014,.;:!(]|[^\w\x00-\x7f]))", re.MULTILINE)
_REJECTION = re.compile(r"\bREJECT|(?i:verdict\W+reject)")
_RESERVATION = re.compile(
    r"\?|n['\u2019]t\b|\b(?:if|unless|once|when|after|until|provided|assuming|pending|subject|condition\w*|with|only"
    r"|but|however|though|although|except|not|cannot|reject\w*|please|fix|(?<!nothing )(?:must|should|needs))\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Verdict:
    """A review of an answer. `feedback` says what must change, if anything."""

    feedback: str
    accepted: bool


def verdict_in(review: str) -> Verdict:
    """Text accepts in its first or last line, with no reservation after that. In doubt, the draft goes back."""
    review = without_reasoning(review).strip()
    plain = re.sub(r"[*_`]", "", review)
    for found in () if _REJECTION.search(plain) else _ACCEPTANCE.finditer(plain):
        before, after = plain[: found.start()], plain[found.end() :]
        if not ("\n" in before and "\n" in after) and not _RESERVATION.search(after):
            return Verdict(review, accepted=True)
    return Verdict(review, accepted=False)
