"""The examples and the page of docs that need Ray run on its stand-in, with training cut short."""

import functools
import re
import runpy
import sys

import pytest

import rlphase
from tests.kit import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Training ended without a single update")


@pytest.fixture(autouse=True)
def brief(ray, monkeypatch, tmp_path):
    train = rlphase.Agent.train
    train_workers = rlphase.distributed.train
    monkeypatch.setattr(rlphase.Agent, "train", lambda self, env, steps, **options: train(self, env, 24, **options))
    monkeypatch.setattr(
        rlphase.distributed,
        "train",
        lambda make_agent, make_env, workers, steps, **options: train_workers(make_agent, make_env, 1, 24, **options),
    )
    monkeypatch.setattr(rlphase, "evaluate", functools.partial(rlphase.evaluate, max_episode_steps=5))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", [["distributed_actors", "--actors", "1"], ["distributed_dqn"]], ids=" ".join)
def test_an_example_runs(command, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [*command, "--run-dir", "run"])
    runpy.run_path(str(ROOT / "examples" / f"{command[0]}.py"), run_name="__main__")
    assert re.search(r"mean return \d+\.\d$", capsys.readouterr().out)


def test_the_code_of_the_page_runs(tmp_path):
    text = (ROOT / "docs/distributed.md").read_text(encoding="utf-8")
    names = {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert "actors/waiting" in names["history"][-1] and (tmp_path / "runs/workers/latest.ckpt").exists()
