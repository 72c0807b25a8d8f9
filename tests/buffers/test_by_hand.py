"""What the buffers hand to `train_step`, against values worked by hand."""

import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL, parts
from rlphase.networks import MLP
from rlphase.schedules import Linear
from tests.kit import TWO, VECTOR, StepCounter


@pytest.fixture
def seeded():
    """Each agent here has its own seed. Setting the global one would empty TensorFlow's caches, which slows a test."""


class Spy(rlphase.Agent[parts.Config]):
    """Keeps each batch that its buffer gives. It reports a step's reward as its error."""

    def __init__(self, make_buffer, torso=lambda: MLP(()), **settings):
        super().__init__(VECTOR, TWO, config=parts.Config(compile="eager"), seed=0)
        self.network = self.add_network("network", torso)
        self.policy = parts.EpsilonGreedy(self.network, 0.0)
        self.buffer = make_buffer(self.spec, **settings)
        self.batches = []

    def train_step(self, batch):
        self.batches.append(batch)
        batch.prioritize(batch.rewards)

    def play(self, rewards, *, ends=None, env_id=0):
        """Steps that each show their reward. The last one ends its episode in the way that `ends` names."""
        following = [*rewards[1:], 0.0]
        for index, (reward, after) in enumerate(zip(rewards, following), 1):
            ending = {kind: kind == ends and index == len(rewards) for kind in ("terminated", "truncated")}
            self.observe(shows(reward), 0, reward, shows(after), env_id=env_id, **ending)

    def last_batch(self):
        self.update()
        return self.batches[-1]


def shows(number):
    return np.array([number, 0, 0], np.float32)


def by_reward(batch, values):
    return dict(zip(batch.rewards.numpy().tolist(), np.asarray(values).tolist()))


def weights_of(batch):
    return batch.weighted(tf.ones_like(batch.rewards)).numpy()


def prioritized(**settings):
    usual = {"capacity": 50, "batch_size": 4000, "warmup_steps": 0, "priority_alpha": 0.5, "priority_beta": 1.0}
    return Spy(parts.ReplayBuffer, **usual | settings)


def test_steps_are_drawn_by_their_errors_to_the_power_of_alpha():
    agent = prioritized()
    agent.play([1.0, -4.0, 25.0], ends="terminated")
    batch = agent.last_batch()
    # The priorities are 1, 2 and 5.
    shares = [np.mean(batch.rewards == reward) for reward in (1, -4, 25)]
    assert shares == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.025)
    assert by_reward(batch, weights_of(batch)) == pytest.approx({1: 1, -4: 1 / 2, 25: 1 / 5})


def test_a_new_step_has_the_highest_priority_so_far():
    agent = prioritized()
    agent.play([4.0, 100.0], ends="terminated")
    agent.update()
    agent.play([9.0], ends="terminated")
    batch = agent.last_batch()
    # The priorities are 2, 10, and 10 again for the step whose error is not known yet.
    assert by_reward(batch, weights_of(batch)) == pytest.approx({4: 1, 100: 0.2, 9: 0.2})


def test_priority_beta_follows_its_schedule():
    agent = prioritized(priority_beta=Linear(0.0, 1.0, 4))
    for beta in (0.5, 1.0):
        agent.play([1.0, 81.0], ends="terminated")
        batch = agent.last_batch()
        # The priorities are 1 and 9.
        assert by_reward(batch, weights_of(batch)) == pytest.approx({1: 1, 81: 9**-beta})


def test_a_sequences_priority_is_nine_tenths_its_largest_error_and_a_tenth_its_mean():
    agent = prioritized(torso=StepCounter, priority_alpha=1.0, batch_size=200, sequence_length=2, burn_in=0)
    agent.play([2.0, 2.0, 12.0], ends="terminated")
    batch = agent.last_batch()
    sequences = map(tuple, batch.rewards.numpy().reshape(-1, 2).tolist())
    weights = dict(zip(sequences, weights_of(batch).tolist()))
    assert weights == pytest.approx({(2, 2): 1, (2, 12): 2 / (0.9 * 12 + 0.1 * 7)})


