"""Learning rates, schedules, steps that are not finite, and gradients in half precision."""

import gc
import math
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL
from rlphase import optimizers as o
from rlphase.objectives import PolicyGradient, Softmax
from rlphase.optimizers._ownership import current_learning_rate, state_variables, unattached
from rlphase.schedules import Linear, value_at
from tests.kit import TWO, VECTOR, Wander, compiled, identical, layers, values

schedules = keras.optimizers.schedules


class Cliff(schedules.LearningRateSchedule):
    """Has no `get_config`, and branches in Python."""

    def __init__(self, before=0.5, after=0.25):
        self.before, self.after, self.calls = before, after, 0

    def __call__(self, step):
        self.calls += 1
        if step < 2:
            return self.before
        return self.after


class Failing(schedules.LearningRateSchedule):
    def __call__(self, step):
        return tf.where(step < 2, 0.5, math.nan)


def stepper(optimizer, mode):
    """Under a constant gradient of -1, a step of Adam or of SGD is the rate."""
    x = tf.Variable(0.0)
    step = compiled(lambda: optimizer.step([x], lambda *_: -x)[0], mode)
    return lambda: pytest.approx(float(step()), rel=1e-4)


@pytest.mark.parametrize(
    "make", [lambda: o.Adam(0.5), lambda: o.Adam(Linear(0.5, 0.0, 10)), lambda: o.Gradient(keras.optimizers.SGD(0.5))]
)
def test_an_assigned_learning_rate_holds_from_the_next_step(make, mode):
    optimizer = make()
    step = stepper(optimizer, mode)
    assert step() == 0.5
    optimizer.learning_rate = 0.125
    assert [step(), step(), optimizer.learning_rate] == [0.125] * 3


def test_the_learning_rate_is_no_slot_and_a_copy_has_its_own():
    for optimizer, count in ((o.Adam(0.5), 4), (o.Evolutionary(0.5), 2)):
        stepper(optimizer, "eager")()
        assert len(state_variables(optimizer)) == count
        optimizer.learning_rate = 0.25
        fresh = unattached(optimizer)
        assert fresh.learning_rate == 0.25
        fresh.learning_rate = 0.0
        assert stepper(fresh, "eager")() == 0.0
        assert optimizer.learning_rate == 0.25


def test_an_assignment_that_cannot_hold_is_refused_or_warned_of():
    class Descent(o.Optimizer):
        rate = 0.5

        def compute_step(self, problem):
            return [-self.rate * gradient for gradient in problem.gradients()]

    adam, descent = o.Adam(), Descent()
    adam.learning_rate = Linear(0.5, 0.0, 10)
    assert stepper(adam, "graph")() == stepper(descent, "graph")() == 0.5
    with pytest.raises(ValueError, match="no new schedule"):
        adam.learning_rate = Linear(1.0, 0.0, 10)
    with pytest.raises(ValueError, match="at least 0"):
        adam.learning_rate = -1.0
    for optimizer, name in ((adam, "beta_1"), (o.Clip(o.Adam(), 1.0), "learning_rate")):
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned"):
            setattr(optimizer, name, 0.5)
    with pytest.warns(UserWarning, match="keeps the rate"):
        descent.rate = 0.1


@pytest.mark.parametrize("make", [Cliff, lambda: schedules.PiecewiseConstantDecay([1], [0.5, 0.25])])
def test_a_keras_schedule_is_a_rate(make, mode):
    step = stepper(o.Adam(make()), mode)
    assert [step() for _ in range(3)] == [0.5, 0.5, 0.25]


def test_a_keras_schedule_is_read_on_the_host_without_a_call_for_each_step():
    cosine, cliff = schedules.CosineDecay(1.0, 10_000), Cliff()
    for step in (0, 4095, 4096, 2500, 10**6):
        assert value_at(cosine, step) == pytest.approx((1 + math.cos(math.pi * min(step / 10_000, 1))) / 2, abs=1e-6)
    assert [value_at(cliff, step) for step in range(5000)] == [0.5] * 2 + [0.25] * 4998
    assert cliff.calls < 5
    cosine = weakref.ref(cosine)
    gc.collect()
    assert cosine() is None


def test_a_schedule_that_reads_a_variable_or_runs_only_eagerly_is_called_each_time():
    class InPython(schedules.LearningRateSchedule):
        def __call__(self, step):
            return 1 / (1 + step.numpy())

    level = tf.Variable(0.5)
    schedule = Cliff(level, level)
    assert value_at(schedule, 0) == 0.5
    level.assign(0.25)
    assert value_at(schedule, 1) == value_at(InPython(), 3) == 0.25


def test_a_schedule_that_starts_out_of_range_is_refused():
    with pytest.raises(ValueError, match="epsilon must be .* at most 1"):
        rlphase.DQNConfig(epsilon=Cliff(before=2.0))
    with pytest.raises(TypeError, match="subclass keras.optimizers.schedules"):
        o.Adam(lambda step: 0.1)


def test_the_current_learning_rate():
    assert current_learning_rate(o.Clip(o.Adam(Linear(1.0, 0.0, 100)), 1.0), 25) == 0.75
    assert current_learning_rate(o.Gradient(keras.optimizers.SGD(0.5)), 25) == 0.5
    assert current_learning_rate(o.NaturalGradient(0.01), 25) is None
    kinds = (
        [keras.optimizers.SGD] if rlphase._keras_compat.KERAS_3 else [keras.optimizers.SGD, keras.optimizers.legacy.SGD]
    )
    for kind in kinds:
        optimizer = unattached(o.MultiStep(kind(Cliff()), 2))
        assert current_learning_rate(optimizer, 25) == 0.5
        assert stepper(optimizer, "eager")() == 1.0
        assert current_learning_rate(optimizer, 25) == 0.25


