"""A stand-in for Ray that needs no processes, and an env whose true transitions can be told from false ones."""

import pickle
import types

import gymnasium as gym
import numpy as np

from tests.kit import TWO, VECTOR, layers


class Crash(BaseException):
    """Ends a process of `InProcessRay`."""


class Dead(Exception):
    pass


class Unused(Exception):
    pass


class Result:
    def __init__(self, value=None, error=None):
        self.pickled = pickle.dumps(value)
        self.error = error
        self.late_for = 0
        """How many more calls of `wait` will not find it."""


class Process:
    def __init__(self, host, options):
        self.host = host
        self.options = options
        self.is_alive = True
        self.hangs_for = 0
        self.location = types.SimpleNamespace(remote=lambda: self._run(host.location))
        self.call = types.SimpleNamespace(remote=lambda *arguments: self._run(host.call, *arguments))
        self.close = types.SimpleNamespace(remote=lambda: self._run(host.close))

    def _run(self, method, *arguments):
        if self.is_alive:
            copies = [pickle.loads((each if isinstance(each, Result) else Result(each)).pickled) for each in arguments]
            try:
                result = Result(method(*copies))
                result.late_for = self.hangs_for
                return result
            except Crash:
                self.is_alive = False
            except Exception as error:
                return Result(error=error)
        return Result(error=Dead())


class InProcessRay:
    """Runs each call at once, as an infinitely fast process would. `timing` draws which results seem to be late."""

    exceptions = types.SimpleNamespace(
        RayError=Dead, RayActorError=Dead, RayTaskError=Unused, ObjectLostError=Unused, OutOfMemoryError=Unused
    )
    put = Result

    def __init__(self):
        self.processes = []
        self.timing = np.random.default_rng(0)
        self.util = types.SimpleNamespace(
            placement_group=self._placement_group,
            placement_group_table=lambda group: {"bundles_to_node_id": {}},
            remove_placement_group=lambda group: None,
            scheduling_strategies=types.SimpleNamespace(PlacementGroupSchedulingStrategy=lambda *_, **__: None),
        )

    def _placement_group(self, bundles, strategy, **options):
        self.reserved = bundles, options
        return types.SimpleNamespace(wait=lambda seconds: True)

    def nodes(self):
        return [{"Alive": True, "Resources": {"CPU": 2}}]

    def available_resources(self):
        return {"CPU": 2}

    def remote(self, host):
        def with_options(**options):
            def spawn(*arguments):
                self.processes.append(Process(host(*arguments), options))
                return self.processes[-1]

            return types.SimpleNamespace(remote=spawn)

        return types.SimpleNamespace(options=with_options)

    def wait(self, results, num_returns=1, timeout=None):
        for result in results:
            result.late_for -= 1
        return [result for result in results if result.late_for < 0 and self.timing.random() < 0.7][:num_returns], []

    def get(self, result, timeout=None):
        if result.error is not None:
            raise result.error
        return pickle.loads(result.pickled)

    def kill(self, process):
        process.is_alive = False

    def is_initialized(self):
        return True

    @property
    def held(self):
        """The runner or the worker of each process that there has been."""
        return [process.host._held for process in self.processes]


class Tagged(gym.Env):
    """Shows [a tag for the episode, its length, the step], and rewards the step's number. Odd tags time out."""

    observation_space, action_space = VECTOR, TWO

    def __init__(self, before_step=lambda env: None):
        self.before_step = before_step
        self.steps = 0
        self.is_closed = False

    def _show(self):
        return np.array([self.tag, self.length, self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag = int(self.np_random.integers(2**20))
        self.length = int(self.np_random.integers(5, 12))
        self.time = 0
        return self._show(), {}

    def step(self, action):
        self.before_step(self)
        self.time += 1
        self.steps += 1
        ended = self.time == self.length
        is_odd = bool(self.tag % 2)
        return self._show(), float(self.time), ended and not is_odd, ended and is_odd, {"time": self.time}

    def close(self):
        self.is_closed = True


def plain():
    return [layers.Dense(3)]


def check_replay(agent):
    """That it holds each of the agent's steps in `Tagged`, and no other. Gives the episodes without an end."""
    ring = agent.buffer._ring
    rows = np.flatnonzero(ring.acted)
    before, after = ring.observations[0][rows], ring.observations[0][ring.next[rows]]
    tag, length, time = after.T
    assert len(rows) == len(np.unique(before, axis=0)) == agent.steps
    assert (after - before == [0, 0, 1]).all() and (ring.rewards[rows] == time).all()
    assert (ring.terminated[rows] == ((time == length) & (tag % 2 == 0))).all()
    # The links are unbroken from each episode's start to its last step that was sent.
    assert ((ring.previous[rows] == ring.capacity) == (time == 1)).all()
    returns = agent.buffer._returns(rows, None)
    steps = returns.steps
    latest = np.array([time[tag == each].max() for each in tag])
    assert (steps == np.minimum(agent.config.n_step, latest - time + 1)).all()
    assert (ring.observations[0][returns.last] - before == steps[:, None] * [0, 0, 1]).all()
    expected = [sum(agent.config.discount**k * (t + k) for k in range(n)) for t, n in zip(time, steps)]
    np.testing.assert_allclose(returns.rewards, expected, rtol=1e-5)
    return set(tag[latest < length].tolist())
