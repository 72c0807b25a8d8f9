"""The warning for values that run away behind a BatchNorm."""

import gymnasium as gym
import keras
import pytest

from rlphase import TRAIN, Phases
from tests.kit import Wander, layers, small

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def train(value, reward=1.0, norm=layers.BatchNormalization, **settings):
    """Every value starts near `value`, and no return passes 10 times `reward`."""
    env = gym.wrappers.TransformReward(Wander(), lambda _: reward)

    def network():
        return [
            norm(),
            layers.Dense(2, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(value)),
        ]

    agent = small("DQN", env, torso=None, network=network, settings={"discount": 0.9, **settings})
    agent.train(env, 32, progress=False)
    assert agent.updates > 1


@pytest.mark.parametrize(("value", "reward", "limit"), [(25, 1, 10), (-700, -30, 300)])
def test_values_far_past_every_return_draw_one_warning(value, reward, limit):
    with pytest.warns(UserWarning, match=f"no return can pass {limit}. BatchNorm.*TRAIN.probe") as warned:
        train(value, reward)
    assert len(warned) == 1


@pytest.mark.parametrize(
    "case",
    [
        {"value": 15},
        {"value": 500, "reward": 30},
        {"value": 25, "norm": layers.LayerNormalization},
        {"value": 25, "phases": Phases(target=TRAIN.probe())},
    ],
)
def test_possible_values_and_other_causes_do_not(case):
    train(**case)
