"""Real Ray. It probes cloud metadata addresses by itself, so these run only where there is just loopback."""

import fcntl
import importlib
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import rlphase
from tests.kit import ROOT, Wander, layers, small

ray = pytest.importorskip("ray")
ROUTES = Path("/proc/net/route")
if not ROUTES.exists() or len(ROUTES.read_text().splitlines()) > 1:
    pytest.skip("run under `unshare -n` with `lo` up, as .ci/run does", allow_module_level=True)


def shifted():
    return gym.wrappers.TransformObservation(Wander(), lambda x: 2 * x + 10, Wander().observation_space)


def factory(name="DQN", **settings):
    return lambda seed: small(
        name,
        seed=seed,
        mode="graph",
        torso=lambda: [layers.BatchNormalization(momentum=0.9), layers.Dense(4)],
        settings=settings,
    )


def ray_processes():
    names = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if os.readlink(path.parent / "ns/net") == os.readlink("/proc/self/ns/net"):
                names.append(path.read_bytes())
        except OSError:
            continue
    return [name for name in names if name.startswith(b"ray::") or b"raylet" in name or b"gcs_server" in name]


@pytest.fixture(autouse=True)
def one_ray_at_a_time(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Else other tests would starve the workers.
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def test_a_killed_worker_is_replaced_and_nothing_is_left_running(tmp_path, monkeypatch):
    (tmp_path / "only_on_my_path.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def make_env():
        importlib.import_module("only_on_my_path")
        (tmp_path / f"{os.getpid()}.pid").touch()
        return shifted()

    history, killed = [], []

    def kill_one(agent, metrics):
        history.append(metrics)
        pids = sorted(int(path.stem) for path in tmp_path.glob("*.pid"))
        if len(pids) == 2 and not killed:
            os.kill(pids[0], signal.SIGKILL)
            killed.append(agent.steps)
        if len(pids) == 3 and agent.steps > 3000:
            raise rlphase.StopTraining

    with pytest.warns(UserWarning, match="replaced"):
        agent = rlphase.distributed.train(
            factory(warmup_steps=0, batch_size=64),
            make_env,
            2,
            10**7,
            exchange_every=8,
            log_every=1,
            callbacks=[kill_one],
            run_dir=tmp_path / "run",
            progress=False,
        )
    assert [(row["steps"], row["updates"]) for row in history] == [(32 * n, 8 * n) for n in range(1, len(history) + 1)]
    mean, variance = (weight.numpy() for weight in agent.networks["online"].non_trainable_weights)
    assert mean == pytest.approx([10] * 3, abs=0.6) and variance == pytest.approx([4] * 3, rel=0.4)
    (restored := factory()(0)).restore(tmp_path / "run/latest.ckpt")
    assert restored.steps == agent.steps
    deadline = time.monotonic() + 20
    while ray_processes() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not ray.is_initialized() and not ray_processes()


def test_on_a_cluster_of_two_nodes():
    from ray.cluster_utils import Cluster

    class Placed(gym.Wrapper):
        """Rewards the number of the node, which so comes back through the workers' own reports."""

        def step(self, action):
            observation, _, _, _, info = self.env.step(action)
            return observation, float(nodes.index(ray.get_runtime_context().get_node_id())), True, False, info

    def broken_env():
        raise KeyError("no such level")

    def both_seen(agent, metrics):
        seen.add(metrics["train/return"])
        if min(seen) < 0.5 < max(seen):
            raise rlphase.StopTraining

    cluster, seen = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}), set()
    try:
        cluster.add_node(num_cpus=1)
        ray.init(address=cluster.address)
        nodes = [node["NodeID"] for node in ray.nodes()]
        make_agent = factory("PPO", normalize_observations=True)
        agent = rlphase.distributed.train(
            make_agent, lambda: Placed(shifted()), 2, 10**6, log_every=1, callbacks=[both_seen], progress=False
        )
        assert seen == {0, 1} and ray.is_initialized()
        assert agent.actor.preprocessor.normalizer.variables[0].numpy() == pytest.approx(
            np.array([[10] * 3, [2] * 3]), abs=0.5
        )
        with pytest.raises(KeyError, match="(?s)in broken_env.*no such level"):
            rlphase.distributed.train(make_agent, broken_env, 1, 100, progress=False)
    finally:
        ray.shutdown()
        cluster.shutdown()
