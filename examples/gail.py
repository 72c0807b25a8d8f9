"""GAIL imitates four episodes of a scripted expert, or a file of demonstrations. It never sees a reward."""

import common
import gymnasium as gym

import rlphase

EXPERTS = {
    # Push the cart under the pole, and lean towards the middle of the track.
    "CartPole-v1": lambda seen: int(0.1 * seen[0] + 0.3 * seen[1] + 3 * seen[2] + seen[3] > 0),
    # Pump energy in: turn the elbow against the swing of the shoulder.
    "Acrobot-v1": lambda seen: 2 if seen[5] - 2 * seen[4] > 0 else 0,
}


def record(env_id, seed):
    return rlphase.Demonstrations.record(EXPERTS[env_id], gym.make(env_id), episodes=4, seed=20_000 + seed)


if __name__ == "__main__":
    parser = common.parser(__doc__, env="Acrobot-v1", steps=100_000, envs=8)
    parser.add_argument("--demonstrations", metavar="PATH", help="anything that Demonstrations.load reads")
    args = parser.parse_args()
    if not args.demonstrations and args.env not in EXPERTS:
        parser.error(f"there are scripted experts for {' and '.join(EXPERTS)}; for {args.env}, pass --demonstrations")
    shown = rlphase.Demonstrations.load(args.demonstrations) if args.demonstrations else record(args.env, args.seed)
    print(f"{shown}, mean return {shown.returns.mean():.1f}")
    common.run(
        args, lambda env, seed: rlphase.GAIL(rlphase.PPO(env.observation_space, env.action_space, seed=seed), shown)
    )
