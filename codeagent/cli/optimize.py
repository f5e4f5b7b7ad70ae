"""The command that optimises an agent."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from codeagent.cli import options as o
from codeagent.cli.agents import agent_named
from codeagent.cli.console import stderr, stdout
from codeagent.core.errors import ConfigurationError


def optimize(
    file: Annotated[str, Argument(metavar="AGENT", help="An agent file, or an agent in Python as file.py:name.")],
    cases: Annotated[Path, Argument(metavar="CASES", help="JSON Lines, CSV or a workbook, with input and expect.")],
    *,
    method: Annotated[Literal["examples", "instructions", "full"], Option(help="What to learn.")] = "examples",
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to save the tuning. Default: AGENT.tuning.json.")
    ] = None,
    held_out: Annotated[
        Path | None, Option(metavar="FILE", help="The cases to test on. Default: a third of the cases.")
    ] = None,
    nearest: Annotated[int, Option(metavar="N", min=1, help="How many examples each input is shown.")] = 4,
    teacher: Annotated[
        str | None, Option(metavar="PROVIDER:NAME", help="A model whose good answers become the examples.")
    ] = None,
    reflector: Annotated[
        str | None, Option(metavar="PROVIDER:NAME", help="The model that writes instructions. Default: the agent's.")
    ] = None,
    rounds: Annotated[int, Option(metavar="N", min=1, help="How often to try for better instructions.")] = 10,
    max_calls: Annotated[int | None, Option(metavar="N", min=1, help="The most model calls in all.")] = None,
    max_dollars: Annotated[float | None, Option(metavar="N", min=0, help="The most to spend in all.")] = None,
    scoring: o.ScoringOptions,
    overrides: o.AgentFileOptions,
) -> None:
    """Learn examples or instructions for an agent from cases, and save them if they help."""
    from codeagent import learning
    from codeagent.core.limits import Limits
    from codeagent.data import check_free

    agent = agent_named(file, overrides, scoring.proxy_method)
    is_file = Path(file).exists()
    out = out or (Path(file).with_suffix(".tuning.json") if is_file else Path(f"{file.rpartition(':')[2]}.tuning.json"))
    # Only the tuning that the agent has is known to be worse than one that beats the agent.
    if not out.exists():
        check_free(out)
    elif learning.Tuning.load(out) != agent.tuning:
        raise ConfigurationError(f"{out} exists, and is not the agent's tuning. Name another file with --out.")
    tuned = learning.optimize(
        agent,
        cases,
        method,
        metric=scoring.chosen_metric(agent.model, overrides.base_url),
        held_out=held_out,
        nearest=nearest,
        teacher=o.model_beside(teacher, agent.model, overrides.base_url) if teacher else None,
        reflector=o.model_beside(reflector, agent.model, overrides.base_url) if reflector else None,
        rounds=rounds,
        budget=Limits(model_calls=max_calls, dollars=max_dollars),
        results=scoring.results_for(cases),
        concurrency=scoring.concurrency,
        progress=True,
    )
    stdout.print(str(tuned))
    stderr.print(f"{tuned.usage.model_calls:,} model calls, {tuned.usage.total_tokens:,} tokens.", "dim")
    if tuned.improved:
        stdout.saved(tuned.save(out))
        if agent.prompts:
            stdout.print("To use it, add and deploy that file with `codeagent prompts`.")
        elif not agent.tuning:
            stdout.print("To use it, name that file as the agent's `tuning`.")
