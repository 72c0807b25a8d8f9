"""Actors, with a stand-in for Ray. test_on_ray.py has the real one."""

import dataclasses
import itertools
import sys
import threading

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase import EVAL
from rlphase.acting._collector import Collector
from rlphase.distributed import Actors, _remote_collector
from rlphase.distributed._replicas import ExploringPolicy, explorations
from rlphase.distributed._runner import pack, unpack
from tests.distributed.kit import Crash, Tagged, check_replay, plain
from tests.kit import AGENTS, VECTOR, StepCounter, Wander, agent_values, env_for, identical, layers, small

NO_UPDATES = {"warmup_steps": 10_000, "replay_capacity": 2000, "n_step": 3, "cut_returns": False}
TIMINGS = ("steps_per_second", "learner/waiting", "actors/waiting")
pytestmark = pytest.mark.filterwarnings("ignore:Training ended without a single update")


def train(agent, actors, steps, **options):
    return agent.train(actors, steps, progress=False, **options)


def vector(count, mode="NextStep"):
    return lambda: gym.vector.SyncVectorEnv([Tagged] * count, autoreset_mode=mode)


def crashing_once(step):
    """The first env to come so far ends its process in the middle of an episode."""

    def crash(env):
        if env.steps >= step and env.time == 3 and not hasattr(Crash, "happened"):
            Crash.happened = True
            raise Crash

    if hasattr(Crash, "happened"):
        del Crash.happened
    return lambda: Tagged(crash)


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_learns_from_actors_as_often_as_from_an_env(ray, name):
    agent = small(name, torso=plain)
    before = agent_values(agent)
    history = train(agent, Actors(lambda: env_for(name), 2, steps_per_message=5), 16, log_every=8)
    assert [row["steps"] for row in history] == [8, 16]
    assert agent.updates == (1 if name == "A2C" else 2) and not identical(before, agent_values(agent))
    assert all(0 <= row[key] <= 1 for row in history for key in ("learner/waiting", "actors/waiting"))


def test_actors_act_by_the_policy_once_demonstrations_cover_the_warm_up(ray):
    settings = {"warmup_steps": 20, "train_every": 100, "exploration_noise": 0.0}
    agent = small("TD3", torso=list, settings=settings)
    agent.networks["actor"].set_weights([np.zeros((3, 1)), np.zeros(1)])
    agent.fill_replay(rlphase.Demonstrations.record(lambda _: np.float32([-0.5]), env_for("TD3"), 4, seed=0))
    train(agent, Actors(lambda: env_for("TD3"), 2, steps_per_message=5), 10)
    assert not agent.buffer.contents()["columns"]["action"].any()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_episodes_and_returns_stay_whole_across_messages(ray, mode):
    agent = small("DQN", torso=list, settings=NO_UPDATES)
    train(agent, Actors(vector(2, mode), 2, steps_per_message=5), 150)
    assert len(check_replay(agent)) <= 4


def test_the_history_tells_of_the_recorded_steps_alone(ray):
    agent = small("DQN", torso=list, settings=NO_UPDATES)
    history = train(agent, Actors(Tagged, 1, steps_per_message=25), 50, log_every=1, log_info=["time"])
    ring = agent.buffer._ring
    _, length, time = ring.observations[0][ring.next[ring.acted]].T
    for steps, row in enumerate(history, 1):
        ended = length[:steps][time[:steps] == length[:steps]]
        expected = [ended.mean(), np.mean(ended * (ended + 1) / 2)] if len(ended) else [np.nan] * 2
        np.testing.assert_allclose([row["train/length"], row["train/return"]], expected, rtol=1e-6)
    assert all("learner/waiting" in row for row in history)
    assert np.mean([row["info/time"] for row in history]) == pytest.approx(time.mean())


def test_actors_send_the_state_of_the_critics_too(ray):
    agent = small("SAC", torso=StepCounter, settings={"sequence_length": 2, "burn_in": 1})
    train(agent, Actors(lambda: env_for("SAC"), 1, steps_per_message=3), 12)
    columns = agent.buffer.contents()["columns"]
    assert agent.updates == 1 and columns["state_0"].max() >= 4
    assert columns["state_0"].tolist() == columns["state_1"].tolist() == columns["state_2"].tolist()


def test_recurrent_state_goes_on_across_messages(ray):
    agent = small("DQN", torso=StepCounter, settings=NO_UPDATES)
    train(agent, Actors(Tagged, 2, steps_per_message=3), 60)
    ring = agent.buffer._ring
    assert ring.states[0][ring.acted, 0].tolist() == ring.observations[0][ring.acted, 2].tolist()


