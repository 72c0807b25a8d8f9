"""Counting updates: each of those that one compiled call makes has its own count, and the skipped ones are logged."""

import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import parts
from rlphase.networks import MLP
from tests.kit import TWO, VECTOR, Wander

UPDATES = 6


class Tally(rlphase.Agent[parts.ReplayConfig]):
    """Notes for each update its noise, and whether `clock.every(3, ...)` acted in it."""

    def __init__(self, mode, updates_per_train):
        config = parts.ReplayConfig(
            compile=mode, replay_capacity=20, batch_size=1, warmup_steps=0, updates_per_train=updates_per_train
        )
        super().__init__(VECTOR, TWO, config=config, seed=0)
        self.policy = parts.EpsilonGreedy(self.add_network("network", lambda: MLP(())), 0.0)
        self.buffer = parts.ReplayBuffer(self.spec, config)
        self.index = self.add_variable("index", 0, trainable=False)
        self.acted = self.add_variable("acted", np.zeros(UPDATES, np.float32), trainable=False)
        self.noise = self.add_variable("noise", np.zeros(UPDATES, np.float32), trainable=False)
        while self.updates < UPDATES:
            self.observe(np.zeros(3, np.float32), 0, 0.0, np.zeros(3, np.float32), terminated=True)
            self.update()

    def train_step(self, batch):
        here = tf.one_hot(self.index, UPDATES)
        self.clock.every(3, lambda: self.acted.assign_add(here))
        self.noise.assign_add(here * batch.normal("noise")[0])
        self.index.assign_add(1)


@pytest.mark.parametrize(("mode", "updates_per_train"), [("eager", 2), ("xla", 6)])
def test_updates_in_one_call_count_as_they_would_in_a_call_each(mode, updates_per_train):
    together = Tally(mode, updates_per_train)
    apart = Tally("eager", 1)
    assert together.acted.numpy().tolist() == apart.acted.numpy().tolist() == [0, 0, 1, 0, 0, 1]
    assert together.noise.numpy() == pytest.approx(apart.noise.numpy(), abs=1e-5)
    assert len(set(together.noise.numpy().tolist())) == UPDATES


class Stumbling(rlphase.DQN):
    def loss(self, outputs, next_outputs, batch):
        return super().loss(outputs, next_outputs, batch) / tf.cast(self.clock.now() % 16, tf.float32)


def test_the_log_counts_skipped_updates_also_after_a_restore(tmp_path):
    """Of the updates at 8, 16, 24 and 32 steps, the second and the fourth divide by zero."""
    config = rlphase.DQNConfig(warmup_steps=0, train_every=8, updates_per_train=1, compile="graph")
    agent = Stumbling(VECTOR, TWO, torso=list, config=config, seed=0)
    history = agent.train(Wander(), 12, log_every=4, progress=False)
    agent.save(tmp_path / "sound.ckpt")
    history += agent.train(Wander(), 20, log_every=4, progress=False)
    assert [row["skipped_updates"] for row in history] == [0, 0, 0, 1, 1, 1, 1, 2]

    agent.restore(tmp_path / "sound.ckpt")
    assert agent.train(Wander(), 1, progress=False)[-1]["skipped_updates"] == 0
