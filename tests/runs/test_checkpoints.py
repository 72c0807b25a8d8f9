import errno
import os
import tracemalloc

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import _archive
from rlphase.runs import _checkpoints
from tests.kit import (
    AGENTS,
    ROOT,
    TWO,
    VECTOR,
    Wander,
    agent_values,
    env_for,
    identical,
    layers,
    python,
    recurrent,
    small,
)

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")


def masked():
    return Wander(action_space=spaces.Discrete(3), masks="info")


def noisy():
    return [layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(4)]


def build(case):
    """An agent and its env."""
    settings = {"normalize_observations": True}
    if case == "Rainbow":
        settings |= {
            "prioritized": True,
            "noisy": True,
            "frame_stack": 2,
            "sequence_length": 2,
            "burn_in": 1,
            "replay_capacity": 16,
            "epsilon": 0.3,
        }
        return small("DQN", masked(), torso=recurrent, settings=settings), masked()
    if case == "recurrent PPO":
        return small("PPO", masked(), torso=recurrent, settings=settings | {"sequence_length": 4}), masked()
    return small(case, torso=noisy, settings=settings, mode="xla" if case == "DQN" else "eager"), env_for(case)


CASES = [*AGENTS, "Rainbow", "recurrent PPO"]


def finish_all(folder):
    for case in CASES:
        agent, env = build(case)
        agent.restore(f"{folder}/{case}")
        agent.train(env, 12, progress=False)
        agent.save(f"{folder}/{case} resumed")


def test_every_agent_resumes_in_mid_episode_in_a_new_process_bit_for_bit(tmp_path):
    for case in CASES:
        agent, env = build(case)
        agent.train(
            env,
            32,
            log_every=20,
            callbacks=[lambda agent, row, case=case: agent.steps == 20 and agent.save(tmp_path / case)],
            progress=False,
        )
        agent.save(tmp_path / f"{case} unbroken")
    python("-c", f"from tests.runs.test_checkpoints import finish_all; finish_all({str(tmp_path)!r})")
    for case in CASES:
        assert (tmp_path / f"{case} resumed").read_bytes() == (tmp_path / f"{case} unbroken").read_bytes(), case


def plain(units=2, **options):
    return small("DQN", torso=lambda: layers.Dense(units), **options)


@pytest.fixture
def saved(tmp_path):
    agent = plain()
    agent.train(Wander(), 14, progress=False)
    agent.save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (gym.vector.SyncVectorEnv([Wander]), "vector env"),
        (gym.wrappers.TransformObservation(Wander(), lambda x: x + 1, VECTOR), "another way"),
    ],
)
def test_the_user_is_told_when_episodes_start_afresh(saved, env, words):
    (agent := plain()).restore(saved)
    with pytest.warns(UserWarning, match=f"afresh.*{words}"):
        assert agent.train(env, 4, progress=False)[-1]["updates"] == 2


def test_without_its_replay_an_agent_warms_up_again(saved):
    (agent := plain()).restore(saved)
    agent.save(saved, replay=False)
    agent.restore(saved)
    assert [row["updates"] for row in agent.train(Wander(), 12, log_every=2, progress=False)] == [1, 1, 1, 1, 1, 2]


def test_damage_anywhere_is_found_before_anything_changes(saved):
    agent, whole = plain(seed=1), saved.read_bytes()
    before = agent_values(agent)
    for position in [*range(30), *range(30, len(whole), 97), len(whole) - 1]:
        for broken in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            saved.write_bytes(broken)
            with pytest.raises(ValueError, match="saved'.*damaged"):
                agent.restore(saved)
    assert identical(agent_values(agent), before) and agent.steps == 0


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: plain(units=3), "online variables"),
        (lambda: plain(env=Wander(spaces.Discrete(3))), "observation space"),
        (lambda: plain(settings={"replay_capacity": 50}), "replay_capacity"),
        (lambda: plain(optimizer=rlphase.optimizers.Evolutionary(0.1)), "optimizer variables"),
        (lambda: small("CategoricalDQN"), "For agent"),
    ],
)
def test_another_agents_checkpoint_is_refused(saved, make, words):
    agent = make()
    before = agent_values(agent)
    with pytest.raises(ValueError, match=words):
        agent.restore(saved)
    assert identical(agent_values(agent), before)


def test_newer_versions_and_other_kinds_are_refused(saved):
    with pytest.raises(ValueError, match="not a demonstrations file"):
        rlphase.Demonstrations.load(saved)
    _archive.write(saved, "checkpoint", 3, {})
    with pytest.raises(ValueError, match="newer.*Upgrade"):
        plain().restore(saved)