@pytest.mark.parametrize("frame_stack", [1, 4])
def test_a_message_holds_each_observation_once_and_loses_nothing(frame_stack):
    space = spaces.Dict({"vector": VECTOR, "choice": spaces.Discrete(3)})
    env = gym.vector.SyncVectorEnv([lambda: Wander(space, spaces.Discrete(3), masks="info")] * 3)
    agent = small(
        "DQN",
        env.envs[0],
        torso=lambda: [rlphase.networks.MLP(()), StepCounter()],
        settings={"frame_stack": frame_stack},
    )
    collector = Collector(env, agent.actor, np.random.default_rng(0))
    for _ in range(2):
        sent = collector.collect(30)
        packed = pack(sent, frame_stack)
        np.testing.assert_equal(tuple(unpack(packed)), tuple(sent))
        assert len(packed.frames[0]) <= sent.size + frame_stack * (3 + sent.first.sum())


def test_actors_stay_two_messages_ahead_and_their_weights_young(ray):
    def check_lead(agent, metrics):
        assert agent.steps < sum(runner._env.steps for runner in ray.held) <= agent.steps + (2 * 3 + 1) * 4

    agent = small("DQN", torso=list, mode="graph")
    history = train(agent, Actors(Tagged, 3, steps_per_message=4), 200, log_every=20, callbacks=[check_lead])
    assert [row["updates"] for row in history] == [(row["steps"] - 8) // 4 for row in history]
    assert all(3 <= row["actors/weights_age"] <= 12 for row in history[2:])
    history = train(agent, Actors(Tagged, 1, steps_per_message=4, weights_every=1000), 100, log_every=4)
    assert [row["actors/weights_age"] for row in history] == list(range(25))


def test_the_steps_of_a_slow_env_do_not_wait_for_a_full_message(ray, monkeypatch):
    monkeypatch.setattr(_remote_collector, "_MOST_SECONDS_PER_MESSAGE", -1.0)
    train(small("DQN", torso=list, settings=NO_UPDATES), Actors(Tagged, 1, steps_per_message=1000), 5)
    assert ray.held[0]._env.steps == 5 + 2


def test_actors_act_with_the_learners_statistics_and_in_numpy(ray):
    def make_env():
        return gym.wrappers.TransformObservation(Wander(), lambda x: 2 * x + 10, VECTOR)

    def torso():
        return [layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5), layers.Dense(4)]

    agent = small("DQN", torso=torso, mode="graph", settings={"normalize_observations": True, "epsilon": 0.0})
    untrained = agent.actor.get_weights()
    train(agent, make_env(), 40)
    agent.buffer._config = dataclasses.replace(agent.buffer._config, warmup_steps=1000)
    train(agent, Actors(make_env, 1), 100)
    actor = ray.held[0]._collector._actor
    ring = agent.buffer._ring
    assert not any(map(np.array_equal, untrained, actor.get_weights()))
    assert identical(actor.get_weights(), agent.actor.get_weights())
    rows = np.flatnonzero(ring.acted)[40:]
    greedy = agent.predict(ring.observations[0][rows], phase=EVAL)[0]["actions"]
    assert ring.actions[rows].tolist() == greedy.tolist() and set(greedy) == {0, 1}
    assert actor.why_tensorflow(explore=True) is None


def test_each_rollout_is_played_by_the_policy_that_learns_from_it(ray):
    agent = small("PPO", torso=lambda: [layers.BatchNormalization()], settings={"normalize_observations": True})
    sample = agent.buffer.sample
    rollouts = []

    def checked_sample(*arguments):
        rollouts.append(np.bincount(agent.buffer._all_waiting().env_ids).tolist())
        for runner in ray.held:
            assert identical(runner._collector._actor.get_weights(), agent.actor.get_weights())
        return sample(*arguments)

    agent.buffer.sample = checked_sample
    history = train(agent, Actors(Wander, 3), 48, log_every=8)
    assert rollouts == [[6, 5, 5], [5, 6, 5], [5, 5, 6]]
    assert {row["actors/weights_age"] for row in history} == {0}


@pytest.mark.filterwarnings("ignore:train_every is 16 for 6 envs")
def test_one_seed_gives_one_run_on_policy_whatever_the_timing(ray):
    def run(seed):
        agent = small("A2C", torso=list, seed=seed)
        history = train(agent, Actors(vector(3), 2), 48, log_every=24)
        return agent_values(agent), [{key: row[key] for key in row if key not in TIMINGS} for row in history]

    first, again, other = run(0), run(0), run(1)
    np.testing.assert_equal(first, again)
    assert not identical(first[0], other[0])


