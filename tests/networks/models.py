"""Each kind of model that people write, around one given layer. The layer keeps the shape `[B, 3]`."""

import functools
import types

import keras
import numpy as np
import tensorflow as tf

import rlphase
from rlphase import _keras_compat
from rlphase.networks import NestMap
from tests.kit import layers

X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)


class Subclassed(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, inputs, training=False):
        return self.layer(inputs, training=training)


class TracedCall(Subclassed):
    @tf.function
    def call(self, inputs):
        return self.layer(inputs)


class TracedMethod(Subclassed):
    @tf.function(input_signature=[tf.TensorSpec((None, 3))], jit_compile=True)
    def forward(self, inputs):
        if tf.reduce_sum(inputs) < 1e9:  # Only AutoGraph can trace this.
            inputs = self.layer(inputs)
        return inputs

    def call(self, inputs):
        return self.forward(inputs)


class TracedNetwork(rlphase.Network):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    @tf.function
    def call(self, inputs, state, *, phase):
        return self.layer(inputs), state


class Through(layers.Layer):
    """Calls a function, and tracks only the layer that it is told of."""

    def __init__(self, function, tracked=None):
        super().__init__()
        self.helper, self.tracked = types.SimpleNamespace(function=function), tracked

    def call(self, inputs):
        return self.helper.function(inputs)


class InDict(layers.Layer):
    def __init__(self, layer):
        super().__init__()
        self.blocks = {"first": [layer]}

    def call(self, inputs):
        return self.blocks["first"][0](inputs)


class Keywords(Subclassed):
    def call(self, inputs, **kwargs):
        return self.layer(inputs, **kwargs)


def functional(layer, **flags):
    inputs = keras.Input((3,))
    return keras.Model(inputs, layer(inputs, **flags))


def built(layer):
    layer(X)
    return layer


def traced_before(layer):
    function = tf.function(lambda inputs: layer(inputs, training=True))
    function(X)
    function(X[:1])
    return Through(function, layer)


def traced_on_the_instance(layer):
    model = built(Subclassed(layer))
    model.call = tf.function(model.call)
    return model


def in_lambda(layer):
    built(layer)  # Keras 2 forbids new variables in a Lambda.
    return layers.Lambda(lambda inputs: layer(inputs))


def over_a_window(layer):
    inputs = keras.Input((3,))
    window = layers.Reshape((3, 1))(layer(inputs))
    return keras.Model(inputs, layers.Bidirectional(layers.GRU(2))(window))


def with_explicit_state(layer):
    inputs, state = keras.Input((None, 3)), keras.Input((2,))
    outputs, next_state = layers.GRU(2, return_state=True)(inputs, initial_state=state)
    return [layer, keras.Model([inputs, state], [outputs, next_state])]


class Doubling(layers.GRU):
    def call(self, inputs, **kwargs):
        return 2 * super().call(inputs, **kwargs)


KINDS = {
    "list": lambda layer: [layer],
    "Sequential": lambda layer: keras.Sequential([layer]),
    "Functional": functional,
    "Functional with a fixed flag": lambda layer: functional(layer, training=False),
    "subclassed": Subclassed,
    "call takes keywords": Keywords,
    "traced call": TracedCall,
    "traced method": lambda layer: TracedMethod(built(layer)),
    "traced Network": TracedNetwork,
    "traced before": traced_before,
    "traced on the instance": traced_on_the_instance,
    "traced layer": lambda layer: Through(tf.function(layer), layer),
    "traced bare call": lambda layer: Through(tf.function(built(layer).call), layer),
    "traced and hidden": lambda layer: Through(tf.function(functools.partial(layer, training=False))),
    "in a dict": InDict,
    "in a Lambda": in_lambda,
    "in a Lambda in a Functional": lambda layer: functional(in_lambda(layer)),
    "in a plain object": Through,
    "in a hidden model": lambda layer: Through(keras.Sequential([layer])),
    "in an activation": lambda layer: layers.Activation(lambda inputs: layer(inputs)),
    "before a window": over_a_window,
    "before explicit state": with_explicit_state,
    "before a subclassed RNN": lambda layer: [layer, Doubling(2)],
    "in a recurrent Sequential": lambda layer: keras.Sequential([layer, layers.LSTM(2)]),
}


