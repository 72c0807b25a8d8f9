"""Holds the shared weights, and hands the workers their turns."""

import functools
import secrets
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rlphase._checks import check_count
from rlphase._types import Env
from rlphase.agents._dqn import DQN
from rlphase.agents._ppo import PPO
from rlphase.core._agent import Agent
from rlphase.distributed._cluster import connected
from rlphase.distributed._exchange import Contribution, Shared, Weights
from rlphase.distributed._processes import Demand, Died, Future, Processes, serialized, started
from rlphase.distributed._worker import Worker
from rlphase.optimizers._optimizer import MOST_SKIPS_IN_A_ROW, NonFiniteError
from rlphase.runs._run import Options, Run

_LONGEST_TURN = 10_000
"""Steps, so that a long warm-up shows progress too. PPO has none, and must not get new weights in mid-round."""
_SECONDS_BETWEEN_LOOKS = 0.5


def train(
    make_agent: Callable[[int], Any],
    make_env: Callable[[], Env],
    workers: int,
    steps: int,
    *,
    exchange_every: int = 16,
    seed: int | None = None,
    **options: Any,
) -> Any:
    """Trains a DQN, CategoricalDQN or PPO with several workers that each learn, and returns it.

    For any other agent, for a large network or for a GPU, pass `Actors` to the agent's own `train`.

    Args:
        make_agent: `make_agent(seed)` builds the agent. It is called here, and in each worker with another seed.
        make_env: builds a worker's env, single or vector.
        workers: how many processes collect and learn.
        steps: env steps, summed over the workers.
        exchange_every: a worker's updates between two exchanges. PPO exchanges only after whole rounds.
        seed: the returned agent's, from which the workers' are drawn. By default it is random.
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
    settings, agent = Options(steps=steps, **options), make_agent(seed)
    if not isinstance(agent, DQN | PPO):
        raise TypeError(
            f"Workers can train a DQN, CategoricalDQN or PPO, but make_agent gave a {type(agent).__name__}. "
            "Use agent.train(rlphase.distributed.Actors(make_env, count), steps)."
        )
    # Ray first, since it sets a handler of SIGTERM, which would replace the run's.
    with connected(), Run(agent, settings).running() as run:
        seeds = np.random.default_rng([seed, agent.steps])

        def new_worker() -> bytes:
            arguments = make_agent, make_env, settings.autoreset_mode, settings.log_info, int(seeds.integers(2**31))
            return serialized("make_agent or make_env", functools.partial(Worker, *arguments))

        if run.goes_on():
            with started(Demand("worker", int(workers)), new_worker) as processes:
                _Turns(processes, agent, run, exchange_every).work()
    return agent


class _Turns:
    """A turn's result is taken in when it arrives here, in one thread: so once, or not at all."""

    def __init__(self, processes: Processes, agent: Agent[Any], run: Run, exchange_every: int) -> None:
        self._processes, self._agent, self._run, self._exchange_every = processes, agent, run, exchange_every
        self._weights = Weights(agent)
        self._running: dict[Future, tuple[int, Shared]] = {}
        """Each turn's worker, and what it started from."""
        self._rejected = 0

    def work(self) -> None:
        for index in range(self._processes.count):
            self._hand_out(index)
        while self._run.goes_on():
            for future in self._processes.finished(list(self._running), _SECONDS_BETWEEN_LOOKS)[:1]:
                self._finish(future, *self._running.pop(future))

    def _hand_out(self, index: int) -> None:
        start = self._weights.share()
        left = self._run.end - start.steps
        most_steps = left if self._agent.buffer.on_policy else min(left, _LONGEST_TURN)
        future = self._processes.call(index, "turn", start, self._exchange_every, most_steps)
        self._running[future] = index, start

    def _finish(self, future: Future, index: int, start: Shared) -> None:
        try:
            contribution: Contribution = self._processes.result(future)
        except Died as death:
            self._processes.replace_dead(index, death, "Its replay and its unsent steps are lost.")
            self._hand_out(index)
            return
        self._processes.note_work(index)
        if not contribution.finite:
            self._reject(index)
            return
        self._rejected = 0
        self._weights.take_in(start, contribution)
        if self._run.goes_on():
            self._hand_out(index)
        self._run.note(contribution.episodes, contribution.totals)

    def _reject(self, index: int) -> None:
        self._rejected += 1
        if self._rejected >= MOST_SKIPS_IN_A_ROW:
            raise NonFiniteError(
                f"{self._rejected} exchanges in a row held NaN or infinity, and were rejected. Look at the "
                "scale of the observations, and at what the layers write in training."
            )
        warnings.warn("A worker's deltas held NaN or infinity. They are rejected, and it is replaced.", stacklevel=5)
        self._processes.replace(index)
        self._hand_out(index)
