"""Holds the shared weights, and hands the workers their turns."""

import contextlib
import dataclasses
import secrets
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rlphase._checks import check_count
from rlphase.agents._dqn import DQN
from rlphase.agents._ppo import PPO
from rlphase.distributed._cluster import connected, worker_class
from rlphase.distributed._exchange import Shared, Weights
from rlphase.optimizers._optimizer import MOST_SKIPS_IN_A_ROW, NonFiniteError
from rlphase.runs._run import Options, Run

_MOST_DEATHS_IN_A_ROW = 3
_LONGEST_TURN = 10_000
"""Steps, so that a long warm-up shows progress too. PPO has none, and must not get new weights in mid-round."""


def train(
    make_agent: Callable[[int], Any],
    make_env: Callable[[], Any],
    workers: int,
    steps: int,
    *,
    exchange_every: int = 16,
    seed: int | None = None,
    **options: Any,
) -> Any:
    """Trains a DQN, CategoricalDQN or PPO with several workers, and returns it.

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
            "Use its own `train`."
        )
    with connected() as ray, Run(agent, settings).running() as run:
        if run.goes_on():
            with contextlib.closing(
                _Team(
                    ray,
                    agent,
                    (make_agent, make_env, settings.autoreset_mode, settings.log_info),
                    workers,
                    exchange_every,
                    seed,
                )
            ) as team:
                team.work(run)
    return agent


@dataclasses.dataclass
class _Turn:
    worker: Any
    start: Shared
    deaths: int
    """How many workers in this place have died since the last turn that was taken in."""


class _Team:
    """A turn's result is taken in when it arrives here, in one thread: so once, or not at all."""

    def __init__(self, ray: Any, agent: Any, factories: tuple, workers: int, exchange_every: int, seed: int) -> None:
        self._ray, self._agent, self._factories = ray, agent, factories
        self._size, self._exchange_every = workers, exchange_every
        self._class, self._weights = worker_class(ray, workers), Weights(agent)
        self._seeds = np.random.default_rng([seed, agent.steps])
        self._workers: list[Any] = []
        self._turns: dict[Any, _Turn] = {}
        self._rejected = 0

    def _hire(self) -> Any:
        self._workers.append(self._class.remote(*self._factories, int(self._seeds.integers(2**31))))
        return self._workers[-1]

    def _hand_out(self, worker: Any, run: Run, deaths: int = 0) -> None:
        start = self._weights.share()
        left = run.end - start.steps
        most_steps = left if isinstance(self._agent, PPO) else min(left, _LONGEST_TURN)
        future = worker.turn.remote(start, self._exchange_every, most_steps)
        self._turns[future] = _Turn(worker, start, deaths)

    def work(self, run: Run) -> None:
        for _ in range(self._size):
            self._hand_out(self._hire(), run)
        while run.goes_on():
            for future in self._ray.wait(list(self._turns), timeout=0.5)[0]:
                self._finish(future, self._turns.pop(future), run)

    def _finish(self, future: Any, turn: _Turn, run: Run) -> None:
        exceptions = self._ray.exceptions
        try:
            contribution = self._ray.get(future)
        except (exceptions.RayActorError, exceptions.ObjectLostError, exceptions.OutOfMemoryError) as error:
            if turn.deaths + 1 >= _MOST_DEATHS_IN_A_ROW:
                raise RuntimeError(
                    f"A worker died {turn.deaths + 1} times in a row without finishing a turn. Look at its memory, "
                    "and at whether rlphase and your modules can be imported on every node."
                ) from error
            warnings.warn("A worker died, and is replaced. Its replay and its unsent steps are lost.", stacklevel=4)
            self._replace(turn.worker, run, turn.deaths + 1)
            return
        if not contribution.finite:
            self._rejected += 1
            if self._rejected >= MOST_SKIPS_IN_A_ROW:
                raise NonFiniteError(
                    f"{self._rejected} exchanges in a row held NaN or infinity, and were rejected. Look at the "
                    "scale of the observations, and at what the layers write in training."
                )
            warnings.warn(
                "A worker's deltas held NaN or infinity. They are rejected, and it is replaced.", stacklevel=4
            )
            self._replace(turn.worker, run, 0)
            return
        self._rejected = 0
        self._weights.take_in(turn.start, contribution)
        if run.goes_on():
            self._hand_out(turn.worker, run)
        run.note(contribution.episodes, contribution.totals)

    def _replace(self, worker: Any, run: Run, deaths: int) -> None:
        self._ray.kill(worker)
        self._workers.remove(worker)
        self._hand_out(self._hire(), run, deaths)

    def close(self) -> None:
        closing = [worker.close.remote() for worker in self._workers]
        if closing:
            self._ray.wait(closing, num_returns=len(closing), timeout=5)
        for worker in self._workers:
            self._ray.kill(worker)
