"""Measures cloning, GAIL, AIRL and offline learning on seeds 0 to 4, and prints the table of docs/imitation.md.

    python examples/benchmarks/imitating.py 'clone/*' 'airl/*'

Results collect in --out, so a second call runs only what is missing. The files of the imitation library are read
from the folder in RLPHASE_IMITATION_DATA.
"""

import argparse
import fnmatch
import functools
import json
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import common  # noqa: F401
import gail
import gymnasium as gym
import keras
import one_sided

import rlphase
from rlphase import Demonstrations

CARTPOLE, ACROBOT, PENDULUM, HOPPER = "CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Hopper-v5"
SEEDS, EPISODES, ENVS = range(5), 50, 16


def new(kind, env_id, seed, **options):
    env = gym.make(env_id)
    return kind(env.observation_space, env.action_space, seed=seed, **options)


def from_file(env_id):
    return Demonstrations.load(Path(os.environ["RLPHASE_IMITATION_DATA"]) / f"{env_id[:-3].lower()}.npz")


@functools.cache
def at_random(env_id, episodes, seed):
    env = gym.make(env_id)
    env.action_space.seed(seed)
    return Demonstrations.record(lambda _: env.action_space.sample(), env, episodes, seed=seed)


def trained(agent, env_id, steps, wrap=lambda env: env):
    """On envs whose own reward is 0."""
    envs = gym.wrappers.vector.TransformReward(gym.make_vec(env_id, ENVS), lambda rewards: 0 * rewards)
    agent.train(wrap(envs), steps, progress=False)
    return agent


def scored(agent, env_id, expert, seed):
    """The greedy policy on fresh episodes, also on a scale from a random policy (0) to the demonstrations (1)."""
    played = Demonstrations.record(agent, gym.make(env_id), EPISODES, seed=10_000 + seed)
    score, low, high = (each.returns.mean() for each in (played, at_random(env_id, EPISODES, 0), expert))
    return {"return": score, "scaled": (score - low) / (high - low), "position": one_sided.mean_position(played)}


def cloning(env_id, seed):
    agent = new(rlphase.PPO, env_id, seed, config=rlphase.PPOConfig(normalize_observations=True))
    expert = from_file(env_id)
    rlphase.clone_behavior(agent, expert, progress=False)
    yield "cloning", scored(agent, env_id, expert, seed)
    if env_id == PENDULUM:
        yield "then GAIL", scored(trained(rlphase.GAIL(agent, expert), env_id, 20_000), env_id, expert, seed)


def gail_on_pendulum(seed):
    expert = from_file(PENDULUM)
    agent = trained(rlphase.GAIL(new(rlphase.PPO, PENDULUM, seed), expert), PENDULUM, 300_000)
    yield "GAIL", scored(agent, PENDULUM, expert, seed)


def gail_on_clips(seed):
    whole = gail.record(CARTPOLE, seed)
    cuts = [(episode, start) for episode in whole for start in range(0, len(episode), 100)]
    clips = Demonstrations.from_arrays(
        [episode.observations[start : start + 101] for episode, start in cuts],
        [episode.actions[start : start + 100] for episode, start in cuts],
    )
    agent = trained(rlphase.GAIL(new(rlphase.PPO, CARTPOLE, seed), clips), CARTPOLE, 100_000)
    yield "GAIL", scored(agent, CARTPOLE, whole, seed)


def gail_on_acrobot(seed, **options):
    expert = gail.record(ACROBOT, seed)
    agent = trained(rlphase.GAIL(new(rlphase.PPO, ACROBOT, seed), expert, **options), ACROBOT, 100_000)
    yield "GAIL", scored(agent, ACROBOT, expert, seed)


def gail_on_one_side(seed, **options):
    expert = one_sided.record(seed)
    agent = trained(rlphase.GAIL(new(rlphase.PPO, CARTPOLE, seed), expert, **options), CARTPOLE, 100_000)
    yield "GAIL", scored(agent, CARTPOLE, expert, seed)


def absorbing_term_alone(experiment, seed):
    """The control: a discriminator that always gives 0."""
    silent = functools.partial(keras.layers.Dense, 1, kernel_initializer="zeros")
    for _, result in experiment(seed, network=silent, optimizer=rlphase.optimizers.Adam(0.0)):
        yield "absorbing term alone", result


def airl(env_id, steps, seed):
    expert = from_file(env_id) if env_id == PENDULUM else one_sided.record(seed)
    agent = trained(rlphase.AIRL(new(rlphase.PPO, env_id, seed), expert), env_id, steps)
    yield "AIRL", scored(agent, env_id, expert, seed)
    fresh = trained(new(rlphase.PPO, env_id, 1000 + seed), env_id, steps, agent.reward_env)
    yield "fresh PPO on its reward", scored(fresh, env_id, expert, seed)


