"""DQN learns a board game by playing against itself. It needs "rlphase[pettingzoo]"."""

import common
import numpy as np
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe import tictactoe

import rlphase
from rlphase.schedules import Linear


def default_dqn(env, seed):
    return rlphase.DQN(env.observation_space, env.action_space, seed=seed)


def connect_four_dqn(env, seed):
    """For 300,000 steps. A low discount favours quick wins, and much exploration shows it the moves of weak players."""
    config = rlphase.DQNConfig(
        discount=0.75,
        epsilon=Linear(1.0, 0.3, 50_000),
        n_step=3,
        cut_returns=True,
        batch_size=128,
        updates_per_train=2,
        target_sync_every=50,
    )
    return rlphase.DQN(
        env.observation_space,
        env.action_space,
        torso=lambda: rlphase.networks.MLP((128, 128), layer_norm=True),
        optimizer=rlphase.optimizers.Adam(Linear(2e-3, 1e-4, 300_000)),
        config=config,
        seed=seed,
    )


GAMES = {"tictactoe": (tictactoe.env, default_dqn), "connect_four": (connect_four.env, connect_four_dqn)}


def random_player(seed):
    generator = np.random.default_rng(seed)
    return lambda observation: generator.choice(np.flatnonzero(observation["action_mask"]))


if __name__ == "__main__":
    parser = common.parser(__doc__, env="tictactoe", steps=100_000, envs=8)
    args = parser.parse_args()
    if args.env not in GAMES or args.video:
        parser.error(f"--env is one of {', '.join(GAMES)}, and there is no --video here.")

    make_game, make_agent = GAMES[args.env]
    env = rlphase.Players(make_game, games=args.envs)
    against_random = rlphase.Players(make_game, games=args.envs, opponent=random_player(args.seed))
    agent = make_agent(env, args.seed)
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
