"""What agents with a replay share: when updates are due, and running a burst of them in one call."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase._checks import check_number
from rlphase._compiled import Metrics, map_tensors, mean_over
from rlphase.agents._agent import Agent
from rlphase.agents._config import Config
from rlphase.experience._replay import Replay
from rlphase.experience._stepper import Stepper
from rlphase.experience._transitions import Relabel, Transition
from rlphase.networks._network import Network
from rlphase.optimizers import Optimizer, Synchronization
from rlphase.runs import _checkpoints
from rlphase.runs._run import Report
from rlphase.schedules import Rate, check_rate

_BYTES_PER_BURST = 2**25


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(Config):
    discount: float = 0.99
    """The weight of the next step's value."""
    batch_size: int = 256
    """Transitions per update."""
    replay_capacity: int = 1_000_000
    """Observations kept. The final observation of an episode takes a place too."""
    warmup_steps: int = 1000
    """Env steps before the first update."""
    train_every: int = 1
    """Env steps between bursts of updates."""
    updates_per_train: int = 1
    """Updates per burst."""
    target_sync_every: int = 1
    """Updates between moves of the target networks."""
    target_tau: Rate = 0.005
    """How far each move goes; 1 is a copy."""
    n_step: int = 1
    """Rewards summed before bootstrapping."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("discount", self.discount, 0.0, 1.0)
        check_rate("target_tau", self.target_tau, 0.0, 1.0, above=True)
        self._check_counts(
            "batch_size", "replay_capacity", "train_every", "updates_per_train", "target_sync_every", "n_step"
        )
        self._check_counts("warmup_steps", minimum=0)


class Clock(NamedTuple):
    """When an update takes place."""

    steps: tf.Tensor
    updates: tf.Tensor


class OffPolicyAgent(Agent):
    _memory: Replay
    _owed = 0
    """Updates that are due."""
    _draws_per_update: int
    _prioritized = False

    def _draw(self, generator: np.random.Generator, count: int, relabel: Relabel | None) -> tuple[Any, np.ndarray]:
        """A nest of `count` examples for `_update`, and the rows of the replay that they came from."""
        raise NotImplementedError

    def _update(self, examples: Any, clock: Clock) -> tuple[Metrics, tf.Tensor | None]:
        """One update. Returns its metrics and, if the replay is prioritised, the examples' errors."""
        raise NotImplementedError

    def _follow(self, sources: list[Network], targets: list[Network]) -> Optimizer:
        source, target = ([weight for net in networks for weight in net.weights] for networks in (sources, targets))
        return self._serve(
            "synchronization", Synchronization(source, self.config.target_tau, self.config.target_sync_every), target
        )

    def _check_env(self, env: Any) -> None:
        super()._check_env(env)
        self._memory.check_streams(getattr(env, "num_envs", 1))

    def _record(self, transition: Transition) -> None:
        super()._record(transition)
        config, memory = self.config, self._memory
        if memory.added > config.warmup_steps and memory.added % config.train_every == 0 and memory.ready:
            self._owed += config.updates_per_train

    def _is_due(self) -> bool:
        return self._owed > 0 and self._memory.ready

    def _learn(self, stepper: Stepper | None, generator: np.random.Generator, relabel: Relabel | None) -> list[Report]:
        if not self._is_due():
            return []
        self._policy.normalizer.publish()
        reports, size = [], self._burst_size(1 if stepper is None else stepper.count)
        while self._owed:
            count = min(self._owed, size)
            # A short burst draws as much as a full one, so that one trace serves both.
            examples, rows = self._draw(generator, size * self._draws_per_update, relabel)
            acting = None
            if stepper is not None and count == self._owed:
                acting = self._policy.arguments(stepper.sights, stepper.state, generator)
            clock = np.array([self._steps, self._updates, count], np.int64)
            metrics, results = self._compiler.run(self._burst, examples, size, clock, acting)
            self._owed, self._updates = self._owed - count, self._updates + count
            if self._prioritized:
                self._memory.prioritize(rows, results.pop())
            if stepper is not None:
                stepper.plan = results or None
            reports.append((count, metrics))
        return reports

    def _burst_size(self, envs: int) -> int:
        """The most updates that one step of the envs can make due, within a bound on their batches' memory."""
        if self._prioritized:  # Each draw follows the priorities that the update before it left.
            return 1
        most = self.config.updates_per_train * -(-envs // self.config.train_every)
        return int(max(1, min(most, _BYTES_PER_BURST // (self._memory.bytes_per_draw() * self._draws_per_update))))

    def _burst(
        self, examples: Any, size: int, clock: tf.Tensor, acting: tuple | None
    ) -> tuple[Metrics, list[tf.Tensor]]:
        """The updates and then the next actions, as one program: a call costs more than a small network."""
        steps, updates, count = tf.unstack(clock)
        errors = None
        if size == 1:
            metrics, errors = self._update(examples, Clock(steps, updates))
        else:
            batches = map_tensors(lambda x: tf.reshape(x, [size, -1, *x.shape[1:]]), examples)

            def update(index: tf.Tensor) -> Metrics:
                batch = map_tensors(lambda x: tf.gather(x, index), batches)
                return self._update(batch, Clock(steps, updates + tf.cast(index, tf.int64)))[0]

            metrics = mean_over(tf.cast(count, tf.int32), update)
        plan = [] if acting is None else self._policy.program(*acting)[1]
        return metrics, plan if errors is None else [*plan, errors]

    def _contents(self) -> _checkpoints.Contents:
        contents = super()._contents()
        contents.parts["due"] = _checkpoints.Attributes(self, "_owed")
        return contents