def mostly_random(env_id, good, random, seed):
    """A few episodes of the file among many random ones, and the file."""
    expert = from_file(env_id)
    return expert[good * seed : good * (seed + 1)] + at_random(env_id, random, 20_000 + seed), expert


@functools.cache
def hopper_logs():
    """Episodes from six stages of a PPO that learns to hop, and those of its best stage."""
    teacher, envs, stages = new(rlphase.PPO, HOPPER, 100), gym.make_vec(HOPPER, ENVS), []
    for stage in range(6):
        teacher.train(envs, 40_000, progress=False)
        exploring = lambda observation: teacher.act(observation, explore=True)[0]  # noqa: E731
        stages.append(Demonstrations.record(exploring, gym.make(HOPPER), 30, seed=20_000 + stage))
    return sum(stages), max(stages, key=lambda episodes: episodes.returns.mean())


def offline(env_id, logs, seed, reward_unit=1):
    mixed, expert = logs(seed)
    if reward_unit == 1:
        clone = new(rlphase.IQL, env_id, seed)
        rlphase.clone_behavior(clone, mixed, progress=False)
        yield "cloning", scored(clone, env_id, expert, seed)
    rescaled = Demonstrations.from_arrays(
        [episode.observations for episode in mixed],
        [episode.actions for episode in mixed],
        rewards=[reward_unit * episode.rewards for episode in mixed],
        terminated=[episode.terminated for episode in mixed],
    )
    agent = new(rlphase.IQL, env_id, seed)
    agent.train_offline(mixed if reward_unit == 1 else rescaled, 10_000, progress=False)
    yield "IQL", scored(agent, env_id, expert, seed)


LOGS = {
    CARTPOLE: functools.partial(mostly_random, CARTPOLE, 2, 400),
    PENDULUM: functools.partial(mostly_random, PENDULUM, 10, 90),
    HOPPER: lambda seed: hopper_logs(),
}
EXPERIMENTS = {
    "clone/CartPole": functools.partial(cloning, CARTPOLE),
    "clone/Pendulum": functools.partial(cloning, PENDULUM),
    "gail/Pendulum": gail_on_pendulum,
    "gail/clips": gail_on_clips,
    "gail/one-sided": gail_on_one_side,
    "control/one-sided": functools.partial(absorbing_term_alone, gail_on_one_side),
    "gail/Acrobot": gail_on_acrobot,
    "control/Acrobot": functools.partial(absorbing_term_alone, gail_on_acrobot),
    "airl/Pendulum": functools.partial(airl, PENDULUM, 200_000),
    "airl/one-sided": functools.partial(airl, CARTPOLE, 150_000),
} | {
    f"{group}/{env_id[:-3]}": functools.partial(offline, env_id, logs, reward_unit=unit)
    for group, unit in {"offline": 1, "x1000": 1000, "x0.001": 0.001}.items()
    for env_id, logs in LOGS.items()
}


def print_table(out):
    print(
        "| experiment | method | median, scaled | return of each seed | mean position of the cart |\n"
        + "|---" * 5
        + "|"
    )
    for name in EXPERIMENTS:
        runs = [json.loads(path.read_text()) for path in sorted((out / name).glob("*.json"))]
        for method in runs[0] if runs else ():
            results = [run[method] for run in runs]
            scaled = statistics.median(result["scaled"] for result in results)
            returns = " ".join(f"{result['return']:.0f}" for result in results)
            positions = " ".join(f"{result['position']:.2f}" for result in results if "one-sided" in name)
            print(f"| `{name}` | {method} | {scaled:.2f} | {returns} | {positions} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help=f"shell patterns over: {' '.join(EXPERIMENTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/imitating"))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    args = parser.parse_args()
    names = [name for pattern in args.patterns for name in fnmatch.filter(EXPERIMENTS, pattern)]
    if args.patterns and not names:
        parser.error("no experiment matches; --help lists them")
    for name in names:
        (args.out / name).mkdir(parents=True, exist_ok=True)
        for seed in args.seeds:
            if not (path := args.out / name / f"{seed}.json").exists():
                began = time.monotonic()
                path.write_text(json.dumps(dict(EXPERIMENTS[name](seed))))
                print(f"{name} seed {seed} in {time.monotonic() - began:.0f} s: {path.read_text()}", file=sys.stderr)
    print_table(args.out)


if __name__ == "__main__":
    main()
