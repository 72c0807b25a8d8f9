"""Checkpoints of format 1 restore, act as they did, and train on as they would have.

The first release wrote the fixtures, and version_1_expected.json holds what it did after restoring them. Never
write either again. The settings are spelled out, so that no later default changes them.
"""

import contextlib
import json
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase.optimizers import Adam
from tests.kit import TORQUE, Wander, keras_3_only, layers

pytestmark = [keras_3_only, pytest.mark.filterwarnings("error:The agent is restored")]

FIXTURES = Path(__file__).parents[1] / "fixtures"
SGD = keras.optimizers.SGD
FURTHER_STEPS = 12

COMMON = {"discount": 0.9, "batch_size": 4, "normalize_observations": False, "compile": "eager"}
OFF_POLICY = COMMON | {
    "replay_capacity": 20, "warmup_steps": 4, "train_every": 4, "updates_per_train": 1, "target_sync_every": 2,
    "target_tau": 0.5, "n_step": 2,
}  # fmt: skip
DQN = OFF_POLICY | {
    "epsilon": 0.3, "double": True, "dueling": True, "noisy": False, "prioritized": False, "frame_stack": 1,
    "sequence_length": 2, "burn_in": 1, "cut_returns": False,
}  # fmt: skip
ON_POLICY = COMMON | {
    "gae_lambda": 0.8, "train_every": 8, "epochs": 1, "entropy_weight": 0.01, "normalize_rewards": True,
}  # fmt: skip
SETTINGS = {
    "DQN": DQN,
    "CategoricalDQN": DQN | {"atoms": 5, "v_min": -4.0, "v_max": 4.0},
    "PPO": ON_POLICY | {"clip": 0.2, "sequence_length": 2},
    "TRPO": ON_POLICY | {"max_kl": 0.01},
    "SAC": OFF_POLICY | {
        "policy_delay": 1, "temperature": 0.5, "temperature_learning_rate": 0.01, "target_entropy": -1.0,
        "joined_pass": False,
    },
}  # fmt: skip


def dense():
    return layers.Dense(3, activation="tanh")


def recurrent():
    return layers.LSTM(2)


def adam():
    return Adam(0.01, epsilon=1e-5)


def sgd():
    """It has no slots, which keeps the fixtures of large networks small."""
    return SGD(0.001)


def make(name, env, *, torso=dense, optimizer=adam, **settings):
    if "DQN" in name:
        optimizers = {"optimizer": optimizer()}
    else:
        optimizers = {"actor_optimizer": None if name == "TRPO" else optimizer(), "critic_optimizer": optimizer()}
    config = getattr(rlphase, f"{name}Config")(**SETTINGS[name] | settings)
    return getattr(rlphase, name)(
        env.observation_space, env.action_space, torso=torso, config=config, seed=1, **optimizers
    )


def imitator(env):
    shown = rlphase.Demonstrations.record(lambda _: 1, env, 2, seed=0)
    config = rlphase.GAILConfig(
        batch_size=4, train_every=8, updates_per_train=1, gradient_penalty=0.0, absorbing_states=True,
        observations_only=False, normalize_observations=True, compile="eager",
    )  # fmt: skip
    return rlphase.GAIL(make("DQN", env, torso=None, optimizer=sgd), shown, optimizer=sgd(), config=config, seed=1)


def masked():
    return Wander(action_space=spaces.Discrete(3), masks="info")


def two_images():
    images = {"pixels": spaces.Box(0, 255, (10, 10, 4), np.uint8), "map": spaces.Box(0.0, 1.0, (8, 8), np.float32)}
    return Wander(spaces.Dict(images))


# For each case, what makes its env, and what makes its agent for that env.
CASES = {
    "ppo_mid_round": (Wander, lambda env: make("PPO", env, normalize_observations=True)),
    "ppo_recurrent": (masked, lambda env: make("PPO", env, torso=recurrent)),
    "trpo": (lambda: Wander(action_space=TORQUE), lambda env: make("TRPO", env)),
    "categorical": (Wander, lambda env: make("CategoricalDQN", env)),
    "dqn_recurrent": (Wander, lambda env: make("DQN", env, torso=recurrent)),
    "stacked": (Wander, lambda env: make("DQN", env, frame_stack=3, normalize_observations=True)),
    "stacked_discrete": (lambda: Wander(spaces.Discrete(4)), lambda env: make("DQN", env, frame_stack=3)),
    "masked": (masked, lambda env: make("DQN", env)),
    "vector_dqn": (Wander, lambda env: make("DQN", env)),
    "vector_ppo": (Wander, lambda env: make("PPO", env)),
    # Saved right after an update, when the next action had already been chosen.
    "mid_episode": (lambda: Wander(action_space=TORQUE), lambda env: make("SAC", env)),
    "own_loop": (Wander, lambda env: make("DQN", env, torso=recurrent, frame_stack=2)),
    # The default torsos of that release: dense for the first three, and a NatureCNN that divides by 255.
    "default_channels_first": (
        lambda: Wander(spaces.Box(0, 255, (4, 8, 8), np.uint8)),
        lambda env: make("DQN", env, torso=None),
    ),
    "default_dict": (two_images, lambda env: make("PPO", env, torso=None, optimizer=sgd, normalize_observations=True)),
    "default_gail": (lambda: Wander(spaces.Box(0, 1, (6, 6, 2), bool)), imitator),
    "default_nature_cnn": (  # Saved without its replay.
        lambda: Wander(spaces.Box(0.0, 1.0, (36, 36, 1), np.float32)),
        lambda env: make("DQN", env, torso=None, optimizer=lambda: SGD(0.1)),
    ),
}


