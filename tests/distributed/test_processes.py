"""What is asked of Ray, and how its processes are watched. No test here starts Ray."""

import os

import pytest
import tensorflow as tf

import rlphase
from rlphase.distributed import Actors, _processes
from rlphase.distributed._cluster import Capacity, connected
from tests.kit import Wander, small

pytestmark = pytest.mark.filterwarnings("ignore:Training ended without a single update")


def with_actors(**options):
    small("DQN", torso=list).train(Actors(Wander, 2, **options), 1, progress=False)


def with_workers(**options):
    rlphase.distributed.train(lambda seed: small("DQN", torso=list, seed=seed), Wander, 2, 1, progress=False, **options)


@pytest.mark.parametrize("train", [with_actors, with_workers])
def test_ray_options_reach_the_processes_and_their_reservations(ray, monkeypatch, train):
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *_: pytest.fail("The GPU was hidden."))
    needs = {"num_cpus": 3, "num_gpus": 0.5, "memory": 2**30, "resources": {"licence": 1}, "accelerator_type": "L4"}
    runtime_env = {"pip": ["mujoco"], "env_vars": {"MUJOCO_GL": "egl", "OMP_NUM_THREADS": "1"}}
    train(ray_options=needs | {"runtime_env": runtime_env, "label_selector": {"zone": "a"}})
    bundle = {"CPU": 3, "GPU": 0.5, "memory": 2**30, "licence": 1, "accelerator_type:L4": 0.001}
    assert ray.reserved == ([bundle] * 2, {"bundle_label_selector": [{"zone": "a"}] * 2})
    variables = {"TF_NUM_INTRAOP_THREADS": "3", "TF_NUM_INTEROP_THREADS": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    variables |= {"MUJOCO_GL": "egl", "OMP_NUM_THREADS": "1"}
    expected = needs | {"runtime_env": {"pip": ["mujoco"], "env_vars": variables}, "scheduling_strategy": None}
    assert [process.options for process in ray.processes] == [expected] * 2


def test_by_default_a_process_gets_one_cpu_and_sees_no_gpu(ray):
    with_actors()
    assert ray.reserved == ([{"CPU": 1}] * 2, {})
    assert ray.processes[0].options["runtime_env"]["env_vars"]["CUDA_VISIBLE_DEVICES"] == "-1"


class Time:
    """Each look at it takes a second."""

    def __init__(self):
        self.now = 0

    def monotonic(self):
        self.now += 1
        return self.now


@pytest.mark.filterwarnings("error:Actor . has not answered")
def test_the_time_between_two_agents_makes_no_actor_late(ray, monkeypatch):
    monkeypatch.setattr(_processes, "time", time := Time())
    first, second = (small("DQN", torso=list) for _ in range(2))
    with Actors(Wander, 2, steps_per_message=1) as actors:
        first.train(actors, 1, progress=False)
        ray.processes[1].hangs_for = 10
        first.train(actors, 7, progress=False)
        time.now += 1000
        second.train(actors, 7, progress=False)
    assert second.steps == 7


@pytest.mark.parametrize("name", ["A2C", "DQN"])
def test_a_late_actor_is_named_once(ray, monkeypatch, name):
    monkeypatch.setattr(_processes, "time", Time())
    agent = small(name, torso=list, settings={} if name == "A2C" else {"warmup_steps": 1000})
    with Actors(Wander, 2, steps_per_message=1) as actors:
        agent.train(actors, 16, progress=False)
        ray.processes[1].hangs_for = 200
        with pytest.warns(UserWarning, match="has not answered") as warned:
            agent.train(actors, 32 if name == "A2C" else 100, progress=False)
    # A2C waits as long for its second rollout, which by then is known to be usual.
    (message,) = [str(each.message) for each in warned if "answered" in str(each.message)]
    assert message.startswith("Actor 1 has not answered for 6")
    assert f"end process {os.getpid()} on" in message


@pytest.mark.parametrize(
    ("sizes", "free", "count", "cpus"),
    [
        ([8], 8, 2, 4),
        ([8], 5, 2, 2),
        ([8, 8], 16, 2, 8),
        ([8, 8], 6, 3, 1),  # With 3 free on each node, only two processes of 2 would fit.
        ([2], 2, 5, 0.333),
        ([4], 1, 2, 0.5),
        ([2], 0, 2, 1),
    ],
)
def test_processes_share_the_free_cpus(sizes, free, count, cpus):
    capacity = Capacity([{"CPU": size} for size in sizes], {"CPU": free})
    assert capacity.cpus_for_each(count) == cpus
    assert capacity.may_fit({"CPU": cpus}, count) == (free > 0)
    assert not capacity.may_fit({"CPU": cpus, "GPU": 1}, count)


def test_a_private_ray_takes_the_loopback_address(monkeypatch):
    ray = pytest.importorskip("ray")
    addresses = []
    services = ray._private.services
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "192.0.2.1")
    monkeypatch.setattr(ray, "init", lambda **_: addresses.append(services.get_node_ip_address()))
    with connected():
        pass
    assert [*addresses, services.get_node_ip_address()] == ["127.0.0.1", "192.0.2.1"]


def test_under_uv_run_a_private_ray_does_not_copy_the_current_folder(monkeypatch):
    ray = pytest.importorskip("ray")
    uv = pytest.importorskip("ray._private.runtime_env.uv_runtime_env_hook")
    monkeypatch.setattr(uv, "_get_uv_run_cmdline", lambda: ["uv", "run", "train.py"])
    monkeypatch.setattr(uv, "hook", lambda runtime_env: {"working_dir": "."})
    copies = []

    def init(runtime_env, **_):
        copies.append("working_dir" in ray._private.worker._maybe_modify_runtime_env(runtime_env, False))

    monkeypatch.setattr(ray, "init", init)
    with connected():
        pass
    ray.init(runtime_env={})
    assert copies == [False, True]
