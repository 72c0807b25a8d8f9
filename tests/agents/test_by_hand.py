"""The agents' targets and losses, on linear networks with known weights, against values worked by hand."""

import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase.networks import MLP
from rlphase.objectives import Softmax
from rlphase.optimizers import Adam
from tests.kit import TWO

NUMBER = spaces.Box(-np.inf, np.inf, (1,), np.float32)
UNIT = spaces.Box(-1.0, 1.0, (1,), np.float32)
ONE_UPDATE = {"compile": "eager", "discount": 0.5, "warmup_steps": 0, "train_every": 1, "updates_per_train": 1}
ONE_UPDATE |= {"replay_capacity": 20, "n_step": 1, "batch_size": 4}


@pytest.fixture
def seeded():
    """Each agent here has its own seed. Setting the global one would empty TensorFlow's caches, which slows a test."""


def no_torso():
    return MLP(())


def set_linear(agent, **networks):
    """Each network gets a pair: its slopes, with a row for each input, and its offsets."""
    for name, (slopes, offsets) in networks.items():
        network = agent.networks[name]
        values = {2: slopes, 1: offsets}
        network.set_weights([np.reshape(values[each.ndim], each.shape) for each in network.get_weights()])


def observe(agent, observation, action, reward, following, *, terminated=False, **more):
    action = action if agent.action_space == TWO else np.float32([action])
    agent.observe(np.float32([observation]), action, reward, np.float32([following]), terminated=terminated, **more)


def normal_log_density(values, mean, deviation):
    return -0.5 * ((values - mean) / deviation) ** 2 - math.log(deviation * math.sqrt(2 * math.pi))


# DQN


def dqn(**settings):
    """In observation 1 the online values are 1 and 3. In observation 2 they are 4 and 3, and the target's 6 and 10."""
    config = rlphase.DQNConfig(**ONE_UPDATE | {"dueling": False} | settings)
    agent = rlphase.DQN(NUMBER, TWO, torso=no_torso, optimizer=Adam(0.0), config=config, seed=0)
    set_linear(agent, online=([3, 0], [-2, 3]), target=([3, 5], [0, 0]))
    observe(agent, 1, 0, 2.0, 2)
    return agent


@pytest.mark.parametrize(("double", "next_value"), [(True, 6), (False, 10)])
def test_double_dqn_values_the_online_networks_choice_by_the_target(double, next_value):
    assert dqn(double=double).update()["loss"] == pytest.approx(0.5 * (2 + 0.5 * next_value - 1) ** 2)


def test_the_conservative_penalty_is_the_soft_maximum_less_the_value_taken():
    penalty = math.log(math.exp(1) + math.exp(3)) - 1
    assert dqn(conservative_weight=0.25).update()["loss"] == pytest.approx(0.5 * 4**2 + 0.25 * penalty)


def test_the_target_moves_by_target_tau_in_every_target_sync_every_updates():
    agent = dqn(target_tau=0.25, target_sync_every=2)
    agent.update()
    assert agent.networks["target"].get_weights()[1].tolist() == [0, 0]
    observe(agent, 2, 0, 0.0, 2)
    agent.update()
    assert agent.networks["target"].get_weights()[1].tolist() == [-0.5, 0.75]


def test_a_dueling_head_adds_centred_advantages_to_a_value():
    agent = rlphase.DQN(NUMBER, TWO, torso=no_torso, config=rlphase.DQNConfig(**ONE_UPDATE))
    set_linear(agent, online=([0, 0, 0], [10, 1, 5]))
    assert agent.predict(np.zeros((1, 1)), phase=rlphase.EVAL)[0]["q_values"].tolist() == [[8, 12]]


def test_epsilon_is_the_share_of_random_actions():
    agent = dqn(epsilon=0.4, act_with="numpy")
    actions = [agent.act(np.float32([1]), explore=True)[0] for _ in range(1000)]
    assert actions.count(0) / 1000 == pytest.approx(0.4 / 2, abs=0.04)


