"""A worker: an ordinary agent with its own env, buffer and optimizer state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from rlphase._types import Env
from rlphase.acting._collector import Collector
from rlphase.core._agent import Agent
from rlphase.distributed._blueprint import reseed
from rlphase.distributed._exchange import Contribution, Shared, Weights
from rlphase.envs._transitions import Transitions
from rlphase.inputs._normalizer import Moments


class Worker:
    def __init__(
        self,
        make_agent: Callable[[int], Agent[Any]],
        make_env: Callable[[], Env],
        autoreset_mode: AutoresetMode | str | None,
        log_info: Sequence[str],
        seed: int,
    ) -> None:
        self._make_agent, self._make_env, self._seed = make_agent, make_env, seed
        self._autoreset_mode, self._log_info = autoreset_mode, log_info
        self._collector: Collector | None = None

    def _start(self, shared: Shared) -> Collector:
        agent = self._agent = self._make_agent(self._seed)
        if agent.seed != self._seed:  # The factory dropped the seed, or restored a checkpoint over it.
            reseed(agent, self._seed)
        generator = agent.registry.randomness.training
        collector = Collector(self._make_env(), agent.actor, generator, autoreset_mode=self._autoreset_mode)
        collector.statistics.info_keys = self._log_info
        agent.buffer.expect_envs(collector.count)
        agent.buffer.read_env(collector.env)
        self._weights = Weights(agent)
        self._weights.adopt(shared, to_target=True)
        return collector

    def turn(self, shared: Shared, updates: int, most_steps: int) -> Contribution:
        """Catches up with the shared weights, and runs the agent's loop until it has made `updates` updates."""
        collector = self._collector = self._collector or self._start(shared)
        agent, preprocessor = self._agent, self._agent.actor.preprocessor
        self._weights.adopt(shared)
        seen = {index: Moments(own.mean.shape) for index, own in preprocessor.normalizer.moments.items()}
        first_update, skipped, collector.steps = agent.updates, self._skipped(), agent.steps

        def batches() -> Iterator[Transitions]:
            while agent.updates - first_update < updates and (left := shared.steps + most_steps - agent.steps) > 0:
                transitions = collector.collect(min(agent.buffer.steps_until_due, left))
                for index, moments in seen.items():
                    moments.add(preprocessor.normalizer.values_for(index, transitions.observations))
                yield transitions

        agent.train_loop(batches())
        episodes, totals = collector.statistics.drain()
        return Contribution(
            weights=self._weights.read(),
            moments=[moments.snapshot() for moments in seen.values()],
            steps=agent.steps - shared.steps,
            updates=agent.updates - first_update,
            skipped={name: count - skipped[name] for name, count in self._skipped().items()},
            totals=totals + agent.registry.metrics.drain(),
            episodes=episodes,
            masked=preprocessor.masked,
        )

    def _skipped(self) -> dict[str, int]:
        return {name: optimizer.skipped for name, optimizer in self._agent.registry.optimizers.items()}

    def close(self) -> None:
        if self._collector is not None:
            self._collector.env.close()
