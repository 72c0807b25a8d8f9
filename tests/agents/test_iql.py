import math

import numpy as np
import pytest
from gymnasium import spaces

from rlphase import EVAL, IQL, Demonstrations
from rlphase.optimizers import Adam
from tests.kit import Wander, recurrent, small

ZEROS = np.zeros((2, 3), np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:.*has not moved")  # Kernels, on observations of 0.


def linear(env=None, **settings):
    optimizers = {"actor_optimizer": Adam(0.03), "critic_optimizer": Adam(0.03)}
    settings = {"batch_size": 500, "target_tau": 0.2, **settings}
    return small("IQL", env, mode="graph", torso=list, settings=settings, **optimizers)


def bandit(actions, rewards):
    count = len(actions)
    return Demonstrations.from_arrays(
        [ZEROS] * count, [[each] for each in actions], rewards=[[each] for each in rewards], terminated=[True] * count
    )


@pytest.mark.parametrize(("expectile", "sharpness"), [(0.8, 0.5), (0.5, 1.0)])
def test_the_value_is_an_expectile_and_the_policy_weighs_advantages(expectile, sharpness):
    agent = linear(expectile=expectile, sharpness=sharpness)
    row = agent.train_offline(bandit([0, 1], [10.0, 30.0]), 400, log_every=200, progress=False)[-1]
    assert row["mean_q"] == pytest.approx(20, abs=0.5)
    # Standardised, the actions are worth -1 and 1. The expectile v solves e (1 - v) = (1 - e) (1 + v).
    value = 2 * expectile - 1
    assert agent.networks["value"].get_weights()[-1] == pytest.approx([value], abs=0.05)
    logits = agent.predict(ZEROS[:1], phase=EVAL)[0]["logits"][0]
    assert logits[1] - logits[0] == pytest.approx(sharpness * 2 / math.hypot(1, value), rel=0.12)


def test_tiny_advantages_of_continuous_actions_are_not_magnified():
    cases = [(side, action) for side in (-1.0, 1.0) for action in (-0.5, 0.5)]
    logs = Demonstrations.from_arrays(
        [ZEROS + side for side, _ in cases],
        [[[action]] for _, action in cases],
        rewards=[[side + action / 10] for side, action in cases],
        terminated=[True] * 4,
    )
    agent = linear(Wander(action_space=spaces.Box(-1, 1, (1,))), expectile=0.5)
    agent.train_offline(logs, 300, progress=False)
    # Returns deviate by 1, so the weights are exp(3 * ±0.05 / 0.25). By the advantages' own spread, it would be 0.5.
    assert agent.act(ZEROS[0])[0] == pytest.approx([0.5 * math.tanh(0.6)], abs=0.08)


def test_tiny_advantages_count_in_full_if_every_part_of_the_action_is_discrete():
    cases = [(side, action) for side in (-1.0, 1.0) for action in (0, 1)]
    logs = Demonstrations.from_arrays(
        [ZEROS + side for side, _ in cases],
        [{"gear": [action]} for _, action in cases],
        rewards=[[side + action / 10] for side, action in cases],
        terminated=[True] * 4,
    )
    agent = linear(Wander(action_space=spaces.Dict(gear=spaces.Discrete(2))), expectile=0.5, sharpness=0.5)
    agent.train_offline(logs, 300, progress=False)
    logits, _ = agent.networks["actor"](ZEROS[:1], phase=EVAL)
    # The weights are exp(±0.5). With the floor for continuous actions, the logits would differ by 0.2.
    assert float(logits[0, 1] - logits[0, 0]) == pytest.approx(1.0, abs=0.25)


def test_it_joins_the_good_parts_of_two_episodes():
    """From A, action 1 leads to B, where the only log is poor. Another log shows what pays in B."""
    a, b, end = [1.0, 0, 0], [0, 1.0, 0], [0, 0, 1.0]
    logs = Demonstrations.from_arrays(
        [[a, b, end], [b, end], [a, end]],
        [[1, 0], [1], [0]],
        rewards=[[0, 0], [4], [1]],
        terminated=[True] * 3,
    )
    agent = linear(n_step=1)
    agent.train_offline(logs, 300, progress=False)
    assert [agent.act(np.float32(seen))[0] for seen in (a, b)] == [1, 1]


def test_the_unit_and_the_offset_of_rewards_change_nothing():
    def learned(change):
        random = np.random.default_rng(0)
        observations, actions = random.normal(size=(4, 11, 3)), random.integers(2, size=(4, 10))
        rewards = change(actions * observations[:, :-1, 0])
        logs = Demonstrations.from_arrays(
            list(observations), list(actions), rewards=list(rewards), terminated=[False] * 4
        )
        agent = linear(discount=0.5)
        agent.train_offline(logs, 40, progress=False)
        return agent.networks["actor"].get_weights()[0]

    plain = learned(lambda rewards: rewards)
    assert plain[0, 1] - plain[0, 0] > 0.5
    assert learned(lambda rewards: 1000 * rewards - 5000) == pytest.approx(plain, abs=0.02)
    assert learned(lambda rewards: rewards / 1000) == pytest.approx(plain, abs=0.02)


def test_discrete_and_continuous_actions_together():
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 4, (1,))])
    observations = [ZEROS] * 2
    actions = [(np.array([0]), np.float32([[1.0]])), (np.array([1]), np.float32([[3.0]]))]
    logs = Demonstrations.from_arrays(observations, actions, rewards=[[0.0], [1.0]], terminated=[True] * 2)
    agent = linear(Wander(action_space=space))
    agent.train_offline(logs, 200, progress=False)
    choice, amount = agent.act(ZEROS[0])[0]
    assert choice == 1 and amount == pytest.approx([3], abs=0.2)


def test_a_network_with_state_is_refused():
    with pytest.raises(ValueError, match="frame_stack"):
        small("IQL", torso=recurrent)


@pytest.mark.parametrize(
    ("actions", "width"),
    [
        (spaces.Discrete(2), 64),
        (spaces.Dict(gear=spaces.Discrete(2), lights=spaces.MultiBinary(2)), 64),
        (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 4, (1,))]), 128),
    ],
)
def test_the_default_actor_is_the_small_one_only_if_every_part_of_the_action_is_discrete(actions, width):
    agent = IQL(spaces.Box(-1, 1, (3,)), actions)
    shapes = [tuple(variable.shape) for variable in agent.networks["actor"].trainable_variables]
    assert [shape for shape in shapes if len(shape) == 2][:2] == [(3, width), (width, width)]
