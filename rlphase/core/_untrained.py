"""Notices a network or a variable that a loss depends on, but that no optimizer trains."""

import warnings
from collections.abc import Callable, Container

import tensorflow as tf

from rlphase import _keras_compat
from rlphase.checkpoints._registry import Registry
from rlphase.networks import Network
from rlphase.networks._network import passes_heard_by
from rlphase.optimizers._ownership import has_been_called, trained_variables
from rlphase.phase import PhaseContext


class UntrainedWatch:
    """Follows the gradients of an agent's losses, as far as any of its weights are without a working optimizer.

    A fixed network, such as a teacher, may be meant to stay as it is, so this usually only warns. It refuses one
    that a subclass of a built-in agent runs in a training phase, which can only be meant to learn.

    Args:
        targets: the networks that follow others.
        extends_built_in: whether the agent is such a subclass.
    """

    def __init__(self, registry: Registry, targets: Container[Network], *, extends_built_in: bool) -> None:
        self._registry = registry
        self._targets = targets
        self._extends_built_in = extends_built_in
        self._reached: set[str] = set()
        self._run_in_training: set[Network] = set()
        self._warned_of: set[str] = set()

    def inspect_loss(self, compute_loss: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Computes a loss, and notes which of the untrained weights its gradient reaches."""
        # Eager code runs one branch only, so there an optimizer that has not been called may yet be.
        untrained = self._untrained(idle_optimizers_count=tf.executing_eagerly())
        if not untrained:
            return compute_loss()
        with tf.GradientTape(watch_accessed_variables=False) as tape, passes_heard_by(self._note_pass):
            tape.watch(untrained)
            loss = compute_loss()
        gradients = tape.gradient(loss, untrained)
        self._reached |= {name for name, own in gradients.items() if any(each is not None for each in own)}
        return loss

    def _note_pass(self, network: Network, phase: PhaseContext) -> None:
        if phase.training:
            self._run_in_training.add(network)

    def check(self) -> None:
        """Call it after `train_step`, when each optimizer that it uses has been called."""
        reached = self._reached
        self._reached = set()
        if not reached:
            return
        for name in sorted(reached & self._untrained(idle_optimizers_count=tf.executing_eagerly()).keys()):
            network = self._registry.networks.get(name)
            fix = "Give it an optimizer, and call its `update`"
            if network is not None:
                fix = f'Pass add_network(..., trained_by="{next(iter(self._registry.optimizers))}"), or another name'
            message = (
                f"A loss depends on {name!r}, but no optimizer that train_step calls trains it, so it never learns. "
                f"{fix}. If it is meant to stay fixed, wrap what it gives in tf.stop_gradient."
            )
            if self._extends_built_in and network in self._run_in_training:
                raise ValueError(message)
            self._warned_of.add(name)
            warnings.warn(message, stacklevel=2)

    def _untrained(self, *, idle_optimizers_count: bool) -> dict[str, list[tf.Variable]]:
        """By name, the trainable weights of each network or variable that no optimizer moves."""
        registry = self._registry
        working = [each for each in registry.optimizers.values() if idle_optimizers_count or has_been_called(each)]
        trained = {id(variable) for optimizer in working for variable in trained_variables(optimizer)}
        groups = {name: net.trainable_weights for name, net in registry.networks.items() if net not in self._targets}
        groups |= {name: [each for each in group if each.trainable] for name, group in registry.variables.items()}
        untrained = {name: list(map(_keras_compat.raw, group)) for name, group in groups.items()}
        return {
            name: group
            for name, group in untrained.items()
            if group and name not in self._warned_of and trained.isdisjoint(map(id, group))
        }
