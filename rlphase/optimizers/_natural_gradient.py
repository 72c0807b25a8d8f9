"""The steepest step in the space of policies."""

from collections.abc import Callable

import tensorflow as tf

from rlphase.optimizers._loss_scaling import ScalingTape
from rlphase.optimizers._optimizer import Optimizer
from rlphase.optimizers._problem import Problem
from rlphase.optimizers._variables import Tensors, dense, from_vector, to_vector
from rlphase.schedules import Rate, check_rate


class NaturalGradient(Optimizer):
    """The natural gradient (Kakade, 2001), scaled so that the step's batch-mean KL is `max_kl`.

    Args:
        max_kl: the KL of the step, to second order.
        iterations: how many conjugate-gradient iterations solve for the direction.
        damping: added to the diagonal of the Fisher matrix in that solve.
    """

    _needs_kl = True

    def __init__(self, max_kl: Rate, iterations: Rate = 10, damping: Rate = 0.1) -> None:
        check_rate("max_kl", max_kl)
        check_rate("iterations", iterations, 1)
        check_rate("damping", damping)
        self._max_kl = max_kl
        self._iterations = iterations
        self._damping = damping

    def compute_step(self, problem: Problem) -> Tensors:
        task = problem._task
        variables = problem.variables
        gradient = to_vector(problem.gradients())
        divergence = task.divergence()
        damping, max_kl = (tf.cast(problem.rate(rate), gradient.dtype) for rate in (self._damping, self._max_kl))

        def fisher_times(vector: tf.Tensor) -> tf.Tensor:
            """The Fisher matrix, which is the Hessian of the KL, times a vector."""
            pieces = from_vector(vector, variables)
            outer = ScalingTape(variables)
            with task.moved(None):
                with outer.recording():
                    with tf.GradientTape() as inner:
                        kl = divergence()
                    slopes = dense(inner.gradient(kl, variables), variables)
                return to_vector(dense(outer.gradients(slopes, pieces), variables))

        direction, curved = _conjugate_gradient(
            lambda vector: fisher_times(vector) + damping * vector, -gradient, task.count(self._iterations)
        )
        # Damping steadies the solve, but is no part of the KL.
        curvature = _dot(direction, curved - damping * direction)
        scale = tf.sqrt(tf.math.divide_no_nan(2 * max_kl, tf.maximum(curvature, 0)))
        return from_vector(scale * direction, variables)


def _dot(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(first * second)


def _conjugate_gradient(
    times: Callable[[tf.Tensor], tf.Tensor], target: tf.Tensor, iterations: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Solves `times(x) = target`, and returns `x` and `times(x)`."""
    tolerance = 1e-10 * _dot(target, target)

    def unfinished(index: tf.Tensor, solution: tf.Tensor, residual: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        return (index < iterations) & (_dot(residual, residual) > tolerance)

    def improve(index: tf.Tensor, solution: tf.Tensor, residual: tf.Tensor, direction: tf.Tensor) -> tuple:
        product = times(direction)
        error = _dot(residual, residual)
        length = tf.math.divide_no_nan(error, tf.maximum(_dot(direction, product), 0))
        solution = solution + length * direction
        residual = residual - length * product
        return index + 1, solution, residual, residual + _dot(residual, residual) / error * direction

    start = (tf.constant(0), tf.zeros_like(target), target, target)
    _, solution, residual, _ = tf.while_loop(unfinished, improve, start, parallel_iterations=1)
    return solution, target - residual
