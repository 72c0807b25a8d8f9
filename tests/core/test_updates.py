"""Single updates, against values that are worked out in each test.

Every network is one linear layer that starts at zero, and every optimizer is plain gradient descent. On the
observation NOWHERE only the bias acts and learns; each of PLACES adds a row of the kernel of its own.
"""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase.networks import MLP
from tests.kit import TWO, VECTOR

NOWHERE = np.zeros(3, np.float32)
PLACES = np.eye(3, dtype=np.float32)
PUSH, NO_PUSH = spaces.Box(-1.0, 1.0, (1,), np.float32), np.zeros(1, np.float32)
SGD = keras.optimizers.SGD


def near(expected):
    return pytest.approx(np.array(expected, float), abs=1e-5)


def linear():
    return MLP(())


def assign(agent, name, *, kernel=0.0, bias=0.0):
    network = agent.networks[name]
    shapes = [weight.shape for weight in network.get_weights()]
    network.set_weights([np.full(shape, value, np.float32) for shape, value in zip(shapes, (kernel, bias))])


def kernel_of(agent, name):
    return agent.networks[name].get_weights()[0]


def bias_of(agent, name):
    return agent.networks[name].get_weights()[1]


def zeroed(agent):
    for name in agent.networks:
        assign(agent, name)
    return agent


def on_policy(name="PPO", *, steps=2, **settings):
    """Learns from rounds of `steps` in one batch, at a rate of 1."""
    base = {"train_every": steps, "batch_size": steps, "epochs": 1, "normalize_rewards": False, "compile": "eager"}
    config = getattr(rlphase, f"{name}Config")(**base | settings)
    optimizers = {"actor_optimizer": SGD(1.0), "critic_optimizer": SGD(1.0)}
    return zeroed(getattr(rlphase, name)(VECTOR, TWO, torso=linear, config=config, seed=0, **optimizers))


EACH_STEP = {
    "batch_size": 4,
    "replay_capacity": 16,
    "warmup_steps": 0,
    "train_every": 1,
    "updates_per_train": 1,
    "target_sync_every": 1,
    "n_step": 1,
    "compile": "eager",
}


def dqn(**settings):
    """Learns after each step, at a rate of 1."""
    config = rlphase.DQNConfig(**EACH_STEP | {"dueling": False} | settings)
    return zeroed(rlphase.DQN(VECTOR, TWO, torso=linear, optimizer=SGD(1.0), config=config, seed=0))


def twin_critics(name, **settings):
    """Its critics learn after each step, at a rate of 1. SAC's entropy is worth next to nothing."""
    own = {"temperature": 1e-9} if name == "SAC" else {}
    config = getattr(rlphase, f"{name}Config")(**EACH_STEP | own | settings)
    optimizers = {"actor_optimizer": SGD(0.0), "critic_optimizer": SGD(1.0)}
    return zeroed(getattr(rlphase, name)(VECTOR, PUSH, torso=linear, config=config, seed=0, **optimizers))


def play_one_step(agent, action, reward, observation=NOWHERE):
    agent.observe(observation, action, reward, NOWHERE, terminated=True)


# PPO and TRPO


def logits_after_a_round_that_favours_action_0(**settings):
    """The advantages are standardised to +1 for action 0 and -1 for action 1, and the old policy is uniform.

    With p the probability of action 0, the ratios are 2p and 2(1 - p). Unclipped, the mean gain is
    (2p - 2(1 - p)) / 2 = 2p - 1, so an epoch moves the logits by +2p(1 - p) and -2p(1 - p).
    """
    agent = on_policy(**settings)
    play_one_step(agent, 0, 5.0)
    play_one_step(agent, 1, 1.0)
    agent.update()
    return bias_of(agent, "actor")


def test_ppo_makes_the_better_action_likelier():
    # p = 1/2, and 2p(1 - p) = 1/2.
    assert logits_after_a_round_that_favours_action_0(epochs=1) == near([0.5, -0.5])


def test_ppo_stops_once_the_ratios_are_beyond_the_clip():
    # After one epoch p = sigmoid(1) = 0.731. The ratios 1.46 and 0.54 are outside 0.8..1.2, and nothing more moves.
    assert logits_after_a_round_that_favours_action_0(epochs=3, clip=0.2) == near([0.5, -0.5])


def test_ppo_takes_its_ratios_against_the_policy_that_acted_in_every_epoch():
    # The same ratios are inside 0.5..1.5, so the second epoch adds 2p(1 - p) = 0.393. Ratios of 1 would add 0.5.
    p = 1 / (1 + math.exp(-1))
    logit = 0.5 + 2 * p * (1 - p)
    assert logits_after_a_round_that_favours_action_0(epochs=2, clip=0.5) == near([logit, -logit])


