"""Stepping in when a customer struggles. It needs no model; with CODEAGENT_MODEL set, that one words the messages."""

import os
from dataclasses import dataclass

from codeagent.teams import Interventions, Trigger


@dataclass
class Checkout:
    refused_cards: int


triggers = [
    Trigger("assist", lambda state: state.refused_cards >= 2, "Would you like to pay in another way?"),
    Trigger(
        "escalate",
        lambda state: state.refused_cards >= 4,
        "A colleague will join this chat.",
        rationale=lambda state: f"A card was refused {state.refused_cards} times.",
    ),
]
helper = Interventions(triggers, model=os.environ.get("CODEAGENT_MODEL"))

for count in range(1, 6):
    intervention = helper.answer(Checkout(count), scope="ada")
    print(count, f"{intervention.kind}: {intervention.message}" if intervention else "-")
