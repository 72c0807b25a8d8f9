"""Gymnasium's usual Atari pipeline, `(4, 84, 84)`, passed to DQN with no settings at all.

It stops once two games score the goal, and then scores that policy on ten fresh ones. Run it again to resume.
"""

import argparse

import ale_py
import gymnasium as gym

import rlphase

gym.register_envs(ale_py)


def make_env():
    env = gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("--goal", type=float, default=17.0)
    args = parser.parse_args()

    def stop_at_goal(agent, metrics):
        if metrics.get("eval/return", -21) >= args.goal:
            raise rlphase.StopTraining

    env = make_env()
    agent = rlphase.DQN(env.observation_space, env.action_space, seed=0)
    options = {"eval_env": make_env(), "eval_episodes": 2, "log_every": 5000, "callbacks": [stop_at_goal]}
    agent.train(env, 500_000, run_dir=args.run_dir, resume=True, **options)
    print(f"After {agent.steps:,} steps: {rlphase.evaluate(agent, make_env(), 10, seed=10_000)}")
