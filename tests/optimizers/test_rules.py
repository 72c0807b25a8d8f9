import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL, TRAIN
from rlphase import optimizers as o
from rlphase.objectives import PolicyGradient, Softmax
from rlphase.schedules import Linear
from tests.kit import compiled, everything, identical, layers, spectral, tricky, values

X = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)


def sgd(rate):
    return o.Gradient(keras.optimizers.SGD(rate))


def built(source):
    net = rlphase.as_network(source)
    net(X, phase=EVAL)
    return net


def keras_adamw():
    if rlphase._keras_compat.KERAS_3:
        return keras.optimizers.AdamW(0.01, weight_decay=0.1)
    import tensorflow_addons as tfa

    return tfa.optimizers.AdamW(weight_decay=0.001, learning_rate=0.01)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: o.Gradient(keras_adamw()), keras_adamw),
        (
            lambda: o.Gradient(keras.optimizers.RMSprop(0.01), clip_norm=0.1),
            lambda: keras.optimizers.RMSprop(0.01, global_clipnorm=0.1),
        ),
        (lambda: o.Adam(0.01, weight_decay=0.1), lambda: keras.optimizers.AdamW(0.01, weight_decay=0.1)),
    ],
)
@pytest.mark.keras2
def test_gradient_matches_keras_over_100_steps(ours, theirs):
    def model():
        keras.utils.set_random_seed(0)
        stack = [
            layers.BatchNormalization(),
            layers.Dense(4, "tanh", kernel_constraint=keras.constraints.NonNeg()),
            layers.Dense(1),
        ]
        return keras.Sequential([keras.Input((3,)), *stack])

    net, plain, optimizer, reference = built(model()), model(), ours(), theirs()

    def loss(outputs):
        return tf.reduce_mean((outputs[:, 0] - 10 * X[:, 0]) ** 2)

    @tf.function
    def both():
        optimizer.step(net.weights, lambda _, phase: loss(net(X, phase=phase)[0]))
        with tf.GradientTape() as tape:
            value = loss(plain(X, training=True))
        reference.apply_gradients(zip(tape.gradient(value, plain.trainable_weights), plain.trainable_weights))

    for _ in range(100):
        both()
    for own, other in zip(*(values(each.trainable_weights + each.non_trainable_weights) for each in (net, plain))):
        np.testing.assert_allclose(own, other, atol=2e-4)


@pytest.mark.parametrize("make", [lambda: sgd(0.5), lambda: o.Clip(o.Adam(100.0), 1.5, "value")])
def test_keras_and_raw_variables_of_one_name_each_get_their_delta(make):
    dense = layers.Dense(1, use_bias=False)
    dense.build((None, 1))
    raw = tf.Variable([[1.0]], name="kernel")
    deltas = make().step([dense.kernel, raw], lambda *_: 3 * dense.kernel - 3 * raw)
    assert [delta.numpy().item() for delta in deltas] == pytest.approx([-1.5, 1.5])


def test_natural_gradient_matches_the_explicit_solve_and_its_kl():
    generator = np.random.default_rng(1)
    start = generator.normal(size=(3, 4)) / 2
    actions, advantages = generator.integers(4, size=32), generator.normal(size=32)
    weights = tf.Variable(start, dtype=tf.float32)
    objective = PolicyGradient(
        lambda *_: Softmax(X @ weights), lambda _: actions, lambda _: tf.constant(advantages, tf.float32)
    )
    (delta,) = o.NaturalGradient(1e-3, iterations=20, damping=0.1).step([weights], objective)

    def policy(matrix):
        return np.exp(X @ matrix) / np.exp(X @ matrix).sum(axis=1, keepdims=True)

    old = policy(start)
    fisher = np.mean([np.kron(np.outer(x, x), np.diag(p) - np.outer(p, p)) for x, p in zip(X, old)], axis=0)
    ascent = (X.T @ (advantages[:, None] * (np.eye(4)[actions] - old)) / 32).ravel()
    direction = np.linalg.solve(fisher + 0.1 * np.eye(12), ascent)
    np.testing.assert_allclose(
        delta.numpy().ravel(), direction * np.sqrt(2e-3 / (direction @ fisher @ direction)), atol=1e-5
    )
    assert np.mean(np.sum(old * np.log(old / policy(weights.numpy())), axis=1)) == pytest.approx(1e-3, rel=0.1)


