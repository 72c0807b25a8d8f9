"""The update of behaviour cloning, which `clone_behavior` and an agent's rehearsal share."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from rlphase._compiled import Compiler, Metrics
from rlphase._metrics import Means
from rlphase._storage._schema import check_shaped_like
from rlphase._types import AnyOptimizer
from rlphase.acting._actor import Actor
from rlphase.buffers._buffer import Sample
from rlphase.buffers._minibatch import Arrays, Minibatch, Unpack, UpdateContext
from rlphase.buffers._sequences import ConsecutiveSteps
from rlphase.core._clock import Clock
from rlphase.core._updater import Updater
from rlphase.demonstrations._steps import DemonstratedSteps
from rlphase.inputs._spec import Spec
from rlphase.optimizers._optimizer import Attachment, NonFiniteError
from rlphase.optimizers._ownership import SkippedSteps, attach, state_variables, trained_variables
from rlphase.phase import EVAL, EXPLORE, PhaseContext

_UPDATES_PER_CALL = 20
_MOST_STEPS_VALIDATED = 1024


def spec_of(actor: Actor) -> Spec:
    return Spec(actor.preprocessor, actor.policy.networks, {})


class Cloner:
    """Moves the network that chooses an actor's actions towards demonstrated ones.

    Args:
        phase: that of the pass which it learns from.
        mode: how to compile.
        batch_size: steps per update; for a network with state, rounded up to whole sequences.

    Attributes:
        clock: counts its updates, which its optimizer's schedules follow.
    """

    def __init__(
        self,
        actor: Actor,
        optimizer: AnyOptimizer,
        *,
        phase: PhaseContext,
        mode: str,
        batch_size: int,
        sequence_length: int,
        seed: int = 0,
    ) -> None:
        self._policy = actor.policy
        self._network = actor.policy.networks[0]
        self._phase = phase
        self._unpack = Unpack(ConsecutiveSteps, spec_of(actor))
        self._length = sequence_length if actor.policy.recurrent else 1
        self._examples = math.ceil(batch_size / self._length)
        self.clock = Clock()
        attachment = Attachment(seed, self.clock.now, penalized=(self._network,))
        with tf.device(actor.device):
            self._compiler = Compiler(mode)
            self._optimizer = attach(
                optimizer, self._network.weights, attachment, has_kl=False, loss_name="the loss of behaviour cloning"
            )
            # The updater is told of no optimizer, or it would warn of a critic's head, which rightly stands still.
            self._updater = Updater(self._train_step, self.clock, self._compiler, SkippedSteps({}))

    def learn(self, steps: DemonstratedSteps, generator: np.random.Generator, updates: int) -> float:
        """Makes so many updates, and returns their mean loss."""
        calls, single = divmod(updates, _UPDATES_PER_CALL)
        means = Means()
        for count in [_UPDATES_PER_CALL] * calls + [1] * single:
            self.clock.steps = self.clock.updates
            arrays = steps.arrays(generator.integers(len(steps), size=count * self._examples), self._length)
            means.add(self._updater.run(Sample(arrays, self._unpack, batches=count, used=count), seed=0))
        if not math.isfinite(loss := means.result()["loss"]):
            raise NonFiniteError(
                "The loss of behaviour cloning is NaN or infinite. Look at the scale of the observations, the "
                "learning rate, and any log, root or division in the network."
            )
        return loss

    def validate(self, steps: DemonstratedSteps) -> float:
        """The mean loss in EVAL, on steps that are spread evenly over these."""
        (losses,) = self._compiler.run(self._losses_in_eval, self._spread_over(steps))
        return float(losses.mean())

    def reached_weights(self, steps: DemonstratedSteps) -> list[tf.Variable]:
        """The weights that the actions depend on: all but those of a critic's head on a shared torso."""
        arrays = tf.nest.map_structure(lambda x: x if x is None else tf.constant(x[:1]), self._spread_over(steps))
        weights = trained_variables(self._optimizer)
        with tf.GradientTape() as tape:
            losses = self._loss(self._unpack(arrays, UpdateContext()), EXPLORE.probe())  # With the weights of noise.
        return [weight for weight, gradient in zip(weights, tape.gradient(losses, weights)) if gradient is not None]

    def _spread_over(self, steps: DemonstratedSteps) -> Arrays:
        count = math.ceil(min(len(steps), _MOST_STEPS_VALIDATED) / self._length)
        return steps.arrays(np.arange(count) * len(steps) // count, self._length)

    def _train_step(self, batch: Minibatch) -> Metrics:
        return self._optimizer.update(self._loss, batch, phase=self._phase).metrics

    def _losses_in_eval(self, arrays: Arrays) -> list[tf.Tensor]:
        return [self._loss(self._unpack(arrays, UpdateContext()), EVAL)]

    def _loss(self, batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
        outputs = batch.forward(self._network, phase=phase)
        return batch.weighted(self._policy.cloning_loss(outputs, batch.masks, batch.actions))

    def optimizer_state(self) -> list[np.ndarray]:
        return [np.asarray(variable.numpy()) for variable in state_variables(self._optimizer)]

    def load_optimizer_state(self, saved: Sequence[np.ndarray]) -> None:
        check_shaped_like("the optimizer of behaviour cloning", saved, self.optimizer_state())
        for variable, value in zip(state_variables(self._optimizer), saved):
            variable.assign(np.array(value))
