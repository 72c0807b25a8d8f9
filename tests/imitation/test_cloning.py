import math

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import EVAL, Demonstrations, clone_behavior, parts
from rlphase.demonstrations._encoding import encode_episodes
from rlphase.demonstrations._steps import DemonstratedSteps, states_along
from rlphase.objectives._distributions import ILLEGAL, Gaussian
from rlphase.objectives._policies import discrete_cloning_loss, gaussian_cloning_loss
from rlphase.optimizers import Adam
from tests.kit import (
    AGENTS,
    TORQUE,
    VECTOR,
    StepCounter,
    Wander,
    agent_values,
    env_for,
    identical,
    layers,
    small,
    values,
)

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
X[:, 0] = np.tile([-1, 1], 20)
SIDES = (X[:, 0] > 0).astype(int)


def episodes(actions, observations=X, count=1):
    return Demonstrations.from_arrays(np.split(observations, count), np.split(np.array(actions), count))


def clone(agent, shown, updates=2, rate=0.1, **options):
    return clone_behavior(agent, shown, updates=updates, optimizer=Adam(rate), batch_size=32, progress=False, **options)


def actions_of(agent, observations=X):
    return agent.predict(observations, phase=EVAL)[0]["actions"]


def test_the_losses():
    # 98% of the label is on the choice of 3/4, and the rest is spread over it and the other legal one, of 1/4.
    loss = discrete_cloning_loss(tf.constant([[0.0, math.log(3), ILLEGAL]]), tf.constant([1]))
    assert float(loss[0]) == pytest.approx(-0.99 * math.log(3 / 4) - 0.01 * math.log(1 / 4))
    # With no error at all, the best deviation is still 0.15.
    deviations = np.float32([[0.01], [0.14], [0.15], [0.16]])
    assert np.argmin(gaussian_cloning_loss(Gaussian(tf.zeros((4, 1)), np.log(deviations)), tf.zeros((4, 1)))) == 2


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_takes_the_demonstrated_actions_and_its_targets_follow(name):
    wanted = np.float32(SIDES - 1)[:, None] if name in ("SAC", "TD3", "XQC") else SIDES
    # Weights of length 1 cannot fit the actions by themselves.
    agent = small(name, torso=(lambda: layers.Dense(4)) if name == "XQC" else list, mode="graph")
    chooser = agent.policy.networks[0]
    before = {key: values(network.weights) for key, network in agent.networks.items()}
    clone(agent, episodes(wanted), 100)
    assert actions_of(agent) == pytest.approx(wanted, abs=0.15) and (agent.steps, agent.updates) == (0, 0)
    for key, network in agent.networks.items():
        follows = network is chooser or key in ("target", "target_actor")
        assert identical(values(network.weights), values(chooser.weights) if follows else before[key]), key


def test_discrete_and_continuous_actions_together_on_a_shared_torso():
    space = spaces.Dict(gear=spaces.MultiDiscrete([2, 3], start=[0, -1]), push=TORQUE)
    wanted = {"gear": np.stack([SIDES, 2 * SIDES - 1], axis=1), "push": np.float32(SIDES - 1)[:, None]}
    agent = small("PPO", Wander(action_space=space), torso=list, shared_torso=True, mode="graph")
    clone(agent, Demonstrations.from_arrays([X], [wanted]), 200, 0.05)
    outputs = agent.predict(X, phase=EVAL)[0]
    assert outputs["actions"]["gear"].tolist() == wanted["gear"].tolist()
    assert outputs["actions"]["push"] == pytest.approx(wanted["push"], abs=0.1)
    assert np.exp(outputs["log_std"]) == pytest.approx(0.15, abs=0.02)


def test_a_recurrent_policy_learns_to_remember():
    cues = np.zeros((8, 4, 3), np.float32)
    cues[:, 0, 0] = X[:8, 0]
    agent = small("DQN", torso=lambda: layers.GRU(4), mode="graph")
    clone(agent, Demonstrations.from_arrays(cues, np.repeat(SIDES[:8, None], 4, 1)), 100, 0.05, sequence_length=4)
    state, chosen = None, []
    for time in range(4):
        outputs, state = agent.predict(cues[:2, time], state, phase=EVAL)
        chosen.append(outputs["actions"].tolist())
    assert chosen == [[0, 1]] * 4


def test_stacks_and_states_start_afresh_with_each_episode():
    agent = small("DQN", torso=StepCounter, settings={"frame_stack": 2})
    shown = Demonstrations.from_arrays(
        [np.ones((2, 3)) * [[1], [2]], np.ones((3, 3)) * [[3], [4], [5]]], [[0] * 2, [1] * 3]
    )
    own = encode_episodes(shown, agent.actor.preprocessor)
    arrays = DemonstratedSteps.of(agent.spec, own, states_along(agent.actor, own)).arrays(np.array([1]), 5)
    assert arrays.observations[0][0, :, :, 0].tolist() == [[1, 2], [0, 3], [3, 4], [4, 5], [0, 1]]
    assert arrays.states[0].ravel().tolist() == [1, 0, 1, 2, 0]
    assert arrays.first.tolist() == [[False, True, False, False, True]]


