"""The four ways in which a team comes to one answer. Each gives the result of the member whose answer it is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from codeagent.agents.code.result import MOST_OF_A_RIVAL, CodeResult, Disagreement
from codeagent.agents.code.samples import largest_group
from codeagent.agents.delegation import Transferred
from codeagent.core.effects import Compute, Emit, Flow, Parallel
from codeagent.core.errors import AgentError, ConfigurationError, ErrorCode, LimitExceeded, ModelError
from codeagent.core.events import HandedOff, Retry
from codeagent.core.messages import Message, with_text
from codeagent.core.run import Run
from codeagent.core.text import clip, paragraphs
from codeagent.teams.member import WITHIN, Calls, Member, WorkerTool, answer_in
from codeagent.teams.roles import refuse_side_effects, refuse_tools
from codeagent.teams.thoughts import Tree
from codeagent.teams.values import answers_in
from codeagent.typed.context import in_session
from codeagent.typed.scan import without_reasoning

_HAND_OFF = (
    "You are {name}, one of a team. If the request is a colleague's job, call that colleague's transfer tool, and do "
    "not just say that you will. If it is your job, answer it yourself."
)
_HANDED = "({source} has handed this to {target}.)"
_PROMISE = r"\b(?:transfer|hand|pass|forward|connect|rout|escalat)(?:e|ing|ring)?\b[^.!?]{{0,60}}\b{name}\b"
_REMINDER = "(If this is a job for {name}, call the tool {tool} now, and write nothing else.)"
_REPORT = "({name} has worked on this, and reports:)\n{report}"
_SUPERVISE = (
    "You lead a team. Have its members do the work, by calling them as tools. A member sees only the task that you "
    "give it. Then answer from their reports."
)
_REVIEW_TASK = "Review an answer to this request:\n"
_REVIEW_DRAFT = "\n\nThe answer:\n{draft}"
_REVIEW_IN_WORDS = (
    "\n\nSay briefly what must change, if anything. Then give your verdict on a new line: "
    "Verdict: ACCEPT or Verdict: REJECT"
)
_REVISE = "Your earlier answer:\n{draft}\n\nIt was sent back:\n{feedback}\n\nGive the whole corrected answer."

_ALONE = r"^[^\w\n]*(?i:accept(?:ed)?)[ .!]*$"
_LABELLED = r"(?:^[^\w\n>\"']*|(?<=[.!] ))(?:(?i:(?:final |my )?verdict\W+accept(?:ed)?)|ACCEPT(?:ED)?)"
_ACCEPTANCE = re.compile(rf"{_ALONE}|{_LABELLED}(?= *(?:$|[-\u2013\u2014,.;:!(]|[^\w\x00-\x7f]))", re.MULTILINE)
_REJECTION = re.compile(r"\bREJECT|(?i:verdict\W+reject)")
_RESERVATION = re.compile(
    r"\?|n['\u2019]t\b|\b(?:if|unless|once|when|after|until|provided|assuming|pending|subject|condition\w*|with|only"
    r"|but|however|though|although|except|not|cannot|reject\w*|please|fix|(?<!nothing )(?:must|should|needs))\b",
    re.IGNORECASE,
)


class NotAccepted(AgentError):
    """The reviewers sent back every draft. `draft` is the worker's last result, and `feedback` what they said of it."""

    code = ErrorCode.SWARM_CONSENSUS_FAILED

    def __init__(self, rounds: int, draft: Any, feedback: str) -> None:
        super().__init__(f"No draft was accepted within max_rounds={rounds}. The last review: {clip(feedback, 1000)}")
        self.draft, self.feedback = draft, feedback

    def for_calling_model(self, agent: str) -> str:
        return self.message


class NoMajority(Disagreement):
    """`results` holds each member's result, or its error."""

    def __init__(self, members: Sequence[Member], results: Sequence[Any]) -> None:
        answers = (f"({each.code})" if isinstance(each, AgentError) else str(answer_in(each)) for each in results)
        votes = (f"{each.name}: {clip(said, MOST_OF_A_RIVAL)}" for each, said in zip(members, answers, strict=True))
        AgentError.__init__(self, f"No answer had a majority of the {len(results)} votes. {'; '.join(votes)}")
        self.results = tuple(results)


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


def hand_off(members: Sequence[Member], asked: list[Message], team: Run, rounds: int) -> Flow[Any]:
    named = {each.name: each for each in members}
    finishers = [each for each in members if each.can_finish]
    speakers = (each for turn in reversed(team.history.turns) for each in finishers if each.spoke(turn))
    member = speaker = next(speakers, finishers[0])
    notes: list[str] = []
    visited = []
    while True:
        visited.append(member.name)
        speaker = member if member.can_finish else speaker
        team.log.speaker = speaker.name
        result = yield from _take_turn(member, members, asked, notes, team)
        if isinstance(result, Transferred):
            target = named[result.target]
            notes.append(_HANDED.format(source=member.name, target=target.name))
        elif member.can_finish:
            return result
        else:
            target = speaker
            notes.append(_REPORT.format(name=member.name, report=member.words(result)))
        if len(visited) > rounds:
            raise LimitExceeded(
                f"Nobody had answered after max_rounds={rounds} handoffs: {' > '.join(visited)}. "
                "Say in each member's prompt what its job is, or allow more.",
                code=ErrorCode.AGENT_MAX_ITERATIONS,
            )
        yield Emit(HandedOff(member.name, target.name))
        member = target