def test_each_actor_explores_at_its_own_rate(ray):
    agent = small("DQN", torso=list, mode="graph", settings=NO_UPDATES)
    add = agent.buffer.add
    batches = []
    agent.buffer.add = lambda transitions: (batches.append(transitions), add(transitions))
    train(agent, Actors(Wander, 2, exploration=[0.0, 1.0], steps_per_message=10), 400)
    steps = batches[0].join(batches)
    assert steps.random.tolist() == (steps.env_ids == 1).tolist()
    is_greedy = steps.actions == agent.predict(steps.observations[0], phase=EVAL)[0]["actions"]
    assert is_greedy[steps.env_ids == 0].all() and is_greedy[steps.env_ids == 1].mean() == pytest.approx(0.5, abs=0.15)


def test_default_rates_lie_around_the_agents_own():
    def policies(name, rates=None, **settings):
        policy = small(name, torso=list, settings=settings).policy
        return [ExploringPolicy(policy, each) for each in explorations(3, rates, on_policy=False)]

    def deviation(policy):
        return policy.noise(np.random.default_rng(0), 10_000, 100).std()

    spread = policies("DQN", epsilon=rlphase.schedules.Linear(1.0, 0.04, 100))
    assert [policy.random_share(100) for policy in spread] == pytest.approx([0.2, 0.04, 0.0016])
    assert [policy.random_share(0) for policy in spread] == [1, 1, 1]
    assert [*map(deviation, policies("TD3", exploration_noise=0.1))] == pytest.approx([0.2, 0.1, 0.05], rel=0.03)
    assert [*map(deviation, policies("TD3", [0.3, 0.2, 0.0]))] == pytest.approx([0.3, 0.2, 0.0], rel=0.03)
    chosen = policies("SAC", [0.3, 0.2, 0.0])
    assert [[policy.random_share(steps) for policy in chosen] for steps in (0, 100)] == [[1, 1, 1], [0.3, 0.2, 0.0]]


def test_schedules_are_read_where_the_learner_will_record_the_steps(ray):
    train(small("DQN", torso=list, settings=NO_UPDATES), Actors(Tagged, 2, steps_per_message=10), 100)
    played = sum(runner._env.steps for runner in ray.held)
    assert max(runner._collector.steps for runner in ray.held) == played


def test_a_dead_actor_leaves_no_false_transition(ray):
    agent = small("DQN", torso=list, settings=NO_UPDATES)
    with pytest.warns(UserWarning, match=r"Actor \d died, and is replaced"):
        train(agent, Actors(crashing_once(30), 2, steps_per_message=2), 200)
    (dead,) = [runner._env for runner in ray.held if not runner._env.is_closed]
    assert len(ray.held) == 3 and dead.tag in check_replay(agent)
    assert ray.held[2]._env.steps > 10


def test_a_rollout_is_completed_by_the_replacement(ray):
    agent = small("A2C", torso=list)
    with pytest.warns(UserWarning, match="replaced"):
        history = train(agent, Actors(crashing_once(10), 2), 64, log_every=16)
    assert [(row["updates"], row["actors/weights_age"]) for row in history] == [(1, 0), (2, 0), (3, 0), (4, 0)]


def test_actors_that_keep_dying_end_the_run(ray):
    def make_env():
        raise Crash

    with pytest.warns(UserWarning, match="replaced"), pytest.raises(RuntimeError, match="died 3 times in a row"):
        train(small("DQN", torso=list), Actors(make_env, 1), 10)


def test_run_folders_evaluation_and_resume(ray, tmp_path):
    options = {"run_dir": tmp_path, "resume": True, "eval_env": Tagged(), "eval_episodes": 1, "log_every": 20}
    train(small("DQN", torso=list, settings=NO_UPDATES), Actors(Tagged, 2, steps_per_message=7), 40, **options)
    agent = rlphase.load(tmp_path)
    with pytest.warns(UserWarning, match="episodes start afresh"):
        history = train(agent, Actors(Tagged, 1), 80, **options)
    assert [row["steps"] for row in history] == [20, 40, 60, 80] and "eval/return" in history[-1]
    assert "actors/weights_age" in (tmp_path / "metrics.csv").read_text() and (tmp_path / "best.ckpt").exists()
    assert len(check_replay(agent)) <= 3


def test_in_a_block_actors_outlive_a_call_and_serve_one_agent_at_a_time(ray):
    agent, other = (small("DQN", torso=list, settings=NO_UPDATES, seed=seed) for seed in (0, 1))
    with Actors(Tagged, 1, steps_per_message=7) as actors:
        for _ in range(5):
            train(agent, actors, 9)
        assert len(check_replay(agent)) <= 1
        train(other, actors, 9)
        train(agent, actors, 30)
        with pytest.raises(RuntimeError, match="in use by another call"):
            train(other, actors, 1, callbacks=[lambda *_: train(agent, actors, 1)])
        assert len(check_replay(agent)) <= 2 and len(check_replay(other)) <= 2
        assert not ray.held[0]._env.is_closed
    assert [(process.is_alive, process.host._held._env.is_closed) for process in ray.processes] == [(False, True)]