def test_categorical_dqn_projects_the_next_returns_onto_its_atoms():
    config = rlphase.CategoricalDQNConfig(**ONE_UPDATE, dueling=False, atoms=3, v_min=0.0, v_max=4.0)
    agent = rlphase.CategoricalDQN(NUMBER, TWO, torso=no_torso, config=config, seed=0)
    online = np.log([[0.2, 0.3, 0.5], [0.8, 0.1, 0.1]])
    target = np.log([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]])
    set_linear(agent, online=(np.zeros(6), online), target=(np.zeros(6), target))
    observe(agent, 0, 0, 1.0, 0)
    # The atoms 0, 2 and 4 lead to the returns 1, 2 and 3. The first and the last are halfway between two atoms.
    projected = [0.5 / 2, 0.5 / 2 + 0.25 + 0.25 / 2, 0.25 / 2]
    assert agent.update()["loss"] == pytest.approx(-np.dot(projected, online[0]), rel=1e-5)


# SAC and TD3


def actor_critic(kind, **settings):
    """An agent that keeps the `targets` and the `batch` of its critics' loss. Only its temperature learns."""

    class Spied(kind):
        def critic_loss(self, values, targets, batch):
            self.targets = targets.numpy()
            self.batch = batch
            return super().critic_loss(values, targets, batch)

    config = kind.config_class(**ONE_UPDATE | {"policy_delay": 1} | settings)
    optimizers = {"actor_optimizer": Adam(0.0), "critic_optimizer": Adam(0.0)}
    agent = Spied(NUMBER, UNIT, torso=no_torso, config=config, seed=0, **optimizers)
    set_linear(agent, critic_1=([1, 0], 7), critic_2=([1, 0], 3))
    if "target_critic_1" in agent.networks:
        # The lower of the two is the next observation plus the next action.
        set_linear(agent, target_critic_1=([1, 1], 5), target_critic_2=([1, 1], 0))
    observe(agent, 1, 0.25, 3.0, 2)
    return agent


def td3(next_action, **settings):
    agent = actor_critic(rlphase.TD3, **settings)
    set_linear(agent, actor=(0, math.atanh(-0.25)), target_actor=(0, math.atanh(next_action)))
    return agent


def next_actions_of(agent):
    agent.update()
    return (agent.targets - 3.0) / 0.5 - 2


def test_td3_bootstraps_from_the_target_actor_and_the_lower_target_critic():
    agent = td3(0.5, target_noise=0.0)
    metrics = agent.update()
    target = 3 + 0.5 * (2 + 0.5)
    assert agent.targets == pytest.approx([target] * 4)
    assert metrics["loss"] == pytest.approx((0.5 * (8 - target) ** 2 + 0.5 * (4 - target) ** 2) / 2)
    assert metrics["actor_loss"] == pytest.approx(-8)


def test_td3_smooths_its_targets_with_clipped_noise():
    noise = next_actions_of(td3(0.5, batch_size=8000, target_noise=0.2, target_noise_clip=0.3)) - 0.5
    assert (noise.min(), noise.max()) == pytest.approx((-0.3, 0.3), abs=1e-5)
    # A normal draw is within one deviation 68.3% of the time, and beyond one and a half 13.4%.
    assert np.mean(np.abs(noise) < 0.2) == pytest.approx(0.683, abs=0.02)
    assert np.mean(np.abs(noise) > 0.2999) == pytest.approx(0.134, abs=0.02)


def test_td3_keeps_a_smoothed_action_within_the_bounds():
    actions = next_actions_of(td3(0.9, batch_size=200, target_noise=1.0))
    assert (actions.min(), actions.max()) == pytest.approx((0.4, 1.0), abs=1e-5)


