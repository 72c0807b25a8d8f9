"""Real Ray. It probes cloud metadata addresses by itself, so these run only where there is just loopback.

Each process imports TensorFlow, so there are few.
"""

import fcntl
import importlib
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import pytest

import rlphase
from rlphase.distributed import Actors
from tests.distributed.kit import Tagged, check_replay
from tests.kit import ROOT, small

ray = pytest.importorskip("ray")
ROUTES = Path("/proc/net/route")
if not ROUTES.exists() or len(ROUTES.read_text().splitlines()) > 1:
    pytest.skip("run under `unshare -n` with `lo` up, as .ci/run does", allow_module_level=True)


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
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Else other tests would starve the processes.
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.mark.lowest
def test_an_actor_is_killed_in_mid_episode_and_nothing_is_left_running(tmp_path, monkeypatch):
    (tmp_path / "only_on_my_path.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def kill(env):
        if env.steps > 100 and env.time == 4 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(str(env.tag))
            os.kill(os.getpid(), signal.SIGKILL)

    def make_env():
        importlib.import_module("only_on_my_path")
        assert os.environ["CUDA_VISIBLE_DEVICES"] in ("", "-1")
        return Tagged(kill)

    settings = {"replay_capacity": 1000, "n_step": 3, "cut_returns": False}
    agent = small("DQN", torso=list, mode="graph", settings=settings)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with pytest.warns(UserWarning, match="Actor 0 died, and is replaced"):
        agent.train(Actors(make_env, 1, steps_per_message=1), 200, progress=False)
    assert int((tmp_path / "killed").read_text()) in check_replay(agent)
    assert (agent.steps, agent.updates) == (200, 48)
    deadline = time.monotonic() + 20
    while ray_processes() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not ray.is_initialized() and not ray_processes() and signal.getsignal(signal.SIGTERM) == on_sigterm


@pytest.fixture
def two_nodes():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 1, "resources": {"licence": 1}}  # Ray only counts GPUs, and needs none.
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        ray.init(address=cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_on_a_cluster_of_two_nodes(two_nodes, tmp_path):
    nodes = [node["NodeID"] for node in ray.nodes()]
    seen = set()

    class Placed(gym.Wrapper):
        """Rewards the number of the node, which so comes back through the reports of episodes."""

        def step(self, action):
            if (tmp_path / "broken").exists():
                raise KeyError("no such level")
            observation, _, _, _, info = self.env.step(action)
            return observation, float(nodes.index(ray.get_runtime_context().get_node_id())), True, False, info

    def make_env():
        return Placed(Tagged())

    def make_agent(seed):
        return small("PPO", torso=list, seed=seed, settings={"train_every": 32, "batch_size": 32})

    def stop_once_both_are_seen(agent, metrics):
        seen.add(metrics["train/return"])
        if seen == {0, 1}:
            raise rlphase.StopTraining

    options = {"exchange_every": 1, "log_every": 1, "callbacks": [stop_once_both_are_seen], "progress": False}
    rlphase.distributed.train(make_agent, make_env, 2, 10**6, **options)
    assert seen == {0, 1}

    agent = make_agent(0)
    needs = {"num_gpus": 0.5, "resources": {"licence": 1}, "runtime_env": {"env_vars": {"LEVEL": "2"}}}

    def make_env_on_a_gpu():
        assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["LEVEL"]) == ("0", "2")
        assert ray.get_runtime_context().get_assigned_resources()["licence"] == 1
        return make_env()

    with Actors(make_env_on_a_gpu, 2, cpus_per_actor=1, ray_options=needs, placement_timeout=3) as actors:
        history = agent.train(actors, 64, log_every=16, progress=False)
        assert [row["train/return"] > 0.5 for row in history] in ([False, True] * 2, [True, False] * 2)
        assert agent.updates == 2

        with pytest.raises(
            RuntimeError, match=r"no room for 3 actor.*CPU: each asks for 2, 6 in all; the cluster has 2, with 0 free"
        ):
            agent.train(Actors(make_env, 3, cpus_per_actor=2, placement_timeout=0), 1)

        (tmp_path / "broken").touch()
        with pytest.raises(KeyError, match="(?s)in step.*no such level"):
            agent.train(actors, 32, progress=False)
        (tmp_path / "broken").unlink()

        two_nodes.remove_node(next(iter(two_nodes.worker_nodes)))
        with pytest.warns(UserWarning, match="replaced"), pytest.raises(RuntimeError, match="no room for 1 actor"):
            agent.train(actors, 10**6, progress=False)
    assert ray.is_initialized()