def test_line_search_takes_the_first_length_that_helps():
    x = tf.Variable(1.0)
    # The step is -8: only an eighth of it lowers x², since a quarter lands on -1.
    assert o.LineSearch(sgd(4.0), backtrack=0.5).propose([x], lambda *_: x**2)[0].numpy() == -1.0
    assert o.LineSearch(sgd(4.0), iterations=3, backtrack=0.5).step([x], lambda *_: x**2)[0].numpy() == 0.0


def test_double_check_rewinds_the_slots_of_a_rejected_step():
    x, inner = tf.Variable(1.0), o.Adam(5.0)
    assert o.DoubleCheck(inner).step([x], lambda *_: x**2)[0].numpy() == 0.0
    assert not any(slot.numpy().any() for slot in inner._slots())


@pytest.mark.parametrize("wrap", [o.LineSearch, o.DoubleCheck])
def test_the_loss_never_rises(wrap):
    net = built([layers.BatchNormalization(), layers.Dense(8, "tanh"), layers.Dense(1)])

    def loss(_, phase):
        return tf.reduce_mean(tf.sin(3 * net(X, phase=phase)[0] + X[:, :1]))

    optimizer = wrap(o.Evolutionary(0.1))
    step = tf.function(lambda: (optimizer.step(net.weights, loss), loss((), TRAIN.probe()))[1])
    losses = [float(step()) for _ in range(40)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]


def test_evolutionary_minimises_a_loss_without_gradient():
    x, optimizer = tf.Variable([3.0, -2.0]), o.Evolutionary(0.3, samples=4)
    for _ in range(60):
        optimizer.step([x], lambda *_: np.abs(np.round(20 * x.numpy())).sum())
    assert np.abs(x.numpy()).max() < 0.5


@pytest.mark.parametrize(
    ("mode_name", "expected"),
    [("global_norm", [3 / 13, 4 / 13, 12 / 13]), ("norm", [0.6, 0.8, 1]), ("value", [1, 1, 1])],
)
def test_clip(mode_name, expected):
    a, b = tf.Variable([0.0, 0.0]), tf.Variable([0.0])
    deltas = o.Clip(sgd(1.0), 1.0, mode_name).step([a, b], lambda *_: -3 * a[0] - 4 * a[1] - 12 * b[0])
    assert np.concatenate(deltas) == pytest.approx(expected)


def test_clip_leaves_the_writes_whole():
    net = built(layers.BatchNormalization(momentum=0.5))
    deltas = o.Clip(sgd(1.0), 1e-6).step(net.weights, lambda _, phase: net(X * 0 + 8, phase=phase)[0])
    assert deltas[2].numpy() == pytest.approx([4, 4, 4])


def test_multi_step_and_plus_go_one_after_the_other():
    x = tf.Variable(8.0)
    assert o.MultiStep(sgd(0.25), 3).propose([x], lambda *_: x**2)[0].numpy() == -7.0
    assert o.Plus(sgd(0.25), sgd(0.125)).propose([x], lambda *_: x**2)[0].numpy() == -5.0


def test_subsample_draws_without_replacement_and_keeps_the_reference_aligned():
    x, seen = tf.Variable(0.0), []

    class Watching(rlphase.objectives.Objective):
        def reference(self, batch, phase):
            return batch * 10

        def loss(self, batch, phase, reference):
            assert np.array_equal(reference, batch * 10)
            seen.append(frozenset(batch.numpy()))
            return x * batch

    optimizer = o.Subsample(sgd(0.1), 0.5)
    for _ in range(3):
        optimizer.step([x], Watching(), np.arange(20, dtype=np.float32))
    assert [len(rows) for rows in set(seen)] == [10, 10, 10]


