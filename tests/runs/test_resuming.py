"""A resumed run neither misstates its settings nor undoes what was done to the agent."""

import json
import signal
import threading
import warnings

import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase.optimizers import Adam
from rlphase.runs._logs import read_metrics
from tests.envs.kit import Edited
from tests.kit import Counting, Wander, agent_values, identical, small, without_speed

pytestmark = pytest.mark.filterwarnings("ignore:Training ended without")

DATA = rlphase.Demonstrations.record(lambda observation: int(observation[0] > 0), Wander(), 3, seed=0)


def new(seed=0, optimizer=None, **settings):
    return small("DQN", torso=list, seed=seed, optimizer=optimizer, settings=settings)


def train(agent, count, folder, env=None, **options):
    return agent.train(env or Wander(), count, run_dir=folder, resume=True, progress=False, **options)


def offline(agent, count, folder):
    return agent.train_offline(DATA, count, run_dir=folder, resume=True, progress=False)


def cloning(agent, count, folder):
    options = {} if folder is None else {"run_dir": folder, "resume": True}
    return rlphase.clone_behavior(agent, DATA, updates=count, batch_size=4, progress=False, **options)


def record(folder):
    return json.loads((folder / "config.json").read_text())


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weights(agent):
    return agent.networks["online"].get_weights()


def fill_weights(agent):
    agent.networks["online"].set_weights([np.full_like(weight, 7.0) for weight in weights(agent)])


@pytest.mark.parametrize("learn", [train, offline, cloning])
def test_another_seed_is_refused_unless_it_was_drawn(learn, tmp_path):
    learn(new(seed=3), 2, tmp_path)
    before = files(tmp_path)
    with pytest.raises(ValueError, match="run of seed 3, but the agent has seed 4"):
        learn(new(seed=4), 2, tmp_path)
    with pytest.warns(UserWarning, match="discount was 0.99 and is 0.5. The run is already complete"):
        learn(new(seed=3, discount=0.5), 2, tmp_path)
    assert files(tmp_path) == before
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "Training ended without")
        learn(agent := new(seed=None), 3, tmp_path)
    assert agent.seed == record(tmp_path)["seed"] == 3


def test_changed_settings_are_named_and_recorded_with_their_step(tmp_path):
    train(new(optimizer=Adam(0.5)), 2, tmp_path)
    earlier = (tmp_path / "latest.ckpt").read_bytes()
    with pytest.warns(UserWarning, match="discount was 0.99 and is 0.5; optimizer.clip_norm was None and is 2.0. The"):
        train(new(optimizer=Adam(0.5, clip_norm=2.0), discount=0.5), 4, tmp_path)
    changed = {"discount": [0.99, 0.5], "optimizer.clip_norm": [None, 2.0]}
    assert record(tmp_path)["changes"] == [{"from": 2, "settings": changed}]

    # From the earlier checkpoint, those settings have never held.
    (tmp_path / "latest.ckpt").write_bytes(earlier)
    with pytest.warns(UserWarning, match="settings: optimizer.learning_rate was 0.5 and is 0.25. The new ones hold"):
        train(new(optimizer=Adam(0.25)), 4, tmp_path)
    assert record(tmp_path)["changes"] == [{"from": 2, "settings": {"optimizer.learning_rate": [0.5, 0.25]}}]


def restore_another(agent, tmp_path):
    fill_weights(other := new())
    other.save(tmp_path / "other.ckpt")
    agent.restore(tmp_path / "other.ckpt")


@pytest.mark.parametrize(
    "change",
    [
        lambda agent, _: fill_weights(agent),
        lambda agent, _: cloning(agent, 2, None),
        lambda agent, _: agent.fill_replay(DATA),
        lambda agent, _: agent.train_offline(DATA, 1, progress=False),
        restore_another,
    ],
)
def test_what_is_done_to_a_live_agent_between_two_calls_is_kept(change, tmp_path):
    with_folder, without = new(), new()
    train(with_folder, 3, tmp_path, env := Wander())
    change(with_folder, tmp_path)
    train(with_folder, 12, tmp_path, env)
    without.train(env := Wander(), 3, progress=False)
    change(without, tmp_path)
    without.train(env, 12 - without.steps, progress=False)
    assert identical(agent_values(rlphase.load(tmp_path)), agent_values(without))


