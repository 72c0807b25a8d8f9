"""Loads the best agent of a run, and evaluates, shows or records it."""

import argparse
import json
from pathlib import Path

import common
import gymnasium as gym

import rlphase


def checkpoint_in(run_dir):
    """The best checkpoint, or the latest for a run that never evaluated."""
    return next((path for path in (run_dir / "best.ckpt", run_dir / "latest.ckpt") if path.exists()), None)


def env_of(run_dir):
    config = run_dir / "config.json"
    return json.loads(config.read_text(encoding="utf-8")).get("env") if config.exists() else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=lambda text: Path(text).expanduser(), help="the folder of a training run")
    parser.add_argument("--env", help="a Gymnasium env id; by default the one in the run's config.json")
    parser.add_argument("--episodes", type=int, default=10, help="how many to play (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="one seed gives the same episodes (default: 0)")
    display = parser.add_mutually_exclusive_group()
    display.add_argument("--show", action="store_true", help="play in a window; most envs need pygame for it")
    display.add_argument(
        "--video", metavar="FOLDER", help='record the first episode; needs "gymnasium[other]" and pygame'
    )
    args = parser.parse_args()

    checkpoint = checkpoint_in(args.run_dir)
    if checkpoint is None:
        parser.error(f"{args.run_dir} holds no best.ckpt or latest.ckpt. Give the run_dir of a training run.")
    env_id = args.env or env_of(args.run_dir)
    if env_id is None:
        parser.error(f"{args.run_dir} does not say which env it trained on. Name it, as in --env CartPole-v1.")

    agent = rlphase.load(checkpoint)
    print(f"Loaded {checkpoint}, after {agent.steps:,} steps")
    render_mode = "human" if args.show else "rgb_array" if args.video else None
    env = gym.make(env_id, **({"render_mode": render_mode} if render_mode else {}))
    common.finish(args, agent, env, args.episodes)
