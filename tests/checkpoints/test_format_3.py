"""The files of release 0.3 open, act as they did, hold their replay whole, and train on.

That release wrote the fixtures under Keras 3.16, and version_3_expected.json holds what it did with them. Never write
either again. The cases are what format 3 adds. Demonstrations are still of formats 1 and 2.
"""

import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces
from keras import layers

import rlphase
from rlphase.networks import MLP
from tests.checkpoints import test_format_2 as earlier
from tests.checkpoints.test_format_2 import CONTROL, FIXTURES, OFF_POLICY, VECTOR, Case, case, dense, imitator, sgd

pytestmark = [
    pytest.mark.filterwarnings("error:The agent is restored", "ignore:The demonstrations do not say"),
    pytest.mark.skipif(earlier.KERAS < (3, 0), reason="Keras 3 wrote them"),
]

GOALS = spaces.Dict({"achieved_goal": VECTOR, "desired_goal": VECTOR})


def closeness(achieved_goal, desired_goal, info):
    return -np.abs(achieved_goal - desired_goal).sum(axis=-1)


HINDSIGHT = {"hindsight": rlphase.Hindsight(compute_reward=closeness)}


def xqc(env):
    config = rlphase.XQCConfig(**OFF_POLICY, policy_delay=1, blocks=1, actor_width=3, critic_width=3, atoms=5)
    return rlphase.XQC(env.observation_space, env.action_space, config=config, seed=1)


def iql(env):
    config = rlphase.IQLConfig(**OFF_POLICY)
    return rlphase.IQL(env.observation_space, env.action_space, torso=dense, config=config, seed=1)


CASES = {
    "default_dqn_stacked": case("DQN", (), {"frame_stack": 2}, torso=None, optimizer=sgd),
    "default_ppo": case("PPO", CONTROL, torso=None, actor_optimizer=sgd, critic_optimizer=sgd),
    "default_gail": Case((), lambda env: imitator("GAIL", "DQN", env, torso=None, optimizer=sgd())),
    "xqc": Case(CONTROL, xqc),
    "iql": Case((), iql),
    "td3_scaled": case("TD3", CONTROL, {"normalize_rewards": True, "normalize_observations": True}),
    "sac_recurrent": case(
        "SAC", CONTROL, {"sequence_length": 2, "burn_in": 1}, torso=lambda: layers.GRU(2), critic_optimizer=sgd
    ),
    "dqn_hindsight": Case(
        (GOALS,),
        lambda env: earlier.make("DQN", env, HINDSIGHT, torso=lambda: MLP((3,))),
        HINDSIGHT,
    ),
}
RUNS = {"offline": rlphase.IQL.train_offline, "cloning": rlphase.clone_behavior}
"""Each has a folder that holds a run of 4 updates."""


def expected():
    return json.loads((FIXTURES / "version_3_expected.json").read_text())


def path_of(name):
    return FIXTURES / f"version_3_{name}.ckpt"


def resume(name, folder, updates=8):
    """An IQL that has gone on with the run in a folder."""
    env = CASES["iql"].env()
    agent = iql(env)
    RUNS[name](agent, earlier.shown(env), updates=updates, run_dir=folder, resume=True, progress=False)
    return agent


@pytest.mark.filterwarnings("ignore:compute_reward gives")
@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_restores_and_loads_as_it_was_and_trains_on(name):
    each, recorded = CASES[name], expected()["checkpoints"][name]
    restored = each.agent()
    restored.restore(path_of(name))
    loaded = rlphase.load(path_of(name), **each.keywords)
    for agent in (restored, loaded):
        earlier.assert_is_as_recorded(agent, each.env(), recorded)
    before = earlier.flat_weights(loaded)
    loaded.train(each.env(), 8, progress=False)
    earlier.assert_moved_as_recorded(loaded, before, recorded["further training"])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_on_demonstrations_goes_on_as_it_did(name, tmp_path):
    folder = shutil.copytree(FIXTURES / f"version_3_{name}_run", tmp_path / name)
    stopped_with = earlier.weight_sums(rlphase.load(folder))
    recorded = expected()["runs"][name]
    assert stopped_with["actor"] != pytest.approx(recorded["actor"], abs=1e-4)
    earlier.assert_close(earlier.weight_sums(resume(name, folder)), recorded)
