import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase import EVAL, TRAIN
from rlphase.optimizers import Adam
from tests.kit import TORQUE, VECTOR, Recorder, Wander, identical, layers, recorded, small, values

ZERO = np.zeros(3, np.float32)
EACH_STEP = {"warmup_steps": 0, "train_every": 1, "n_step": 1, "policy_delay": 1}
TINY = {"actor_width": 4, "critic_width": 5}


def by_hand(**settings):
    """An XQC on the atoms -1, 0 and 1, whose networks give constants, and whose critics stand still."""
    settings = EACH_STEP | {"discount": 0.5, "atoms": 3, "v_max": 1.0, "normalize_rewards": False} | settings
    agent = small("XQC", torso=list, critic_optimizer=Adam(0.0), settings=settings)
    outputs = {
        "actor": [0.0, -5.0],
        "critic_1": np.log([0.2, 0.3, 0.5]),
        "critic_2": np.log([0.1, 0.8, 0.1]),
        "target_critic_1": np.log([0.1, 0.2, 0.7]),
        "target_critic_2": np.log([0.2, 0.4, 0.4]),  # The lower mean.
    }
    for name, bias in outputs.items():
        network = agent.networks[name]
        network.set_weights([np.zeros(network.weights[0].shape), np.array(bias)])
    return agent


def cross_entropy(target):
    return -(np.dot(target, np.log([0.2, 0.3, 0.5])) + np.dot(target, np.log([0.1, 0.8, 0.1]))) / 2


@pytest.mark.parametrize(
    ("terminated", "target", "outside"),
    # The atoms move to 0.25, 0.75 and 1.25, with the masses 0.2, 0.4 and 0.4; or all of them to 0.75.
    [(False, [0, 0.15 + 0.1, 0.05 + 0.3 + 0.4], 0.4), (True, [0, 0.25, 0.75], 0.0)],
)
def test_the_target_and_the_losses(terminated, target, outside):
    agent = by_hand(temperature=1e-9)
    agent.observe(ZERO, [0.0], 0.75, ZERO, terminated=terminated)
    metrics = agent.update()
    assert metrics["loss"] == pytest.approx(cross_entropy(target))
    assert metrics["outside_support"] == pytest.approx(outside)
    assert metrics["mean_q"] == pytest.approx((0.3 + 0.0) / 2)
    assert metrics["actor_loss"] == pytest.approx(0.0, abs=1e-6)  # Minus the lower of those two values.


def test_the_entropy_moves_the_target_and_counts_in_the_actors_loss():
    agent = by_hand(temperature=0.1, batch_size=20_000)
    agent.observe(ZERO, [0.0], 0.0, ZERO, terminated=False)
    metrics = agent.update()
    bonus = 0.1 * (0.5 * np.log(2 * np.pi * np.e) - 5)
    low, middle, high = 0.5 * (np.array([-1, 0, 1]) + bonus)  # About -0.68, -0.18 and 0.32.
    at_minus_1 = -0.2 * low - 0.4 * middle
    at_1 = 0.4 * high
    assert metrics["loss"] == pytest.approx(cross_entropy([at_minus_1, 1 - at_minus_1 - at_1, at_1]), rel=2e-3)
    assert metrics["actor_loss"] == pytest.approx(-bonus, rel=0.01)


def test_each_pass_has_its_phase_and_its_batch():
    agent = small("XQC", torso=Recorder, settings=EACH_STEP)
    agent.observe(ZERO, [0.0], 1.0, ZERO, terminated=False)
    for network in agent.networks.values():
        recorded(network)
    agent.update()
    passes = {name: recorded(network) for name, network in agent.networks.items()}
    assert passes["actor"] == [(EVAL, 8), (TRAIN, 8)]
    assert passes["critic_1"] == passes["critic_2"] == [(TRAIN, 16), (EVAL, 8)]
    assert passes["target_critic_1"] == passes["target_critic_2"] == [(TRAIN.probe(), 16)]


def column_lengths(network):
    return [np.linalg.norm(weight, axis=0) for weight in values(network.trainable_weights) if weight.ndim == 2]


def test_its_own_kernels_keep_columns_of_length_1_and_the_targets_do_not():
    optimizers = {"actor_optimizer": Adam(0.3), "critic_optimizer": Adam(0.3)}
    agent = small("XQC", torso=None, settings=TINY | {"target_tau": 0.5}, **optimizers)
    before = values(agent.networks["actor"].weights)
    for steps in (0, 16):
        agent.train(Wander(action_space=TORQUE), steps, progress=False)
        for name in ("actor", "critic_1", "critic_2"):
            lengths = column_lengths(agent.networks[name])
            assert len(lengths) == 3 and np.concatenate(lengths) == pytest.approx(1, abs=1e-5)
    assert not identical(values(agent.networks["actor"].weights), before)
    assert np.concatenate(column_lengths(agent.networks["target_critic_1"])).min() < 0.99


def test_a_users_torso_is_left_as_it_is():
    agent = small("XQC", torso=lambda: layers.Dense(4, kernel_initializer="ones"))
    agent.train(Wander(action_space=TORQUE), 16, progress=False)
    torso, head = column_lengths(agent.networks["actor"])
    assert torso == pytest.approx(np.sqrt(3), abs=0.01) and head == pytest.approx(1, abs=1e-5)


IMAGE = spaces.Box(0, 255, (12, 12, 3), np.uint8)


@pytest.mark.parametrize("space", [IMAGE, spaces.Dict(camera=IMAGE, joints=VECTOR, gear=spaces.Discrete(3))])
def test_the_blocks_follow_the_encoder_of_an_image(space):
    env = Wander(space, TORQUE)
    agent = small("XQC", env, torso=None, settings=TINY)
    assert np.isfinite(agent.train(env, 12, progress=False)[-1]["loss"])
    assert [len(lengths) for lengths in column_lengths(agent.networks["actor"])[-3:]] == [4, 4, 2]


def test_it_learns_from_a_discriminator_on_a_scale_of_its_rewards():
    env = Wander(action_space=TORQUE)
    gail = small("GAIL", env, torso=list, learner=small("XQC", env, torso=list))
    row = gail.train(env, 16, progress=False)[-1]
    assert np.isfinite(row["loss"]) and row["outside_support"] < 0.1
    assert gail.buffer.snapshot()["reward_scales"][1]["largest_value"] > 0


def test_the_published_settings_can_be_changed():
    config = rlphase.XQCConfig.published(discount=0.95)
    assert (config.discount, config.blocks, config.critic_width, config.updates_per_train) == (0.95, 4, 512, 2)
    assert (config.atoms, config.temperature, config.n_step) == (101, 0.01, 1)
