"""Training with several workers that each learn.

The caller's agent holds the shared weights. A worker starts from them, trains for a few updates, and sends back its
own weights. The caller adds the worker's change to the shared weights, and sends the result. That is one exchange.
"""

import functools
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from gymnasium.vector import AutoresetMode

from rlphase import _keras_compat, _tf_internals
from rlphase._checks import check_count
from rlphase._compiled import Compiler
from rlphase._metrics import Total
from rlphase._storage import _format
from rlphase._types import Env
from rlphase.acting._collector import Collector
from rlphase.acting._episodes import Episode
from rlphase.agents._dqn import DQN
from rlphase.agents._ppo import PPO
from rlphase.core._agent import Agent
from rlphase.distributed._cluster import connected
from rlphase.distributed._processes import Future, GroupSettings, Processes, checked_ray_options, serialized, started
from rlphase.distributed._replicas import reseed
from rlphase.envs._transitions import Transitions
from rlphase.inputs._moments import RobustMoments
from rlphase.networks._scope import keeps_statistics
from rlphase.optimizers._global import blend
from rlphase.optimizers._optimizer import MOST_SKIPS_IN_A_ROW, NonFiniteError, count_skipped
from rlphase.runs._run import Options, Run

_MOST_STEPS_PER_EXCHANGE = 10_000
"""So that a replay's long warm-up shows progress too. PPO has no limit, since one policy must play a rollout."""
_POLL_SECONDS = 0.5


