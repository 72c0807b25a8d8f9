"""What an agent's transitions hold."""

import dataclasses
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase._storage._schema import RowType, check_rows
from rlphase._types import Nest
from rlphase.envs._transitions import Transitions
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.networks import Network
from rlphase.spaces import Leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """What an agent's transitions hold, and how its networks read them. Buffers are made from `agent.spec`.

    Attributes:
        networks: those that act, in the order of their states among a transition's `states`.
        sources: the network that each target follows, whose stored state it starts from.
    """

    preprocessor: Preprocessor
    networks: tuple[Network, ...]
    sources: dict[Network, Network]

    def initial_state(self) -> list[np.ndarray]:
        """The networks' state for one env, as flat `[1, ...]` arrays."""
        return [np.asarray(leaf) for network in self.networks for leaf in tf.nest.flatten(network.initial_state(1))]

    @functools.cached_property
    def state_leaves(self) -> int:
        """How many arrays the networks' state has; 0 if no network has any."""
        return len(self.initial_state())

    def state_of(self, network: Network, leaves: Leaves) -> Nest:
        """A network's own part of a flat state, in its own nest."""
        like = network.initial_state(1)
        start = 0
        if not (count := len(tf.nest.flatten(like))):
            return like
        for acting in self.networks:
            if acting is self.sources.get(network, network):
                return tf.nest.pack_sequence_as(like, list(leaves[start : start + count]))
            start += len(tf.nest.flatten(acting.initial_state(1)))
        raise ValueError(
            "A network with state must be one of the policy's, or a target of one, since only their states are "
            "stored while acting. Give it to the policy, or remove its recurrent layer."
        )

    def row_types(self) -> dict[str, list[RowType]]:
        """For each kind of column that steps are stored in, the shape and dtype of a row in each of its arrays."""
        actions = self.preprocessor.actions
        observations = [(frame.shape, frame.dtype) for frame in self.preprocessor.padding]
        network_states = [(leaf.shape[1:], leaf.dtype) for leaf in self.initial_state()]
        earlier = self.preprocessor.frame_stack - 1
        earlier_frames = [((earlier, *shape), dtype) for shape, dtype in observations if earlier]
        return {
            "observations": observations,
            "network_states": network_states,
            "states": [*network_states, *earlier_frames],
            "actions": [(actions.shape, actions.dtype)],
            "masks": [((actions.mask_size,), bool)],
            "rewards": [((), np.float32)],
            "flags": [((), bool)],
        }

    def check_saved(self, what: str, rows: int, **columns: Any) -> None:
        """Holds columns from a checkpoint against `row_types`. Each is an array, a list of arrays, or None."""
        row_types = self.row_types()
        for kind, column in columns.items():
            if column is not None:
                arrays = column if isinstance(column, list) else [column]
                check_rows(f"the {kind.replace('_', ' ')} of {what}", arrays, rows, row_types[kind])

    def check_transitions(self, what: str, steps: Transitions) -> None:
        """Holds transitions from a checkpoint against `row_types`."""
        rows = steps.size
        check_rows(f"the env ids of {what}", [steps.env_ids.astype(np.int64, casting="safe")], rows, [((), np.int64)])
        self.check_saved(what, rows, actions=steps.actions, rewards=steps.rewards)
        self.check_saved(what, rows, observations=steps.observations, states=steps.states, masks=steps.masks)
        self.check_saved(
            what, rows, observations=steps.next_observations, states=steps.next_states, masks=steps.next_masks
        )
        for flags in (steps.first, steps.terminated, steps.random):
            self.check_saved(what, rows, flags=flags)
