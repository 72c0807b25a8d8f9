"""What holds for every optimizer and nesting, on a network with BatchNorm, dropout and spectral norm."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL, TRAIN, optimizers
from rlphase import optimizers as o
from rlphase.objectives import PolicyGradient, Softmax
from tests.kit import compiled, everything, identical, layers, tricky, values

GENERATOR = np.random.default_rng(0)
BATCH = {
    "inputs": GENERATOR.normal(3, 1, (16, 3)).astype(np.float32),
    "actions": GENERATOR.integers(2, size=16),
    "advantages": GENERATOR.normal(size=16).astype(np.float32),
}


class Passes(layers.Layer):
    """Counts the training passes whose writes were kept."""

    def build(self, shape):
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.count.assign_add(1.0)
        return inputs


def network(seed=0):
    keras.utils.set_random_seed(seed)
    net = rlphase.as_network([tricky(), layers.Dense(2), Passes()])
    net(BATCH["inputs"], phase=EVAL)
    return net


def objective(net):
    def policy(batch, phase):
        return Softmax(net(batch["inputs"], phase=phase)[0])

    return PolicyGradient(policy, lambda batch: batch["actions"], lambda batch: batch["advantages"], importance=True)


def sgd():
    return o.Gradient(keras.optimizers.SGD(0.05, momentum=0.5))


# Each gives an optimizer and its number of base steps. A large epsilon keeps Adam from magnifying the
# rounding noise in the gradient of a bias that BatchNorm cancels.
BASES = {
    "Gradient": lambda: (sgd(), 1),
    "Adam": lambda: (o.Adam(0.01, epsilon=1e-3), 1),
    "Evolutionary": lambda: (o.Evolutionary(0.02, samples=2), 1),
    "NaturalGradient": lambda: (o.NaturalGradient(0.001, iterations=2), 1),
}
WRAPPERS = {
    "LineSearch": lambda inner, n: (o.LineSearch(inner, iterations=3, max_kl=0.01), n),
    "DoubleCheck": lambda inner, n: (o.DoubleCheck(inner), n),
    "Clip": lambda inner, n: (o.Clip(inner, 0.01), n),
    "MultiStep": lambda inner, n: (o.MultiStep(inner, 2), 2 * n),
    "Subsample": lambda inner, n: (o.Subsample(inner, 0.75), n),
    "Plus": lambda inner, n: (o.Plus(inner, sgd()), n + 1),
}


def nesting(seed):
    chooser = random.Random(seed)
    made = BASES[chooser.choice(sorted(BASES))]()
    for name in chooser.sample(sorted(WRAPPERS), 3):
        made = WRAPPERS[name](*made)
    return made


CASES = {
    **BASES,
    **{name: lambda wrap=wrap: wrap(sgd(), 1) for name, wrap in WRAPPERS.items()},
    "Global": lambda: (o.Global(sgd(), network().weights), 1),
    "Synchronization": lambda: (o.Plus(o.Synchronization(network(1).weights, tau=0.1), sgd()), 1),
    **{f"nesting {seed}": lambda seed=seed: nesting(seed) for seed in (2, 4, 7)},
}
every_case = pytest.mark.parametrize("case", CASES)


def test_every_optimizer_has_a_case():
    classes = {name for name in optimizers.__all__ if name[0].isupper()}
    assert classes - {"Optimizer", "Problem"} <= CASES.keys()


@every_case
def test_deltas_are_the_change_and_state_is_written_once_per_base_step(case):
    (optimizer, base_steps), net = CASES[case](), network()
    before = values(net.weights)
    deltas = optimizer.step(net.weights, objective(net), BATCH)
    for old, delta, new in zip(before, deltas, values(net.weights), strict=True):
        np.testing.assert_allclose(old + delta, new, atol=1e-6)
    assert net.parts[2].layer.count.numpy() == base_steps
    assert not identical(values(net.trainable_weights), values(network().trainable_weights))


@every_case
def test_propose_moves_nothing_and_its_deltas_work_on_a_copy(case):
    proposer, net, stepped, copy = CASES[case]()[0], network(), network(), network()
    before = values(net.weights)
    o.apply_deltas(copy.weights, proposer.propose(net.weights, objective(net), BATCH))
    assert identical(values(net.weights), before)
    CASES[case]()[0].step(stepped.weights, objective(stepped), BATCH)
    np.testing.assert_allclose(*(each(BATCH["inputs"], phase=EVAL)[0] for each in (copy, stepped)), atol=1e-5)
    assert identical(everything(net)[len(before) :], everything(stepped)[len(before) :])


@every_case
def test_a_non_finite_loss_changes_nothing(case):
    optimizer, net = CASES[case]()[0], network()
    optimizer.step(net.weights, objective(net), BATCH)
    before = everything(net) + values(optimizer._slots() + getattr(optimizer, "_shared", []))
    deltas = optimizer.step(net.weights, objective(net), BATCH | {"inputs": BATCH["inputs"] * np.nan})
    assert identical(everything(net) + values(optimizer._slots() + getattr(optimizer, "_shared", [])), before)
    assert not any(delta.numpy().any() for delta in deltas)
    assert optimizer.skipped == 1


# Compiling is slow, so the wrappers come in nestings, which between them hold each one.
# XLA runs the same trace as graph mode, so only the nestings run in both.
@pytest.mark.parametrize("case", [*BASES, "Global", "Synchronization", "nesting 2", "nesting 7"])
def test_eager_graph_and_xla_agree(case):
    results = []
    for mode in ("eager", "xla", "graph") if "nesting" in case else ("eager", "xla"):
        optimizer, net = CASES[case]()[0], network()
        step = compiled(
            lambda batch, optimizer=optimizer, net=net: optimizer.step(net.weights, objective(net), batch), mode
        )
        step(BATCH)
        step(BATCH | {"advantages": BATCH["advantages"] * np.inf})
        step(BATCH)
        results.append(np.concatenate([value.ravel() for value in values(net.weights)]))
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=2e-4)


@pytest.mark.parametrize("case", ["Evolutionary", "NaturalGradient", "LineSearch", "DoubleCheck"])
def test_all_passes_of_a_step_share_one_draw_of_noise(case):
    masks = []

    class Watcher(layers.Layer):
        def call(self, inputs):
            masks.append(inputs.numpy() == 0)
            return inputs

    net = rlphase.as_network([layers.Dropout(0.5), Watcher(), layers.Dense(2)])
    net(tf.constant(BATCH["inputs"]), phase=TRAIN)
    optimizer, draws = CASES[case]()[0], []
    for _ in range(2):
        masks.clear()
        optimizer.step(net.weights, objective(net), BATCH)
        assert len(masks) >= 4 and all(np.array_equal(mask, masks[0]) for mask in masks)
        draws.append(masks[0])
    assert not np.array_equal(*draws)