def test_exploration_noise_is_the_deviation_of_td3s_actions():
    agent = td3(0.0, exploration_noise=0.2, act_with="numpy")
    actions = [agent.act(np.float32([1]), explore=True)[0] for _ in range(1000)]
    assert (np.mean(actions), np.std(actions)) == pytest.approx((-0.25, 0.2), abs=0.02)


def test_critics_weigh_their_losses_by_priorities_that_follow_their_mean_error():
    priorities = {"prioritized": True, "priority_alpha": 1.0, "priority_beta": 1.0}
    agent = td3(0.5, target_noise=0.0, batch_size=64, warmup_steps=1, **priorities)
    for _ in range(2):
        observe(agent, 2, 0.0, 0.0, 2, terminated=True)
        metrics = agent.update()
    # The critics are off by 3.75 and 0.25 in the first step, and by 9 and 5 in the others: 2 and 7 on average.
    first = (3.75**2 + 0.25**2) / 4
    others = 2 / 7 * (9**2 + 5**2) / 4
    assert metrics["loss"] == pytest.approx(np.where(agent.batch.rewards == 3, first, others).mean(), rel=1e-5)


def test_the_cloning_term_is_added_to_a_loss_of_size_one():
    assert td3(0.0, cloning_weight=2.0).update()["actor_loss"] == pytest.approx(-8 / 8 + 2 * (-0.25 - 0.25) ** 2)


@pytest.mark.parametrize("kind", [rlphase.TD3, rlphase.SAC])
def test_the_actor_learns_in_every_policy_delay_updates(kind):
    agent = actor_critic(kind, policy_delay=2)
    assert "actor_loss" not in agent.update()
    observe(agent, 2, 0.0, 0.0, 2)
    assert "actor_loss" in agent.update()


@pytest.mark.parametrize("kind", [rlphase.TD3, rlphase.SAC])
def test_actions_are_uniform_during_the_warm_up(kind):
    agent = actor_critic(kind, warmup_steps=2, act_with="numpy")
    set_linear(agent, actor=(0, 9) if kind is rlphase.TD3 else ([0, 0], [9, 0]))
    assert np.mean([agent.act(np.float32([1]), explore=True)[0] for _ in range(200)]) == pytest.approx(0, abs=0.15)
    observe(agent, 2, 0.0, 0.0, 2)
    assert np.mean([agent.act(np.float32([1]), explore=True)[0] for _ in range(20)]) > 0.8


def sac(**settings):
    """Its actions are the tanh of a normal draw with mean 0.1 and deviation 0.5."""
    agent = actor_critic(rlphase.SAC, temperature=0.3, **settings)
    set_linear(agent, actor=([0, 0], [0.1, math.log(0.5)]))
    return agent


@pytest.mark.parametrize("joined_pass", [False, True])
def test_sac_bootstraps_from_the_lower_critic_with_a_bonus_for_entropy(joined_pass):
    agent = sac(joined_pass=joined_pass)
    metrics = agent.update()
    actions = agent.batch["next_actions"].numpy()[:, 0]
    log_densities = normal_log_density(np.arctanh(actions), 0.1, 0.5) - np.log(1 - actions**2)
    next_values = 2 + 3 if joined_pass else 2 + actions
    assert agent.targets == pytest.approx(3 + 0.5 * (next_values - 0.3 * log_densities), rel=1e-5)
    assert metrics["actor_loss"] == pytest.approx(-0.3 * metrics["entropy"] - 4, rel=1e-5)


@pytest.mark.parametrize(("target_entropy", "direction"), [(2.0, 1), (-2.0, -1)])
def test_the_temperature_rises_while_the_entropy_is_below_its_target(target_entropy, direction):
    agent = sac(target_entropy=target_entropy, temperature_learning_rate=0.1)
    assert agent.update()["temperature"] == pytest.approx(0.3)
    observe(agent, 2, 0.0, 0.0, 2)
    # Adam's first step is as long as its rate.
    assert agent.update()["temperature"] == pytest.approx(0.3 * math.exp(0.1 * direction), rel=1e-4)


