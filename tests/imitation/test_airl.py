import functools
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import rlphase
from rlphase import Demonstrations
from rlphase.imitation._steps import Steps
from rlphase.optimizers import Adam
from tests.kit import Counting, Wander, env_for, layers, small

PLACES = np.eye(3, dtype=np.float32)


def linear(learner=None, env=None, **options):
    """The reward is 1, 2 or 3 times each entry of the observation, and 10 for action 1. The shaping is the third."""
    learner = learner or small("PPO", torso=list, settings={"discount": 0.5})
    agent = small("AIRL", env, learner=learner, torso=list, optimizer=Adam(0.0), **options)
    agent.networks["reward"].set_weights([np.array([[1.0], [2], [3], [0], [10]]), np.zeros(1)])
    agent.networks["shaping"].set_weights([np.array([[0.0], [0], [1]]), np.zeros(1)])
    return agent


@pytest.mark.parametrize(("share", "probability"), [(0.0, 3 / 4), (0.5, 5 / 8)])
def test_the_logit_is_the_shaped_reward_less_the_log_probability(share, probability):
    shown = Demonstrations.from_arrays([PLACES[[2, 0]]], [[1]], terminated=[False])
    agent = linear(shown=shown, settings={"past_share": share, "normalize_observations": False})
    agent.networks["actor"].set_weights([np.zeros((3, 2)), np.log([1.0, 3.0])])
    for _ in range(16):
        agent.observe(PLACES[0], 0, 100.0, PLACES[2], terminated=False, truncated=True)
    metrics = agent.update()
    expert, own = 13 + 0 - 1 - math.log(probability), 1 + 0.5 - 0 - math.log(1 - probability)
    assert metrics["learned_reward"] == pytest.approx(own)
    assert metrics["discriminator_loss"] == pytest.approx(np.log1p(np.exp([-expert, own])).mean())
    assert (metrics["expert_accuracy"], metrics["learner_accuracy"]) == (1, 0)
    assert agent.reward(PLACES, [0, 0, 1]).tolist() == [1, 2, 13]


def test_a_state_only_reward_needs_no_actions():
    agent = small("AIRL", torso=list, settings={"state_only": True})
    agent.networks["reward"].set_weights([np.array([[1.0], [2], [3]]), np.zeros(1)])
    assert agent.reward(PLACES).tolist() == [1, 2, 3]


def test_amounts_are_judged_as_the_env_got_them():
    def log_prob(name, action):
        env = env_for("SAC")
        agent = small("AIRL", env, learner=small(name, env, torso=list), torso=list, settings={"past_share": 0.0})
        steps = Steps([np.zeros((1, 3), np.float32)], np.float32([[action]]), [], None)
        return float(agent._log_probs(steps)[0])

    log_normal = -0.5 * math.log(2 * math.pi)
    assert log_prob("PPO", 7.0) == pytest.approx(log_normal + 0.5 - 0.5 * math.e)  # At 1, with a log deviation of -0.5.
    assert log_prob("SAC", 0.5) == pytest.approx(log_normal - 0.5 * math.atanh(0.5) ** 2 - math.log(0.75))


@functools.cache
def paying():
    agent = linear()
    agent._absorbing.logit = -100.0
    return agent


# Counting(2) shows [2, episode, step]. Its first episode terminates, and gains half of the final shaping, 2, and
# once the absorbing logit. The second times out.
PAID = [12, 15 + 1 - 100, 14, 17]


def test_an_env_pays_the_learned_reward():
    env, paid, own = paying().reward_env(Counting(2)), [], []
    with pytest.raises(gym.error.ResetNeeded):
        env.step(1)
    for _ in range(2):
        env.reset()
        for _, reward, _, _, info in (env.step(1), env.step(1)):
            paid.append(reward), own.append(info["env_reward"])
    assert paid == PAID and own == [1, 2, 1, 2]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_pays_the_same_in_every_autoreset_mode(mode):
    env = paying().reward_env(gym.vector.SyncVectorEnv([lambda: Counting(2), lambda: Counting(9)], autoreset_mode=mode))
    expected = [*PAID[:2], 0, *PAID[2:]] if mode is AutoresetMode.NEXT_STEP else PAID
    env.reset()
    for step, wanted in enumerate(expected):
        _, rewards, terminated, truncated, infos = env.step(np.array([1, 0]))
        assert rewards.tolist() == [wanted, 9 + 3 * step] and infos["env_reward"][1] == step + 1
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            env.reset(options={"reset_mask": terminated | truncated})


def test_a_loaded_agent_pays_the_same_and_any_agent_trains_on_it(tmp_path):
    agent = small("AIRL", torso=list)
    agent.train(Wander(), 16, progress=False)
    agent.save(tmp_path / "airl", replay=False)
    returns = [
        small("DQN", torso=list).train(each.reward_env(Wander()), 16, progress=False)[-1]["train/return"]
        for each in (agent, rlphase.load(tmp_path / "airl"))
    ]
    assert returns[0] == returns[1] != 0


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: linear(small("DQN", torso=list)), "probability of each action.*PPO, TRPO or SAC"),
        (lambda: linear(small("PPO", torso=list, settings={"frame_stack": 2})), "no frame_stack"),
        (lambda: linear(small("PPO", torso=lambda: layers.GRU(2), settings={"sequence_length": 2})), "no state"),
        (lambda: linear(shown=Demonstrations.from_arrays([PLACES])), "no actions"),
        (lambda: paying().reward_env(env_for("SAC")), "action space"),
        (lambda: rlphase.AIRLConfig(past_share=2), "past_share"),
    ],
)
def test_what_cannot_work_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()
