"""What holds for every agent. A new one joins by being exported."""

import gc
import random
import weakref

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase import EVAL, EXPLORE, TRAIN, Phases
from tests.kit import (
    AGENTS,
    IMITATORS,
    TORQUE,
    TWO,
    VECTOR,
    Recorder,
    Wander,
    agent_values,
    env_for,
    everything,
    identical,
    layers,
    recorded,
    small,
    tricky,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")
every_agent = pytest.mark.parametrize("name", AGENTS)


def updates_in_16_steps(name):
    return 1 if name == "A2C" else 2


def dense():
    return layers.Dense(4)


def case(name, *arguments):
    """Keras 2 also runs the cases of a few agents, which between them have every kind of network and optimizer."""
    return pytest.param(name, *arguments, marks=[pytest.mark.keras2] * (name in ("DQN", "TRPO", "XQC", "GAIL")))


def weights_after_training(name, mode):
    """It checks on the way that only updates change the networks, and that the agent is collected once dropped."""

    def torso():
        return [layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(8, activation="tanh")]

    env = env_for(name)
    learner = {"learner": small("PPO", torso=dense)} if name in IMITATORS else {}  # PPO has a case of its own.
    agent = small(name, env, mode=mode, torso=torso, **learner)
    start = {key: everything(network) for key, network in agent.networks.items()}
    agent.train(env, 8, progress=False)
    rlphase.evaluate(agent, env_for(name), 1, explore=True)
    assert all(identical(everything(network), start[key]) for key, network in agent.networks.items())

    (row,) = agent.train(env, 8, progress=False)
    assert (row["steps"], row["updates"]) == (agent.steps, agent.updates) == (16, updates_in_16_steps(name))
    assert np.isfinite(row["loss"])
    weights = {key: values(network.weights) for key, network in agent.networks.items()}
    assert all(key.startswith("target") or not identical(own, start[key][: len(own)]) for key, own in weights.items())

    references = [weakref.ref(each) for each in (agent, *agent.networks.values())]
    del agent, learner
    gc.collect(), gc.collect()
    assert not any(reference() for reference in references)
    return np.concatenate([value.ravel() for own in weights.values() for value in own])


@pytest.mark.parametrize("name", list(map(case, AGENTS)))
def test_compiled_training_equals_eager_and_only_updates_change_networks(name):
    compiled = weights_after_training(name, "xla")
    if rlphase._keras_compat.KERAS_3:  # Keras 2's dropout draws other masks under XLA.
        np.testing.assert_allclose(compiled, weights_after_training(name, "eager"), atol=2e-3)


@every_agent
@pytest.mark.keras2
def test_one_seed_is_one_run_however_it_is_split_logged_or_saved(name, tmp_path):
    env = env_for(name)
    whole = small(name, env, torso=dense)
    assert not identical(agent_values(whole), agent_values(small(name, seed=1, torso=dense)))
    whole.train(env, 20, progress=False)

    def meddle(agent, metrics):
        random.random(), np.random.random()
        agent.act(env.observation_space.sample(), explore=True)

    env = env_for(name)
    split = small(name, env, torso=dense)
    split.train(
        env,
        13,
        eval_env=env_for(name),
        eval_episodes=1,
        log_every=3,
        callbacks=[meddle],
        run_dir=tmp_path,
        checkpoint_every=5,
        progress=False,
    )
    split.train(env, 7, progress=False)
    assert identical(agent_values(whole), agent_values(split))


@every_agent
def test_a_loop_of_ones_own_on_nested_observations_with_an_image(name):
    space = spaces.Dict(
        image=spaces.Box(0, 255, (8, 8, 1), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (2,), np.float64)]),
    )
    env = Wander(
        space,
        spaces.Box(np.float32([[0, -3]]), np.float32([[1, 5]]))
        if name in ("SAC", "TD3", "XQC")
        else spaces.Discrete(3, start=-1),
    )
    agent = small(name, env, torso=None, settings={"normalize_observations": True})
    observation, _ = env.reset(seed=0)
    for _ in range(16):
        action, _ = agent.act(observation, explore=True)
        after, reward, terminated, truncated, _ = env.step(action)
        agent.observe(observation, action, reward, after, terminated=terminated, truncated=truncated)
        observation = env.reset()[0] if terminated or truncated else after
    assert (agent.steps, agent.updates) == (16, 0)
    reports = [agent.update(), agent.update()]
    assert np.isfinite(reports[0]["loss"]) and reports[1] == {} and agent.updates == updates_in_16_steps(name)
    batch = gym.vector.utils.concatenate(space, [observation] * 3, gym.vector.utils.create_empty_array(space, 3))
    assert {len(output) for output in agent.predict(batch, phase=EVAL)[0].values()} == {3}


