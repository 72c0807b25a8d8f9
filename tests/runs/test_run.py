import csv
import json
import os
import pty
import select
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import rlphase
from tests.kit import ROOT, Counting, Wander, agent_values, identical, layers, python, small, without_speed


def plain(**options):
    return small("DQN", torso=lambda: layers.Dense(2), **options)


def test_history_callbacks_and_evaluation():
    seen = []
    history = plain().train(
        Counting(3),
        14,
        log_every=4,
        eval_env=Counting(4),
        eval_every=8,
        callbacks=[lambda _, row: seen.append(row)],
        progress=False,
    )
    assert seen == history
    assert [(row["steps"], row["updates"], row["train/return"], row.get("eval/return")) for row in history] == [
        (4, 0, 6, None),
        (8, 0, 6, 10),
        (12, 1, 6, None),
        (14, 1, 6, 10),
    ]


def test_a_callback_may_stop_training_or_fail():
    def raising(error):
        def callback(agent, metrics):
            raise error

        return {"log_every": 5, "callbacks": [callback], "progress": False}

    agent, unbroken, env = plain(), plain(), Wander()
    assert len(agent.train(env, 100, **raising(rlphase.StopTraining))) == 1
    with pytest.raises(KeyError):
        agent.train(env, 100, **raising(KeyError))
    agent.train(env, 10, progress=False)
    unbroken.train(Wander(), 20, progress=False)
    assert identical(agent_values(agent), agent_values(unbroken))


def test_an_env_that_was_used_in_between_starts_a_new_episode():
    agent, env = plain(), Counting(5)
    agent.train(env, 2, progress=False)
    rlphase.evaluate(agent, env, 1)
    assert agent.train(env, 5, progress=False)[-1]["train/return"] == 15


def test_evaluate_takes_anything_with_act():
    class Lazy:
        def act(self, observation, state=None):
            return 0, state

    result = rlphase.evaluate(Lazy(), Counting(4), episodes=2, max_episode_steps=3)
    assert (result.returns.tolist(), result.lengths.tolist(), result.mean_return) == ([6, 6], [3, 3], 6)


def test_a_log_gets_plain_lines(capsys):
    plain().train(Counting(3), 12, log_every=6)
    out, err = capsys.readouterr()
    assert out == "" and "\x1b" not in err
    assert all(word in err.splitlines()[-1] for word in ("12/12", "return 6.0", "loss", "steps/s", "left"))


@pytest.mark.lowest
def test_a_terminal_gets_a_bar(monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream:
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", stream)
        plain().train(Counting(3), 6)
        monkeypatch.undo()
        shown = ""
        while select.select([screen], [], [], 0.5)[0]:
            shown += os.read(screen, 100_000).decode(errors="replace")
    os.close(screen)
    assert "━" in shown and "steps/s" in shown


@pytest.mark.lowest
def test_the_run_folder(tmp_path):
    scores = iter([1.0, 3.0, 2.0, 2.5])
    eval_env = gym.wrappers.TransformReward(Counting(1), lambda _: next(scores))
    options = {
        "eval_env": eval_env,
        "eval_every": 8,
        "eval_episodes": 1,
        "log_every": 4,
        "run_dir": tmp_path,
        "progress": False,
    }
    plain().train(Wander(), 24, **options)
    with pytest.raises(FileExistsError, match="resume=True"):
        plain().train(Wander(), 24, **options)
    history = plain().train(Wander(), 32, resume=True, **options)
    with open(tmp_path / "metrics.csv") as file:
        assert (
            [int(row["steps"]) for row in csv.DictReader(file)]
            == [row["steps"] for row in history]
            == list(range(4, 33, 4))
        )
    assert json.loads((tmp_path / "config.json").read_text())["config"]["batch_size"] == 8
    for name, steps in (("best.ckpt", 16), ("latest.ckpt", 32)):
        (agent := plain()).restore(tmp_path / name)
        assert agent.steps == steps
    assert plain().train(Wander(), 32, resume=True, **options) == history


@pytest.mark.lowest
def test_tensorboard_events(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    plain().train(Counting(3), 6, log_every=3, run_dir=tmp_path, progress=False)
    events = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("train/return")] == [3, 6]


@pytest.mark.lowest
def test_a_busy_or_unwritable_folder_is_refused(tmp_path):
    def second(*_):
        with pytest.raises(RuntimeError, match="Another process"):
            plain().train(Wander(), 4, run_dir=tmp_path, resume=True)

    assert plain().train(Wander(), 4, run_dir=tmp_path, callbacks=[second], progress=False)
    with pytest.raises(OSError, match="Cannot write to run_dir"):
        plain().train(Wander(), 4, run_dir=tmp_path / "metrics.csv" / "run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_between_two_steps_and_is_then_delivered(tmp_path, number):
    class Signalling(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 14:
                signal.raise_signal(number)
            return super().step(action)

    previous = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            plain().train(Signalling(Wander()), 24, run_dir=tmp_path, progress=False)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous)
    resumed, unbroken = plain(), plain()
    resumed.restore(tmp_path / "latest.ckpt")
    assert resumed.steps == 14
    history = resumed.train(Wander(), 24, run_dir=tmp_path, resume=True, progress=False)
    assert without_speed(history) == without_speed(unbroken.train(Wander(), 24, progress=False))


def test_sigkills_leave_a_checkpoint_that_resumes():
    assert "3 of 3" in python(ROOT / "examples/benchmarks/kills.py", "--kills", 3)


def test_import_is_quiet_and_light():
    script = "import sys, tensorflow, keras; print('start', file=sys.stderr)\n"
    script += "from rlphase import *; assert 'ray' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT, check=True)
    assert result.stdout == "" and result.stderr.endswith("start\n")


@pytest.mark.lowest
def test_plots(tmp_path):
    pytest.importorskip("matplotlib")
    plain().train(Counting(3), 6, log_every=3, run_dir=tmp_path, progress=False)
    seeds = [[{"steps": 0, "train/return": 0}, {"steps": 10, "train/return": top}] for top in (1, 2, 9)]
    axes = rlphase.plot_learning_curves({"$folder": tmp_path, "_seeds": seeds}).axes[0]
    assert [line.get_ydata().tolist() for line in axes.lines] == [[6, 6], [0, 2]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 9
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["$folder", "_seeds"]
    with pytest.raises(ValueError, match="no values of 'eval/return'"):
        rlphase.plot_learning_curves(tmp_path, metric="eval/return")
    figure = rlphase.plot_return_distribution(small("CategoricalDQN"), np.zeros(3))
    assert [patch.get_data().values.sum() for patch in figure.axes[0].patches] == pytest.approx([1, 1])