@pytest.mark.parametrize(("entropy", "rises"), [(-1.2, True), (-0.8, False)])
def test_the_default_target_entropy_is_minus_one_for_each_action_entry(entropy, rises):
    agent = sac(batch_size=1000)
    # So narrow a normal distribution is hardly changed by the tanh.
    set_linear(agent, actor=([0, 0], [0, entropy - 0.5 * math.log(2 * math.pi * math.e)]))
    agent.update()
    observe(agent, 2, 0.0, 0.0, 2)
    assert (agent.update()["temperature"] > 0.3) == rises


# PPO and TRPO


def on_policy(kind, arguments=None, **settings):
    """An agent with a rollout of four steps, in which a time-out follows the second and a termination the third."""
    usual = {"compile": "eager", "train_every": 4, "batch_size": 4, "epochs": 1, "normalize_rewards": False}
    config = kind.config_class(**usual | {"discount": 0.5, "gae_lambda": 0.5} | settings)
    agent = kind(NUMBER, TWO, torso=no_torso, config=config, seed=0, **arguments or {})
    observe(agent, 1, 0, 1.0, 2)
    observe(agent, 2, 1, 4.0, 4, truncated=True)
    observe(agent, 3, 0, 1.0, 8, terminated=True)
    observe(agent, 0, 1, 2.0, 6)
    return agent


@pytest.mark.parametrize("kind", [rlphase.PPO, rlphase.TRPO])
def test_the_critic_is_fitted_to_lambda_returns(kind):
    agent = on_policy(kind)
    set_linear(agent, critic=(1, 0))
    errors = [1 + 2 / 2 - 1, 4 + 4 / 2 - 2, 1 - 3, 2 + 6 / 2 - 0]
    advantages = np.array([errors[0] + errors[1] / 4, *errors[1:]])
    assert agent.update()["critic_loss"] == pytest.approx(0.5 * np.mean(advantages**2))


def test_ppo_gains_nothing_from_a_ratio_beyond_the_clip():
    class Batch(dict):
        actions = tf.zeros(4, tf.int32)

    agent = on_policy(rlphase.PPO, clip=0.25, entropy_weight=0.1)
    batch = Batch(old_policy=Softmax(tf.zeros((4, 2))), advantages=tf.constant([2.0, -2.0, 2.0, -2.0]))
    policy = Softmax(tf.math.log([[0.8, 0.2], [0.8, 0.2], [0.2, 0.8], [0.2, 0.8]]))
    gains = np.array([1.25 * 2, 1.6 * -2, 0.4 * 2, 0.75 * -2])
    entropy = -0.8 * math.log(0.8) - 0.2 * math.log(0.2)
    assert agent.actor_loss(policy, batch).numpy() == pytest.approx(-gains - 0.1 * entropy, rel=1e-5)


def test_value_weight_weighs_the_critics_loss_on_a_shared_torso():
    metrics = on_policy(rlphase.PPO, {"shared_torso": True}, value_weight=0.25).update()
    # At a ratio of 1, the actor's loss is the mean of standardised advantages, which is 0.
    assert metrics["loss"] == pytest.approx(0.25 * metrics["critic_loss"], rel=1e-5)


def test_trpo_rewards_entropy():
    agent = on_policy(rlphase.TRPO, {"actor_optimizer": Adam(0.0)}, entropy_weight=0.5)
    set_linear(agent, actor=([0, 0], [0, 0]))
    assert agent.update()["loss"] == pytest.approx(-0.5 * math.log(2), rel=1e-5)


def test_trpo_steps_close_to_max_kl_and_not_beyond():
    assert 0.5 * 0.002 < on_policy(rlphase.TRPO, max_kl=0.002).update()["kl"] <= 0.002


# GAIL and AIRL


