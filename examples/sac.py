"""SAC, its variants DroQ and CrossQ, and TD3. The variants differ only in torso, phases and ratios."""

import common
import keras
import tensorflow as tf

import rlphase
from rlphase.networks import MLP
from rlphase.optimizers import Adam


def sac(env, seed):
    return rlphase.SAC(env.observation_space, env.action_space, seed=seed)


def droq(env, seed, width=64):
    """Hiraoka et al. (2022): dropout in every pass of the critics lets them take 20 updates a step."""
    phases = rlphase.Phases(target=rlphase.EXPLORE, critic_in_actor_loss=rlphase.EXPLORE)
    return rlphase.SAC(
        env.observation_space,
        env.action_space,
        actor_torso=lambda: MLP((width, width)),
        critic_torso=lambda: MLP((width, width), dropout=0.01, layer_norm=True),
        config=rlphase.SACConfig(phases=phases, updates_per_train=20, policy_delay=20, batch_size=64, temperature=0.2),
        seed=seed,
    )


class BatchRenorm(keras.layers.BatchNormalization):
    """Plain BatchNorm for `warmup` updates; then corrected toward the moving statistics, within limits."""

    def __init__(self, warmup, **kwargs):
        super().__init__(**kwargs)
        self.warmup = warmup
        self.passes = self.add_weight(name="passes", shape=(), dtype="int64", initializer="zeros", trainable=False)

    def call(self, inputs, training=False):
        if not training:
            return super().call(inputs, training=False)
        mean, variance = tf.nn.moments(tf.stop_gradient(inputs), axes=0)
        deviation = tf.sqrt(self.moving_variance + self.epsilon)
        scale = tf.clip_by_value(tf.sqrt(variance + self.epsilon) / deviation, 1 / 3, 3)
        shift = tf.clip_by_value((mean - self.moving_mean) / deviation, -5, 5)
        plain = super().call(inputs, training=True)
        corrected = (plain - self.beta) * scale + self.gamma * shift + self.beta
        self.passes.assign_add(1)
        return tf.where(self.passes > self.warmup, corrected, plain)


def crossq(env, seed, width=64, warmup=1000):
    """Bhatt et al. (2024): batch renormalisation over steps and next steps together takes the place of targets."""

    def torso():
        dense = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
        return [BatchRenorm(warmup), dense[0], BatchRenorm(warmup), dense[1], BatchRenorm(warmup)]

    return rlphase.SAC(
        env.observation_space,
        env.action_space,
        torso=torso,
        actor_optimizer=Adam(1e-3, beta_1=0.5),
        critic_optimizer=Adam(1e-3, beta_1=0.5),
        config=rlphase.SACConfig(joined_pass=True, policy_delay=3, batch_size=128, temperature=0.2),
        seed=seed,
    )


def td3(env, seed, width=64):
    config = rlphase.TD3Config(batch_size=128)
    return rlphase.TD3(
        env.observation_space, env.action_space, torso=lambda: MLP((width, width)), config=config, seed=seed
    )


VARIANTS = {variant.__name__: variant for variant in (sac, droq, crossq, td3)}

if __name__ == "__main__":
    parser = common.parser(__doc__, env="Pendulum-v1", steps=10_000)
    parser.add_argument("--variant", choices=VARIANTS, default="sac", help="the algorithm")
    args = parser.parse_args()
    common.run(args, VARIANTS[args.variant])
