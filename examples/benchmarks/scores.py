"""Trains each experiment on its seeds, and scores the final policies on fresh episodes.

    python examples/benchmarks/scores.py 'dqn/*' 'ppo/CartPole'

Runs collect in --out, so a second call, or a second process, runs only what is missing. The table covers
all that is there. The GAIL experiments on files read them from the folder in RLPHASE_IMITATION_DATA.
All of them need: pip install ".[plot,ray]" box2d "gymnasium[mujoco]"
"""

import argparse
import fnmatch
import json
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import common  # noqa: F401
from experiments import EXPERIMENTS, PUBLISHED, Imitation

import rlphase


def run(experiment, seed, folder):
    began = time.monotonic()
    agent, env = experiment.train(seed, folder / f"seed-{seed}"), experiment.make_env(experiment.env)
    score = rlphase.evaluate(agent, env, experiment.episodes, seed=10_000 + seed).mean_return
    return {"score": score, "seconds": time.monotonic() - began, **experiment.baselines(seed)}


def results(folder):
    paths = sorted(folder.glob("*.json"), key=lambda path: int(path.stem))
    return {int(path.stem): json.loads(path.read_text()) for path in paths if path.stat().st_size}


def table_row(name, found):
    experiment, scores = EXPERIMENTS[name], [result["score"] for result in found]
    median = f"{statistics.median(scores):.0f}"
    if "expert" in found[0]:
        shares = [(r["score"] - r["random"]) / (r["expert"] - r["random"]) for r in found]
        median += f" ({statistics.median(shares):.2f})"
    each = " ".join(f"{score:.0f}" for score in scores)
    published = "{} ({:,})".format(*PUBLISHED[name]) if name in PUBLISHED else ""
    cells = [f"`{name}`", f"{experiment.steps:,}", str(experiment.envs), median, f"{min(scores):.0f}", each, published]
    return f"| {' | '.join(cells)} |"


def print_table(out):
    print("| experiment | steps | envs | median | worst | each seed, from 0 | published (at steps) |")
    print("|---" * 7 + "|")
    for name in EXPERIMENTS:
        if found := list(results(out / name).values()):
            print(table_row(name, found))


def plot(names, out, path):
    """A panel for each env."""
    from matplotlib.figure import Figure

    panels = {}
    for name in names:
        imitation = isinstance(EXPERIMENTS[name], Imitation)
        panel = panels.setdefault((EXPERIMENTS[name].env, "eval/return" if imitation else "train/return"), {})
        panel[name] = out / name
    rows, columns = -(-len(panels) // 3), min(len(panels), 3)
    figure = Figure(figsize=(max(6.4, 4.2 * columns), 3.4 * rows), layout="constrained")
    for index, ((env, metric), curves) in enumerate(panels.items(), 1):
        rlphase.plot_learning_curves(curves, metric=metric, ax=figure.add_subplot(rows, columns, index, title=env))
    figure.savefig(path, dpi=100)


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
                result = run(EXPERIMENTS[name], seed, path.parent)
            except BaseException:
                path.unlink()
                raise
            path.write_text(json.dumps(result))
            print(f"{name} seed {seed}: {result['score']:.1f} in {result['seconds']:.0f} s", file=sys.stderr)
    print_table(args.out)
    if args.plot:
        plot(names, args.out, args.plot)


if __name__ == "__main__":
    main()
