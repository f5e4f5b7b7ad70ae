"""A store of each released format, on both databases."""

from pathlib import Path

import pytest

from codeagent import ChatAgent
from codeagent.learning import Insights, Prompts, Tuning
from codeagent.memory import Memory
from codeagent.store import Store, tables
from codeagent.testing import ScriptedModel
from tests.support.databases import restored

TESTS = Path(__file__).parents[1]
DUMPS = sorted(each.relative_to(TESTS).as_posix() for each in TESTS.glob("*/fixtures/format_*.sql"))


def is_rewritten(row):
    """Format 2 gave sandboxes handles. test_format_1.py replays those steps."""
    return row.get("kind") == "OpenSandbox" and row["outcome"] == '{"result": null}'


@pytest.mark.parametrize("dump", DUMPS)
def test_every_row_is_kept_and_the_newest_tables_work(store_url, dump):
    before = restored(dump, store_url)
    with Store(store_url) as store:
        with store.database.connect() as connection:
            for name, rows in before.items():
                now = [each._asdict() for each in connection.execute(tables.metadata.tables[name].select())]
                kept = (is_rewritten(row) or any(row.items() <= each.items() for each in now) for row in rows)
                assert len(now) == len(rows) and all(kept)
        (prompts := Prompts(store, "new")).deploy(prompts.add("Be brief."))
        insights = Insights(store, ScriptedModel(['[{"fact": "Hm.", "kind": "tool", "confidence": 1}]']), after="run")
        ChatAgent(ScriptedModel(["Hi."]), store=store, prompts=prompts, insights=insights).answer("Hi", run_id="new")
        assert before[tables.runs.name] and (prompts.trial("new").version, insights.lessons()[0].text) == (1, "Hm.")


def test_a_run_of_format_3_replays_in_an_agent_that_has_gained_versions_and_lessons(store_url):
    restored("memory/fixtures/format_3.sql", store_url)
    with Store(store_url) as store:
        (prompts := Prompts(store, "new")).deploy(prompts.add("Be brief."))
        options = {"memory": Memory(store), "prompts": prompts, "insights": Insights(store)}
        replayed = ChatAgent(ScriptedModel([]), store=store, **options).replay("r", scope="acme")
        assert replayed.content == "Green." and "brief" not in replayed.messages[0].text


def test_format_4_is_read_whole(store_url):
    restored("learning/fixtures/format_4.sql", store_url)
    with Store(store_url) as store:
        prompts, insights = Prompts(store, "support"), Insights(store)
        assert [(each.number, each.tuning, each.source) for each in prompts.versions()] == [
            (2, Tuning("Be kind.", [("Hi", "Hello.")], nearest=1), "optimize")
        ]
        assert list(map(str, [*prompts.history(), *prompts.alerts()])) == [
            "Runs get version 2.",
            "Runs get version 2, but 25% get version 0. A drop will be rolled back.",
            "Runs get version 2.",
            "The score of 'support' has dropped to 0.25 with version 0, from 0.75 with version 2. It was rolled back.",
        ]
        assert (prompts.trial("r", "acme").version, store.run("r", scope="acme").score) == (2, 0.5)
        (lesson,) = insights.lessons("acme")
        assert (lesson.text, lesson.kind, lesson.helped) == ("Offer tea.", "approach", 1)
        agent = ChatAgent(ScriptedModel([]), store=store, prompts=prompts, insights=insights)
        for system in (agent.replay("r", scope="acme").messages[0], agent.chat_messages("Tea?", scope="acme")[0]):
            assert "Offer tea." in system.text and "Be kind." in system.text