def test_synchronization(mode):
    source, target = built(tricky()), built(tricky())
    source(X + 5, phase=TRAIN)
    start, optimizer = everything(target), o.Synchronization(source.weights, tau=0.25, every=2)
    step = compiled(lambda: optimizer.step(target.weights), mode)
    assert not any(delta.numpy().any() for delta in step())
    step()
    for weight, old, wanted in zip(target.weights, start, values(source.weights)):
        np.testing.assert_allclose(
            weight.numpy(), old + 0.25 * (wanted - old) if weight.trainable else wanted, atol=1e-6
        )
    seeds = everything(target)[len(target.weights) :]
    o.Synchronization(source.variables).step(target.variables)
    assert identical(everything(target), values(source.weights) + seeds)


def test_adam_on_large_and_small_variables_of_mixed_dtypes(mode):
    shapes, dtypes = [(3,), (200, 100), (), (2, 2)], [np.float32, np.float32, np.float64, np.float32]
    slopes = [np.random.default_rng(0).normal(size=shape).astype(dtype) for shape, dtype in zip(shapes, dtypes)]
    variables, optimizer = [tf.Variable(np.zeros_like(slope)) for slope in slopes], o.Adam(0.1, epsilon=1e-12)

    def loss(*_):
        return sum(tf.cast(tf.reduce_sum(v * slope), tf.float32) for v, slope in zip(variables, slopes))

    step = compiled(lambda: optimizer.step(variables, loss), mode)
    for _ in range(3):
        step()
    # Under a constant gradient, each of Adam's steps is the rate times its sign.
    for variable, slope in zip(variables, slopes):
        np.testing.assert_allclose(variable.numpy(), -0.3 * np.sign(slope), rtol=1e-4)


def test_schedules_take_effect_without_a_new_trace():
    x, optimizer = tf.Variable(0.0), o.Clip(sgd(1.0), Linear(0.4, 0.1, 3))
    step = tf.function(lambda: optimizer.step([x], lambda *_: -x)[0], jit_compile=True)
    first, traces = float(step()), step.experimental_get_tracing_count()
    assert [first] + [float(step()) for _ in range(4)] == pytest.approx([0.4, 0.3, 0.2, 0.1, 0.1], abs=1e-6)
    assert step.experimental_get_tracing_count() == traces


