"""The update of behaviour cloning."""

import functools
import math

import numpy as np
import tensorflow as tf

from rlphase._compiled import Compiler, Metrics
from rlphase._metrics import Means
from rlphase._types import AnyOptimizer
from rlphase.acting._actor import Actor
from rlphase.buffers._buffer import ErrorSink, Sample
from rlphase.buffers._minibatch import Arrays, Minibatch
from rlphase.buffers._rollout import RolloutSteps
from rlphase.core._clock import Clock
from rlphase.core._updater import Updater
from rlphase.demonstrations._steps import DemonstratedSteps
from rlphase.inputs._preprocessor import Spec
from rlphase.optimizers._optimizer import NonFiniteError
from rlphase.optimizers._ownership import attach
from rlphase.phase import EVAL, PhaseContext

_UPDATES_PER_CALL = 20
_MOST_STEPS_JUDGED = 1024


def spec_of(actor: Actor) -> Spec:
    return Spec(actor.preprocessor, actor.policy.networks, {})


class Cloner:
    """Moves the network that chooses an actor's actions towards demonstrated ones.

    Args:
        phase: that of the pass which it learns from.
        mode: how to compile.
        batch_size: steps per update; for a network with state, rounded up to whole sequences.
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
        self._policy, self._network, self._phase = actor.policy, actor.policy.networks[0], phase
        self._unpack = functools.partial(_unpack, spec_of(actor))
        self._length = sequence_length if actor.policy.recurrent else 1
        self._examples = -(-batch_size // self._length)
        with tf.device(actor.device):
            self._clock, self._compiler = Clock(), Compiler(mode)
            self.optimizer = attach(
                optimizer,
                self._network.weights,
                seed=seed,
                clock=self._clock.now,
                penalized=[self._network],
                has_kl=False,
                holder="the loss of behaviour cloning",
            )
            # It is told of no optimizer, or it would warn of a critic's head, which rightly stands still.
            self._updater = Updater(self._train_step, self._clock, self._compiler, {})

    def learn(self, steps: DemonstratedSteps, generator: np.random.Generator, updates: int) -> float:
        """Returns the mean loss."""
        calls, single = divmod(updates, _UPDATES_PER_CALL)
        means = Means()
        for count in [_UPDATES_PER_CALL] * calls + [1] * single:
            arrays = steps.arrays(generator.integers(len(steps), size=count * self._examples), self._length)
            means.add(self._updater.run(Sample(arrays, self._unpack, count, count, count)))
            self._clock.steps = self._clock.updates  # What the optimizer's schedules follow.
        if not math.isfinite(loss := means.result()["loss"]):
            raise NonFiniteError(
                "The loss of behaviour cloning is NaN or infinite. Look at the scale of the observations, the "
                "learning rate, and any log, root or division in the network."
            )
        return loss

    def judge(self, steps: DemonstratedSteps) -> float:
        """The mean loss in EVAL, on steps that are spread evenly over these."""
        count = -(-min(len(steps), _MOST_STEPS_JUDGED) // self._length)
        arrays = steps.arrays(np.arange(count) * len(steps) // count, self._length)
        return float(self._compiler.run(self._losses_in_eval, arrays)[0].mean())

    def _train_step(self, batch: Minibatch) -> Metrics:
        return self.optimizer.update(self._loss, batch, phase=self._phase).metrics

    def _losses_in_eval(self, arrays: Arrays) -> list[tf.Tensor]:
        return [self._loss(self._unpack(arrays, None), EVAL)]

    def _loss(self, batch: Minibatch, phase: PhaseContext) -> tf.Tensor:
        outputs = batch.forward(self._network, phase=phase)
        return batch.weighted(self._policy.cloning_loss(outputs, batch.masks, batch.actions))


def _unpack(spec: Spec, arrays: Arrays, on_errors: ErrorSink | None) -> Minibatch:
    return RolloutSteps(spec, arrays)
