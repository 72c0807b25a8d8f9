"""Hindsight with envs in other processes, with a stand-in for Ray."""

import numpy as np
import pytest

import rlphase
from rlphase.distributed import Actors
from tests.buffers.kit import Ladder, dqn, ladder


def test_actors_need_the_functions_which_stay_with_the_learner(ray):
    with pytest.raises(ValueError, match="Hindsight needs compute_reward"):
        dqn().train(Actors(ladder, 1), 16, progress=False)
    agent = dqn(rlphase.Hindsight(compute_reward=Ladder().compute_reward))
    agent.train(Actors(ladder, 2, steps_per_message=3), 24, progress=False)
    batch = agent.buffer.sample(np.random.default_rng(0), 0).arrays
    assert agent.updates == 2
    assert np.array_equal(batch.terminated, batch.next_observations[0] == batch.next_observations[1])


def test_workers_find_the_functions_in_their_own_envs(ray):
    agent = rlphase.distributed.train(lambda seed: dqn(), ladder, 1, 24, exchange_every=1, seed=0, progress=False)
    assert agent.updates == 2
