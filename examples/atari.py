"""DQN with its default settings on an Atari game. It needs: pip install ".[atari]" """

import ale_py
import common
import gymnasium as gym

import rlphase

gym.register_envs(ale_py)


def make_env(env_id, screen_size=42, sticky=0.0, **options):
    """Grey frames, each four ticks of the game, after up to 30 idle ticks at the start."""
    env = gym.make(env_id, frameskip=1, repeat_action_probability=sticky, **options)
    return gym.wrappers.AtariPreprocessing(env, screen_size=screen_size)


def make_agent(env, seed):
    return rlphase.DQN(env.observation_space, env.action_space, config=rlphase.DQNConfig(frame_stack=4), seed=seed)


if __name__ == "__main__":
    parser = common.parser(__doc__, env="ALE/Pong-v5", steps=300_000, envs=8)
    parser.add_argument("--screen-size", type=int, default=42, help="the side of a frame; the papers use 84")
    parser.add_argument("--sticky", type=float, default=0.0, help="the chance that a tick repeats the last action")
    args = parser.parse_args()
    common.run(
        args,
        make_agent,
        lambda env_id, **options: make_env(env_id, args.screen_size, args.sticky, **options),
        episodes=10,
    )
