"""One library's side of speed.py. It reads requests from standard input, and answers each with a line of JSON."""

import importlib
import json
import os
import resource
import sys
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

from workloads import PLAIN_DQN, WORKLOADS

WARMUP = 128


def ours(rlphase, work):
    single = work.make_env()
    env = single if work.envs == 1 else work.make_vector_env()
    arguments = {"torso": (lambda: rlphase.networks.MLP(work.layers)) if work.layers else None, "seed": 0}
    settings = {"batch_size": work.batch_size, "train_every": work.train_every}
    replay = {"updates_per_train": work.updates, "warmup_steps": WARMUP, "replay_capacity": work.capacity}
    if work.hindsight:
        replay["hindsight"] = True
    if work.algorithm == "ppo":
        kind, config = rlphase.PPO, rlphase.PPOConfig(**settings, epochs=work.updates)
    elif work.algorithm == "sac":
        kind, config = rlphase.SAC, rlphase.SACConfig(**settings, **replay)
    else:
        kind, config = rlphase.DQN, rlphase.DQNConfig(**settings, **replay, **PLAIN_DQN)
        arguments["optimizer"] = rlphase.optimizers.Adam(1e-4, clip_norm=10.0)
    agent = kind(single.observation_space, single.action_space, config=config, **arguments)
    return lambda steps: agent.train(env, steps, progress=False)


def as_vec_env(env):
    """Gymnasium's vector env for the peers, at the least cost: the steps that it spends on resets count for them."""
    from stable_baselines3.common.vec_env import VecEnv

    class Adapter(VecEnv):
        def reset(self):
            return env.reset(seed=0)[0]

        def step_async(self, actions):
            self.actions = actions

        def step_wait(self):
            observations, rewards, terminated, truncated, _ = env.step(self.actions)
            return observations, rewards, terminated | truncated, infos

        def get_attr(self, name, indices=None):
            return [None] * env.num_envs

        def env_is_wrapped(self, kind, indices=None):
            return [False] * env.num_envs

        close = set_attr = env_method = lambda *_: None

    infos = [{} for _ in range(env.num_envs)]
    return Adapter(env.num_envs, env.single_observation_space, env.single_action_space)


def theirs(library, work):
    from stable_baselines3.common.vec_env import DummyVecEnv

    arguments = {"batch_size": work.batch_size, "seed": 0, "policy_kwargs": {"net_arch": list(work.layers)}}
    if work.algorithm == "ppo":
        arguments |= {"n_steps": work.train_every // work.envs, "n_epochs": work.updates}
    else:
        arguments |= {"train_freq": work.train_every // work.envs, "gradient_steps": work.updates}
        arguments |= {"learning_starts": WARMUP, "buffer_size": work.capacity}
    if work.algorithm == "dqn":
        arguments |= {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05}
    if not work.layers:
        # Like ours by default, the actor and the critic each have a torso.
        arguments["policy_kwargs"] = {"share_features_extractor": False} if work.algorithm == "ppo" else {}
    env = as_vec_env(work.make_vector_env()) if work.vectorized else DummyVecEnv([work.make_env] * work.envs)
    policy = "MlpPolicy" if work.layers else "CnnPolicy"
    if work.hindsight:
        policy = "MultiInputPolicy"
        arguments["replay_buffer_class"] = library.HerReplayBuffer
    model = getattr(library, work.algorithm.upper())(policy, env, **arguments)
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def serve(name):
    for request in map(str.strip, sys.stdin):
        began = time.perf_counter()
        if request == "import":
            library = importlib.import_module("stable_baselines3" if name.startswith("sb3") else name)
            if name == "sb3-1-thread":
                importlib.import_module("torch").set_num_threads(1)
        elif request in WORKLOADS:
            work = WORKLOADS[request]
            train = library.loop(work) if name == "bare" else (ours if name == "rlphase" else theirs)(library, work)
            train(((WARMUP + 8) // work.train_every + 2) * work.train_every)  # Far enough to compile everything.
        else:
            train(work.steps)
        answer = {
            "seconds": time.perf_counter() - began,
            "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
