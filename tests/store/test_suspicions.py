import pandas as pd

from codeagent import CodeAgent
from tests.support.code import writes

SYMBOLS = {"df": pd.DataFrame({"city": ["Oslo", "Lima"], "n": [1, 2]})}


def agent(store, *replies, checks=True):
    return CodeAgent(writes(*replies), output_type=int, symbols=SYMBOLS, store=store, checks=checks)


def test_a_replay_gives_the_recorded_suspicions(store, driver):
    live = driver.call(agent(store, *["result = df[df.city == 'olso'].n.sum()"] * 2), "run", "?")
    again = driver.call(agent(store), "replay", live.run_id)
    assert "The nearest is 'Oslo'" in live.unwrap().warnings[0]
    assert again.unwrap().warnings == live.unwrap().warnings


def test_a_run_made_without_checks_replays_with_them(store):
    live = agent(store, "result = df[df.city == 'olso'].n.sum()", checks=False).run("?")
    assert agent(store).replay(live.run_id).unwrap().value == 0
