"""A traced function gives in NumPy what it gives in TensorFlow, or is refused."""

import numpy as np
import pytest
import tensorflow as tf

from rlphase._numpy import NumPyProgram, Untranslatable, arithmetic
from rlphase._numpy._ops import TRANSLATIONS

pytestmark = pytest.mark.keras2

OF_X = "Abs Exp Log Neg Rsqrt Sigmoid Sqrt Square Tanh"
OF_FEATURES = "Elu LeakyRelu Relu Relu6 Selu Softplus Softsign"
OF_X_AND_Y = "AddV2 Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul NotEqual SquaredDifference Sub"
EDGES = [0.0, -0.0, 0.1, 0.3, 0.5, -0.5, 1.0, -1.0, 6.0, 1e-20, 80.0, -80.0, 200.0, -200.0, np.inf, -np.inf]


def trace(function, *arguments):
    return tf.function(function, autograph=False).get_concrete_function(*arguments)


def of_any_numbers(x, y, axis):
    """The ops that take integers too. `x` and `y` have three axes of at least 2 entries."""
    results = [getattr(tf.raw_ops, name)(x=x, y=other) for name in OF_X_AND_Y.split() for other in (y, y[:1, :, :1])]
    results += [(x > 0) & ~(y > 0), tf.where(x > y, x, y[0]), tf.reduce_any(x > y, axis), tf.cast(x, tf.bool)]
    results += [tf.reduce_max(x, axis), tf.argmax(x, axis), tf.argmax(x, axis, tf.int32)]
    results += [x[1], x[:, ::-1, None], x[..., 1:-1:2], x[0, -1, 1], x[-2:, None, ..., :-1]]
    results += [*tf.unstack(x, axis=axis), *tf.split(x, x.shape[axis], axis), *tf.split(x, [1, -1], axis)]
    results += [*tf.split(x, 1, axis), tf.stack([x, y], axis), tf.concat([x, y], axis), tf.tile(x, [1, 2, 1])]
    results += [tf.transpose(x, [2, 0, 1]), tf.squeeze(tf.expand_dims(x, axis)), tf.reshape(x, [-1, x.shape[0]])]
    return [*results, tf.broadcast_to(x[:1], x.shape), tf.fill([2], x[0, 0, 0])]


def of_any_floats(x, y):
    results = [getattr(tf.raw_ops, name)(x=x) for name in OF_X.split()]
    results += [getattr(tf.raw_ops, name)(features=x) for name in OF_FEATURES.split()]
    masked = tf.concat([tf.minimum(x, 200), tf.zeros(x.shape, x.dtype)], -1)  # Logits, some of them minus infinity.
    return [*results, x / y, x**y, x**2, tf.add_n([x, y]), tf.nn.softmax(masked), tf.nn.log_softmax(masked)]


def of_moderate_floats(x, y, ids, table, axis):
    """The ops that add many numbers up, or cast to integers, or look rows up."""
    results = [tf.reduce_sum(x), tf.reduce_sum(x, axis), tf.reduce_mean(x, [0, 2], keepdims=True)]
    results += [tf.cast(x * 3, tf.int32), tf.cast(ids, x.dtype), tf.one_hot(ids * 2 - 1, 3)]
    results += [tf.gather(x, ids, axis=axis), table.sparse_read(ids), tf.nn.bias_add(x, y[0, 0])]
    results += [tf.matmul(x, y, adjoint_b=True), tf.matmul(x[0], y[1], transpose_a=True), x[0] @ tf.tanh(table)]
    rows = tf.tile(x[0], [150, 64])  # Enough to be multiplied in blocks.
    return [*results, tf.einsum("abc,cd->abd", x, table), rows @ tf.transpose(rows[:8]) / 64]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.lowest
def test_each_op_gives_what_tensorflow_gives(seed):
    generator = np.random.default_rng(seed)
    dtype = [np.float32, np.float64][seed % 2]
    shape = (2, *generator.integers(2, 6, 3))
    axis = int(generator.integers(-3, 3))
    table = tf.Variable(generator.normal(size=(shape[-1], 2)).astype(dtype))

    def draw():
        extreme = np.where(generator.random(shape) < 0.5, generator.choice(EDGES, shape), generator.normal(0, 4, shape))
        whole = generator.integers(-3, 4, shape, np.int32)
        ids = generator.integers(0, 2, 3, np.int32)
        return [*extreme.astype(dtype), *whole, *generator.normal(size=shape).astype(dtype), ids]

    def every_op(x, y, i, j, u, v, ids):
        numbers = [*of_any_numbers(x, y, axis), *of_any_numbers(i, j, axis)]
        return [*numbers, *of_any_floats(x, y), *of_moderate_floats(u, v, ids, table, axis)]

    function = trace(every_op, *draw())
    assert set(TRANSLATIONS) <= {op.type for op in function.graph.get_operations()}
    program = NumPyProgram(function)
    for _ in range(25):
        arrays = draw()
        results = zip(function.outputs, program(program.read_weights(), arrays), function(*arrays), strict=True)
        for output, found, expected in results:
            op = output.op.inputs[0].name
            np.testing.assert_allclose(found, expected.numpy(), rtol=1e-4, atol=1e-4, err_msg=op)
            assert (found.dtype, found.shape) == (expected.dtype.as_numpy_dtype, expected.shape), op


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, variable: x + tf.random.normal([2]), "RandomStandardNormal"),
        (lambda x, variable: x + variable.assign_add(1.0), "AssignAddVariableOp"),
        (lambda x, variable: x + variable.assign(x[0]), "changes a variable"),
        (lambda x, variable: tf.cast(x, tf.bfloat16), "bfloat16"),
        (lambda x, variable: x // 0.1, "FloorDiv"),
        (lambda x, variable: tf.reduce_mean(tf.cast(x, tf.int32)), "this use of Mean"),
        (lambda x, variable: tf.numpy_function(np.sin, [x], tf.float32), "PyFunc"),
    ],
)
def test_what_numpy_cannot_do_is_named(function, words):
    variable = tf.Variable(1.0)
    with pytest.raises(Untranslatable, match=words):
        NumPyProgram(trace(lambda x: [function(x, variable)], tf.ones(2)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: tf.tanh(x), 2 * 3 * 5),
        (lambda x, y: x @ y, 2 * 3 * 7 * 5),
        (lambda x, y: tf.matmul(x, x, adjoint_a=True), 2 * 5 * 5 * 3),
        (lambda x, y: tf.einsum("...ij,...jk->...ik", x, y), 16 * 2 * 3 * 7 * 5),
        (lambda x, y: tf.einsum("bij,bjk->ik", x, y), 16 * 3 * 7 * 2 * 5),
    ],
)
def test_arithmetic_is_counted(function, expected):
    assert arithmetic(trace(function, tf.ones((2, 3, 5)), tf.ones((2, 5, 7))).graph) == expected
