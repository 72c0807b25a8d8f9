"""The code in the docs and the examples runs, with training cut short."""

import dataclasses
import functools
import re
import runpy
import sys

import pytest

import rlphase
from rlphase import Agent
from tests.kit import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = {page: page.read_text(encoding="utf-8") for page in PAGES}
PAGES_TESTED_ELSEWHERE = ("tutorial.md", "distributed.md")
WITH_CODE = [page for page in PAGES if "```python" in TEXT[page] and page.name not in PAGES_TESTED_ELSEWHERE]
TESTED_ELSEWHERE = ("common", "play", "distributed_dqn", "distributed_actors")
EXAMPLES = [[path.stem] for path in sorted((ROOT / "examples").glob("*.py")) if path.stem not in TESTED_ELSEWHERE]
EXAMPLES += [["sac", "--variant", name] for name in ("crossq", "td3")]


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    """Agents run eagerly, train for 24 steps with a few small updates, and play short evaluations."""
    train, train_offline, start, evaluate = Agent.train, Agent.train_offline, Agent.__init__, rlphase.evaluate
    small = {
        "compile": "eager",
        "warmup_steps": 8,
        "batch_size": 16,
        "train_every": 16,
        "updates_per_train": 1,
        "epochs": 1,
    }

    def start_small(self, *spaces, config=None, **options):
        config = self._checked_config(config)
        changes = {name: value for name, value in small.items() if hasattr(config, name)}
        start(self, *spaces, config=dataclasses.replace(config, **changes), **options)

    monkeypatch.setattr(Agent, "__init__", start_small)
    monkeypatch.setattr(
        Agent, "train", lambda self, env, steps, **options: train(self, env, 24, **options | {"eval_episodes": 1})
    )
    monkeypatch.setattr(rlphase, "evaluate", lambda agent, env, **options: evaluate(agent, env, 1, max_episode_steps=5))
    monkeypatch.setattr(
        Agent, "train_offline", lambda self, shown, updates, **options: train_offline(self, shown, 2, **options)
    )
    monkeypatch.setattr(rlphase, "clone_behavior", functools.partial(rlphase.clone_behavior, updates=2))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page):
    if page.name == "players.md":
        pytest.importorskip("pettingzoo")
    if "plot_" in TEXT[page]:
        pytest.importorskip("matplotlib")
    exec("\n".join(re.findall(r"```python\n(.*?)```", TEXT[page], re.DOTALL)), {"__name__": "page"})


@pytest.mark.parametrize("command", EXAMPLES, ids=" ".join)
def test_an_example_runs(command, monkeypatch, capsys):
    if command[0] == "rainbow":
        pytest.importorskip("minatar")
    if command[0] == "self_play":
        pytest.importorskip("pettingzoo")
    if command[0] == "atari":
        pytest.importorskip("ale_py")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [*command, "--run-dir", "run"])
    runpy.run_path(str(ROOT / "examples" / f"{command[0]}.py"), run_name="__main__")
    assert re.search(r"mean return -?\d+\.\d$", capsys.readouterr().out)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", TEXT[page])):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
