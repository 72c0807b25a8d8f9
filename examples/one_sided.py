"""AIRL learns why an expert keeps the cart to one side, and a fresh PPO is trained on that reward alone."""

import common
import gymnasium as gym
import numpy as np

import rlphase


def expert(seen):
    """Balances the pole with the cart at 1. CartPole's own reward says nothing of where the cart is."""
    return int(0.3 * (seen[0] - 1) + 0.5 * seen[1] + 3 * seen[2] + seen[3] > 0)


def record(seed):
    return rlphase.Demonstrations.record(expert, gym.make("CartPole-v1"), episodes=10, seed=20_000 + seed)


def mean_position(episodes):
    return float(np.concatenate([episode.observations[:, 0] for episode in episodes]).mean())


if __name__ == "__main__":
    args = common.parser(__doc__, env="CartPole-v1", steps=150_000, envs=16).parse_args()
    env, shown = gym.make(args.env), record(args.seed)
    envs = common.several(lambda: gym.make(args.env), args.envs)
    airl = rlphase.AIRL(rlphase.PPO(env.observation_space, env.action_space, seed=args.seed), shown)
    airl.train(envs, args.steps, log_every=10_000, run_dir=args.run_dir, resume=bool(args.run_dir))
    fresh = rlphase.PPO(env.observation_space, env.action_space, seed=args.seed + 1)
    fresh.train(airl.reward_env(envs), args.steps, log_every=10_000, log_info=["env_reward"])
    played = rlphase.Demonstrations.record(fresh, env, episodes=3, seed=10_000 + args.seed)
    print(f"Mean position of the cart: expert {mean_position(shown):.2f}, fresh PPO {mean_position(played):.2f}")
    common.finish(args, fresh, env)