def test_the_entropy_bonus_evens_out_the_policy():
    agent = on_policy(entropy_weight=0.5)
    assign(agent, "actor", bias=[math.log(3), 0.0])
    play_one_step(agent, 0, 0.0)
    play_one_step(agent, 1, 0.0)
    agent.update()
    # All advantages are 0. At p = 3/4, the entropy's slope along the first logit is -p(1 - p) log(p / (1 - p)).
    move = 0.5 * 3 / 16 * math.log(3)
    assert bias_of(agent, "actor") == near([math.log(3) - move, move])


def after_a_walk_through_the_places(name, gae_lambda, *, terminated=True):
    """The places are worth 2, 4 and 6, the rewards are 3, 7 and 18, and the discount is 1/2.

    The TD errors are 3 + 4/2 - 2 = 3, 7 + 6/2 - 4 = 6 and 18 - 6 = 12. The walk ends back at the last place, so
    if it times out, the last error is 18 + 6/2 - 6 = 15. An advantage is its error plus lambda/2 of the next one.
    """
    agent = on_policy(name, steps=3, discount=0.5, gae_lambda=gae_lambda)
    assign(agent, "critic", kernel=[[2.0], [4.0], [6.0]])
    agent.observe(PLACES[0], 0, 3.0, PLACES[1], terminated=False)
    agent.observe(PLACES[1], 0, 7.0, PLACES[2], terminated=False)
    agent.observe(PLACES[2], 0, 18.0, PLACES[2], terminated=terminated, truncated=not terminated)
    agent.update()
    return agent


@pytest.mark.parametrize("name", ["PPO", "TRPO"])
@pytest.mark.parametrize(
    ("gae_lambda", "terminated", "advantages"),
    [
        (0.0, True, [3, 6, 12]),
        (0.5, True, [3 + 9 / 4, 6 + 12 / 4, 12]),
        (1.0, True, [3 + 12 / 2, 6 + 12 / 2, 12]),
        (1.0, False, [3 + 13.5 / 2, 6 + 15 / 2, 15]),
    ],
)
def test_the_critic_is_fitted_to_values_plus_advantages(name, gae_lambda, terminated, advantages):
    agent = after_a_walk_through_the_places(name, gae_lambda, terminated=terminated)
    # The loss is the mean of three halved squares, so each row goes a third of the way to its target.
    assert kernel_of(agent, "critic")[:, 0] == near(np.array([2, 4, 6]) + np.array(advantages) / 3)


@pytest.mark.parametrize("name", ["PPO", "TRPO"])
def test_the_actor_follows_the_standardised_advantages(name):
    agent = after_a_walk_through_the_places(name, gae_lambda=0.5)
    advantages = np.array([3 + 9 / 4, 6 + 12 / 4, 12])
    standardised = (advantages - advantages.mean()) / advantages.std()
    # Each row is a third of the batch, and the slope of action 0's log probability along its logit is 1/2.
    assert kernel_of(agent, "actor")[:, 0] == near(standardised / 3 / 2)


# Target networks


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_twin_critics_bootstrap_from_the_lower_target(name):
    agent = twin_critics(name, discount=0.5)
    assign(agent, "target_critic_1", bias=10.0)
    assign(agent, "target_critic_2", bias=6.0)
    agent.observe(NOWHERE, NO_PUSH, 1.0, NOWHERE, terminated=False)
    agent.update()
    # The target is 1 + 6/2 = 4. The loss is the mean of two halved squares, so each critic goes half of the way.
    assert [bias_of(agent, f"critic_{n}")[0] for n in (1, 2)] == near([2, 2])


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_target_critics_move_by_tau(name):
    agent = twin_critics(name, target_tau=0.25)
    assign(agent, "critic_2", bias=8.0)
    assign(agent, "target_critic_2", bias=4.0)
    play_one_step(agent, NO_PUSH, 16.0)
    agent.update()
    # The critics go half of the way from 0 and 8 to 16, and then the targets a quarter of the way from 0 and 4.
    assert [bias_of(agent, f"critic_{n}")[0] for n in (1, 2)] == near([8, 12])
    assert [bias_of(agent, f"target_critic_{n}")[0] for n in (1, 2)] == near([2, 6])


def test_td3s_target_actor_moves_by_tau():
    agent = twin_critics("TD3", target_tau=0.25)
    assign(agent, "actor", bias=2.0)
    play_one_step(agent, NO_PUSH, 0.0)
    agent.update()
    assert bias_of(agent, "target_actor") == near([2 / 4])


def test_dqns_target_moves_by_tau():
    agent = dqn(target_tau=0.25)
    play_one_step(agent, 1, 8.0)
    agent.update()
    # At a rate of 1, the value of the action goes all the way to the reward.
    assert bias_of(agent, "online") == near([0, 8])
    assert bias_of(agent, "target") == near([0, 8 / 4])


# Priorities