@pytest.mark.parametrize("learn", [train, offline, cloning])
def test_a_loaded_agent_keeps_its_new_weights_too(learn, tmp_path):
    learn(new(), 2, tmp_path)
    fill_weights(agent := rlphase.load(tmp_path))
    learn(agent, 3, tmp_path)
    assert all(np.allclose(weight, 7.0, atol=0.1) for weight in weights(agent))


def test_a_script_that_clones_first_resumes_when_it_is_run_again(tmp_path):
    def script(steps):
        cloning(agent := new(), 2, None)
        train(agent, steps, tmp_path)
        return agent

    first = script(12)
    assert identical(agent_values(script(12)), agent_values(first))


def test_a_live_agent_goes_on_with_its_episode_in_a_new_env(tmp_path):
    train(agent := new(), 3, tmp_path)
    train(agent, 12, tmp_path)
    (unbroken := new()).train(Wander(), 12, progress=False)
    assert identical(agent_values(agent), agent_values(unbroken))


def test_a_damaged_best_checkpoint_is_put_aside(tmp_path):
    train(new(), 2, tmp_path, eval_env=Counting(1))
    (tmp_path / "best.ckpt").write_bytes(b"cut")
    with pytest.warns(UserWarning, match="goes on without that file"):
        train(new(), 4, tmp_path, eval_env=Counting(1))
    assert rlphase.load(tmp_path / "best.ckpt").steps == 4


def test_without_the_latest_checkpoint_the_earlier_files_are_kept(tmp_path):
    train(new(), 4, tmp_path, eval_env=Counting(1), log_every=2)
    (tmp_path / "latest.ckpt").unlink()
    before = files(tmp_path)
    with pytest.raises(ValueError, match="run of seed 0"):
        train(new(seed=1), 2, tmp_path)
    with pytest.warns(UserWarning, match="no latest.ckpt, so the run starts again from 0 steps"):
        train(new(), 2, tmp_path)
    for name in ("config.json", "metrics.csv", "best.ckpt"):
        assert (tmp_path / "earlier-1" / name).read_bytes() == before[tmp_path / name]
    assert (tmp_path / "best.ckpt").exists()


def test_training_goes_on_if_tensorboard_cannot_be_written(tmp_path, monkeypatch):
    def full(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "No space left")

    pytest.importorskip("tensorboard")
    monkeypatch.setattr(tf.io.TFRecordWriter, "write", full)
    with pytest.warns(UserWarning, match="No space left") as caught:
        train(new(), 4, tmp_path, log_every=2)
    assert sum("TensorBoard" in str(each.message) for each in caught) == 1
    assert len(read_metrics(tmp_path / "metrics.csv")) == 2


@pytest.mark.parametrize("total", [4, 8])
def test_ctrl_c_breaks_off_an_evaluation_and_the_resumed_run_makes_up_for_it(total, tmp_path):
    steps = []

    def interrupting(*step):
        steps.append(step)
        signal.raise_signal(signal.SIGINT)
        return step

    with pytest.raises(KeyboardInterrupt):
        train(new(), total, tmp_path, eval_env=Edited(Wander(), interrupting), eval_every=4)
    assert len(steps) == 1 and rlphase.load(tmp_path).steps == 4
    history = train(new(), total, tmp_path, eval_env=Wander(), eval_every=4)
    unbroken = new().train(Wander(), total, eval_env=Wander(), eval_every=4, progress=False)
    assert without_speed(history) == without_speed(unbroken)
    assert train(new(), total, tmp_path) == history


def test_another_thread_cannot_save_during_training(tmp_path):
    outcomes = []

    def save():
        try:
            outcomes.append(agent.save(tmp_path / "agent.ckpt"))
        except RuntimeError as error:
            outcomes.append(str(error))

    def save_in_a_thread(*_):
        (thread := threading.Thread(target=save)).start()
        thread.join()

    (agent := new()).train(Wander(), 2, callbacks=[save_in_a_thread], progress=False)
    assert "Save from a callback" in outcomes[0] and not (tmp_path / "agent.ckpt").exists()
    save_in_a_thread()
    assert rlphase.load(tmp_path / "agent.ckpt").steps == 2