def test_four_threads_on_one_global(mode):
    def make():
        keras.utils.set_random_seed(0)
        dense = layers.Dense(3, kernel_initializer=keras.initializers.Identity(5.0))
        return built([layers.BatchNormalization(momentum=0.1), spectral(dense)]), dense, tf.Variable(0.0)

    shared, kernel, total = make()
    steps = 10 if mode == "eager" else 200

    def worker(index):
        net, _, count = make()
        optimizer = o.Global(sgd(1.0), [*shared.weights, total])

        def loss(_, phase):
            return 0 * tf.reduce_sum(net(X * 0.01 * (1 + index), phase=phase)[0]) - count

        step = compiled(lambda: optimizer.step([*net.weights, count], loss), mode)
        step = step if mode == "eager" else step.get_concrete_function()
        return threading.Thread(target=lambda: [step() for _ in range(steps)])

    threads = [worker(index) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.numpy() == 4 * steps
    variance = shared.parts[0].layer.moving_variance.numpy()
    assert (variance > 0).all() and (variance < 0.01).all()
    np.testing.assert_allclose(kernel.kernel.numpy(), np.eye(3), atol=0.05)


def test_stale_writes_blend_and_stale_steps_add():
    def make():
        keras.utils.set_random_seed(0)
        return built(
            [
                layers.BatchNormalization(momentum=0.25),
                spectral(layers.Dense(3, kernel_initializer=keras.initializers.Identity(5.0))),
            ]
        )

    shared = make()
    for net in (make(), make()):
        o.Global(sgd(1.0), shared.weights).step(
            net.weights,
            lambda _, phase, net=net: (
                0 * tf.reduce_sum(net(X * 0, phase=phase)[0]) - net.parts[1].layer.layer.kernel[0, 1]
            ),
        )
    assert shared.parts[0].layer.moving_variance.numpy() == pytest.approx([0.25] * 3)
    np.testing.assert_allclose(shared.parts[1].layer.layer.kernel.numpy(), [[1, 2, 0], [0, 1, 0], [0, 0, 1]], atol=1e-4)


def test_several_non_finite_steps_in_a_row_raise():
    x, optimizer = tf.Variable(0.0), o.Adam()
    for _ in range(4):
        optimizer.step([x], lambda *_: tf.sqrt(x))
    with pytest.raises(rlphase.NonFiniteError, match="5 steps in a row"):
        optimizer.step([x], lambda *_: tf.sqrt(x))
    assert optimizer.step([x], lambda *_: x)[0].numpy() == pytest.approx(-1e-3, rel=1e-3)


@pytest.mark.parametrize(("make", "warnings"), [(lambda: sgd(0.1), 1), (lambda: o.DoubleCheck(o.Evolutionary(0.0)), 0)])
def test_a_dead_variable_draws_one_warning_if_it_was_meant_to_move(make, warnings, recwarn):
    live, dead, optimizer = tf.Variable(0.0, name="live"), tf.Variable(-1.0, name="stuck"), make()
    step = tf.function(lambda: optimizer.step([live, dead], lambda *_: live + tf.nn.relu(dead)))
    for _ in range(250):
        step()
        optimizer.check()
    messages = [str(warning.message) for warning in recwarn if "not moved" in str(warning.message)]
    assert len(messages) == warnings
    assert all("stuck" in message and "live" not in message for message in messages)


def test_a_number_that_comes_back_to_its_value_is_not_dead(recwarn):
    number, slope, optimizer = tf.Variable(0.0), tf.Variable(0.0), sgd(1.0)
    step = compiled(lambda: optimizer.step([number], lambda *_: -slope * number), "graph")

    def warnings_after(*slopes):
        for value in slopes:
            slope.assign(value)
            for _ in range(50):
                step()
            optimizer.check()
        return sum("not moved" in str(warning.message) for warning in recwarn)

    assert warnings_after(1, 1, 1, -1, 1, 1) == 0  # It is 100, 100 and 200 when it is looked at.
    assert warnings_after(0, 0, 0, 0) == 1


def test_bad_input_names_the_cause_and_changes_nothing():
    net, other = built(tricky()), built(layers.Dense(8))
    before, used, twice = everything(net), o.Adam(), o.Adam()
    used.step(other.weights, lambda _, phase: other(X, phase=phase)[0])

    def loss(_, phase):
        return net(X, phase=phase)[0]

    for words, attempt in {
        "but 2 in the source": lambda: o.Synchronization(other.weights).step(net.weights),
        "has shape": lambda: o.Synchronization(net.weights[::-1]).step(built(tricky()).weights),
        "needs a KL": lambda: o.LineSearch(o.NaturalGradient(0.01)).step(net.weights, loss),
        "does not depend": lambda: o.Adam().step(net.weights, lambda b, phase: tf.stop_gradient(loss(b, phase))),
        "already serves": lambda: used.step(net.weights, loss),
        "new optimizer for each use": lambda: o.Plus(twice, twice).step(net.weights, loss),
        "at least 0": lambda: o.Adam(-1.0),
        "learning_rate must": lambda: sgd(-1.0),
        "outermost": lambda: o.Clip(o.Global(o.Adam(), other.weights), 1.0),
        "in deltas": lambda: o.apply_deltas(net.weights, [np.ones(w.shape) for w in net.weights[:-1]] + [np.ones(77)]),
        "called once": lambda: o.Adam().step([], loss),
    }.items():
        with pytest.raises(ValueError, match=words):
            attempt()
        assert identical(everything(net), before)


def test_weight_decay_passes_over_a_variable_without_a_gradient():
    used, unused = tf.Variable(1.0), tf.Variable(1.0)
    o.Adam(0.1, weight_decay=0.5).step([used, unused], lambda *_: used * 1)
    assert [used.numpy(), unused.numpy()] == pytest.approx([1 - 0.1 - 0.05, 1.0], abs=1e-5)


def test_what_would_be_ignored_is_refused_or_warned_of():
    with pytest.raises(ValueError, match="loss scaling"):
        o.Gradient(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD()))
    with pytest.raises(TypeError, match="never calls"):
        type("Mine", (o.Adam,), {"compute_step": lambda self, problem: []})
    dense, optimizer = layers.Dense(1), sgd(0.1)
    net = built([dense])
    optimizer.step(net.weights, lambda _, phase: net(X, phase=phase)[0])
    dense.trainable = False
    with pytest.warns(UserWarning, match="`trainable` of .*kernel"):
        optimizer.check()
