"""SAC, with its variants DroQ and CrossQ or with memory; TD3; and XQC."""

import common
import keras

import rlphase
from rlphase.networks import MLP, BatchRenorm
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


def crossq(env, seed, width=64, warmup=1000):
    """Bhatt et al. (2024): batch renormalisation over steps and next steps together takes the place of targets."""

    def torso():
        dense = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
        norms = [BatchRenorm(warmup=warmup) for _ in range(3)]
        return [norms[0], dense[0], norms[1], dense[1], norms[2]]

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


def xqc(env, seed):
    """Palenicek et al. (2025): BatchNorm, weights of unit length and distributions of returns save most steps."""
    return rlphase.XQC(env.observation_space, env.action_space, seed=seed)


def recurrent(env, seed, width=32):
    """SAC with memory, for observations that leave something out."""

    def torso():
        return [MLP((width,)), keras.layers.GRU(width), MLP((width,))]

    config = rlphase.SACConfig(batch_size=128)
    return rlphase.SAC(env.observation_space, env.action_space, torso=torso, config=config, seed=seed)


VARIANTS = {variant.__name__: variant for variant in (sac, droq, crossq, recurrent, td3, xqc)}

if __name__ == "__main__":
    parser = common.parser(__doc__, env="Pendulum-v1", steps=10_000)
    parser.add_argument("--variant", choices=VARIANTS, default="sac", help="the algorithm")
    args = parser.parse_args()
    common.run(args, VARIANTS[args.variant])
