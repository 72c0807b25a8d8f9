"""The buffer of an on-policy agent."""

from typing import Any

import numpy as np
import tensorflow as tf

from rlphase._checks import check_count, check_number
from rlphase._compiled import map_tensors
from rlphase._storage import _format
from rlphase.buffers._buffer import Buffer, ErrorSink, RewardFunction, Sample
from rlphase.buffers._minibatch import Arrays
from rlphase.buffers._rollout import Rollout, Runs
from rlphase.buffers._saved_steps import check_waiting
from rlphase.envs._transitions import Steps, Transitions
from rlphase.inputs._normalizer import Moments
from rlphase.inputs._preprocessor import Spec
from rlphase.spaces import Leaves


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
