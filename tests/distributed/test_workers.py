"""`distributed.train`, with a stand-in for Ray. test_on_ray.py has the real one."""

import gymnasium as gym
import numpy as np
import pytest

import rlphase
from rlphase.distributed import _driver
from rlphase.distributed._worker import Worker
from tests.distributed.kit import Crash
from tests.kit import VECTOR, Wander, layers, small


def shifted():
    return gym.wrappers.TransformObservation(Wander(), lambda x: 2 * x + 10, VECTOR)


def factory(name="DQN", torso=list, mode="eager", **settings):
    return lambda seed: small(name, seed=seed, mode=mode, torso=torso, settings=settings)


def test_a_dead_worker_is_replaced(ray, tmp_path, monkeypatch):
    history, turn = [], Worker.turn

    def dying_turn(worker, *arguments):
        if len(history) > 3 and len(ray.processes) == 2:
            raise Crash
        return turn(worker, *arguments)

    monkeypatch.setattr(Worker, "turn", dying_turn)
    make_agent = factory(torso=lambda: [layers.BatchNormalization(momentum=0.9)], mode="graph", warmup_steps=0)
    with pytest.warns(UserWarning, match="Worker . died, and is replaced"):
        agent = rlphase.distributed.train(
            make_agent,
            shifted,
            2,
            960,
            exchange_every=8,
            seed=0,
            log_every=1,
            callbacks=[lambda _, metrics: history.append(metrics)],
            run_dir=tmp_path,
            progress=False,
        )
    assert [(row["steps"], row["updates"]) for row in history] == [(32 * n, 8 * n) for n in range(1, 31)]
    mean, variance = (weight.numpy() for weight in agent.networks["online"].non_trainable_weights)
    assert mean == pytest.approx([10] * 3, abs=0.6) and variance == pytest.approx([4] * 3, rel=0.4)
    assert rlphase.load(tmp_path).steps == agent.steps
    assert ray.held[-1]._agent.actor.why_tensorflow(explore=True) is None
    assert not any(process.is_alive for process in ray.processes)


def test_a_contribution_that_is_not_finite_is_rejected(ray, monkeypatch):
    turn = Worker.turn

    def spoilt_turn(worker, *arguments):
        contribution = turn(worker, *arguments)
        if len(ray.processes) == 1:
            contribution.weights[0][0] = np.nan
        return contribution

    monkeypatch.setattr(Worker, "turn", spoilt_turn)
    with pytest.warns(UserWarning, match="rejected"):
        agent = rlphase.distributed.train(factory(), Wander, 1, 16, seed=0, progress=False)
    assert len(ray.processes) == 2 and agent.steps == 16
    assert all(np.isfinite(weight).all() for weight in agent.actor.get_weights())


def test_ppo_takes_whole_rounds_and_merges_the_statistics_of_observations(ray, monkeypatch):
    monkeypatch.setattr(_driver, "_LONGEST_TURN", 5)
    history = []
    agent = rlphase.distributed.train(
        factory("PPO", normalize_observations=True, train_every=128, batch_size=128),
        shifted,
        2,
        256,
        exchange_every=1,
        seed=0,
        log_every=1,
        callbacks=[lambda _, metrics: history.append(metrics["steps"])],
        progress=False,
    )
    assert history == [128, 256]
    published = agent.actor.preprocessor.normalizer.variables[0].numpy()
    assert published == pytest.approx(np.array([[10] * 3, [2] * 3]), abs=0.5)
