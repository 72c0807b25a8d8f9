"""What an on-policy update sees: a whole round of transitions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rlphase._checks import check_count, check_number
from rlphase._compiled import fold_time, map_tensors, repeat, unfold_time
from rlphase._storage import _format
from rlphase._types import Array, Nest
from rlphase.buffers._buffer import Buffer, ErrorSink, RewardFunction, Sample
from rlphase.buffers._minibatch import Arrays, Minibatch
from rlphase.buffers._saved_steps import check_waiting
from rlphase.envs._transitions import Steps, Transitions
from rlphase.inputs._normalizer import Moments
from rlphase.inputs._preprocessor import Spec
from rlphase.networks import Network
from rlphase.networks._network import unroll_from
from rlphase.phase import PhaseContext
from rlphase.spaces import Leaves


class Runs(NamedTuple):
    """The time of a round, which lies env after env."""

    first: Array
    """True at each step that does not continue the one before it."""
    states: Leaves
    """The networks' state before each step."""
    next_states: Leaves


class RolloutSteps(Minibatch):
    """Steps of a round. If a network has state, an example is a sequence of them, shown as flat steps."""

    @property
    def _recurrent(self) -> bool:
        return self._arrays.time.first.shape.rank == 2

    def _by_step(self, nest: Nest) -> Nest:
        return fold_time(nest) if self._recurrent else nest

    def _by_example(self, nest: Nest) -> Nest:
        return unfold_time(nest, self._arrays.time.first) if self._recurrent else nest

    def _forward(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        if not self._recurrent:
            return super()._forward(network, actions, phase)
        first, stored = self._arrays.time.first, self._spec.state_of(network, self._arrays.time.states)
        inputs = self._by_example(self._spec.preprocessor.inputs(network, self._leaves(), actions))
        # A sequence may run on into another env's steps, so a reset takes the state that was stored there.
        return fold_time(unroll_from(network, inputs, map_tensors(lambda x: x[:, 0], stored), first, stored, phase)[0])

    def _forward_next(self, network: Network, actions: tf.Tensor | None, phase: PhaseContext) -> Nest:
        return self._step(network, self._next_leaves(), actions, self._by_step(self._arrays.time.next_states), phase)


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout(RolloutSteps):
    """A round of transitions that the present policy collected: a `Minibatch` of all of them, env after env."""

    _orders: tf.Tensor | None = None
    """`[updates, examples]`, the rows of each minibatch."""
    _discount: float = 1.0

    @classmethod
    def __tf_unflatten__(cls, fixed: Nest, tensors: Nest) -> RolloutSteps:  # type: ignore[override]
        """What an optimizer draws from a round is no longer one."""
        return RolloutSteps.__tf_unflatten__(fixed, tensors)

    def advantages(self, values: tf.Tensor, next_values: tf.Tensor, gae_lambda: float) -> tf.Tensor:
        """Generalised advantage estimates `[B]` (Schulman et al., 2016). With `values` added, they are λ-returns."""
        errors = self.rewards + self.discounts * self._checked("value", next_values) - self._checked("value", values)
        return discounted_sums(errors, self._by_step(self._arrays.time.first), self._discount * gae_lambda)

    def for_each_minibatch(
        self, update: Callable[[Minibatch], object], *, until: Callable[[Minibatch], tf.Tensor] | None = None
    ) -> None:
        """Calls `update` on each shuffled minibatch of each epoch, in a loop that compiles.

        Args:
            update: takes the optimizers' steps, and gives its metrics to `Agent.report`.
            until: is asked before each call. Once it gives true, the rest are left out.
        """
        assert self._orders is not None
        orders, whole = self._orders, RolloutSteps(self._spec, self._arrays, self._values)
        count = orders.shape[0]

        def minibatch(index: tf.Tensor) -> Minibatch:
            return map_tensors(lambda x: tf.gather(x, tf.gather(orders, index)), whole)

        if until is None:
            repeat(count, lambda index: update(minibatch(index)))
            return

        def step(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            update(minibatch(index))
            return index + 1, until(minibatch((index + 1) % count))

        start = tf.constant(0), until(minibatch(tf.constant(0)))
        tf.while_loop(lambda index, stop: (index < count) & ~stop, step, start, parallel_iterations=1)


def discounted_sums(terms: tf.Tensor, first: tf.Tensor, decay: float) -> tf.Tensor:
    """For each of `[N]` terms, its sum with the decayed terms after it, up to where `first` starts another run."""
    sums, carry = terms, tf.where(tf.concat([first[1:], [True]], axis=0), 0.0, decay)
    # Each pass doubles how far the sums reach, so N steps take log N vector operations and no loop.
    for reach in (2**power for power in range((sums.shape[0] - 1).bit_length())):
        sums, carry = sums + carry * tf.pad(sums[reach:], [[0, reach]]), carry * tf.pad(carry[reach:], [[0, reach]])
    return sums


class RolloutBuffer(Buffer):
    """Gathers transitions, and hands them out once, as a `Rollout` of `size` at a time.

    Args:
        spec: the agent's `spec`.
        size: transitions in a round, over all envs. What a vector step brings beyond that goes to the next round.
        batch_size: transitions per minibatch. It divides `size`, which is its default.
        epochs: passes over each round. `agent.updates` counts the minibatches of all of them.
        discount: the weight of the next step's value.
        normalize_rewards: divide rewards by the running standard deviation of the discounted return.
        sequence_length: for networks with state, consecutive steps that stay together. It divides `batch_size`.
    """

    on_policy = True
    _waiting: list[Transitions]

    def __init__(
        self,
        spec: Spec,
        *,
        size: int,
        batch_size: int | None = None,
        epochs: int = 1,
        discount: float = 0.99,
        normalize_rewards: bool = False,
        sequence_length: int = 8,
    ) -> None:
        batch_size = size if batch_size is None else batch_size
        for name, count in {"size": size, "batch_size": batch_size, "epochs": epochs}.items():
            check_count(name, count)
        check_count("sequence_length", sequence_length)
        check_number("discount", discount, 0.0, 1.0)
        self._network_leaves = len(spec.initial_state())
        self._length = sequence_length if self._network_leaves else 1
        if size % batch_size:
            raise ValueError(f"The steps of a round ({size}) must be a multiple of batch_size ({batch_size}).")
        if batch_size % self._length:
            raise ValueError(
                f"With a recurrent network, batch_size ({batch_size}) must be a multiple of sequence_length "
                f"({sequence_length})."
            )
        self._spec, self.size, self._batch_size, self._epochs = spec, size, batch_size, epochs
        self.discount, self._normalize_rewards = discount, normalize_rewards
        self._return_moments = Moments(())
        self.load_contents(None)

    def add(self, transitions: Transitions) -> None:
        self._waiting.append(transitions)
        self._count += transitions.size

    @property
    def updates_due(self) -> int:
        return self._count // self.size

    @property
    def steps_until_due(self) -> int:
        return self.size - self._count % self.size

    def why_no_update(self) -> str:
        return f"a round takes {self.size:,} steps (train_every), and this one needs {self.steps_until_due:,} more"

    def _all(self) -> Transitions:
        self._waiting = [Transitions.join(self._waiting)]
        return self._waiting[0]

    @property
    def termination_rate(self) -> float:
        return float(self._all().terminated[: self.size].mean())

    def sample_steps(self, generator: np.random.Generator, count: int) -> Steps:
        return _steps(self._all().take(generator.integers(min(self._count, self.size), size=count)))

    def sample(self, generator: np.random.Generator, steps: int, rewards: RewardFunction | None = None) -> Sample:
        orders = np.array([generator.permutation(self.size // self._length) for _ in range(self._epochs)], np.int32)
        orders = orders.reshape(-1, self._batch_size // self._length)
        waiting = self._all()
        rows = waiting.take(np.argsort(waiting.env_ids[: self.size], kind="stable"))
        earned = rows.rewards if rewards is None else rewards(_steps(rows))
        first = rows.first | (np.diff(rows.env_ids, prepend=rows.env_ids[0] - 1) != 0)
        arrays = Arrays(
            self._stacked(rows.observations, rows.states),
            rows.actions,
            self._scaled(earned, rows) if self._normalize_rewards else earned,
            np.float32(self.discount) * ~rows.terminated,
            self._stacked(rows.next_observations, rows.next_states),
            rows.masks,
            rows.next_masks,
            time=Runs(first, rows.states[: self._network_leaves], rows.next_states[: self._network_leaves]),
        )
        self._count -= self.size
        self._waiting = [waiting.take(np.arange(self.size, waiting.size))] if self._count else []
        return Sample((arrays, orders), self._unpack, 1, 1, len(orders))

    def _stacked(self, leaves: Leaves, states: Leaves) -> Leaves:
        """The actor's state ends with the earlier frames, if frames are stacked."""
        earlier = states[self._network_leaves :]
        return [np.concatenate([old, new[:, None]], axis=1) for old, new in zip(earlier, leaves)] or leaves

    def _scaled(self, rewards: np.ndarray, rows: Transitions) -> np.ndarray:
        returns, latest, discount = [], self._returns, self.discount
        for env_id, first, reward in zip(rows.env_ids.tolist(), rows.first.tolist(), rewards.tolist()):
            latest[env_id] = total = reward if first else reward + discount * latest.get(env_id, 0.0)
            returns.append(total)
        self._return_moments.add(np.array(returns))
        # Returns that do not vary give no scale, and dividing by their deviation would blow the rewards up.
        deviation = max(float(self._return_moments.deviation), 0.01 * abs(float(self._return_moments.mean)))
        return (rewards / (deviation or 1.0)).astype(np.float32)

    def _unpack(self, sampled: tuple[Arrays, tf.Tensor], on_errors: ErrorSink | None) -> Rollout:
        arrays, orders = sampled
        if self._network_leaves:
            arrays = map_tensors(lambda x: tf.reshape(x, [-1, self._length, *x.shape[1:]]), arrays)
        return Rollout(self._spec, arrays, {}, None, orders, self.discount)

    def snapshot(self) -> _format.RolloutBuffer:
        return {"return_moments": self._return_moments.snapshot()}

    def load(self, snapshot: _format.RolloutBuffer) -> None:
        self._return_moments.load(snapshot["return_moments"])

    def contents(self) -> _format.Waiting:
        return {"transitions": self._all()._asdict() if self._count else None, "returns": list(self._returns.items())}

    def fit_contents(self, layout: dict[str, Any], contents: _format.Waiting) -> _format.Waiting:
        check_waiting(super().fit_contents(layout, contents), self._spec)
        return contents

    def load_contents(self, contents: _format.Waiting | None) -> None:
        self._waiting = []
        self._count = 0
        self._returns: dict[int, float] = {} if contents is None else dict(contents["returns"])
        if contents is not None and contents["transitions"] is not None:
            self.add(Transitions(**map_tensors(np.array, contents["transitions"])))


def _steps(rows: Transitions) -> Steps:
    return Steps(rows.observations, rows.actions, rows.next_observations, rows.terminated, rows.masks)
