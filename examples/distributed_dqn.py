"""DQN on several Ray workers that each learn. It needs: pip install ".[ray]" """

import contextlib

import common
import gymnasium as gym
import keras

import rlphase


def torso():
    """Behind a BatchNorm, DQN needs the layer normalisation, or its values may run away."""
    return [keras.layers.BatchNormalization(), rlphase.networks.MLP((64, 64), layer_norm=True)]


def train(env_id, steps, seed, workers=2, envs=4, *, batch_norm=False, **options):
    with contextlib.closing(gym.make(env_id)) as env:
        spaces = env.observation_space, env.action_space
    return rlphase.distributed.train(
        lambda seed: rlphase.DQN(*spaces, torso=torso if batch_norm else None, seed=seed),
        lambda: gym.make_vec(env_id, envs, vectorization_mode="sync"),
        workers,
        steps,
        seed=seed,
        **options,
    )


if __name__ == "__main__":
    parser = common.parser(__doc__, env="CartPole-v1", steps=60_000, envs=8)
    parser.add_argument("--workers", type=int, default=2, help="processes, each with --envs envs")
    parser.add_argument("--batch-norm", action="store_true", help="put BatchNorm on the observations")
    args = parser.parse_args()
    agent = train(
        args.env,
        args.steps,
        args.seed,
        args.workers,
        args.envs,
        batch_norm=args.batch_norm,
        log_every=5000,
        run_dir=args.run_dir,
        resume=bool(args.run_dir),
    )
    common.finish(args, agent, gym.make(args.env, **({"render_mode": "rgb_array"} if args.video else {})))