DROQ = {"phases": Phases(target=EXPLORE, critic_in_actor_loss=EXPLORE)}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        case("DQN", {}, {"online": [(EVAL, 8), (TRAIN, 8)], "target": [(EVAL, 8)]}),
        case("CategoricalDQN", {"noisy": True}, {"online": [(EXPLORE, 8), (TRAIN, 8)], "target": [(EXPLORE, 8)]}),
        case(
            "DQN",
            {"double": False, "phases": Phases(target=EXPLORE, loss=EVAL)},
            {"online": [(EVAL, 8)], "target": [(EXPLORE, 8)]},
        ),
        case(
            "SAC",
            {},
            {
                "actor": [(EVAL, 8), (TRAIN, 8)],
                "critic_2": [(TRAIN, 8), (EVAL, 8)],
                "target_critic_1": [(EVAL, 8)],
            },
        ),
        case("SAC", DROQ, {"critic_1": [(TRAIN, 8), (EXPLORE, 8)], "target_critic_2": [(EXPLORE, 8)]}),
        case(
            "SAC",
            {"joined_pass": True},
            {"actor": [(EVAL, 8), (TRAIN, 8)], "critic_1": [(TRAIN, 16), (EVAL, 8)]},
        ),
        case(
            "TD3",
            {"policy_delay": 1},
            {
                "actor": [(TRAIN, 8)],
                "critic_1": [(TRAIN, 8), (EVAL, 8)],
                "critic_2": [(TRAIN, 8)],
                "target_actor": [(EVAL, 8)],
            },
        ),
        case("PPO", {"batch_size": 16}, {"critic": [(EVAL, 16), (EVAL, 16), (TRAIN, 16)]}),
        case("TRPO", {"batch_size": 16}, {"critic": [(EVAL, 16), (EVAL, 16), (TRAIN, 16)]}),
        case("GAIL", {}, {"discriminator": [(TRAIN, 8), (EVAL, 16)]}),
        case("AIRL", {}, {"reward": [(TRAIN, 8), (EVAL, 16)], "shaping": [(TRAIN, 16), (EVAL, 32)]}),
    ],
)
def test_each_pass_of_an_update_runs_in_the_phase_of_the_table(name, settings, expected, capsys):
    if name not in ("PPO", "TRPO", *IMITATORS):
        settings = {"warmup_steps": 12, **settings}
    agent = small(name, torso=lambda: [Recorder(), layers.Dense(4)], settings=settings)
    observation = np.ones(3, np.float32)
    for _ in range(16):
        agent.observe(observation, agent.action_space.sample(), 1.0, observation, terminated=False)
    for network in agent.networks.values():
        recorded(network)
    agent.update()
    assert {key: recorded(agent.networks[key]) for key in expected} == expected
    agent.summary()
    table = capsys.readouterr().out
    assert all(repr(phase) in table for passes in expected.values() for phase, _ in passes)
    assert ("target" in table) != ("joined_pass" in settings)


