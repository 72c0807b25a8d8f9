import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from rlphase import EVAL
from rlphase.buffers._rollout import discounted_sums
from rlphase.optimizers import Adam, Optimizer
from tests.kit import TORQUE, Counting, StepCounter, Wander, layers, recurrent, small, tricky

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")


@pytest.mark.parametrize(("terminated", "expected"), [(False, 6), (True, 1)])
def test_nothing_flows_across_the_end_of_an_episode(terminated, expected):
    agent = small("PPO", torso=list, settings={"discount": 0.5, "normalize_rewards": False, "train_every": 8})
    agent.networks["critic"].set_weights([np.array([[1.0], [0], [0]]), np.zeros(1)])
    for _ in range(8):  # The value is the first entry: 0 at each start, and 10 at each end.
        agent.observe([0, 0, 0], 0, 1.0, [10, 0, 0], terminated=terminated, truncated=True)
    assert agent.update()["critic_loss"] == pytest.approx(expected**2 / 2)


def test_advantages_match_the_recursion():
    generator = np.random.default_rng(0)
    rewards, values, next_values = generator.normal(size=(3, 37)).astype(np.float32)
    first = generator.random(38) < 0.15
    terminated = first[1:] & (generator.random(37) < 0.5)
    expected, running = np.zeros(37), 0.0
    for t in reversed(range(37)):
        running = (
            rewards[t]
            + 0.9 * next_values[t] * (not terminated[t])
            - values[t]
            + 0.9 * 0.8 * running * (not first[t + 1])
        )
        expected[t] = running
    errors = tf.constant(rewards + 0.9 * next_values * ~terminated - values, tf.float32)
    np.testing.assert_allclose(discounted_sums(errors, first[:37], 0.9 * 0.8), expected, atol=1e-5)


class Watching(Optimizer):
    """Takes no step, but notes the probabilities in its loss, the ratio and the KL."""

    def compute_step(self, problem):
        task = problem._task
        old, new = task.batch["old_policy"], task.objective.reference(task.batch, task.phase)
        self.seen = (
            task.batch,
            new,
            tf.exp(new.log_prob(task.batch.actions) - old.log_prob(task.batch.actions)),
            task.divergence()(),
        )
        return [tf.zeros_like(variable) for variable in problem.variables]


@pytest.mark.parametrize(("name", "torso"), [("PPO", tricky), ("TRPO", tricky), ("PPO", recurrent)])
def test_the_first_ratio_is_one_and_statistics_move_once_after_the_epochs(name, torso):
    optimizer, settings = Watching(), {"batch_size": 16, "epochs": 2, "normalize_observations": True}
    with pytest.warns(UserWarning, match="inactive"):
        agent = small(
            name,
            torso=torso,
            actor_optimizer=optimizer,
            settings=settings | ({"sequence_length": 4} if name == "PPO" else {}),
        )
    env, acted, state = Wander(), {}, None
    observation, _ = env.reset(seed=0)
    for _ in range(16):
        acted[observation.tobytes()] = agent.predict(observation[None], state, phase=EVAL)[0]["logits"][0]
        action, state = agent.act(observation, state, explore=True)
        after, reward, terminated, truncated, _ = env.step(action)
        agent.observe(observation, action, reward, after, terminated=terminated, truncated=truncated)
        observation, state = (env.reset()[0], None) if terminated or truncated else (after, state)
    kernel = agent.networks["actor"].weights[0].numpy()
    assert agent.update()["kl"] == 0
    batch, policy, ratios, kl = optimizer.seen
    assert np.allclose(ratios, 1, atol=1e-6) and abs(kl) < 1e-7
    rows = batch._arrays.observations[0].numpy().reshape(16, 3)
    np.testing.assert_allclose(policy.logits.numpy().reshape(16, 2), [acted[row.tobytes()] for row in rows], atol=1e-7)
    np.testing.assert_allclose(
        agent.networks["actor"].non_trainable_weights[0].numpy(), 0.01 * (rows @ kernel).mean(axis=0), atol=1e-6
    )


def test_sequences_that_join_two_envs_keep_each_ones_state():
    agent = small(
        "PPO",
        torso=StepCounter,
        actor_optimizer=(optimizer := Watching()),
        settings={"sequence_length": 16, "batch_size": 16},
    )
    agent.networks["actor"].set_weights([np.eye(2), np.zeros(2)])
    agent.train(gym.vector.SyncVectorEnv([lambda: Counting(2), lambda: Counting(50)]), 40, progress=False)
    batch, policy, *_ = optimizer.seen
    assert np.array_equal(policy.logits[..., 1], batch.observations[..., 2]) and policy.logits.numpy().max() > 10


@pytest.mark.parametrize("name", ["PPO", "TRPO"])
@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), spaces.MultiBinary([2, 1]), TORQUE],
    ids=str,
)
def test_every_action_space_learns_its_best_action(name, space):
    settings = {"train_every": 128, "batch_size": 64, "epochs": 2, "discount": 0.0} | (
        {"max_kl": 0.2} if name == "TRPO" else {}
    )
    env = Wander(spaces.Discrete(1), space)
    agent = small(
        name,
        env,
        mode="graph",
        torso=lambda: [],
        actor_optimizer=Adam(0.1) if name == "PPO" else None,
        settings=settings,
    )
    agent.train(env, 768, progress=False)
    best = {spaces.Discrete: 1, spaces.MultiDiscrete: 3, spaces.MultiBinary: 2, spaces.Box: 1}[type(space)]
    assert np.sum(agent.act(0)[0]) == pytest.approx(best, abs=0.4)


def test_masked_actions_are_never_taken_nor_counted_in_the_entropy():
    env = Wander(action_space=spaces.Discrete(3), masks="info")
    history = small("PPO", env, torso=lambda: layers.Dense(2)).train(env, 32, progress=False)
    assert history[-1]["entropy"] == pytest.approx(np.log(2), abs=0.01)


def test_trpo_keeps_its_kl_bound():
    env = Wander()
    history = small("TRPO", env, mode="graph", torso=lambda: layers.Dense(4), settings={"max_kl": 0.02}).train(
        env, 80, log_every=16, progress=False
    )
    assert all(0.005 < row["kl"] <= 0.02 + 1e-6 for row in history)


def test_normalised_rewards_do_not_depend_on_their_scale():
    def critic_loss(scale):
        env = gym.wrappers.TransformReward(Wander(), lambda reward: scale * reward)
        return small("PPO", env, torso=lambda: layers.Dense(2)).train(env, 32, progress=False)[-1]["critic_loss"]

    assert critic_loss(1000) == pytest.approx(critic_loss(0.01), rel=1e-3)