@pytest.mark.parametrize(("beta", "weight"), [(1.0, 1 / 4), (0.5, 1 / 2)])
def test_dqn_weighs_down_what_it_draws_more_often(beta, weight):
    agent = dqn(prioritized=True, priority_alpha=1.0, priority_beta=beta, batch_size=2000, warmup_steps=1)
    play_one_step(agent, 0, 1.0, PLACES[0])
    play_one_step(agent, 0, 4.0, PLACES[1])
    agent.update()  # It leaves the errors, 1 and 4, as priorities.
    zeroed(agent)
    play_one_step(agent, 0, 4.0, PLACES[1])  # A new step gets the top priority, 4.
    agent.update()
    # The weights are (1/1)^beta and (1/4)^beta. A row moves by its share of the batch, times weight, times error.
    shares = kernel_of(agent, "online")[:2, 0] / [1 * 1.0, weight * 4.0]
    assert shares.sum() == pytest.approx(1, abs=1e-4)
    assert shares == pytest.approx([1 / 9, 8 / 9], abs=0.03)


# GAIL


def gail(learner, *, rate=0.0, **settings):
    """Its expert takes action 0 at the last place four times, and the fourth ends the task.

    The discriminator's kernel has a row for each place, and then one for each action.
    """
    shown = rlphase.Demonstrations.from_arrays([np.tile(PLACES[2], (5, 1))], [[0] * 4], terminated=[True])
    base = {"batch_size": 4, "updates_per_train": 1, "normalize_observations": False, "compile": "eager"}
    config = rlphase.GAILConfig(**base | settings)
    return zeroed(rlphase.GAIL(learner, shown, torso=linear, optimizer=SGD(rate), config=config))


@pytest.mark.parametrize("learner", [on_policy, dqn])
def test_the_discriminator_raises_the_experts_steps_and_lowers_the_learners(learner):
    agent = gail(learner(), rate=1.0)
    play_one_step(agent, 1, 0.0, PLACES[0])
    play_one_step(agent, 1, 0.0, PLACES[0])
    agent.update()
    # The loss is (softplus(-expert's logit) + softplus(learner's logit)) / 2, whose slopes at 0 are -1/4 and 1/4.
    assert kernel_of(agent, "discriminator")[:, 0] == near([-1 / 4, 0, 1 / 4, 1 / 4, -1 / 4])
    assert agent.reward(PLACES[[2, 0]], np.array([0, 1])) == near([1 / 2, -1 / 2])


def rewards_that_ppo_learns_from(*, terminated, **settings):
    """Two steps, whose logits are 1 + 10 = 11 and 2 - 5 = -3, and for which the env gives 100."""
    agent = gail(on_policy(discount=0.75, gae_lambda=0.0), **settings)
    assign(agent, "discriminator", kernel=[[1.0], [2.0], [0.0], [10.0], [-5.0]])
    agent.observe(PLACES[0], 0, 100.0, PLACES[1], terminated=False)
    agent.observe(PLACES[1], 1, 100.0, NOWHERE, terminated=terminated, truncated=not terminated)
    agent.update()
    # All values are 0, so the critic's targets are the rewards, and each of two rows goes half of the way.
    return 2 * kernel_of(agent, "critic")[:2, 0]


def absorbing_logit(expert_rate, own_rate):
    """The log odds of the expert's and the learner's terminations per step, each raised by 1e-4."""
    return math.log((expert_rate + 1e-4) / (own_rate + 1e-4))


def test_the_learners_rewards_are_the_discriminators_logits():
    assert rewards_that_ppo_learns_from(terminated=True, absorbing_states=False) == near([11, -3])


def test_a_termination_earns_the_absorbing_states_reward_for_ever():
    # From the next step on: 0.75 + 0.75^2 + ... = 3 times. The expert ends 1 step in 4, and the learner 1 in 2.
    assert rewards_that_ppo_learns_from(terminated=True) == near([11, -3 + 3 * absorbing_logit(1 / 4, 1 / 2)])


def test_a_timeout_earns_no_absorbing_reward():
    assert rewards_that_ppo_learns_from(terminated=False) == near([11, -3])


def test_the_reward_form_applies_to_the_absorbing_state_too():
    first, second, absorbing = np.log1p(np.exp([11, -3, absorbing_logit(1 / 4, 1 / 2)]))
    rewards = rewards_that_ppo_learns_from(terminated=True, reward_form=tf.nn.softplus)
    assert rewards == near([first, second + 3 * absorbing])


@pytest.mark.parametrize(("terminated", "bonus"), [(False, 0.0), (True, 3 * absorbing_logit(1 / 4, 1))])
def test_a_replay_is_learned_from_with_the_discriminators_rewards(terminated, bonus):
    agent = gail(dqn(discount=0.75))
    assign(agent, "discriminator", bias=2.0)
    agent.observe(NOWHERE, 1, 100.0, NOWHERE, terminated=terminated, truncated=not terminated)
    agent.update()
    assert bias_of(agent, "online") == near([0, 2 + bonus])