class Written(keras.Model):
    """A subclassed model, whose `call` is `function(inputs, *parts)`."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, list(parts)

    def call(self, inputs):
        return self.function(inputs, *self.parts)


def on_ids(embedding, layer, shape=(), dtype="int32"):
    ids = keras.Input(shape, dtype=dtype)
    return keras.Model(ids, layer(layers.Flatten()(embedding(ids))))


def hidden_embedding(embedding, layer):
    embedding(np.zeros(1, np.int32))
    return [Through(embedding), layer]


# Each takes a Discrete observation through `embedding`, and then through `layer`.
EMBEDDING_KINDS = {
    "list": lambda embedding, layer: [embedding, layer],
    "Sequential": lambda embedding, layer: keras.Sequential([embedding, layers.Flatten(), layer]),
    "Sequential with an Input": lambda embedding, layer: keras.Sequential(
        [keras.Input((1,)), embedding, layers.Flatten(), layer]
    ),
    "Functional on a scalar": on_ids,
    "Functional on a float scalar": functools.partial(on_ids, dtype="float32"),
    "Functional on a column": functools.partial(on_ids, shape=(1,), dtype="int64"),
    "Functional on a float column": functools.partial(on_ids, shape=(1,), dtype="float32"),
    "subclassed": functools.partial(Written, lambda x, embedding, layer: layer(embedding(x))),
    "subclassed, squeezing": functools.partial(Written, lambda x, embedding, layer: layer(embedding(tf.squeeze(x, 1)))),
    "subclassed, indexing": functools.partial(Written, lambda x, embedding, layer: layer(embedding(x)[:, 0, :])),
    "hidden": hidden_embedding,
    "own argmax": functools.partial(Written, lambda x, embedding, layer: layer(embedding(tf.argmax(x, axis=-1)))),
}


def on_a_pair(layer, pack=lambda observation, action: [observation, action]):
    observation, action = keras.Input((3,), name="state"), keras.Input((1,), name="action")
    return keras.Model(pack(observation, action), layer(layers.Concatenate()([observation, action])))


def unpacking(inputs, layer):
    observation, action = inputs
    return layer(tf.concat([observation, action], axis=-1))


# Each gives `layer` an observation `[B, 3]`, followed by an action `[B, 1]`.
PAIR_KINDS = {
    "joined": lambda layer: keras.Sequential([keras.Input((4,)), layer]),
    "Functional": on_a_pair,
    "Functional, action first": functools.partial(on_a_pair, pack=lambda o, a: [a, o]),
    "Functional on a dict": functools.partial(on_a_pair, pack=lambda o, a: {"state": o, "action": a}),
    "first in a list": lambda layer: [on_a_pair(layers.Activation("linear")), layer],
    "first in a Sequential": lambda layer: keras.Sequential([on_a_pair(layers.Activation("linear")), layer]),
    "Concatenate": lambda layer: [layers.Concatenate(), layer],
    "unpacking": functools.partial(Written, unpacking),
    "indexing": functools.partial(Written, lambda x, layer: layer(tf.concat([x[0], x[1]], axis=-1))),
    "subclassed on a dict": functools.partial(
        Written, lambda x, layer: layer(tf.concat([x["observation"], x["action"]], axis=-1))
    ),
    "NestMap": lambda layer: [NestMap([None, None]), layer],
}
if not _keras_compat.KERAS_3:  # Its Sequential cannot start with a model of two inputs.
    del PAIR_KINDS["first in a Sequential"]
