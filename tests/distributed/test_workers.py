"""`distributed.train`, with a stand-in for Ray. test_on_ray.py has the real one."""

import sys

import gymnasium as gym
import keras
import numpy as np
import pytest

import rlphase
from rlphase.distributed import _workers
from rlphase.distributed._workers import ExchangedWeights, Worker, WorkerResult
from tests.distributed.kit import Crash
from tests.kit import VECTOR, Wander, identical, layers, small, spectral


def shifted():
    return gym.wrappers.TransformObservation(Wander(), lambda x: 2 * x + 10, VECTOR)


def factory(name="DQN", torso=list, mode="eager", **settings):
    return lambda seed: small(name, seed=seed, mode=mode, torso=torso, settings=settings)


def test_a_dead_worker_is_replaced(ray, tmp_path, monkeypatch):
    history = []
    train = Worker.train

    def train_or_die(worker, *arguments):
        if len(history) > 3 and len(ray.processes) == 2:
            raise Crash
        return train(worker, *arguments)

    monkeypatch.setattr(Worker, "train", train_or_die)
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


def test_weights_that_are_not_finite_are_rejected(ray, monkeypatch):
    train = Worker.train

    def train_and_spoil(worker, *arguments):
        result = train(worker, *arguments)
        if len(ray.processes) == 1:
            result.weights[0][0] = np.nan
        return result

    monkeypatch.setattr(Worker, "train", train_and_spoil)
    with pytest.warns(UserWarning, match="rejected"):
        agent = rlphase.distributed.train(factory(), Wander, 1, 16, seed=0, progress=False)
    assert len(ray.processes) == 2 and agent.steps == 16
    assert all(np.isfinite(weight).all() for weight in agent.actor.get_weights())


def test_ppo_takes_whole_rollouts_and_merges_the_statistics_of_observations(ray, monkeypatch):
    monkeypatch.setattr(_workers, "_MOST_STEPS_PER_EXCHANGE", 5)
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
    published = agent.actor.preprocessor.normalizer.variables[0].numpy()[:2]
    assert published == pytest.approx(np.array([[10] * 3, [2] * 3]), abs=0.5)


def agent_with_state():
    return small(
        "DQN",
        torso=lambda: [
            layers.BatchNormalization(),
            spectral(layers.Dense(3, kernel_initializer=keras.initializers.Identity(5.0))),
        ],
    )


def worker_result(agent, start, changes):
    weights = agent.networks["online"].weights
    values = [
        next((np.float32(new) for variable, new in changes if variable is weight), old)
        for weight, old in zip(weights, start.weights)
    ]
    return WorkerResult(values, [], 10, 2, {"optimizer": 1}, [], [], False)


def test_steps_add_and_writes_blend():
    agent = agent_with_state()
    norm, wrapper = (part.layer for part in agent.networks["online"].parts[0].parts)
    weights = ExchangedWeights(agent)
    start = weights.shared_state()
    stepped = np.eye(3) + np.eye(3, k=1) / 8
    for variance in (0.2, 0.4):
        changes = [(norm.beta, [1] * 3), (norm.moving_variance, [variance] * 3), (wrapper.layer.kernel, stepped)]
        weights.merge(start, worker_result(agent, start, changes))
    assert norm.beta.numpy().tolist() == [2] * 3 and norm.moving_variance.numpy() == pytest.approx([0.3] * 3)
    np.testing.assert_allclose(wrapper.layer.kernel.numpy(), np.eye(3) + np.eye(3, k=1) / 4, atol=0.01)
    assert (agent.steps, agent.updates, agent.optimizers["optimizer"].skipped) == (20, 4, 2)
    assert identical(*(network.get_weights() for network in agent.networks.values()))


def test_workers_that_restore_one_checkpoint_go_their_own_ways(tmp_path):
    (trained := small("DQN")).train(Wander(), 20, progress=False)
    trained.save(tmp_path / "start")

    def restored(seed):
        (agent := small("DQN", seed=seed)).restore(tmp_path / "start")
        return agent

    first, again, other = (
        Worker(restored, Wander, None, (), seed).train(ExchangedWeights(trained).shared_state(), 2, 99)
        for seed in (1, 1, 2)
    )
    assert identical(first.weights, again.weights) and not identical(first.weights, other.weights)


def test_refusals(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(TypeError, match="DQN, CategoricalDQN or PPO"):
        rlphase.distributed.train(lambda seed: small("SAC", seed=seed), Wander, 2, 10)
    with pytest.raises(ImportError, match=r'pip install ".\[ray\]"'):
        rlphase.distributed.train(lambda seed: small("DQN", seed=seed), Wander, 2, 10)
