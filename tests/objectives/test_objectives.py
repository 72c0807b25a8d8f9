import numpy as np
import pytest
import tensorflow as tf

from rlphase import TRAIN, objectives
from rlphase.objectives import Entropy, Gaussian, PolicyGradient, Softmax, Value
from rlphase.objectives._distributions import squashed_sample
from tests.kit import compiled


def constant(value):
    return lambda *_: tf.constant(value)


def test_projection(mode):
    support = np.arange(-2.0, 3.0, dtype=np.float32)
    rewards, discounts = np.float32([[1], [0.5], [7], [0]]), np.float32([[0], [0], [0], [0.5]])
    projected = compiled(
        lambda: objectives.project(tf.constant(rewards + discounts * support), tf.fill((4, 5), 0.2), support), mode
    )()
    np.testing.assert_allclose(
        projected, [[0, 0, 0, 1, 0], [0, 0, 0.5, 0.5, 0], [0, 0, 0, 0, 1], [0, 0.3, 0.4, 0.3, 0]], atol=1e-6
    )


def test_value_and_categorical_losses():
    assert Value(constant([1.0, 4.0]), constant([0.5, 1.0]))((), TRAIN).numpy().tolist() == [0.125, 4.5]
    assert Value(constant([1.0, 4.0]), constant([0.5, 1.0]), huber=1.0)((), TRAIN).numpy().tolist() == [0.125, 2.5]
    categorical = objectives.Categorical(constant([[0.0, float(np.log(3))]]), constant([[0.5, 0.5]]))
    assert categorical((), TRAIN).numpy() == pytest.approx([-0.5 * np.log(0.25) - 0.5 * np.log(0.75)])
    with pytest.raises(ValueError, match="broadcast"):
        Value(constant([[1.0], [2.0]]), constant([1.0, 2.0]))((), TRAIN)


def test_policy_gradients():
    old, new = Softmax(tf.math.log([[0.5, 0.5]] * 2)), Softmax(tf.math.log([[0.8, 0.2]] * 2))

    def losses(**options):
        objective = PolicyGradient(lambda *_: new, constant([0, 0]), constant([2.0, -2.0]), **options)
        return objective.loss((), TRAIN, old).numpy(), objective.kl((), TRAIN, old).numpy()

    assert losses()[0] == pytest.approx([-2 * np.log(0.8), 2 * np.log(0.8)])
    assert losses(importance=True)[0] == pytest.approx([-3.2, 3.2])
    assert losses(clip=0.2)[0] == pytest.approx([-2.4, 3.2])
    assert losses()[1] == pytest.approx([0.5 * np.log(0.5 / 0.8) + 0.5 * np.log(0.5 / 0.2)] * 2)


def test_deterministic_policy_gradient_climbs_the_critic():
    action = tf.Variable([1.0])
    objective = objectives.DeterministicPolicyGradient(lambda *_: action, lambda _, actions: -((actions - 3) ** 2))
    with tf.GradientTape() as tape:
        loss = objective((), TRAIN)
    assert tape.gradient(loss, action).numpy() == [-4.0]


def test_gaussian():
    first, second = (
        Gaussian(tf.constant([[0.0]]), tf.constant([[0.0]])),
        Gaussian(tf.constant([[1.0]]), tf.math.log([[2.0]])),
    )
    assert second.log_prob([[3.0]]).numpy() == pytest.approx([np.log(np.exp(-0.5) / np.sqrt(8 * np.pi))])
    assert second.entropy().numpy() == pytest.approx([0.5 * np.log(2 * np.pi * np.e * 4)])
    assert first.kl(second).numpy() == pytest.approx([np.log(2) + 2 / 8 - 0.5])
    action, log_density = squashed_sample(second, tf.constant([[-0.25]]))
    assert action.numpy() == pytest.approx(np.tanh(0.5))
    assert log_density.numpy() == pytest.approx(second.log_prob([[0.5]]).numpy() - np.log(1 - np.tanh(0.5) ** 2))


def test_terms_of_a_sum_keep_their_references_and_share_a_pass():
    passes = []

    def policy(batch, phase):
        passes.append(phase)
        return Softmax(tf.zeros((2, 2)))

    total = (
        PolicyGradient(policy, constant([0, 1]), constant([1.0, 3.0]), importance=True)
        + 0.5 * Value(constant([[2.0], [2.0]]), constant([[0.0], [4.0]]))
        + Entropy(policy) * 2
        - Value(constant([1.0, 1.0]), constant([0.0, 1.0]))
    )
    assert total((), TRAIN).numpy() == pytest.approx(np.array([-1 + 1 - 0.5, -3 + 1]) - 2 * np.log(2))
    assert passes == [TRAIN.probe(), TRAIN]
