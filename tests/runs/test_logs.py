"""What the history, the progress lines, the CSV and TensorBoard say."""

import builtins
import csv
import errno
import json
import os

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics, TimeLimit

import rlphase
from rlphase.runs._logs import read_metrics
from tests.envs.kit import QUIET, Edited, counting, idle
from tests.kit import ROOT, Counting, Wander, small

pytestmark = pytest.mark.filterwarnings("ignore:Training ended without")


def informative(env):
    """Even episodes succeed, and `info` has the time."""
    return Edited(env, lambda x, *rest: (x, *rest[:3], {"is_success": rest[1], "time": x[2], "name": "text"}))


def events(folder, tag):
    module = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    accumulator = module.EventAccumulator(str(folder / "tensorboard")).Reload()
    assert accumulator.SummaryMetadata(tag).plugin_data.plugin_name == "scalars"
    return [(event.step, tf.make_ndarray(event.tensor_proto).item()) for event in accumulator.Tensors(tag)]


def test_the_daily_figures_reach_every_log(tmp_path, capsys):
    settings = {"epsilon": rlphase.schedules.Linear(1.0, 0.0, 16), "dueling": False}
    agent = small("DQN", torso=list, optimizer=rlphase.optimizers.Adam(0.125), settings=settings)
    agent.networks["online"].set_weights([np.zeros((3, 2)), np.full(2, 3.0)])
    options = {"eval_env": counting(2, 4, wrap=informative), "eval_episodes": 4, "log_info": ["time"]}
    (row,) = agent.train(informative(Counting(3)), 12, run_dir=tmp_path, **options)
    expected = {
        "train/return": 6,
        "train/length": 3,
        "train/success": 0.5,
        "eval/return": 6.5,
        "eval/length": 3,
        "eval/success": 0.5,
        "info/time": 2,
        "epsilon": 0.25,
        "learning_rate": 0.125,
        "mean_q": 3,
    }
    assert {key: row[key] for key in expected} == expected and row["steps_per_second"] > 0
    assert read_metrics(tmp_path / "metrics.csv") == [row]
    line = capsys.readouterr().err
    shown = ("length 3", "success 50%", "eval success 50%", "info/time 2", "Q 3", "epsilon 0.25", "lr 0.12", "steps/s")
    assert [words for words in shown if words not in line] == []
    assert all(events(tmp_path, key) == [(12, value)] for key, value in expected.items())


def test_a_policy_that_stands_still_clips_nothing_and_every_key_is_documented():
    still = {name: rlphase.optimizers.Adam(0.0) for name in ("actor_optimizer", "critic_optimizer")}
    agent = small("PPO", torso=list, **still)
    agent.networks["critic"].set_weights([np.zeros_like(weight) for weight in agent.networks["critic"].get_weights()])
    (row,) = agent.train(Counting(3), 16, **QUIET)
    assert (row["clip_fraction"], row["explained_variance"]) == pytest.approx((0, 0), abs=1e-6)
    page = (ROOT / "docs/runs.md").read_text(encoding="utf-8")
    assert [key for key in row if f"`{key}`" not in page] == []


def clipped(env):
    return ClipReward(RecordEpisodeStatistics(env), 0, 1)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_returns_successes_and_infos_are_those_of_the_env(mode):
    def wrap(env):
        return clipped(informative(env))

    env = wrap(Counting(3)) if mode is None else counting(3, 3, mode=mode, wrap=wrap)
    (row,) = idle().train(env, 12, log_info=["time", "missing"], **QUIET)
    assert [row[key] for key in ("train/return", "train/length", "train/success", "info/time")] == [6, 3, 0.5, 2]
    assert "info/missing" not in row


def test_statistics_around_a_vector_env_count_too():
    vector = gym.wrappers.vector
    env = vector.DictInfoToList(vector.ClipReward(vector.RecordEpisodeStatistics(counting(3, 3)), 0, 1))
    assert idle().train(env, 6, **QUIET)[-1]["train/return"] == 6


def test_a_time_limit_outside_the_statistics_loses_no_episode():
    env = Counting(2)
    lengthen = [lambda *_: setattr(env, "length", 9)]
    history = idle().train(TimeLimit(RecordEpisodeStatistics(env), 4), 6, log_every=2, callbacks=lengthen, **QUIET)
    assert history[-1]["train/return"] == (3 + 10) / 2


