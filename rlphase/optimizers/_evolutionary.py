"""A step that needs no gradient."""

import math

import tensorflow as tf

from rlphase._checks import check_count
from rlphase.optimizers._optimizer import Random, WithLearningRate
from rlphase.optimizers._problem import Problem
from rlphase.optimizers._variables import Tensors, from_vector
from rlphase.schedules import Rate, check_rate


class Evolutionary(WithLearningRate, Random):
    """The mean of Gaussian perturbations, each signed by whether it lowered the loss.

    Args:
        learning_rate: the standard deviation of a perturbation.
        samples: how many to try in a step.
        seed: fixes the perturbations. By default the agent's seed does.
    """

    def __init__(self, learning_rate: Rate, samples: Rate = 1, *, seed: int | None = None) -> None:
        self.learning_rate = learning_rate
        check_rate("samples", samples, 1)
        if seed is not None:
            check_count("seed", seed, minimum=0)
        self._samples = samples
        self._seed = seed

    def compute_step(self, problem: Problem) -> Tensors:
        size = sum(math.prod(variable.shape) for variable in problem.variables)
        samples = problem._task.count(self._samples)
        start = problem.trial_loss()
        deviation = self._rate.value(problem._task)

        def add_sample(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            perturbation = deviation * self._draws.normal(size)
            loss = problem.trial_loss(from_vector(perturbation, problem.variables))
            sign = tf.where(loss < start, 1.0, tf.where(loss == start, 0.0, -1.0))
            return index + 1, total + sign * perturbation

        _, total = tf.while_loop(
            lambda index, _: index < samples, add_sample, (0, tf.zeros(size)), parallel_iterations=1
        )
        return from_vector(total / tf.cast(samples, tf.float32), problem.variables)