def train(
    make_agent: Callable[[int], Any],
    make_env: Callable[[], Env],
    workers: int,
    steps: int,
    *,
    exchange_every: int = 16,
    seed: int | None = None,
    ray_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Trains a DQN, CategoricalDQN or PPO with several workers that each learn, and returns it.

    For any other agent, or for a large network, pass `Actors` to the agent's own `train`.

    Args:
        make_agent: `make_agent(seed)` builds the agent. It is called here, and in each worker with another seed.
        make_env: builds a worker's env, single or vector.
        workers: how many processes collect and learn.
        steps: env steps, summed over the workers.
        exchange_every: a worker's updates between two exchanges of weights. PPO exchanges only between rollouts.
        seed: the returned agent's, from which the workers' are drawn. By default it is random.
        ray_options: what each worker needs, as for `Actors`. Without `num_cpus`, they share the free CPUs evenly.
        **options: the keyword arguments of `agent.train`. To keep the history, append to a list in a callback.
    """
    check_count("workers", workers)
    check_count("exchange_every", exchange_every)
    seed = secrets.randbits(31) if seed is None else seed
    check_count("seed", seed, minimum=0)
    for name, factory, example in (
        ("make_agent", make_agent, "lambda seed: rlphase.DQN(..., seed=seed)"),
        ("make_env", make_env, "lambda: gym.make(...)"),
    ):
        if not callable(factory):
            raise TypeError(f"{name} must be a function, such as {example}; got {factory!r}.")
    group = GroupSettings(
        count=int(workers),
        ray_options=checked_ray_options(ray_options),
        noun="worker",
        if_dead="Its replay and its unsent steps are lost.",
        if_no_room="Or use fewer workers, or ask for less in ray_options.",
    )
    run_options = Options(steps=steps, **options)
    agent = make_agent(seed)
    if not isinstance(agent, DQN | PPO):
        raise TypeError(
            f"Workers can train a DQN, CategoricalDQN or PPO, but make_agent gave a {type(agent).__name__}. "
            "Use agent.train(rlphase.distributed.Actors(make_env, count), steps)."
        )
    # Ray first, since it sets a handler of SIGTERM, which would replace the run's.
    with connected(), Run(agent, run_options).running() as run:
        seeds = np.random.default_rng([seed, agent.steps])
        make_worker = functools.partial(Worker, make_agent, make_env, run_options.autoreset_mode, run_options.log_info)

        def next_worker() -> bytes:
            return serialized("make_agent or make_env", functools.partial(make_worker, int(seeds.integers(2**31))))

        if run.goes_on():
            with started(group, next_worker) as processes:
                _Coordinator(processes, agent, run, exchange_every).train()
    return agent


class SharedState(NamedTuple):
    """What a worker is sent at an exchange.

    Attributes:
        moments: the statistics of the observations.
        steps: those of all workers, which schedules follow.
    """

    weights: list[np.ndarray]
    moments: list[_format.RobustMoments]
    steps: int


class WorkerResult(NamedTuple):
    """What a worker has done since the last exchange.

    Attributes:
        weights: its present ones. The coordinator subtracts those that it sent.
        moments: the statistics of the new observations alone.
        skipped: by optimizer, the steps that were left out because they were not finite.
        masked: whether the env has given action masks.
    """

    weights: list[np.ndarray]
    moments: list[_format.RobustMoments]
    steps: int
    updates: int
    skipped: dict[str, int]
    metrics: list[Total]
    episodes: list[Episode]
    masked: bool


class _Coordinator:
    """Keeps the workers busy, from the caller's process. It alone changes the shared weights, so it needs no lock."""

    def __init__(self, processes: Processes, agent: Agent[Any], run: Run, exchange_every: int) -> None:
        self._processes = processes
        self._agent = agent
        self._run = run
        self._exchange_every = exchange_every
        self._weights = ExchangedWeights(agent)
        self._calls: dict[int, Future] = {}
        """By worker, with the oldest call first."""
        self._sent: dict[int, SharedState] = {}
        self._rejected_in_a_row = 0

    def train(self) -> None:
        for worker in range(self._processes.count):
            self._send(worker)
        while self._run.goes_on():
            if answered := self._processes.answered(self._calls, _POLL_SECONDS):
                self._exchange(answered[0])

    def _send(self, worker: int) -> None:
        state = self._sent[worker] = self._weights.shared_state()
        steps_left = self._run.end - state.steps
        most_steps = steps_left if self._agent.buffer.on_policy else min(steps_left, _MOST_STEPS_PER_EXCHANGE)
        self._calls[worker] = self._processes.call(worker, "train", state, self._exchange_every, most_steps)

    def _exchange(self, worker: int) -> None:
        result: WorkerResult | None = self._processes.result(worker, self._calls.pop(worker))
        if result is None:
            self._send(worker)
        elif not all(np.isfinite(values).all() for values in result.weights):
            self._reject(worker)
        else:
            self._rejected_in_a_row = 0
            self._weights.merge(self._sent[worker], result)
            if self._run.goes_on():
                self._send(worker)  # First, so that it works while the run evaluates or saves.
            self._run.note(result.episodes, result.metrics)

    def _reject(self, worker: int) -> None:
        self._rejected_in_a_row += 1
        if self._rejected_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise NonFiniteError(
                f"{self._rejected_in_a_row} exchanges in a row held NaN or infinity, and were rejected. Look at the "
                "scale of the observations, and at what the layers write in training."
            )
        warnings.warn(
            f"The weights of worker {worker} held NaN or infinity. They are rejected, and it is replaced.", stacklevel=5
        )
        self._processes.replace(worker)
        self._send(worker)


class Worker:
    """What runs in a worker's process: an ordinary agent with its own env, buffer and optimizer state."""

    def __init__(
        self,
        make_agent: Callable[[int], Agent[Any]],
        make_env: Callable[[], Env],
        autoreset_mode: AutoresetMode | str | None,
        log_info: Sequence[str],
        seed: int,
    ) -> None:
        agent = self._agent = make_agent(seed)
        if agent.seed != seed:  # The factory dropped the seed, or restored a checkpoint over it.
            reseed(agent, seed)
        generator = agent.registry.randomness.training
        self._collector = Collector(make_env(), agent.actor, generator, autoreset_mode=autoreset_mode)
        self._collector.statistics.info_keys = log_info
        agent.buffer.expect_envs(self._collector.count)
        agent.buffer.read_env(self._collector.env)
        self._weights = ExchangedWeights(agent)
        self._is_new = True

    def train(self, shared: SharedState, updates: int, most_steps: int) -> WorkerResult:
        """Takes over the shared state, and runs the agent's loop for `updates` updates or `most_steps` steps."""
        self._weights.load(shared, into_target=self._is_new)
        self._is_new = False
        agent = self._agent
        preprocessor = agent.actor.preprocessor
        new_moments = {leaf: RobustMoments(old.shape) for leaf, old in preprocessor.normalizer.moments.items()}
        updates_before = agent.updates
        skipped_before = self._skipped()
        end = shared.steps + most_steps
        self._collector.steps = shared.steps

        def batches() -> Iterator[Transitions]:
            while agent.updates - updates_before < updates and agent.steps < end:
                transitions = self._collector.collect(min(agent.buffer.steps_until_due, end - agent.steps))
                for leaf, moments in new_moments.items():
                    moments.add(preprocessor.normalizer.values_for(leaf, transitions.observations))
                yield transitions

        agent.train_loop(batches())
        episodes, infos = self._collector.statistics.drain()
        return WorkerResult(
            weights=self._weights.read(),
            moments=[moments.snapshot() for moments in new_moments.values()],
            steps=agent.steps - shared.steps,
            updates=agent.updates - updates_before,
            skipped={name: count - skipped_before[name] for name, count in self._skipped().items()},
            metrics=infos + agent.registry.metrics.drain(),
            episodes=episodes,
            masked=preprocessor.masked,
        )

    def _skipped(self) -> dict[str, int]:
        return {name: optimizer.skipped for name, optimizer in self._agent.optimizers.items()}

    def close(self) -> None:
        self._collector.env.close()


class ExchangedWeights:
    """Reads and writes the weights of an agent's networks. DQN's target is not exchanged: each worker has its own."""

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent = agent
        self._preprocessor = agent.actor.preprocessor
        networks = [network for name, network in agent.networks.items() if name != "target"]
        self._variables = [_keras_compat.raw(weight) for network in networks for weight in network.weights]
        self._trainable = {id(_keras_compat.raw(weight)) for net in networks for weight in net.trainable_weights}
        self._spectral_kernels = {
            id(_keras_compat.raw(wrapper.layer.weights[0]))
            for network in networks
            for wrapper in _keras_compat.sublayers(network)
            if keeps_statistics(wrapper) and hasattr(wrapper, "layer")
        }
        self._online_and_target = []
        if "target" in agent.networks:
            online, target = (map(_keras_compat.raw, agent.networks[name].weights) for name in ("online", "target"))
            pairs = zip(online, target, strict=True)
            self._online_and_target = [pair for pair in pairs if not _keras_compat.is_seed(pair[1])]
        # One call reads or writes all variables. One by one, that would take as long as a small network's updates.
        self._read = _tf_internals.variable_reader([(variable.handle, variable.dtype) for variable in self._variables])
        self._compiler = Compiler("graph")

    def read(self) -> list[np.ndarray]:
        return [np.array(value) for value in self._read()]

    def _write(self, values: list[np.ndarray], *, into_target: bool) -> None:
        self._compiler.run(self._assign, [np.array(value) for value in values], into_target)

    def _assign(self, values: list[tf.Tensor], into_target: bool) -> list[tf.Tensor]:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
        if into_target:
            for online, target in self._online_and_target:
                target.assign(tf.cast(online.read_value(), target.dtype))
        return []

    def shared_state(self) -> SharedState:
        return SharedState(self.read(), self._preprocessor.normalizer.snapshot(), self._agent.steps)

    def load(self, shared: SharedState, *, into_target: bool) -> None:
        """In a worker, takes over the shared state."""
        self._write(shared.weights, into_target=into_target)
        self._preprocessor.normalizer.load(shared.moments)
        self._preprocessor.normalizer.publish()
        self._agent.clock.steps = shared.steps

    def merge(self, sent: SharedState, result: WorkerResult) -> None:
        """In the caller's agent, adds what a worker has changed since it was `sent` the shared state."""
        merged = map(self._merged, self._variables, self.read(), sent.weights, result.weights)
        self._write(list(merged), into_target=True)
        normalizer = self._preprocessor.normalizer
        for moments, new in zip(normalizer.moments.values(), result.moments):
            moments.merge(new)
        normalizer.publish()
        self._preprocessor.masked |= result.masked
        self._agent.clock.steps += result.steps
        self._agent.clock.updates += result.updates
        for name, count in result.skipped.items():
            count_skipped(self._agent.optimizers[name], count)

    def _merged(self, variable: tf.Variable, shared: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """The rule of `optimizers.Global`: an optimizer's steps add up, and what forward passes write is blended."""
        if id(variable) not in self._trainable:
            value = blend(*map(tf.constant, (shared, before, after)), trainable=False)
        elif id(variable) in self._spectral_kernels and before.any():
            # Spectral normalisation only rescales its kernel, so that is the write, and the rest is the step.
            written = before * (np.vdot(after, before) / np.vdot(before, before))
            value = blend(*map(tf.constant, (shared, before, written)), trainable=True) + (after - written)
        else:
            value = shared + (after - before)
        return np.asarray(value, shared.dtype)