def test_it_stops_when_held_out_episodes_get_worse_and_keeps_the_best_weights(capsys):
    # The two episodes show the same observations with opposite actions.
    shown, agents = episodes([*SIDES, *(1 - SIDES)], np.tile(X, (2, 1)), 2), []
    for updates in (100, 5000):
        agents.append(small("PPO", torso=list, mode="graph"))
        history = clone_behavior(agents[-1], shown, updates=updates, held_out=0.5, patience=200)
    assert [row["updates"] for row in history] == [100, 200, 300]
    assert history[0]["loss"] > history[-1]["loss"] and history[0]["held_out_loss"] < history[-1]["held_out_loss"]
    assert identical(*map(agent_values, agents))
    assert "Cloning  300/5,000" in capsys.readouterr().err


def test_the_normaliser_is_fitted_first_and_then_stays(tmp_path):
    agent = small("PPO", torso=list, settings={"normalize_observations": True})
    clone(agent, episodes([0, 1], np.float32([[10, 0, 7], [14, 2, 7]])))
    agent.save(tmp_path / "cloned")
    loaded = rlphase.load(tmp_path / "cloned")
    loaded.train(Wander(), 16, progress=False)
    mean, deviation, _ = loaded.actor.preprocessor.normalizer.variables[0].numpy().tolist()
    assert (mean[:2], deviation[:2]) == ([12, 1], [2, 1])
    assert deviation[2] > 0  # It was constant in the demonstrations, and gets its unit now.


@pytest.mark.parametrize(("rehearsal_updates", "kept"), [(None, True), (0, False)])
def test_an_untrained_critic_does_not_wipe_the_clone_out(rehearsal_updates, kept):
    wanted = np.float32(SIDES - 1)[:, None]
    agent = small("TD3", torso=list, mode="graph", actor_optimizer=Adam(0.3), settings={"policy_delay": 1})
    clone(agent, episodes(wanted), 100, rehearsal_updates=rehearsal_updates)
    agent.train(env_for("TD3"), 48, progress=False)
    assert np.allclose(actions_of(agent), wanted, atol=0.15) == kept


def test_a_rehearsal_leaves_the_value_head_of_a_shared_torso_free():
    def moved(rehearsal_updates):
        agent = small("PPO", torso=list, shared_torso=True)
        clone(agent, episodes(SIDES % 2), 1, rehearsal_updates=rehearsal_updates)
        (head,) = [weight for weight in agent.networks["actor_critic"].weights if tuple(weight.shape) == (3, 1)]
        before = head.numpy()
        agent.train(Wander(), 16, progress=False)
        return np.linalg.norm(head.numpy() - before)

    assert moved(3000) == pytest.approx(moved(0), rel=0.05)


def test_a_rehearsal_resumes_exactly_and_ends(tmp_path):
    agent = small("DQN", torso=list)
    clone(agent, episodes(SIDES), rehearsal_updates=3)
    agent.train(env := Wander(), 12, progress=False)
    agent.save(tmp_path / "cloned")
    loaded = rlphase.load(tmp_path / "cloned")
    for each, its_env in ((agent, env), (loaded, Wander())):
        history = each.train(its_env, 12, log_every=4, progress=False)
        assert ["rehearsal_loss" in row for row in history] == [True, True, False]
    assert identical(agent_values(agent), agent_values(loaded))


def test_steps_of_the_policy_before_are_not_learned_from():
    agent = small("PPO", torso=list)
    agent.train(Wander(), 24, progress=False)
    clone(agent, episodes(SIDES))
    assert agent.buffer.steps_until_due == 16


def test_what_cannot_be_cloned_is_named():
    agent = small("PPO", torso=list)
    masked = spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(2))
    illegal = Demonstrations.from_arrays([{"x": X[:2], "action_mask": [[1, 1], [1, 0]]}], [[1, 1]])
    for error, words, call in [
        (TypeError, "Demonstrations.load", lambda: clone(agent, "log.csv")),
        (TypeError, "takes an agent", lambda: clone(episodes(SIDES), agent)),
        (ValueError, "episode 0.*no actions", lambda: clone(agent, Demonstrations.from_arrays([X]))),
        (ValueError, "held_out", lambda: clone(agent, episodes(SIDES), held_out=10)),
        (
            ValueError,
            "rules out its action at step 1",
            lambda: clone(small("DQN", Wander(masked), torso=None), illegal),
        ),
    ]:
        with pytest.raises(error, match=words):
            call()
    agent.policy = parts.Policy(agent.policy.networks)
    with pytest.raises(NotImplementedError, match="must define cloning_loss"):
        clone(agent, episodes(SIDES))
    assert agent.registry.parts["rehearsal"].snapshot() is None
