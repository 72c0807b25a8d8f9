"""DQN learns a board game by playing against itself. It needs "rlphase[pettingzoo]"."""

import common
import numpy as np
from pettingzoo.classic import connect_four_v3, tictactoe_v3

import rlphase

GAMES = {"tictactoe": tictactoe_v3.env, "connect_four": connect_four_v3.env}


def random_player(seed):
    generator = np.random.default_rng(seed)
    return lambda observation: generator.choice(np.flatnonzero(observation["action_mask"]))


if __name__ == "__main__":
    parser = common.parser(__doc__, env="tictactoe", steps=100_000, envs=8)
    args = parser.parse_args()
    if args.env not in GAMES or args.video:
        parser.error(f"--env is one of {', '.join(GAMES)}, and there is no --video here.")

    env = rlphase.Players(GAMES[args.env], games=args.envs)
    against_random = rlphase.Players(GAMES[args.env], games=args.envs, opponent=random_player(args.seed))
    agent = rlphase.DQN(env.observation_space, env.action_space, seed=args.seed)
    agent.train(
        env,
        args.steps,
        eval_env=against_random,
        eval_episodes=100,
        log_every=10_000,
        run_dir=args.run_dir,
        resume=bool(args.run_dir),
    )

    result = rlphase.evaluate(agent, against_random, episodes=1000, seed=10_000 + args.seed)
    print(f"Against random play: won {np.mean(result.returns > 0):.1%}, lost {np.mean(result.returns < 0):.1%}")
    print(f"Evaluation: {result}")