def test_an_info_that_is_no_number_is_refused():
    with pytest.raises(TypeError, match="info\\['name'\\] is 'text'"):
        idle().train(informative(Counting(3)), 1, log_info=["name"], **QUIET)


def test_a_callbacks_keys_are_kept_and_stay_text(tmp_path, capsys):
    added = {"=1+1": np.float32([-2]), "\x1b[2J[bold]\n": tf.constant(3), "note": "@SUM(A1)\x1b"}
    history = idle().train(
        Counting(3), 2, log_every=1, run_dir=tmp_path, callbacks=[lambda a, row: a.steps == 2 and row.update(added)]
    )
    assert [history[1][key] for key in added] == [-2, 3, "@SUM(A1)\x1b"] and "note" not in history[0]
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2 and r"=1+1 -2  \x1b[2J[bold]\n 3  note @SUM(A1)\x1b" in lines[1]
    with open(tmp_path / "metrics.csv", newline="") as file:
        header, _, cells = csv.reader(file)
    assert (header[-3], cells[-3], cells[-1]) == ("'=1+1", "-2.0", "'@SUM(A1)\x1b")
    assert [read_metrics(tmp_path / "metrics.csv")[1][key] for key in added] == [-2, 3, "@SUM(A1)\x1b"]
    assert events(tmp_path, "=1+1") == [(2, -2)]


@pytest.mark.parametrize(("name", "words"), [("DQN", "warmup_steps is 8"), ("PPO", "takes 16 steps.*needs 13 more")])
def test_a_run_without_an_update_says_why(name, words):
    with pytest.warns(UserWarning, match=f"without a single update.*{words}"):
        small(name, torso=list).train(Wander(), 3, **QUIET)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    agent = idle()
    agent.train(Counting(3), 3, run_dir="~/run", **QUIET)
    agent.save("~/saved")
    agent.restore("~/saved")
    rlphase.Demonstrations.record(agent, Counting(3), 1).save("~/shown")
    assert len(rlphase.Demonstrations.load("~/shown")) == 1
    assert sorted(os.listdir(tmp_path)) == ["run", "saved", "shown"]
    pytest.importorskip("matplotlib")
    assert rlphase.plot_learning_curves("~/run").axes[0].lines[0].get_ydata().tolist() == [6]


@pytest.mark.parametrize("until", [3, 99])
def test_a_csv_that_is_held_open_catches_up(tmp_path, monkeypatch, until):
    def refusing(function, position):
        def call(*arguments, **options):
            if 1 < agent.steps <= until and str(arguments[position]).endswith("metrics.csv"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return function(*arguments, **options)

        return call

    agent = idle()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="metrics.csv.*close it") as caught:
        patch.setattr(builtins, "open", refusing(open, 0))
        patch.setattr(os, "replace", refusing(os.replace, 1))
        agent.train(Counting(3), 5, log_every=1, run_dir=tmp_path, **QUIET)
    assert sum("metrics.csv" in str(warning.message) for warning in caught) == 1
    if until == 99:
        idle().train(Counting(3), 5, run_dir=tmp_path, resume=True, **QUIET)
    assert [row["steps"] for row in read_metrics(tmp_path / "metrics.csv")] == [1, 2, 3, 4, 5]


def test_tensorboard_forgets_abandoned_steps(tmp_path):
    def keep(agent, row):
        if agent.steps == 3:
            (tmp_path / "earlier").write_bytes((tmp_path / "latest.ckpt").read_bytes())

    options = {"log_every": 1, "run_dir": tmp_path, "checkpoint_every": 2, "resume": True, **QUIET}
    idle().train(Wander(), 6, callbacks=[keep], **options)
    (tmp_path / "earlier").replace(tmp_path / "latest.ckpt")
    idle().train(Wander(), 4, **options)
    assert [step for step, _ in events(tmp_path, "epsilon")] == [1, 2, 3, 4]


def test_the_config_shows_schedules_by_their_settings(tmp_path):
    class Own(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5

    optimizer = rlphase.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.25, 10, 0.5))
    agent = small("DQN", torso=list, optimizer=optimizer, settings={"epsilon": Own()})
    agent.train(Wander(), 0, run_dir=tmp_path, **QUIET)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["config"]["epsilon"] == "Own()"
    assert config["optimizers"]["optimizer"] == (
        "Adam(ExponentialDecay(initial_learning_rate=0.25, decay_steps=10, decay_rate=0.5, staircase=False))"
    )
