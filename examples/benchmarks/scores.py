"""Trains each experiment on its seeds, and scores the final policies on fresh episodes.

    python examples/benchmarks/scores.py 'dqn/*' 'ppo/CartPole'

Results collect in --out, so a second call, or a second process, runs only what is missing. The table covers
all that is there. The GAIL experiments on files read them from the folder in RLPHASE_IMITATION_DATA.
"""

import argparse
import contextlib
import fnmatch
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import common
from experiments import EXPERIMENTS

import rlphase


def run(experiment, seed):
    env, began = experiment.make_env(experiment.env), time.monotonic()
    agent = experiment.make_agent(env, seed)
    with contextlib.closing(common.several(experiment.make_training_env, experiment.envs)) as training_env:
        history = agent.train(training_env, experiment.steps, log_every=experiment.steps // 50, progress=False)
    score = rlphase.evaluate(agent, env, experiment.episodes, seed=10_000 + seed).mean_return
    return {"score": score, "seconds": time.monotonic() - began, "history": history, **experiment.baselines(seed)}


def results(folder):
    paths = sorted(folder.glob("*.json"), key=lambda path: int(path.stem))
    return {int(path.stem): json.loads(path.read_text()) for path in paths if path.stat().st_size}


def print_table(out):
    print("| experiment | steps | envs | median | each seed, from 0 | published |\n|---|---|---|---|---|---|")
    for name, experiment in EXPERIMENTS.items():
        if found := list(results(out / name).values()):
            median = f"{statistics.median(result['score'] for result in found):.0f}"
            if "expert" in found[0]:
                shares = [(r["score"] - r["random"]) / (r["expert"] - r["random"]) for r in found]
                median += f" ({statistics.median(shares):.2f})"
            each = " ".join(f"{result['score']:.0f}" for result in found)
            print(
                f"| `{name}` | {experiment.steps:,} | {experiment.envs} | {median} | {each} | {experiment.published} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help=f"shell patterns over: {' '.join(EXPERIMENTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/scores"))
    parser.add_argument("--plot", metavar="PNG", help="draw the learning curves of the experiments named")
    args = parser.parse_args()
    names = [name for pattern in args.patterns for name in fnmatch.filter(EXPERIMENTS, pattern)]
    if args.patterns and not names:
        parser.error("no experiment matches; --help lists them")
    for name in names:
        (args.out / name).mkdir(parents=True, exist_ok=True)
        for seed in range(EXPERIMENTS[name].seeds):
            path = args.out / name / f"{seed}.json"
            try:
                path.touch(exist_ok=False)  # An empty file claims the seed.
            except FileExistsError:
                continue
            try:
                result = run(EXPERIMENTS[name], seed)
            except BaseException:
                path.unlink()
                raise
            path.write_text(json.dumps(result))
            print(f"{name} seed {seed}: {result['score']:.1f} in {result['seconds']:.0f} s", file=sys.stderr)
    print_table(args.out)
    if args.plot:
        curves = {name: [result["history"] for result in results(args.out / name).values()] for name in names}
        rlphase.plot_learning_curves(curves).savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
