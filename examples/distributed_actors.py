"""One learner, fed by several actors on Ray. It needs: pip install ".[ray]" """

import common
import gymnasium as gym

import rlphase

ENV, STEPS, ACTORS, ENVS = "CartPole-v1", 100_000, 4, 2
AGENTS = {"ppo": rlphase.PPO, "dqn": rlphase.DQN}


def make_agent(env, seed, name="ppo"):
    return AGENTS[name](env.observation_space, env.action_space, seed=seed)


def make_actors(env_id=ENV, count=ACTORS, envs=ENVS):
    return rlphase.distributed.Actors(lambda: common.several(lambda: gym.make(env_id), envs), count)


if __name__ == "__main__":
    parser = common.parser(__doc__, env=ENV, steps=STEPS, envs=ENVS)
    parser.add_argument("--actors", type=int, default=ACTORS, help="processes, each with --envs envs")
    parser.add_argument("--agent", choices=AGENTS, default="ppo", help="with dqn, a seed does not fix the run")
    args = parser.parse_args()
    env = gym.make(args.env, **({"render_mode": "rgb_array"} if args.video else {}))
    agent = make_agent(env, args.seed, args.agent)
    actors = make_actors(args.env, args.actors, args.envs)
    agent.train(actors, args.steps, log_every=5000, run_dir=args.run_dir, resume=bool(args.run_dir))
    common.finish(args, agent, env)
