import math

import keras
import numpy as np
import pytest

import rlphase
from rlphase import EVAL, Demonstrations
from rlphase.optimizers import Adam
from tests.kit import StepCounter, Wander, agent_values, identical, small

SGD = keras.optimizers.SGD
ZEROS = np.zeros((2, 3))


def one_step(action, reward):
    return Demonstrations.from_arrays([ZEROS], [[action]], rewards=[[reward]], terminated=[True])


def bias(agent, name):
    return agent.networks[name].get_weights()[-1]


@pytest.mark.parametrize(("weight", "expected"), [(None, [-0.5, 2.5]), (0.0, [0, 2]), (3.0, [-1.5, 3.5])])
def test_conservative_q_learning(weight, expected):
    agent = small("DQN", torso=list, optimizer=SGD(1.0), settings={"dueling": False, "conservative_weight": weight})
    (row,) = agent.train_offline(one_step(1, 2.0), 1, progress=False)
    # Both values start at 0. The squared error's slope is -2, and those of the penalty are 1/2 and -1/2.
    assert bias(agent, "online") == pytest.approx(expected)
    assert row["loss"] == pytest.approx(2 + (1 if weight is None else weight) * math.log(2))


def test_the_penalty_is_off_again_online():
    agent = small("DQN", torso=list, mode="graph", optimizer=Adam(0.0), settings={"n_step": 1})
    assert agent.train_offline(one_step(1, 2.0), 1, progress=False)[0]["loss"] == pytest.approx(2 + math.log(2))
    for _ in range(12):
        agent.observe(ZEROS[0], 1, 2.0, ZEROS[0], terminated=True)
    assert agent.update()["loss"] == pytest.approx(2)


@pytest.mark.parametrize(("weight", "expected"), [(None, 2 / 10 + 0.4), (2.0, 2 / 10 + 2), (0.0, 2)])
def test_td3_with_cloning(weight, expected):
    optimizers = {"actor_optimizer": SGD(1.0), "critic_optimizer": SGD(0.0)}
    agent = small("TD3", torso=list, settings={"policy_delay": 1, "cloning_weight": weight}, **optimizers)
    agent.networks["critic_1"].set_weights([np.array([[0.0], [0], [0], [2]]), np.array([-10.0])])
    agent.train_offline(one_step([0.25], 0.0), 1, progress=False)
    # The actor gives 0, where the value is -10 with a slope of 2. The stored action is 1/2 on the actor's scale.
    assert bias(agent, "actor") == pytest.approx([expected])


def test_values_near_zero_do_not_outweigh_the_data():
    optimizers = {"actor_optimizer": SGD(1.0), "critic_optimizer": SGD(0.0)}
    agent = small("TD3", torso=list, settings={"policy_delay": 1}, **optimizers)
    agent.networks["critic_1"].set_weights([np.array([[0.0], [0], [0], [-2]]), np.array([-1e-3])])
    agent.train_offline(one_step([0.25], 0.0), 1, progress=False)
    # Cloning pulls by 0.4 towards the stored action. The critic would pull by 2 / 0.001 the other way.
    assert bias(agent, "actor") == pytest.approx([0.4 - 0.9 * 0.4])


def test_sac_is_held_to_the_data_too():
    agent = small("SAC", torso=list, mode="graph", actor_optimizer=Adam(0.1), settings={"cloning_weight": 100.0})
    agent.train_offline(one_step([0.25], 0.0), 100, progress=False)
    assert agent.act(ZEROS[0])[0] == pytest.approx([0.25], abs=0.15)


def test_it_prefers_the_rewarded_action_to_the_common_one():
    mixed = sum([one_step(0, 0.0)] * 3) + one_step(1, 5.0)
    agent = small("DQN", torso=list, mode="graph", optimizer=Adam(0.1))
    agent.train_offline(mixed, 100, progress=False)
    assert agent.act(ZEROS[0])[0] == 1
    rlphase.clone_behavior(agent, mixed, updates=100, optimizer=Adam(0.1), held_out=0, progress=False)
    assert agent.act(ZEROS[0])[0] == 0