def test_training_goes_on_after_an_error_in_an_env(ray):
    def fail(env):
        if env.steps == 20:
            env.steps += 1
            raise KeyError("no such level")

    agent = small("DQN", torso=list, settings=NO_UPDATES)
    with Actors(lambda: Tagged(fail), 1, steps_per_message=6) as actors:
        with pytest.raises(KeyError, match="no such level"):
            train(agent, actors, 100, log_every=1)
        assert agent.steps == 18
        train(agent, actors, 30)
    assert len(check_replay(agent)) <= 2


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: ("DQN", {"optimizer": keras.optimizers.SGD(0.1)}),
        lambda: ("DQN", {"optimizer": rlphase.optimizers.Adam(0.1), "seed": None}),
        lambda: ("PPO", {"actor_optimizer": rlphase.optimizers.Adam(0.1)}),
    ],
)
def test_optimizers_stay_with_the_learner(ray, arguments):
    name, keywords = arguments()
    train(agent := small(name, torso=list, **keywords), Actors(Wander, 1), 16)
    assert agent.updates == 2


def test_an_actor_holds_no_replay(ray):
    agent = small("DQN", torso=list, settings={"replay_capacity": 100_000})
    train(agent, Actors(Wander, 1), 1)
    assert ray.held[0]._collector._actor.policy._named.__self__.buffer._ring.capacity < 10


def test_a_policy_that_cannot_be_built_again_is_refused(ray):
    agent = small("DQN", torso=list)
    agent.policy = rlphase.parts.EpsilonGreedy(agent.networks["online"], 0.5)
    with pytest.raises(ValueError, match="Set the policy in the constructor"):
        train(agent, Actors(Wander, 1), 10)


def test_what_does_not_fit_is_refused(ray):
    agent = small("DQN", torso=list)
    lock = threading.Lock()
    with pytest.raises(TypeError, match="make_env cannot be sent.*lock"):
        train(agent, Actors(lambda: lock and Wander(), 1), 10)
    with pytest.raises(TypeError, match="An argument of this DQN.*cannot be sent"):
        train(small("DQN", torso=lambda: lock and []), Actors(Wander, 1), 10)
    with pytest.raises(ValueError, match="on-policy.*Leave out exploration="):
        train(small("A2C", torso=list), Actors(Wander, 1, exploration=[0.1]), 10)
    assert not ray.processes
    with pytest.raises(TypeError, match="The result of make_env must be a Gymnasium Env"):
        train(agent, Actors(lambda: "CartPole-v1", 1), 10)
    with pytest.raises(ValueError, match="The observation space of env is"):
        train(agent, Actors(lambda: gym.make("CartPole-v1"), 1), 10)
    Tagged.sizes = itertools.count(1)
    with pytest.raises(ValueError, match=r"1 env\(s\) in one actor and 2 in another"):
        train(agent, Actors(lambda: vector(next(Tagged.sizes))(), 2), 10)
    assert not any(process.is_alive for process in ray.processes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_env": Wander()}, "make_env must be a function"),
        ({"count": 0}, "count must be at least 1"),
        ({"exploration": 0.1}, "a rate for each actor"),
        ({"exploration": [0.1]}, r"1 rate\(s\), but there are 2 actors"),
        ({"exploration": [0.1, 2]}, r"exploration\[1\] must be"),
        ({"steps_per_message": 0}, "steps_per_message must be"),
        ({"weights_every": 0.5}, "weights_every must be"),
        ({"cpus_per_actor": 1.5}, "a whole number or below 1"),
        ({"ray_options": ["num_gpus"]}, "ray_options must be a dict"),
        ({"ray_options": {"max_restarts": 3}}, r"ray_options takes num_cpus.*got \['max_restarts'\]"),
        ({"ray_options": {"num_cpus": 0}}, "num_cpus must be"),
        ({"ray_options": {"num_cpus": 2}, "cpus_per_actor": 1}, "Give only one of them"),
        ({"placement_timeout": -1}, "placement_timeout must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Actors(**{"make_env": Wander, "count": 2} | arguments)


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r'pip install ".\[ray\]"'):
        train(small("DQN", torso=list), Actors(Wander, 2), 10)


@pytest.mark.filterwarnings("ignore:train_every is")
@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_actors_play_games_of_several_players(ray, name):
    from tests.games.test_players import Uneven

    agent = small(name, torso=plain, settings={"frame_stack": 2})
    history = train(agent, Actors(lambda: rlphase.Players(Uneven, games=2), 2, steps_per_message=8), 32)
    assert agent.updates > 0 and history[-1]["train/return"] == pytest.approx(4, abs=2)  # Half win 14, half lose 6.