def fresh_agent(case):
    make_env, make_agent = CASES[case]
    return make_agent(make_env())


def restored(case, path=None):
    agent = fresh_agent(case)
    agent.restore(path or FIXTURES / f"version_1_{case}.ckpt")
    return agent


def train(case, agent, steps):
    make_env, _ = CASES[case]
    if case == "own_loop":
        own_loop(agent, make_env(), steps)
    else:
        env = gym.vector.SyncVectorEnv([make_env] * 3) if case.startswith("vector") else make_env()
        agent.train(env, steps, progress=False)


def own_loop(agent, env, steps):
    """Leads the env past the steps that the agent has already seen, and goes on from there."""
    (observation, _), state, seen = env.reset(seed=0), None, agent.steps
    for step in range(seen + steps):
        action, state = agent.act(observation, state, explore=step >= seen)
        after, reward, terminated, truncated, _ = env.step(action)
        if step >= seen:
            agent.observe(observation, action, reward, after, terminated=terminated, truncated=truncated)
            agent.update()
        observation, state = (env.reset()[0], None) if terminated or truncated else (after, state)


def as_batch(observation):
    if isinstance(observation, dict):
        return {key: as_batch(entry) for key, entry in observation.items()}
    return np.array([observation])


def conduct(case, agent):
    """What the agent predicts and does over the first four steps of an episode."""
    env, rows = CASES[case][0](), []
    (observation, info), predict_state, act_state = env.reset(seed=7), None, None
    for _ in range(4):
        outputs, predict_state = agent.predict(as_batch(observation), predict_state, phase=rlphase.EVAL)
        action, act_state = agent.act(observation, act_state, action_mask=info.get("action_mask"))
        rows.append({**outputs, "act": action})
        if case == "default_gail":
            rows[-1]["reward"] = agent.reward(as_batch(observation), as_batch(action))
        observation, *_, info = env.step(action)
    return {key: np.concatenate([np.ravel(row[key]) for row in rows]) for key in rows[0]}


def flat_weights(agent):
    return {
        name: np.concatenate([np.ravel(weight) for weight in network.get_weights()]).astype(np.float64)
        for name, network in agent.networks.items()
    }


def further_training(case, agent):
    """For each network, the sum of its weights after some more steps, and the sum of how far they moved."""
    before = flat_weights(agent)
    with pytest.warns(UserWarning, match="afresh") if case.startswith("vector") else contextlib.nullcontext():
        train(case, agent, FURTHER_STEPS)
    sums = {name: [after.sum(), np.abs(after - before[name]).sum()] for name, after in flat_weights(agent).items()}
    return sums | {"steps and updates": [agent.steps, agent.updates]}


def assert_matches(found, recorded, tolerance):
    for key, values in recorded.items():
        assert list(found[key]) == pytest.approx(values, abs=tolerance, rel=tolerance), key


def assert_acts_as_recorded(case, agent):
    recorded = json.loads((FIXTURES / "version_1_expected.json").read_text())[case]
    assert [agent.steps, agent.updates] == recorded["steps and updates"]
    assert_matches(conduct(case, agent), recorded["conduct"], 1e-5)
    return recorded


def assert_goes_on_as_recorded(case, agent):
    recorded = assert_acts_as_recorded(case, agent)
    assert_matches(further_training(case, agent), recorded["further training"], 1e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_fixture_acts_as_it_did_and_trains_on_even_once_it_is_saved_again(case, tmp_path):
    agent = restored(case)
    agent.save(tmp_path / "again")
    assert_acts_as_recorded(case, agent)
    assert_goes_on_as_recorded(case, restored(case, tmp_path / "again"))