@pytest.mark.parametrize(
    "make",
    [o.Adam, lambda rate: o.Gradient(keras.optimizers.Adam(rate)), lambda rate: o.Clip(o.Adam(1.0), rate)],
    ids=["Adam", "Keras", "wrapper"],
)
def test_a_step_that_is_not_finite_changes_nothing(make, mode):
    x, optimizer = tf.Variable(0.0), make(Failing())
    step = compiled(lambda: optimizer.step([x], lambda *_: -x)[0], mode)
    step(), step()
    before = values([x, *state_variables(optimizer)[1:]])
    assert step() == 0
    assert identical(values([x, *state_variables(optimizer)[1:]]), before)
    assert optimizer.skipped == 1


@pytest.mark.parametrize(
    ("make", "constraint"),
    [
        (lambda: o.Adam(1.0), tf.sqrt),
        (lambda: o.Adam(3e38), None),
        (lambda: o.Gradient(keras.optimizers.Adam(epsilon=0.0)), None),
        (lambda: o.Gradient(keras.optimizers.SGD(1e38, momentum=0.5)), None),
    ],
)
def test_a_step_may_fail_in_other_ways_than_by_its_schedule(make, constraint):
    x, optimizer = tf.Variable([0.0, 0.0], constraint=constraint), make()
    optimizer.step([x], lambda *_: 100 * x[0])
    assert optimizer.skipped == 1
    assert not any(value.any() for value in values([x, *state_variables(optimizer)[1:]]))


def test_a_pass_that_makes_statistics_infinite_is_a_skipped_update(mode):
    network = rlphase.as_network([layers.BatchNormalization(), layers.Dense(1)])
    inputs = tf.constant([[1e25], [-1e25]])  # Their variance overflows, so the outputs are 0 and the loss is finite.
    network(inputs, phase=EVAL)
    before = values(network.weights)
    optimizer = o.Adam(1.0)

    def loss(_, phase):
        return tf.reduce_mean(network(inputs, phase=phase)[0])

    compiled(lambda: optimizer.step(network.weights, loss, phase=rlphase.TRAIN)[0], mode)()
    assert optimizer.skipped == 1
    assert identical(values(network.weights), before)


@pytest.mark.skipif(rlphase._keras_compat.KERAS_3, reason="needs Addons")
@pytest.mark.keras2
def test_a_gradient_that_is_not_finite_never_reaches_slots_that_are_not_listed():
    import tensorflow_addons as tfa

    x, optimizer = tf.Variable(0.0), o.Gradient(tfa.optimizers.Lookahead(keras.optimizers.legacy.Adam(0.5)))
    optimizer.step([x], lambda *_: x * math.nan)
    optimizer.step([x], lambda *_: -x)
    assert [x.numpy(), optimizer.learning_rate] == pytest.approx([0.5, 0.5], rel=1e-4)


def half_dense(units, initializer):
    policy = keras.mixed_precision.Policy("mixed_float16")
    return layers.Dense(units, use_bias=False, kernel_initializer=initializer, dtype=policy)


# The smallest float16 is 6e-8, and the largest 65,504.
@pytest.mark.parametrize(("slope", "mode"), [(1e-10, "eager"), (4e-8, "xla"), (1.0, "graph"), (1e6, "eager")])
def test_float16_gradients_neither_vanish_nor_overflow(slope, mode):
    network, optimizer = rlphase.as_network(half_dense(1, "zeros")), o.Gradient(keras.optimizers.SGD(1.0))
    network(np.ones((1, 1)), phase=EVAL)

    def loss(_, phase):
        return slope * tf.cast(network(np.ones((1, 1)), phase=phase)[0], tf.float32)

    (delta,) = compiled(lambda: optimizer.step(network.weights, loss), mode)()
    assert delta.numpy().item() / slope == pytest.approx(-1, rel=2e-3)


def test_the_natural_gradient_in_float16_agrees_with_float32():
    inputs = np.random.default_rng(0).normal(size=(64, 2)) / 100

    def step(layer):
        network = rlphase.as_network(layer)
        network(inputs, phase=EVAL)
        objective = PolicyGradient(
            lambda _, phase: Softmax(tf.cast(network(inputs, phase=phase)[0], tf.float32)),
            lambda _: np.arange(64) % 2,
            lambda _: tf.constant(inputs[:, 0], tf.float32),
        )
        return o.NaturalGradient(0.01, iterations=2, damping=1e-6).step(network.weights, objective)[0].numpy()

    expected = step(layers.Dense(2, use_bias=False, kernel_initializer="zeros"))
    np.testing.assert_allclose(step(half_dense(2, "zeros")), expected, atol=0.01 * np.abs(expected).max())


def test_an_agent_stops_after_five_steps_that_are_not_finite():
    config = rlphase.DQNConfig(batch_size=2, warmup_steps=4, train_every=1, updates_per_train=1, compile="eager")
    agent = rlphase.DQN(VECTOR, TWO, torso=lambda: layers.Dense(2), optimizer=o.Adam(Failing()), config=config)
    with pytest.raises(rlphase.NonFiniteError, match="in 5 steps"):
        agent.train(Wander(), 30, progress=False)