def test_logs_callbacks_and_the_agents_own_replay():
    def stop(agent, row):
        row["mine"] = agent.updates
        if agent.updates == 4:
            raise rlphase.StopTraining

    agent = small("DQN", torso=list)
    agent.train(Wander(), 12, progress=False)
    rewards = agent.buffer.contents()["columns"]["reward"].tolist()
    options = {"eval_env": Wander(), "eval_episodes": 1, "callbacks": [stop], "progress": False}
    history = agent.train_offline(one_step(1, 2.0), 9, log_every=2, **options)
    assert [(row["updates"], row["mine"]) for row in history] == [(2, 2), (4, 4)] and "eval/return" in history[0]
    assert agent.steps == 12 and agent.update() == {}
    assert agent.buffer.contents()["columns"]["reward"].tolist() == rewards


def test_one_seed_is_one_run_however_it_is_split():
    shown = Demonstrations.record(lambda seen: int(seen[0] > 0), Wander(), 2, seed=0)
    whole, split = small("DQN", torso=list), small("DQN", torso=list)
    whole.train_offline(shown, 3, progress=False)
    split.train_offline(shown, 1, progress=False)
    split.train_offline(shown, 2, log_every=1, progress=False)
    assert identical(agent_values(whole), agent_values(split))


def test_a_replay_starts_with_demonstrations():
    agent = small(
        "DQN", torso=StepCounter, settings={"warmup_steps": 2, "sequence_length": 1, "burn_in": 0, "n_step": 1}
    )
    logs = [np.ones((2, 3)) * [[1], [2]], np.ones((3, 3)) * [[3], [4], [5]]]
    shown = Demonstrations.from_arrays(logs, [[0, 1], [1, 0, 1]], rewards=[[1, 2], [3, 4, 5]], terminated=[True, False])
    agent.fill_replay(shown)
    # Neither has a final observation. The first needs none, and the second has to do without its last step.
    columns = agent.buffer.contents()["columns"]
    assert columns["observation_0"][:, 0].tolist() == [1, 2, 2, 3, 4, 5]
    assert columns["reward"].tolist() == [1, 2, 0, 3, 4, 0] and columns["terminated"].tolist() == [0, 1, 0, 0, 0, 0]
    assert columns["state_0"].ravel().tolist() == [0, 1, 1, 0, 1, 2]
    assert (agent.steps, agent.update()) == (0, {})
    agent.train(Wander(), 4, progress=False)
    assert agent.updates == 1


def test_the_policy_sees_normalised_observations_from_the_start():
    agent = small("DQN", torso=list, settings={"normalize_observations": True, "dueling": False})
    agent.fill_replay(Demonstrations.from_arrays([[[10, 0, 0], [14, 0, 0]]], [[0]], rewards=[[0]], terminated=[False]))
    agent.networks["online"].set_weights([np.eye(3, 2), np.zeros(2)])
    assert agent.predict(np.float32([[18, 0, 0]]), phase=EVAL)[0]["q_values"].tolist() == [[3, 0]]


def test_only_the_agents_own_replay_limits_the_data():
    agent, logs = small("DQN", torso=list), sum([one_step(0, 1)] * 101)
    with pytest.raises(ValueError, match="202 places.*replay_capacity is 200"):
        agent.fill_replay(logs)
    assert agent.train_offline(logs, 1, progress=False)[0]["updates"] == 1


@pytest.mark.parametrize(
    ("name", "shown", "words"),
    [
        ("PPO", one_step(0, 1), "no replay.*clone_behavior"),
        ("GAIL", one_step(0, 1), "its `learner`"),
        ("DQN", Demonstrations.from_arrays([ZEROS], [[0]]), "episode 0.*no rewards"),
        ("DQN", Demonstrations.from_arrays([ZEROS[:1]], [[0]], rewards=[[0]], terminated=[False]), "too short"),
    ],
)
def test_what_cannot_be_learned_offline_is_named(name, shown, words):
    with pytest.raises((TypeError, ValueError), match=words):
        small(name, torso=list).train_offline(shown, 1, progress=False)