@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_n_step_returns_stop_at_the_end_of_an_episode(ends):
    agent = Spy(parts.ReplayBuffer, capacity=50, batch_size=200, warmup_steps=4, n_step=2, discount=0.5)
    agent.play([1.0, 4.0, 16.0], ends=ends)
    agent.play([100.0, 300.0])
    batch = agent.last_batch()
    goes_on = ends == "truncated"
    expected = {1 + 4 / 2: 0.25, 4 + 16 / 2: 0.25 * goes_on, 16: 0.5 * goes_on, 100 + 300 / 2: 0.25, 300: 0.5}
    assert by_reward(batch, batch.discounts) == expected
    assert by_reward(batch, batch.next_observations[:, 0])[1 + 4 / 2] == 16


def test_burn_in_steps_come_before_a_sequence_and_bring_its_state_up_to_date():
    agent = Spy(
        parts.ReplayBuffer, StepCounter, capacity=50, batch_size=64, warmup_steps=5, sequence_length=2, burn_in=3
    )
    agent.play([0.0, 1.0, 2.0, 3.0, 4.0, 5.0], ends="terminated")
    shown, counted = agent.last_batch().forward(agent.network, phase=EVAL).numpy().T
    assert set(shown.tolist()) == {3, 4, 5}
    assert counted.tolist() == shown.tolist()


def test_the_final_observation_of_an_episode_adds_nothing_to_a_sequences_loss():
    agent = Spy(
        parts.ReplayBuffer, StepCounter, capacity=50, batch_size=128, warmup_steps=4, sequence_length=2, burn_in=0
    )
    agent.play([1.0, 2.0], ends="terminated")
    agent.play([3.0, 4.0, 5.0])
    batch = agent.last_batch()
    losses = dict(zip(batch.rewards.numpy()[::2].tolist(), weights_of(batch).tolist()))
    assert (losses[1], losses[2], losses[3]) == (1, 0.5, 1)


def test_updates_fall_due_after_the_warm_up_for_every_train_every_steps():
    agent = Spy(parts.ReplayBuffer, capacity=50, warmup_steps=5, train_every=3, updates_per_train=2)
    updates = []
    for _ in range(10):
        agent.play([1.0], ends="terminated")
        agent.update()
        updates.append(agent.updates)
    assert updates == [0, 0, 0, 0, 0, 2, 2, 2, 4, 4]


@pytest.mark.parametrize("ends", ["terminated", "truncated"])
def test_the_return_that_scales_rewards_starts_afresh_in_each_episode_and_env(ends):
    agent = Spy(parts.RolloutBuffer, size=6, discount=0.5, normalize_rewards=True)
    agent.play([4.0, 2.0], ends=ends)
    agent.play([8.0, 0.0])
    agent.play([2.0, 1.0], env_id=1)
    returns = [4, 4 / 2 + 2, 8, 8 / 2, 2, 2 / 2 + 1]
    assert np.sort(agent.last_batch().rewards) == pytest.approx(np.array([0, 1, 2, 2, 4, 8]) / np.std(returns))


def test_the_return_that_scales_rewards_runs_on_into_the_next_rollout():
    agent = Spy(parts.RolloutBuffer, size=2, discount=0.5, normalize_rewards=True)
    agent.play([4.0, 6.0])
    agent.update()
    agent.play([0.0, 1.0])
    assert agent.last_batch().rewards.numpy() == pytest.approx(np.array([0, 1]) / np.std([4, 8, 4, 3]))


def test_returns_that_hardly_vary_are_scaled_by_a_hundredth_of_their_mean():
    agent = Spy(parts.RolloutBuffer, size=2, discount=0.0, normalize_rewards=True)
    agent.play([499.0, 501.0])
    assert agent.last_batch().rewards.numpy() == pytest.approx([499 / 5, 501 / 5])


def test_each_epoch_goes_once_through_the_rollout():
    agent = Spy(parts.RolloutBuffer, size=6, batch_size=2, epochs=2)
    agent.play([0.0, 1.0, 2.0, 3.0, 4.0, 5.0])
    minibatches = []
    agent.last_batch().for_each_minibatch(lambda batch: minibatches.append(batch.rewards.numpy()))
    first, second = np.reshape(minibatches, (2, 6)).tolist()
    assert sorted(first) == sorted(second) == [0, 1, 2, 3, 4, 5]
    assert first != second
    assert agent.updates == len(minibatches) == 6