def _take_turn(
    member: Member, members: Sequence[Member], asked: list[Message], notes: list[str], team: Run
) -> Flow[Any]:
    """`notes` grows by the calls made. A reply that only promises a transfer goes back once."""
    transfers = [other.transfer() for other in members if other is not member and member.can_finish]
    private = any(each.agent.private for each in members)

    def attempt(reminder: str) -> Flow[Any]:
        advice = _HAND_OFF.format(name=member.name) if transfers else ""
        calls = Calls(member, member.run_in(team, transfers, advice))
        try:
            result = yield from member.flow(_with_notes(asked, [*notes, reminder]), calls.run, team)
        finally:
            if member.can_finish and (inner := calls.run.log.speaker):
                team.log.speaker = member.name + WITHIN + inner
        notes.append(calls.in_words(private=private))
        return result

    result = yield from attempt("")
    for transfer in transfers if isinstance(result, str) else ():
        if re.search(_PROMISE.format(name=re.escape(transfer.target)), result, re.IGNORECASE):
            yield Emit(Retry(f"{member.name} spoke of a transfer to {transfer.target}, and made none.", reset=True))
            return (yield from attempt(_REMINDER.format(name=transfer.target, tool=transfer.name)))
    return result


def supervise(members: Sequence[Member], asked: list[Message], team: Run, rounds: int) -> Flow[Any]:
    (supervisor,) = (each for each in members if each.can_finish)
    workers = [WorkerTool(each, team) for each in members if each is not supervisor]
    return (yield from supervisor.flow(asked, supervisor.run_in(team, workers, _SUPERVISE), team))


def review(members: Sequence[Member], asked: list[Message], team: Run, rounds: int) -> Flow[Any]:
    (worker,) = (each for each in members if not each.can_finish)
    notes: list[str] = []
    revision = ""
    for rounds_left in reversed(range(rounds)):
        calls = Calls(worker, worker.run_in(team))
        result = yield from worker.flow(_with_notes(asked, [*notes, revision]), calls.run, team)
        draft = worker.words(result)
        verdicts = yield from Parallel([_verdict(each, asked, draft, team) for each in members if each is not worker])
        if all(each.accepted for each in verdicts):
            team.log.answered_by = calls.run.log.answered_by
            return result
        feedback = paragraphs(*(each.feedback for each in verdicts if not each.accepted)) or "No reason was given."
        notes.append(calls.in_words())
        revision = _REVISE.format(draft=draft, feedback=feedback)
        if rounds_left:
            yield Emit(Retry(feedback, reset=True))
    raise NotAccepted(rounds, result, feedback)


def _verdict(reviewer: Member, asked: list[Message], draft: str, team: Run) -> Flow[Verdict]:
    is_typed = getattr(reviewer.agent, "output", None) is not None
    after = _REVIEW_DRAFT.format(draft=draft) + ("" if is_typed else _REVIEW_IN_WORDS)
    run = reviewer.run_in(team.child(layers=(refuse_tools, *team.layers)))
    result = yield from reviewer.flow(with_text(asked, _REVIEW_TASK, after), run, team)
    match answer_in(result):
        case Verdict() as verdict:
            return verdict
        case bool(accepted):
            return Verdict("", accepted)
        case str(text):
            return verdict_in(text)
        case other:
            raise ConfigurationError(
                f"The reviewer {reviewer.name} gave a {type(other).__name__}. It must give a Verdict, a bool or text."
            )


def vote(members: Sequence[Member], asked: list[Message], team: Run, rounds: int) -> Flow[Any]:
    runs = [each.run_in(team.child(layers=(refuse_side_effects, *team.layers))) for each in members]
    flows = [_or_abstention(each.flow(asked, run, team)) for each, run in zip(members, runs, strict=True)]
    results = yield from Parallel(flows)
    votes = [in_session(team.session, _ballot, each) for each in results]
    agreeing = yield from Compute(partial(largest_group, [v.strip() if isinstance(v, str) else v for v in votes]))
    if 2 * len(agreeing) <= len(members):
        raise next((each for each in results if _was_cut_short(each)), NoMajority(members, results))
    if isinstance(result := results[agreeing[0]], AgentError):
        raise result
    team.log.answered_by = runs[agreeing[0]].log.answered_by
    return result


def _ballot(result: Any) -> Any:
    if isinstance(result, Tree):
        return result.answer
    return result if isinstance(result, CodeResult) else answers_in(result, private_too=True)


def _or_abstention(flow: Flow[Any]) -> Flow[Any]:
    try:
        return (yield from flow)
    except AgentError as error:
        if _was_cut_short(error) or error.for_calling_model("") is not None:
            return error
        raise


def _was_cut_short(result: object) -> bool:
    """With no majority this is the cause to tell, since another try or a higher limit may still bring one."""
    is_out_of_calls = isinstance(result, LimitExceeded) and result.code is ErrorCode.AGENT_MAX_ITERATIONS
    return is_out_of_calls or isinstance(result, ModelError)


def _with_notes(asked: list[Message], notes: Sequence[str]) -> list[Message]:
    return with_text(asked, "", "".join(f"\n\n{note}" for note in notes if note))
