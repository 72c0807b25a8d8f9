"""A rollout holds the steps of one policy, and suits the number of envs."""

import warnings

import gymnasium as gym
import numpy as np
import pytest

import rlphase
from rlphase import Demonstrations
from tests.kit import TORQUE, TWO, VECTOR, Wander, small


def observe(agent, steps):
    observation = np.ones(3, np.float32)
    for _ in range(steps):
        action, _ = agent.act(observation, explore=True)
        agent.observe(observation, action, float(action), observation, terminated=False)


def test_rollouts_that_are_due_together_are_one_step_from_the_policy_that_played_them():
    agent = small("TRPO", torso=list, mode="graph", settings={"max_kl": 0.01})
    observe(agent, 8 * 16)

    def probabilities():
        weights = np.exp(agent.predict(np.ones((1, 3)), phase=rlphase.EVAL)[0]["logits"][0])
        return weights / weights.sum()

    before = probabilities()
    logged = agent.update()["kl"]
    assert 0 < np.sum(before * np.log(before / probabilities())) == pytest.approx(logged, abs=1e-5)
    assert logged <= 0.01 and agent.updates == 8 * 2


@pytest.mark.parametrize(("overshoot", "still_needed"), [(4, 12), (5, 16)])
def test_at_most_a_quarter_of_a_rollout_is_from_the_policy_before(overshoot, still_needed):
    agent = small("PPO", torso=list)
    observe(agent, 16 + overshoot)
    agent.update()
    assert agent.buffer.steps_until_due == still_needed


@pytest.mark.parametrize(("name", "usual"), [("PPO", 1024), ("TRPO", 2048)])
def test_the_default_rollout_grows_with_the_envs_also_after_loading(name, usual, tmp_path):
    kind = getattr(rlphase, name)
    kind(VECTOR, TWO, torso=list).save(tmp_path / "agent.ckpt")
    buffer = rlphase.load(tmp_path / "agent.ckpt").buffer
    buffer.expect_envs(64)
    assert buffer.size == usual
    buffer.expect_envs(1001)
    assert buffer.size == 16_128  # 16 steps of each env, in whole batches of 128.

    buffer = kind(VECTOR, TWO, torso=list, config=kind.config_class(train_every=usual)).buffer
    with pytest.warns(UserWarning, match="Raise train_every to 16,016"):
        buffer.expect_envs(1001)
    assert buffer.size == usual


@pytest.mark.parametrize("reloaded", [False, True])
def test_steps_from_fill_replay_shorten_the_random_warm_up(reloaded, tmp_path):
    taken = []
    env = gym.wrappers.TransformAction(Wander(action_space=TORQUE), lambda a: taken.append(a[0]) or a, TORQUE)
    agent = small("TD3", torso=list, settings={"warmup_steps": 8, "exploration_noise": 0.0, "train_every": 100})
    agent.networks["actor"].set_weights([np.zeros((3, 1)), np.zeros(1)])  # It chooses the middle, -0.5.
    agent.fill_replay(
        Demonstrations.from_arrays([np.zeros((6, 3))], [np.zeros((5, 1))], rewards=[np.zeros(5)], terminated=[True])
    )
    if reloaded:
        agent.save(tmp_path / "agent.ckpt")
        agent = rlphase.load(tmp_path / "agent.ckpt")
    with warnings.catch_warnings(action="ignore"):
        agent.train(env, 6, progress=False)
    assert [action == -0.5 for action in taken] == [False] * 3 + [True] * 3
