"""A worker: an ordinary agent with its own env, memory and optimizer state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlphase.agents._agent import Agent
from rlphase.distributed._exchange import Contribution, Shared, Weights
from rlphase.experience._normalizer import Moments
from rlphase.experience._stepper import Stepper
from rlphase.runs._run import Report


class Worker:
    def __init__(self, make_agent: Callable[[int], Agent], make_env: Callable[[], Any], seed: int) -> None:
        # Built in the first turn, so that an error reaches the caller as it is, and not as a worker's death.
        self._make_agent, self._make_env, self._seed = make_agent, make_env, seed
        self._stepper: Stepper | None = None

    def _start(self, shared: Shared) -> Stepper:
        self._agent, self._env = self._make_agent(self._seed), self._make_env()
        if self._agent.seed != self._seed:  # The factory dropped the seed, or restored a checkpoint over it.
            self._agent._reseed(self._seed)
        self._agent._check_env(self._env)
        self._weights = Weights(self._agent)
        self._weights.adopt(shared)
        self._weights.copy_to_target()
        return self._agent._stepping(self._env)

    def turn(self, shared: Shared, updates: int, most_steps: int) -> Contribution:
        """Catches up with the shared weights, and runs the agent's loop until it has made `updates` updates."""
        stepper = self._stepper = self._stepper or self._start(shared)
        agent = self._agent
        self._weights.adopt(shared)
        seen = {index: Moments(own.mean.shape) for index, own in agent._policy.normalizer.moments.items()}
        reports: list[Report] = []
        first_update, skipped, stepper.plan = agent.updates, self._skipped(), None
        while agent.updates - first_update < updates and agent.steps - shared.steps < most_steps:
            for index, moments in seen.items():
                moments.add_many(np.array([sight.leaves[index] for sight in stepper.sights], np.float64))
            reports += agent._step_and_learn(stepper)
        returns, stepper.returns = stepper.returns, []
        steps, made = agent.steps - shared.steps, agent.updates - first_update
        skipped = {name: count - skipped[name] for name, count in self._skipped().items()}
        return Contribution(
            self._weights.read(), list(seen.values()), steps, made, skipped, reports, returns, agent._policy.masked
        )

    def _skipped(self) -> dict[str, int]:
        return {name: optimizer.skipped for name, optimizer in self._agent._optimizers.items()}

    def close(self) -> None:
        if self._stepper is not None:
            self._env.close()
