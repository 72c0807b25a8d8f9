import sys

import keras
import numpy as np
import pytest

import rlphase
from rlphase.distributed._cluster import connected
from rlphase.distributed._exchange import Contribution, Weights
from rlphase.distributed._worker import Worker
from tests.kit import Wander, identical, layers, small, spectral


def agent_with_state():
    return small(
        "DQN",
        torso=lambda: [
            layers.BatchNormalization(),
            spectral(layers.Dense(3, kernel_initializer=keras.initializers.Identity(5.0))),
        ],
    )


def contribution(agent, start, changes):
    weights = agent.networks["online"].weights
    values = [
        next((np.float32(new) for variable, new in changes if variable is weight), old)
        for weight, old in zip(weights, start.weights)
    ]
    return Contribution(values, [], 10, 2, {"optimizer": 1}, [], [], False)


def test_steps_add_and_writes_blend():
    agent = agent_with_state()
    norm, wrapper = (part.layer for part in agent.networks["online"].parts[0].parts)
    weights = Weights(agent)
    start, stepped = weights.share(), np.eye(3) + np.eye(3, k=1) / 8
    for variance in (0.2, 0.4):
        changes = [(norm.beta, [1] * 3), (norm.moving_variance, [variance] * 3), (wrapper.layer.kernel, stepped)]
        weights.take_in(start, contribution(agent, start, changes))
    assert norm.beta.numpy().tolist() == [2] * 3 and norm.moving_variance.numpy() == pytest.approx([0.3] * 3)
    np.testing.assert_allclose(wrapper.layer.kernel.numpy(), np.eye(3) + np.eye(3, k=1) / 4, atol=0.01)
    assert (agent.steps, agent.updates, agent.registry.status(0)["skipped_updates"]) == (20, 4, 2)
    assert identical(*(network.get_weights() for network in agent.networks.values()))


def test_workers_that_restore_one_checkpoint_go_their_own_ways(tmp_path):
    (trained := small("DQN")).train(Wander(), 20, progress=False)
    trained.save(tmp_path / "start")

    def restored(seed):
        (agent := small("DQN", seed=seed)).restore(tmp_path / "start")
        return agent

    first, again, other = (
        Worker(restored, Wander, None, (), seed).turn(Weights(trained).share(), 2, 99) for seed in (1, 1, 2)
    )
    assert identical(first.weights, again.weights) and not identical(first.weights, other.weights)


def test_a_private_ray_takes_the_loopback_address(monkeypatch):
    ray, addresses = pytest.importorskip("ray"), []
    services = ray._private.services
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "192.0.2.1")
    monkeypatch.setattr(ray, "init", lambda **_: addresses.append(services.get_node_ip_address()))
    with connected():
        pass
    assert [*addresses, services.get_node_ip_address()] == ["127.0.0.1", "192.0.2.1"]


def test_refusals(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(TypeError, match="DQN, CategoricalDQN or PPO"):
        rlphase.distributed.train(lambda seed: small("SAC", seed=seed), Wander, 2, 10)
    with pytest.raises(ImportError, match=r'pip install ".\[ray\]"'):
        rlphase.distributed.train(lambda seed: small("DQN", seed=seed), Wander, 2, 10)
