"""The buffer of an on-policy agent, and the rollout that it hands out."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._compiled import map_tensors, repeat
from rlphase._defaults import UnlessManyEnvs
from rlphase._settings import Settings, setting
from rlphase._storage import _format
from rlphase._storage._schema import check_schema, check_shaped_like
from rlphase._types import Nest
from rlphase.buffers._buffer import Buffer, RewardFunction, Sample, example_transitions
from rlphase.buffers._minibatch import Arrays, Minibatch, UpdateContext
from rlphase.buffers._reward_scale import RewardScale
from rlphase.buffers._sequences import ConsecutiveSteps
from rlphase.envs._transitions import Transitions
from rlphase.inputs._spec import Spec
from rlphase.networks import Network
from rlphase.phase import PhaseContext, naming_passes

_DEFAULT_STEPS_OF_AN_ENV = 16
_FEWEST_STEPS_OF_AN_ENV = 4
"""In a rollout. With fewer, advantages hardly look ahead, and one step of the envs overshoots the rollout by far."""


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout(ConsecutiveSteps):
    """The transitions that the present policy has collected: a `Minibatch` of all of them, one env after another."""

    _minibatch_rows: tf.Tensor | None = None
    """`[updates, examples]`, the rows of each minibatch of each epoch."""
    _discount: float = 1.0

    @classmethod
    def __tf_unflatten__(cls, fixed: Nest, tensors: Nest) -> ConsecutiveSteps:  # type: ignore[override]
        """What an optimizer draws from a rollout is no longer one."""
        return ConsecutiveSteps.__tf_unflatten__(fixed, tensors)

    def advantages(self, values: tf.Tensor, next_values: tf.Tensor, gae_lambda: float) -> tf.Tensor:
        """Generalised advantage estimates `[B]` (Schulman et al., 2016). With `values` added, they are λ-returns."""
        errors = self.rewards + self.discounts * self._checked("value", next_values) - self._checked("value", values)
        return discounted_sums(errors, self._by_step(self._first), self._discount * gae_lambda)

    def with_advantages(self, critic: Network, gae_lambda: float, *, phase: PhaseContext) -> "Rollout":
        """The rollout with the critic's "values", the "returns" to fit it to, and standardised "advantages".

        The critic gives values `[B, 1]`, alone or as the last of several outputs.
        """
        values = tf.nest.flatten(self.forward(critic, phase=phase))[-1][:, 0]
        next_values = tf.nest.flatten(self.forward_next(critic, phase=phase))[-1][:, 0]
        advantages = self.advantages(values, next_values, gae_lambda)
        standardised = (advantages - tf.reduce_mean(advantages)) / (tf.math.reduce_std(advantages) + 1e-8)
        return self.with_values(values=values, returns=values + advantages, advantages=standardised)

    def update_statistics(self, network: Network, *, phase: PhaseContext) -> None:
        """Moves a network's statistics, such as BatchNorm's, by one pass over the rollout in `phase`, without noise.

        An actor that learns in the phase that it acted in needs this. Statistics that would not be finite stay.
        """
        statistics = [_keras_compat.raw(weight) for weight in network.non_trainable_weights]
        if not statistics:
            return
        floats = [variable for variable in statistics if variable.dtype.is_floating]
        before = [variable.read_value() for variable in floats]
        with naming_passes("statistics"):
            self.forward(network, phase=dataclasses.replace(phase, stochastic=False))
        finite = tf.reduce_all([True, *(tf.reduce_all(tf.math.is_finite(variable)) for variable in floats)])
        for variable, old in zip(floats, before):
            variable.assign(tf.where(finite, variable, old))

    def for_each_minibatch(
        self, update: Callable[[Minibatch], object], *, until: Callable[[Minibatch], tf.Tensor] | None = None
    ) -> None:
        """Calls `update` on each shuffled minibatch of each epoch, in a loop that compiles.

        Args:
            update: takes the optimizers' steps, and gives its metrics to `Agent.report`.
            until: is asked before each call. Once it gives true, the rest are left out.
        """
        rows = self._minibatch_rows
        assert rows is not None
        count = rows.shape[0]
        whole = ConsecutiveSteps(self._spec, self._arrays, self._context, self._values)

        def minibatch(index: tf.Tensor) -> Minibatch:
            return map_tensors(lambda x: tf.gather(x, tf.gather(rows, index)), whole)

        def learn(index: tf.Tensor) -> None:
            with self._context.in_minibatch(index):
                update(minibatch(index))

        if until is None:
            repeat(count, learn)
            return

        def learn_and_ask(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            learn(index)
            return index + 1, until(minibatch((index + 1) % count))

        start = tf.constant(0), until(minibatch(tf.constant(0)))
        tf.while_loop(lambda index, stop: (index < count) & ~stop, learn_and_ask, start, parallel_iterations=1)


def discounted_sums(terms: tf.Tensor, first: tf.Tensor, decay: float) -> tf.Tensor:
    """For each of `[N]` terms, its sum with the decayed terms after it, up to where `first` is next true."""
    sums = terms
    carry = tf.where(tf.concat([first[1:], [True]], axis=0), 0.0, decay)
    # Each pass doubles how far the sums reach, so N steps take log N vector operations and no loop.
    for reach in (2**power for power in range((sums.shape[0] - 1).bit_length())):
        sums += carry * tf.pad(sums[reach:], [[0, reach]])
        carry *= tf.pad(carry[reach:], [[0, reach]])
    return sums


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutSettings(Settings):
    """The settings of a `RolloutBuffer`."""

    discount: float = setting(0.99, at_least=0, at_most=1)
    """The weight of the next step's value."""
    train_every: int = setting(1024, at_least=1, grows_with_envs=True)
    """Env steps in a rollout, summed over all envs. Left alone, it grows to hold at least 16 steps of each."""
    batch_size: int = setting(128, at_least=1)
    """Transitions per update. It divides `train_every`."""
    epochs: int = setting(10, at_least=1)
    """Passes over each rollout. `agent.updates` counts the minibatches of all of them."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""
    sequence_length: int = setting(16, at_least=1)
    """For a network with state: consecutive steps that are learned from together. It divides `batch_size`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_every % self.batch_size:
            raise ValueError(
                f"The steps of a rollout, train_every ({self.train_every}), must be a multiple of batch_size "
                f"({self.batch_size})."
            )