def imitator(kind, torso=no_torso, **settings):
    """The expert always goes from 2 to 3 by action 0, and the learner from 1 to 4 by action 1, which it gives 80%."""

    class Learner(rlphase.PPO):
        def train_step(self, batch):
            self.rewards = batch.rewards.numpy()

    config = rlphase.PPOConfig(compile="eager", train_every=2, batch_size=2, discount=0.75, normalize_rewards=False)
    learner = Learner(NUMBER, TWO, torso=no_torso, config=config, seed=0)
    set_linear(learner, actor=([0, 0], np.log([0.2, 0.8])))
    expert = rlphase.Demonstrations.from_arrays([np.float32([[2], [3]])], [np.array([0])], terminated=[True])
    usual = {"compile": "eager", "normalize_observations": False, "batch_size": 4, "updates_per_train": 1}
    agent = kind(learner, expert, torso=torso, optimizer=Adam(0.0), config=kind.config_class(**usual | settings))
    observe(agent, 1, 1, 50.0, 4, truncated=True)
    observe(agent, 1, 1, 50.0, 4, terminated=True)
    return agent


def softplus(value):
    return math.log1p(math.exp(value))


def test_gail_adds_a_penalty_on_the_slope_to_the_cross_entropy():
    agent = imitator(rlphase.GAIL, gradient_penalty=0.1)
    set_linear(agent, discriminator=([2, -1, -2], 0))
    cross_entropy = (softplus(-(2 * 2 - 1)) + softplus(2 * 1 - 2)) / 2
    assert agent.update()["discriminator_loss"] == pytest.approx(cross_entropy + 0.1 * (3 - 1) ** 2, rel=1e-5)


def test_gails_penalty_is_taken_all_along_the_line_from_the_expert_to_the_learner():
    class HalfSquare(rlphase.Network):
        def call(self, inputs, state, *, phase):
            return inputs**2 / 2, state

    agent = imitator(rlphase.GAIL, HalfSquare, gradient_penalty=1.0, batch_size=4000)
    set_linear(agent, discriminator=([1, 0, 0], 0))
    cross_entropy = (softplus(-2) + softplus(0.5)) / 2
    # The slope is the observation, which is uniform from 1 to 2. Its mean squared distance from 1 is a third.
    assert agent.update()["discriminator_loss"] == pytest.approx(cross_entropy + 1 / 3, abs=0.02)


def test_observations_only_scores_the_next_observation_in_place_of_the_action():
    agent = imitator(rlphase.GAIL, observations_only=True, absorbing_states=False, reward_form=tf.nn.softplus)
    set_linear(agent, discriminator=([2, -1], 0))
    assert agent.update()["discriminator_loss"] == pytest.approx((softplus(-(4 - 3)) + softplus(2 - 4)) / 2, rel=1e-5)
    assert agent.learner.rewards == pytest.approx([softplus(2 - 4)] * 2, rel=1e-5)


def test_a_termination_gains_the_discounted_rewards_of_the_absorbing_state():
    agent = imitator(rlphase.GAIL, past_share=0.0)
    set_linear(agent, discriminator=([2, 0, 3], 0))
    agent.update()
    # All the expert's steps terminate, and half of the learner's.
    assert agent.learner.rewards == pytest.approx([5, 5 + 0.75 / (1 - 0.75) * math.log(1 / 0.5)], rel=1e-3)


@pytest.mark.parametrize(("state_only", "slopes", "reward"), [(False, [2, 0, 3], 5), (True, [2], 2)])
def test_airls_logit_is_the_shaped_reward_less_the_log_probability(state_only, slopes, reward):
    agent = imitator(rlphase.AIRL, state_only=state_only, absorbing_states=False, past_share=0.25)
    set_linear(agent, reward=(slopes, 0), shaping=(2, 0))
    agent.update()
    probability = 0.75 * 0.8 + 0.25 * 0.5  # The learner's past counts as a uniform policy.
    assert agent.learner.rewards == pytest.approx([reward + 0.75 * 8 - 2 - math.log(probability)] * 2, rel=1e-5)
