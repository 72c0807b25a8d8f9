"""Features that belong to parts work in every agent, and an agent can be made of public names alone."""

import dataclasses
import inspect
import re
import typing

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf

import rlphase
from rlphase import EVAL, parts
from rlphase import optimizers as o
from rlphase.schedules import Linear
from tests.kit import (
    AGENTS,
    CLASSES,
    ROOT,
    TORQUE,
    TWO,
    VECTOR,
    Counting,
    Wander,
    identical,
    layers,
    recurrent,
    small,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")
ZERO = np.zeros(3, np.float32)


@pytest.mark.parametrize("name", [name for name in AGENTS if name != "AIRL"])  # It refuses stacks.
def test_every_agent_learns_from_the_stacks_that_it_acted_on(name):
    seen = {True: set(), False: set()}

    class Watcher(layers.Layer):
        def call(self, inputs):
            seen[inputs.shape[0] == 1] |= set(map(tuple, inputs.numpy()[:, [2, 5]].tolist()))
            return inputs

    env, learner = Counting(3), "PPO" if name == "GAIL" else name
    env.action_space = TORQUE if name in ("SAC", "TD3", "XQC") else TWO
    greedy = {"epsilon": 0.0} if "QN" in name else {"warmup_steps": 0} if name in ("SAC", "TD3", "XQC") else {}
    agent = small(learner, env, torso=Watcher, settings={"frame_stack": 2, **greedy})
    agent = small("GAIL", env, learner=agent, torso=list) if name == "GAIL" else agent
    seen[True].clear(), seen[False].clear()
    agent.train(env, 16, progress=False)
    assert seen[True] == {(0, 0), (0, 1), (1, 2)} and seen[False] == seen[True] | {(2, 3)}


@pytest.mark.parametrize(("name", "settings"), [("SAC", {}), ("SAC", {"joined_pass": True}), ("TD3", {})])
def test_twin_critics_draw_by_their_errors_and_weigh_their_losses(name, settings):
    settings |= {"prioritized": True, "priority_alpha": 1.0, "priority_beta": 1.0, "batch_size": 500}
    frozen = {"actor_optimizer": o.Adam(0.0), "critic_optimizer": o.Adam(0.0)}
    agent = small(name, torso=list, settings=settings | {"warmup_steps": 1, "train_every": 2}, **frozen)
    for network in agent.networks.values():
        network.set_weights([0 * weight for weight in network.get_weights()])
    for reward in (1.0, 3.0):
        agent.observe(ZERO, [0.0], reward, ZERO, terminated=True)
    assert agent.update()["loss"] == pytest.approx((0.5 + 4.5) / 2, abs=0.3)
    assert agent.buffer.contents()["priorities"].tolist() == [1, 0, 3, 0]
    agent.buffer.load({"updates_due": 1})
    # Drawn 1 : 3, with the weights 1 and 1/3.
    assert agent.update()["loss"] == pytest.approx(0.5 / 4 + 4.5 / 3 * 3 / 4, abs=0.06)


@pytest.mark.parametrize("torso", [lambda: layers.Dense(4), recurrent])
def test_a_shared_torso_is_one_network_that_both_losses_move(torso):
    def torso_after_a_round(value_weight):
        settings = {"value_weight": value_weight, "sequence_length": 4}
        agent = small("PPO", torso=None, shared_torso=torso, settings=settings)
        assert list(agent.networks) == ["actor_critic"]
        start = values(agent.networks["actor_critic"].trainable_weights)
        assert np.isfinite(agent.train(Wander(), 16, progress=False)[-1]["critic_loss"])
        assert agent.predict(ZERO[None], phase=EVAL)[0].keys() == {"actions", "logits", "values"}
        return start, values(agent.networks["actor_critic"].trainable_weights)

    (start, alone), (_, both) = torso_after_a_round(0.0), torso_after_a_round(1.0)
    assert not identical(start[:1], alone[:1]) and not identical(alone[:1], both[:1])
    assert identical(start[-2:], alone[-2:]) and not identical(start[-2:], both[-2:])


def test_target_kl_ends_the_actors_updates_but_not_the_critics(mode):
    def steps_taken(target_kl):
        actor, critic = keras.optimizers.SGD(1.0), keras.optimizers.SGD(0.01)
        settings = {"target_kl": target_kl, "epochs": 3}
        agent = small("PPO", mode=mode, torso=list, actor_optimizer=actor, critic_optimizer=critic, settings=settings)
        agent.train(Wander(), 16, progress=False)
        return int(actor.iterations), int(critic.iterations)

    assert steps_taken(1e-7) == (1, 6)
    assert mode != "eager" or steps_taken(100.0) == (6, 6)


def test_a_term_added_to_ppos_loss():
    class Prefers0(rlphase.PPO):
        def actor_loss(self, policy, batch):
            return super().actor_loss(policy, batch) - 2 * policy.log_prob(tf.zeros_like(batch.actions))

    config = rlphase.PPOConfig(train_every=8, batch_size=8, epochs=1, compile="eager")
    agent = Prefers0(VECTOR, TWO, torso=list, actor_optimizer=keras.optimizers.SGD(1.0), config=config, seed=0)
    for _ in range(8):  # Equal steps have no advantage, so only the new term acts: its slope is 2 * (1 - 1/2).
        agent.observe(ZERO, 1, 0.0, ZERO, terminated=True)
    assert agent.update()["loss"] == pytest.approx(2 * np.log(2))
    assert agent.networks["actor"].get_weights()[1] == pytest.approx([1, -1])


def test_a_dqn_loss_that_sees_all_actions():
    class Conservative(rlphase.DQN):
        def loss_over_actions(self, outputs, next_outputs, batch):
            penalty = tf.reduce_logsumexp(outputs, axis=1) - parts.of_actions(outputs, batch.actions)
            return super().loss_over_actions(outputs, next_outputs, batch) + penalty

    config = rlphase.DQNConfig(warmup_steps=0, train_every=1, updates_per_train=1, compile="eager")
    agent = Conservative(VECTOR, TWO, network=lambda: layers.Dense(2), config=config)
    agent.networks["online"].set_weights([np.zeros((3, 2)), np.log([1.0, 3.0])])
    agent.observe(ZERO, 0, 2.0, ZERO, terminated=True)
    metrics = agent.update()
    assert (metrics["loss"], metrics["mean_q"]) == pytest.approx((2**2 / 2 + np.log(4), 0))


def test_recurrent_ppo_takes_an_optimizer_that_draws_from_its_batch():
    optimizer = o.LineSearch(o.Subsample(o.Adam(0.01), 0.5), max_kl=1.0)
    agent = small("PPO", torso=lambda: layers.GRU(2), actor_optimizer=optimizer, settings={"sequence_length": 4})
    assert agent.train(Wander(), 16, progress=False)[-1]["gradient_norm"] > 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeanConfig(parts.Config):
    prioritized: bool = False


class Mean(rlphase.Agent[MeanConfig]):
    """Regresses on rewards, under a regulariser, at a scheduled rate."""

    def __init__(self, config=None, recurrent_critic=False):
        super().__init__(VECTOR, TWO, config=config, seed=0)
        self.net = self.add_network("net", lambda: layers.Dense(2, bias_initializer="ones", bias_regularizer="l1"))
        self.other = self.add_network("other", lambda: layers.GRU(2)) if recurrent_critic else self.net
        self.optimizer = self.add_optimizer("optimizer", o.Adam(Linear(0.0, 0.3, 3)), self.net)
        self.policy = parts.EpsilonGreedy(self.net, 1.0)
        alpha = 1.0 if self.config.prioritized else None
        self.buffer = parts.ReplayBuffer(self.spec, capacity=9, batch_size=2, warmup_steps=0, priority_alpha=alpha)

    def train_step(self, batch):
        def loss(batch, phase):
            return batch.weighted(parts.of_actions(batch.forward(self.other, phase=phase), batch.actions))

        self.clock.every(2, lambda: self.report({"even": self.clock.value(Linear(0.0, 10.0, 10))}))
        return self.optimizer.update(loss, batch, phase=self.phases.loss).metrics


def test_an_agent_of_ones_own_gets_regularisers_schedules_and_its_own_checkpoints(mode, tmp_path):
    agent, rows = Mean(MeanConfig(compile=mode)), []
    for _ in range(2):
        agent.observe(ZERO, 0, 0.0, ZERO, terminated=True)
        rows.append(agent.update())
    assert (
        rows[0]["loss"] == pytest.approx(1 + 0.01 * 2) and "even" not in rows[0] and rows[1]["even"] == pytest.approx(2)
    )
    # Adam's first step is as long as its rate, which follows the agent's steps.
    assert rows[0]["update_norm"] == pytest.approx(0.1 * 2**0.5, rel=1e-3)
    small("A2C").save(tmp_path / "other")
    with pytest.raises(ValueError, match="it has 'A2C' and this agent has 'PQN'"):
        small("PQN").restore(tmp_path / "other")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"config": MeanConfig(prioritized=True, compile="eager")}, "must call `batch.prioritize"),
        ({"config": MeanConfig(compile="eager"), "recurrent_critic": True}, "must be one of the policy's"),
    ],
)
def test_an_authors_slips_are_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        Mean(**arguments).train(Wander(), 2, progress=False)


def test_a_loop_of_ones_own_sees_every_transition():
    class Doubling(rlphase.DQN):
        def train_loop(self, collector):
            for transitions in collector:
                self.record(transitions._replace(rewards=2 * transitions.rewards))
                self.update()

    agent = Doubling(VECTOR, TWO, torso=list, config=rlphase.DQNConfig(warmup_steps=0, compile="eager"))
    history = agent.train(gym.vector.SyncVectorEnv([lambda: Counting(2)] * 2), 16, progress=False)
    assert agent.buffer.contents()["columns"]["reward"].sum() == 2 * 8 * 3 and history[-1]["train/return"] == 3


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_shows_its_own_arguments_and_config(name):
    kind = CLASSES[name]
    assert {"config", "seed"} <= inspect.signature(kind).parameters.keys()
    if kind.__module__.startswith("rlphase"):
        assert CLASSES[f"{name}Config"] in typing.get_args(typing.get_type_hints(kind.__init__)["config"])


@pytest.mark.parametrize("name", ["a2c", "pqn"])
def test_the_example_agents_are_short_and_use_no_private_name(name):
    source = (ROOT / "examples" / f"{name}.py").read_text()
    assert len(source.splitlines()) <= 80 and not re.search(r"\._[a-z]|import _", source)
