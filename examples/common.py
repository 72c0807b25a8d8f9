"""The command line that the examples share. Import it before TensorFlow, whose start-up log it quiets."""

import argparse
import contextlib
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gymnasium as gym

import rlphase


def parser(description, *, env, steps, envs=1):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--env", default=env, help="a Gymnasium env id")
    parser.add_argument("--steps", type=int, default=steps, help="env steps in all")
    parser.add_argument("--seed", type=int, default=0, help="one seed gives one run")
    parser.add_argument("--envs", type=int, default=envs, help="copies of the env to step together")
    parser.add_argument("--run-dir", help="keep logs and checkpoints here, and resume when run again")
    parser.add_argument(
        "--video", metavar="FOLDER", help='record the first evaluation episode; needs "gymnasium[other]" and pygame'
    )
    return parser


def several(make_env, count):
    return make_env() if count == 1 else gym.vector.SyncVectorEnv([make_env] * count)


def run(args, make_agent, make_env=gym.make, episodes=20):
    """Trains `make_agent(env, seed)`, and prints its score on fresh episodes."""
    env = make_env(args.env, **({"render_mode": "rgb_array"} if args.video else {}))
    agent = make_agent(env, args.seed)
    agent.summary()
    with contextlib.closing(several(lambda: make_env(args.env), args.envs)) as training_env:
        agent.train(training_env, args.steps, log_every=5000, run_dir=args.run_dir, resume=bool(args.run_dir))
    finish(args, agent, env, episodes)


def finish(args, agent, env, episodes=20):
    if args.video:
        env = gym.wrappers.RecordVideo(env, args.video, episode_trigger=lambda episode: episode == 0)
    with env:
        result = rlphase.evaluate(agent, env, episodes=episodes, seed=10_000 + args.seed)
    print(f"Evaluation: {result}")
