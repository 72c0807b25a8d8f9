"""Scores self-play on fresh games of PettingZoo. It needs "rlphase[pettingzoo]" and mpe2."""

import argparse
import functools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import self_play

import rlphase

LINES = [{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {0, 3, 6}, {1, 4, 7}, {2, 5, 8}, {0, 4, 8}, {2, 4, 6}]


@functools.cache
def move_values(mine, theirs):
    """For each free square of tic-tac-toe, the result of taking it if both sides then play perfectly."""
    values = {}
    for square in set(range(9)) - mine - theirs:
        after = mine | {square}
        wins = any(line <= after for line in LINES)
        values[square] = 1 if wins else -max(move_values(theirs, after).values(), default=0)
    return values


def minimax(generator, observation):
    mine, theirs = (frozenset(np.flatnonzero(observation["observation"][..., side]).tolist()) for side in (0, 1))
    values = move_values(mine, theirs)
    return generator.choice([square for square, value in values.items() if value == max(values.values())])


def at_random(generator, observation):
    return generator.choice(np.flatnonzero(observation["action_mask"]))


def board_game(make_game, opponents, steps, seed, make_agent):
    env = rlphase.Players(make_game, games=8)
    agent = make_agent(env, seed)
    agent.train(env, steps, progress=False)
    for opponent in opponents:
        against = rlphase.Players(make_game, games=8, opponent=functools.partial(opponent, np.random.default_rng(seed)))
        returns = rlphase.evaluate(agent, against, 1000, seed=10_000 + seed).returns
        print(f"seed {seed}, {opponent.__name__}: won {np.mean(returns > 0):.1%}, lost {np.mean(returns < 0):.1%}")


def tictactoe(args, seed):
    # `raw_env` is the same game, without the wrappers that check each move and take most of the time.
    board_game(self_play.tictactoe.raw_env, [at_random, minimax], args.steps or 100_000, seed, self_play.default_dqn)


def connect_four(args, seed):
    board_game(self_play.connect_four.raw_env, [at_random], args.steps or 300_000, seed, self_play.connect_four_dqn)


def simple_spread(args, seed):
    from mpe2 import simple_spread_v4

    env = rlphase.Players(simple_spread_v4.parallel_env, games=8)
    agent = rlphase.PPO(env.observation_space, env.action_space, config=rlphase.PPOConfig(discount=0.95), seed=seed)
    agent.train(env, args.steps or 1_500_000, progress=False)
    print(f"seed {seed}: {rlphase.evaluate(agent, env, 600, seed=10_000 + seed)}")


if __name__ == "__main__":
    games = {game.__name__: game for game in (tictactoe, connect_four, simple_spread)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=games)
    parser.add_argument("--steps", type=int, help="by default, the game's own budget")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    for seed in args.seeds:
        games[args.game](args, seed)
