"""The contract between what keeps transitions and what learns from them."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rlphase._storage._schema import check_same
from rlphase._types import Env, Nest
from rlphase.buffers._minibatch import Arrays, Unpack, UpdateContext
from rlphase.buffers._sequences import ConsecutiveSteps
from rlphase.envs._transitions import Transitions
from rlphase.inputs._spec import Spec

RewardFunction: TypeAlias = Callable[[Transitions], np.ndarray]
"""Gives the rewards `[N]` of steps, in place of the env's."""

OTHER_BUFFER = "Build the agent as it was built then, or leave its buffer behind with weights_only=True."


@dataclasses.dataclass
class Sample:
    """What `Buffer.sample` returns: the data of one compiled call. `Sample.of` makes one of transitions.

    Attributes:
        arrays: `batches` batches, one after the other.
        unpack: makes what `train_step` takes of one batch's arrays, once they are tensors.
        batches: how many batches the arrays hold.
        used: how many of them to learn from. A buffer draws the same number each time, so that one trace serves all.
        updates_per_batch: what each adds to `agent.updates`. A rollout adds one for each of its minibatches.
        prioritize: takes the errors of the one batch, if the buffer wants them.
        offline: whether the steps are a fixed data set.
    """

    arrays: Nest
    unpack: Callable[[Nest, UpdateContext], Any]
    _: dataclasses.KW_ONLY
    batches: int = 1
    used: int = 1
    updates_per_batch: int = 1
    prioritize: Callable[[np.ndarray], None] | None = None
    offline: bool = False

    @classmethod
    def of(
        cls,
        spec: Spec,
        transitions: Transitions,
        discount: float | np.ndarray,
        *,
        weights: np.ndarray | None = None,
        prioritize: Callable[[np.ndarray], None] | None = None,
    ) -> "Sample":
        """One `Minibatch` of transitions. Each number of transitions is compiled anew, so keep it the same.

        Args:
            spec: the agent's `spec`.
            transitions: any steps. A network with state starts each from the state that it had there.
            discount: the weight of the next step's value, or one for each transition.
            weights: importance weights `[B]`, for `Minibatch.weighted`.
            prioritize: is given the size `[B]` of each transition's error after the update.
        """
        arrays = Arrays.of(spec, transitions, discount)
        if weights is not None:
            arrays = arrays._replace(weights=np.asarray(weights, np.float32))
        return cls(arrays, Unpack(ConsecutiveSteps, spec), prioritize=prioritize)


class Buffer:
    """Keeps transitions, and says when updates are due and what they learn from.

    A buffer of your own defines `add`, `updates_due` and `sample`. To be saved, it defines `contents` and
    `load_contents`, and to serve GAIL's learner `sample_steps` and `termination_rate`.

    Attributes:
        discount: the weight of the next step's value.
        on_policy: whether a sample must be learned from by the very policy that collected it.
    """

    discount: float
    on_policy: bool = False

    def add(self, transitions: Transitions) -> None:
        """Keeps transitions, which may make updates due."""
        raise self._undefined("add(self, transitions)")

    @property
    def updates_due(self) -> int:
        """How many calls of `train_step` are due."""
        raise self._undefined("the property updates_due")

    @property
    def steps_until_due(self) -> int:
        """How many transitions it takes at least to make more updates due. So many are collected at once."""
        return 1

    def sample(self, generator: np.random.Generator, steps: int, rewards: RewardFunction | None = None) -> Sample:
        """Draws for some of the updates that are due, which then no longer are.

        Args:
            generator: makes the draws.
            steps: the agent's, which schedules are read at.
            rewards: from GAIL or AIRL, a function that gives the rewards of `Transitions` in place of the env's.
        """
        raise self._undefined("sample(self, generator, steps, rewards=None)")

    def sample_steps(self, generator: np.random.Generator, count: int) -> Transitions:
        """Single steps for a discriminator, drawn uniformly from those that the next sample comes from."""
        raise self._undefined("sample_steps(self, generator, count)")

    @property
    def termination_rate(self) -> float:
        """The share of those steps that end the task."""
        raise self._undefined("the property termination_rate")

    def example(self) -> Sample | None:
        """A sample of made-up steps, on which `summary` traces the update; or None."""
        return None

    def expect_envs(self, count: int) -> None:
        """Learns how many envs will feed it, and refuses if it cannot hold so many."""

    def read_env(self, env: Env) -> None:
        """Takes what it needs from the env that is about to feed it, and refuses an env that lacks it."""

    @property
    def warming_up(self) -> bool:
        """Whether it waits to be filled before it makes any update due."""
        return False

    def why_no_update(self) -> str:
        """What has to happen before the next update."""
        return f"the {type(self).__name__} had no update due"

    def snapshot(self) -> Any:
        """Its counters and statistics, which every checkpoint keeps: a nest of numbers, strings and arrays."""
        return None

    def load(self, snapshot: Any) -> None:
        """Takes over what `snapshot` gave."""

    def layout(self) -> dict[str, Any]:
        """What saved transitions must agree on to be loaded here."""
        return {}

    def contents(self) -> Any:
        """Its transitions, which a checkpoint may leave out: a nest of numbers, strings and arrays."""
        warnings.warn(
            f"{type(self).__name__} does not define `contents` and `load_contents`, so checkpoints leave its "
            "transitions out, and a resumed run starts without them.",
            stacklevel=2,
        )
        return None

    def fit_contents(self, layout: dict[str, Any], contents: Any) -> Any:
        """Saved contents as `load_contents` takes them. It raises if they do not fit, and changes nothing."""
        check_same(layout, self.layout(), OTHER_BUFFER)
        return contents

    def load_contents(self, contents: Any) -> None:
        """Takes over what `contents` gave, or for None becomes empty. Its arrays are views of a file: copy them."""

    def _undefined(self, member: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} must define {member}.")


class Relabeled(Buffer):
    """A view of a buffer to learn from, with other rewards than the env's."""

    def __init__(self, buffer: Buffer, rewards: RewardFunction) -> None:
        self.on_policy = buffer.on_policy
        self._buffer = buffer
        self._rewards = rewards

    @property
    def updates_due(self) -> int:
        return self._buffer.updates_due

    def sample(self, generator: np.random.Generator, steps: int, rewards: RewardFunction | None = None) -> Sample:
        return self._buffer.sample(generator, steps, rewards or self._rewards)


def example_transitions(spec: Spec, count: int) -> Transitions:
    """Steps of one env in which every number is 0, for tracing."""

    def zeros(kind: str) -> list[np.ndarray]:
        return [np.zeros((count, *shape), dtype) for shape, dtype in spec.row_types()[kind]]

    flags = np.zeros(count, bool)
    masks = ~zeros("masks")[0] if spec.preprocessor.masked else None
    return Transitions(
        env_ids=np.zeros(count, np.int64),
        first=flags,
        observations=zeros("observations"),
        masks=masks,
        states=zeros("states"),
        actions=zeros("actions")[0],
        rewards=zeros("rewards")[0],
        terminated=flags,
        next_observations=zeros("observations"),
        next_masks=masks,
        next_states=zeros("states"),
    )