def test_a_full_disk_spares_the_last_checkpoint(saved, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="saved'.*No space left"):
        plain().save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_saving_streams_the_replay(tmp_path):
    env = Wander(spaces.Box(0, 255, (100_000,), np.uint8))
    agent = small(
        "DQN", env, torso=lambda: layers.Lambda(lambda x: x[:, :1]), settings={"warmup_steps": 999, "epsilon": 1.0}
    )
    agent.train(env, 200, progress=False)
    tracemalloc.start()
    agent.save(tmp_path / "large")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * (tmp_path / "large").stat().st_size


def version_1_agent():
    """Spelled out, so that no later default changes it."""
    config = rlphase.DQNConfig(
        batch_size=4, replay_capacity=16, warmup_steps=4, train_every=2, updates_per_train=1, n_step=2, dueling=False,
        prioritized=True, normalize_observations=True, compile="eager",
    )  # fmt: skip
    return rlphase.DQN(VECTOR, TWO, torso=noisy, optimizer=rlphase.optimizers.Adam(0.01), config=config, seed=1)


@pytest.mark.skipif(not rlphase._stack.KERAS_3, reason="its dropout seeds are Keras 3's")
@pytest.mark.filterwarnings("error:The agent is restored")
def test_format_version_1_opens_whole(tmp_path):
    agent = version_1_agent()
    agent.restore(ROOT / "tests/fixtures/version_1.ckpt")
    assert (agent.steps, agent.updates) == (21, 8)
    stored = _archive.read(ROOT / "tests/fixtures/version_1.ckpt", "checkpoint", 1)["variables"]
    (mean, deviation), (gamma, beta, centre, variance, kernel, bias, head, offset, _) = (
        stored["normalizer"][0],
        stored["online"],
    )
    expected = (
        (((1 - mean) / deviation - centre) / np.sqrt(variance + 1e-3) * gamma + beta) @ kernel + bias
    ) @ head + offset
    assert agent.predict(np.ones((1, 3)), phase=rlphase.EVAL)[0]["q_values"][0] == pytest.approx(expected, abs=1e-5)
    assert agent.train(Wander(), 1, progress=False)[-1]["updates"] == 9


def version_1_imitator(name):
    """GAIL over a learner of each other family, so that every kind of part is in a fixture."""
    env, torso = env_for("SAC"), lambda: layers.Dense(2)
    own = {"train_every": 8, "epochs": 1} if name == "PPO" else {"replay_capacity": 16, "warmup_steps": 8}
    config = getattr(rlphase, f"{name}Config")(batch_size=4, compile="eager", **own)
    learner = getattr(rlphase, name)(env.observation_space, env.action_space, torso=torso, config=config, seed=1)
    shown = rlphase.Demonstrations.from_arrays([np.ones((2, 3))], [[0.25]], terminated=[True])
    config = rlphase.GAILConfig(batch_size=4, updates_per_train=1, normalize_observations=True, compile="eager")
    return rlphase.GAIL(learner, shown, torso=torso, config=config), env


@pytest.mark.skipif(not rlphase._stack.KERAS_3, reason="it was written with Keras 3")
@pytest.mark.filterwarnings("error:The agent is restored")
@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3"])
def test_format_version_1_of_the_other_agents_opens_whole(name, tmp_path):
    (agent, env), fixture = version_1_imitator(name), ROOT / f"tests/fixtures/version_1_{name.lower()}.ckpt"
    agent.restore(fixture)
    agent.save(tmp_path / "again")
    migrated, again = (
        tf.nest.flatten(_checkpoints.read(path) | {"defaults": None}) for path in (fixture, tmp_path / "again")
    )
    assert identical(migrated, again)
    assert agent.train(env, 5, progress=False)[-1]["steps"] == 16


def test_a_new_rate_for_a_keras_optimizer_survives_a_restore(tmp_path):
    small("DQN", optimizer=keras.optimizers.Adam(0.5)).save(tmp_path / "old")
    small("DQN", optimizer=(optimizer := keras.optimizers.Adam(0.25))).restore(tmp_path / "old")
    assert float(optimizer.learning_rate) == 0.25


@pytest.mark.parametrize("wrap", [lambda agent: agent, lambda agent: small("GAIL", learner=agent)])
def test_another_support_is_refused(wrap, tmp_path):
    wrap(small("CategoricalDQN")).save(tmp_path / "old")
    with pytest.raises(ValueError, match="v_min and v_max"):
        wrap(small("CategoricalDQN", settings={"v_max": 500.0})).restore(tmp_path / "old")