@every_agent
def test_acting_follows_the_table_too(name):
    settings = (
        {"warmup_steps": 0, "phases": Phases(act=EXPLORE)}
        if name in ("SAC", "TD3", "XQC")
        else {"noisy": True}
        if "DQN" in name
        else {}
    )
    greedy = {"epsilon": 0.0} if name == "PQN" else {}
    agent = small(name, torso=lambda: [Recorder(), layers.Dense(4)], settings=settings | greedy)
    network = agent.networks.get("online") or agent.networks["actor"]
    recorded(network)
    agent.act(np.ones(3), explore=True), agent.act(np.ones(3))
    assert recorded(network) == [(EXPLORE if settings else EVAL, 1), (EVAL, 1)]


@every_agent
def test_bad_input_is_named_and_leaves_the_agent_usable(name):
    agent, env = small(name, torso=dense), env_for(name)
    old = type("Env", (), {"__module__": "gym.core"})()

    class Interrupted(gym.Wrapper):
        def step(self, action):
            raise KeyboardInterrupt

    for error, words, bad in [
        (ValueError, "observation space of env", Wander(spaces.Discrete(3), env.action_space)),
        (ValueError, "action space of env", Wander(VECTOR, spaces.Box(-9, 9, (1,)))),
        (TypeError, "old `gym`", old),
        (TypeError, "gymnasium.make", "CartPole-v1"),
        *[(ValueError, "reward is nan", gym.wrappers.TransformReward(env, lambda _: np.nan))] * (name not in IMITATORS),
        (ValueError, "observation holds NaN", gym.wrappers.TransformObservation(env, lambda x: x * np.nan, VECTOR)),
        (KeyboardInterrupt, None, Interrupted(env)),
    ]:
        with pytest.raises(error, match=words):
            agent.train(bad, 5, progress=False)
    with pytest.raises(TypeError, match="whole number.*1_000"):
        agent.train(env, 1e3)
    assert agent.steps == 0
    assert np.isfinite(agent.train(env, 16, progress=False)[-1]["loss"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: rlphase.DQN(VECTOR, TORQUE), "Discrete.*SAC"),
        (lambda: rlphase.SAC(VECTOR, TWO), "DQN or PPO"),
        (lambda: rlphase.TD3(VECTOR, VECTOR), "bounded.*PPO"),
        (lambda: small("TRPO", torso=lambda: layers.GRU(2)), "state.*PPO"),
        (lambda: small("DQN", optimizer=rlphase.optimizers.NaturalGradient(0.1)), "needs a KL"),
        (lambda: small("PPO", settings={"phases": Phases(act=EXPLORE)}), "cannot act in EXPLORE"),
        (
            lambda: small("DQN", settings={"phases": Phases(critic_in_actor_loss=EVAL)}),
            "no `critic_in_actor_loss` pass",
        ),
        (lambda: rlphase.DQN(VECTOR, TWO, config=rlphase.PPOConfig()), "DQNConfig"),
        (lambda: small("DQN", torso=None, network=lambda: layers.Dense(2), settings={"noisy": True}), "NoisyDense"),
        (lambda: rlphase.DQNConfig(discount=1.5), "discount.*at most 1"),
        (lambda: rlphase.DQNConfig(batch_size=0), "batch_size.*at least 1"),
        (lambda: rlphase.DQNConfig(double="no"), "double must be a bool"),
        (lambda: rlphase.DQNConfig(compile=True), "compile must be"),
        (lambda: rlphase.CategoricalDQNConfig(v_min=5, v_max=5), "v_max"),
        (lambda: rlphase.PPOConfig(batch_size=100), "multiple of batch_size"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


def test_a_dropped_agent_is_collected_whatever_its_layers():
    agent = small("DQN", mode="graph", torso=tricky)
    agent.act(np.ones(3))
    references = [weakref.ref(each) for each in (agent, *agent.networks.values())]
    del agent
    gc.collect(), gc.collect()
    assert not any(reference() for reference in references)