class RolloutBuffer(Buffer):
    """Gathers transitions, and hands them out once, as a `Rollout`.

    If several rollouts are waiting, one policy has played them all, so they are handed out as one. Steps that
    overshoot go to the next rollout, unless they would make up over a quarter of it: they are from an older policy.

    Args:
        spec: the agent's `spec`.
        config: a `RolloutConfig`.
        size: the steps of a rollout, in place of the config's `train_every`.
        settings: any of the config's `batch_size`, `epochs`, `discount`, `normalize_rewards` and `sequence_length`.
            Without a config, a rollout is one batch and one epoch, with its rewards as they are and sequences of 8.
    """

    on_policy = True

    def __init__(
        self, spec: Spec, config: RolloutSettings | None = None, *, size: int | None = None, **settings: Any
    ) -> None:
        if size is not None:
            settings["train_every"] = size
        if config is None:
            config = RolloutSettings(epochs=1, normalize_rewards=False, sequence_length=8)
            settings["batch_size"] = settings.get("batch_size") or settings.get("train_every", config.train_every)
        config = dataclasses.replace(config, **settings)
        self._length = config.sequence_length if spec.state_leaves else 1
        if config.batch_size % self._length:
            raise ValueError(
                f"With a recurrent network, batch_size ({config.batch_size}) must be a multiple of sequence_length "
                f"({config.sequence_length})."
            )
        self._spec = spec
        self._config = config
        self.size = int(config.train_every)
        self.discount = config.discount
        self._reward_scale = RewardScale(config.discount)
        self._waiting: list[Transitions] = []
        self._count = 0

    def expect_envs(self, count: int) -> None:
        """Lengthens the default rollout for so many envs, and warns if one that the user has set is too short."""
        if isinstance(self._config.train_every, UnlessManyEnvs):
            batches = math.ceil(_DEFAULT_STEPS_OF_AN_ENV * count / self._config.batch_size)
            self.size = max(self.size, batches * self._config.batch_size)
        elif count > 1 and self.size < _FEWEST_STEPS_OF_AN_ENV * count:
            warnings.warn(
                f"train_every is {self.size:,} for {count:,} envs, so a rollout has fewer than "
                f"{_FEWEST_STEPS_OF_AN_ENV} steps of each, and advantages hardly look ahead. Raise train_every to "
                f"{_DEFAULT_STEPS_OF_AN_ENV * count:,} or more, or use fewer envs.",
                stacklevel=4,
            )

    def add(self, transitions: Transitions) -> None:
        self._waiting.append(transitions)
        self._count += transitions.size

    @property
    def updates_due(self) -> int:
        return int(self._count >= self.size)

    @property
    def steps_until_due(self) -> int:
        return self.size - self._count % self.size

    def why_no_update(self) -> str:
        return f"a rollout takes {self.size:,} steps (train_every), and this one needs {self.steps_until_due:,} more"

    def _all_waiting(self) -> Transitions:
        self._waiting = [Transitions.join(self._waiting)]
        return self._waiting[0]

    def _next_rollout(self) -> Transitions:
        """The waiting steps that the next sample holds, in the order they were taken."""
        return self._all_waiting().take(slice(self._count // self.size * self.size or self._count))

    @property
    def termination_rate(self) -> float:
        return float(self._next_rollout().terminated.mean())

    def sample_steps(self, generator: np.random.Generator, count: int) -> Transitions:
        steps = self._next_rollout()
        return steps.take(generator.integers(steps.size, size=count))

    def sample(self, generator: np.random.Generator, steps: int, rewards: RewardFunction | None = None) -> Sample:
        rollout = self._next_rollout()
        rollout = rollout.take(np.argsort(rollout.env_ids, kind="stable"))
        if rewards is not None:
            rollout = rollout._replace(rewards=rewards(rollout))
        if self._config.normalize_rewards:
            self._reward_scale.add(rollout)
            rollout = rollout._replace(rewards=self._reward_scale.scaled(rollout.rewards))

        overshoot = self._all_waiting().take(np.arange(rollout.size, self._count))
        self._waiting = []
        self._count = 0
        if 0 < overshoot.size * _FEWEST_STEPS_OF_AN_ENV <= self.size:
            self.add(overshoot)
        else:
            self._reward_scale.skip(overshoot)
        return self._sample_of(rollout, generator)

    def example(self) -> Sample:
        return self._sample_of(example_transitions(self._spec, self._config.batch_size), np.random.default_rng(0))

    def _sample_of(self, rollout: Transitions, generator: np.random.Generator) -> Sample:
        """`rollout` lies one env after another."""
        other_env = np.diff(rollout.env_ids, prepend=rollout.env_ids[0] - 1) != 0
        arrays = Arrays.of(self._spec, rollout._replace(first=rollout.first | other_env), self.discount)
        epochs = [generator.permutation(rollout.size // self._length) for _ in range(self._config.epochs)]
        minibatch_rows = np.array(epochs, np.int32).reshape(-1, self._config.batch_size // self._length)
        return Sample((arrays, minibatch_rows), self._unpack, updates_per_batch=len(minibatch_rows))

    def _unpack(self, tensors: tuple[Arrays, tf.Tensor], context: UpdateContext) -> Rollout:
        arrays, minibatch_rows = tensors
        if self._spec.state_leaves:
            arrays = map_tensors(lambda x: tf.reshape(x, [-1, self._length, *x.shape[1:]]), arrays)
        return Rollout(self._spec, arrays, context, {}, minibatch_rows, self.discount)

    def snapshot(self) -> _format.RolloutBuffer:
        return {"return_moments": self._reward_scale.moments.snapshot()}

    def load(self, snapshot: _format.RolloutBuffer) -> None:
        check_schema(snapshot, _format.RolloutBuffer, "the buffer")
        check_shaped_like(
            "the statistics of the returns", snapshot["return_moments"], RewardScale(0).moments.snapshot()
        )
        self._reward_scale.moments.load(snapshot["return_moments"])

    def contents(self) -> _format.Waiting:
        transitions = self._all_waiting()._asdict() if self._count else None
        return {"transitions": transitions, "returns": list(self._reward_scale.returns.items())}

    def fit_contents(self, layout: dict[str, Any], contents: _format.Waiting) -> _format.Waiting:
        check_schema(super().fit_contents(layout, contents), _format.Waiting, "the rollout")
        if contents["transitions"] is not None:
            self._spec.check_transitions("the rollout", Transitions(**contents["transitions"]))
        return contents

    def load_contents(self, contents: _format.Waiting | None) -> None:
        self._waiting = []
        self._count = 0
        self._reward_scale.returns = {} if contents is None else dict(contents["returns"])
        if contents is not None and contents["transitions"] is not None:
            self.add(Transitions(**map_tensors(np.array, contents["transitions"])))
