import random

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import EVAL, _defaults
from rlphase import optimizers as o
from rlphase.schedules import Linear
from tests.kit import TWO, VECTOR, Counting, StepCounter, Wander, keras_3_only, layers, recurrent, small, values

ZERO = np.zeros(3, np.float32)


def tabular(online, target, mode="eager", name="DQN", regularizer=None, **settings):
    """An agent whose networks give fixed outputs, and that learns nothing, from each step as it comes."""
    shape = np.shape(online)
    settings = {"discount": 0.5, "warmup_steps": 0, "train_every": 1, "n_step": 1, **settings}
    agent = small(
        name,
        Wander(action_space=spaces.Discrete(shape[0])),
        mode=mode,
        torso=None,
        network=lambda: [layers.Dense(int(np.prod(shape)), bias_regularizer=regularizer), layers.Reshape(shape)],
        optimizer=o.Adam(0.0),
        settings=settings,
    )
    for key, outputs in (("online", online), ("target", target)):
        agent.networks[key].set_weights([np.zeros((3, np.size(outputs))), np.ravel(outputs)])
    return agent


def loss_of(agent, action=0, reward=1.0, **ending):
    agent.observe(ZERO, action, reward, ZERO, **{"terminated": False, **ending})
    return agent.update()["loss"]


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(False, True, 6), (True, False, 1), (True, True, 1)])
def test_only_a_termination_stops_the_bootstrap(mode, terminated, truncated, target):
    agent = tabular([0, 0], [10, 10], mode)
    assert loss_of(agent, terminated=terminated, truncated=truncated) == pytest.approx(target**2 / 2)


def test_double_q_values_the_online_choice():
    assert loss_of(tabular([1, 0], [4, 8])) == pytest.approx((1 + 2 - 1) ** 2 / 2)
    assert loss_of(tabular([1, 0], [4, 8], double=False)) == pytest.approx((1 + 4 - 1) ** 2 / 2)


def test_categorical_double_q_takes_the_targets_distribution_for_the_online_choice(mode):
    online, target = np.log([[0.1, 0.2, 0.7], [0.7, 0.2, 0.1]]), np.log([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]])
    agent = tabular(online, target, mode, "CategoricalDQN", atoms=3, v_min=-1.0, v_max=1.0)
    assert loss_of(agent, reward=0.0) == pytest.approx(-online[0] @ [0.4, 0.55, 0.05])
    assert agent.predict(ZERO[None], phase=EVAL)[0]["q_values"][0] == pytest.approx([0.6, -0.6])


def test_masks_bound_the_bootstrap(mode):
    agent = tabular([100, 1, 2], [100, 1, 2], mode)
    assert loss_of(agent, action=2, reward=0.0, next_action_mask=[0, 1, 1]) == pytest.approx((1 - 2) ** 2 / 2)
    agent = tabular([100, 1, 2], [100, 1, 2], mode)
    assert loss_of(agent, action=2, reward=0.0, terminated=True, next_action_mask=[0, 0, 0]) == pytest.approx(2)


def test_masks_bound_exploration():
    agent = tabular([5, 1, 0], [0, 0, 0], "graph", epsilon=0.2)
    counts = np.bincount([agent.act(ZERO, explore=True, action_mask=[0, 1, 1])[0] for _ in range(1500)])
    assert counts[0] == 0 and counts / 1500 == pytest.approx([0, 0.9, 0.1], abs=0.025)
    with pytest.raises(ValueError, match="no legal action"):
        agent.act(ZERO, action_mask=[0, 0, 0])


def test_a_regulariser_counts_once():
    agent = tabular([1, 2], [0, 9], regularizer=keras.regularizers.L2(1.0))
    assert loss_of(agent, terminated=True) == pytest.approx(5)


@pytest.mark.parametrize("name", ["DQN", "CategoricalDQN"])
def test_importance_weights_scale_the_losses(name):
    if name == "DQN":
        agent = tabular([2, 12**0.5], [0, 0], prioritized=True, priority_alpha=1.0, priority_beta=1.0)
    else:
        chances = np.exp([-2.0, -6.0])
        logits = np.log(np.stack([chances, 1 - chances], axis=1))
        agent = tabular(
            logits,
            logits,
            name=name,
            prioritized=True,
            priority_alpha=1.0,
            priority_beta=1.0,
            atoms=2,
            v_min=0.0,
            v_max=1.0,
        )
    for action in (0, 1):
        agent.observe(ZERO, action, 0.0, ZERO, terminated=True)
    ring = agent.buffer._ring
    ring.prioritize(np.array([0, 2]), np.array([1.0, 3.0]))
    agent.buffer.load({"updates_due": 1})
    rows, weights = ring.draw(np.random.default_rng(0), 8, 1.0)
    assert dict(zip(rows, weights)) == pytest.approx({0: 1, 2: 1 / 3})
    # The losses are 2 and 6, so each weighted one is 2.
    assert agent.learn_from(agent.buffer, np.random.default_rng(0))["loss"] == pytest.approx(2)
    assert ring._priorities.values[2] == pytest.approx(12**0.5 if name == "DQN" else 6)


@pytest.mark.parametrize("envs", [1, 3])
def test_counts_follow_their_units(envs):
    agent = small(
        "DQN", mode="graph", torso=lambda: layers.Dense(4), settings={"target_sync_every": 7, "warmup_steps": 0}
    )
    synced = []

    def note(agent, metrics):
        assert agent.updates == agent.steps // 4
        if np.array_equal(*(network.weights[0].numpy() for network in agent.networks.values())):
            synced.append(agent.updates)

    agent.train(gym.vector.SyncVectorEnv([Wander] * envs), 90, log_every=1, callbacks=[note], progress=False)
    assert set(synced) == {0, 7, 14, 21}


def test_schedules_take_effect_without_new_traces():
    settings = {"prioritized": True, "priority_beta": Linear(0.0, 1.0, 1000), "epsilon": Linear(0.5, 0.0, 500)}
    agent = small(
        "DQN", mode="xla", torso=lambda: layers.Dense(4), optimizer=o.Adam(Linear(0.01, 0.0, 500)), settings=settings
    )
    env = Wander()
    early = agent.train(env, 100, progress=False)[-1]
    traces = len(agent._compiler._calls)
    late = agent.train(env, 900, log_every=100, progress=False)[-1]
    assert len(agent._compiler._calls) == traces == 1
    assert early["update_norm"] > 0 == late["update_norm"]


@pytest.mark.parametrize("burn_in", [0, 2])
def test_replayed_sequences_see_the_state_that_acting_saw(mode, burn_in):
    class Checking(rlphase.DQN):
        def loss(self, outputs, next_outputs, batch):
            # Action 1's value is the count of steps, which the env also shows.
            wrong = tf.abs(outputs - tf.where(batch.actions == 1, batch.observations[:, 2], batch.observations[:, 0]))
            wrong += tf.abs(next_outputs - batch.next_observations[:, 0]) + tf.abs(
                batch.next_observations[:, 1] - batch.observations[:, 1]
            )
            return 1000 * wrong + 1

    class Weighted(StepCounter):
        def __init__(self):
            super().__init__()
            self.bias = self.add_weight(name="bias", shape=(), initializer="zeros")

        def encode(self, inputs, *, phase):
            return inputs + self.bias

    config = rlphase.DQNConfig(
        epsilon=1.0,
        burn_in=burn_in,
        sequence_length=3,
        n_step=2,
        batch_size=24,
        warmup_steps=20,
        compile=mode,
        updates_per_train=1,
    )
    agent = Checking(VECTOR, TWO, network=Weighted, optimizer=o.Adam(0.0), config=config, seed=0)
    env = gym.vector.SyncVectorEnv([lambda: Counting(2), lambda: Counting(5)])
    history = agent.train(env, 70, eval_env=Counting(4), eval_every=9, eval_episodes=1, progress=False)
    losses = [row["loss"] for row in history if not np.isnan(row["loss"])]
    assert len(losses) == 3 and all(0.5 < loss < 1 for loss in losses)  # Final observations carry no loss.


def test_recurrent_statistics_come_from_the_learned_steps_once():
    norms = []

    def torso():
        norms.append(layers.BatchNormalization(momentum=0.5))
        return [norms[-1], layers.GRU(2)]

    agent = small("DQN", torso=torso, settings={"burn_in": 2, "sequence_length": 2, "n_step": 1, "warmup_steps": 0})
    for step in range(4):
        agent.observe(ZERO + step, 0, 0.0, ZERO + step + 1, terminated=False)
    agent.update()
    assert norms[0].moving_mean.numpy() == pytest.approx([0.5 * 2.5] * 3)


@pytest.mark.parametrize("name", ["DQN", "CategoricalDQN"])
def test_everything_at_once(name):
    space = spaces.Dict(image=spaces.Box(0, 255, (5, 5), np.uint8), action_mask=spaces.MultiBinary(3))

    def torso():
        return [rlphase.networks.NestMap({"image": layers.Conv2D(2, 3)}), *recurrent()]

    settings = {
        "prioritized": True,
        "noisy": True,
        "dueling": True,
        "frame_stack": 2,
        "sequence_length": 3,
        "burn_in": 1,
        "epsilon": 0.3,
    }
    env = gym.vector.SyncVectorEnv([lambda: Wander(space, spaces.Discrete(3), masks="observation")] * 2)
    agent = small(name, env.envs[0], mode="graph" if name == "DQN" else "eager", torso=torso, settings=settings)
    assert np.isfinite(agent.train(env, 24, progress=False)[-1]["loss"])


def test_stacked_frames_reach_the_network_oldest_first():
    seen = []

    class Watcher(layers.Layer):
        def call(self, inputs):
            seen.append(inputs.numpy()[:, 2::3].tolist() if tf.executing_eagerly() else None)
            return inputs

    agent = small(
        "DQN",
        torso=Watcher,
        settings={"frame_stack": 3, "epsilon": 0.0, "warmup_steps": 0, "n_step": 1, "batch_size": 64},
    )
    seen.clear()
    agent.train(Counting(4), 4, progress=False)
    acted, learned = seen[:4], seen[-1]
    assert acted == [[[0, 0, 0]], [[0, 0, 1]], [[0, 1, 2]], [[1, 2, 3]]]
    assert {tuple(row) for row in learned} == {tuple(rows[0]) for rows in acted}


def test_a_functional_model_with_several_inputs():
    def network():
        inputs = {"a": keras.Input((3,), name="a"), "b": keras.Input((4,), name="b")}
        return keras.Model(inputs, layers.Dense(2)(layers.Concatenate()(list(inputs.values()))))

    env = Wander(spaces.Dict(b=spaces.Discrete(4), a=VECTOR))
    assert np.isfinite(small("DQN", env, torso=None, network=network).train(env, 12, progress=False)[-1]["loss"])


def test_targets_outside_the_support_warn_once():
    agent = small(
        "CategoricalDQN",
        mode="graph",
        torso=lambda: layers.Dense(2),
        settings={"v_min": 0.0, "v_max": 1.0, "updates_per_train": 10},
    )
    with pytest.warns(UserWarning, match="v_min..v_max") as caught:
        agent.train(Counting(5), 150, progress=False)
    assert sum("v_min" in str(warning.message) for warning in caught) == 1


def test_a_layer_that_xla_cannot_compile_falls_to_graph_mode_with_one_warning():
    def torso():
        return layers.Lambda(
            lambda x: tf.ensure_shape(tf.strings.to_number(tf.as_string(x)), x.shape), output_shape=(3,)
        )

    agent = small("DQN", mode="auto", torso=torso)
    with pytest.warns(UserWarning, match="graph mode") as caught:
        assert np.isfinite(agent.train(Wander(), 20, progress=False)[-1]["loss"])
    assert sum("graph mode" in str(warning.message) for warning in caught) == 1


def test_an_exploding_loss_raises_and_spares_the_weights():
    agent = small("DQN", torso=lambda: layers.Dense(2))
    before = values(agent.networks["online"].weights)
    with pytest.raises(rlphase.NonFiniteError):
        agent.train(gym.wrappers.TransformReward(Wander(), lambda _: 1e30), 100, progress=False)
    assert all(map(np.array_equal, before, values(agent.networks["online"].weights)))


@keras_3_only
def test_a_composed_optimizer_compiles_in_an_agent():
    optimizer = o.MultiStep(
        o.Subsample(o.DoubleCheck(o.Plus(o.Evolutionary(1e-3), keras.optimizers.SGD(0.01))), 0.5), 2
    )
    agent = small("DQN", mode="xla", torso=lambda: layers.Dense(4), optimizer=optimizer, settings={"prioritized": True})
    assert agent.train(Wander(), 30, progress=False)[-1]["update_norm"] > 0


def test_global_generators_are_left_as_they_were():
    before = random.getstate(), np.random.get_state()[1].tolist()
    small("DQN").train(Wander(), 12, progress=False)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize("own_loop", [False, True])
def test_the_replay_knows_which_actions_were_random(own_loop):
    agent, env = small("DQN", torso=list, settings={"epsilon": 0.5, "warmup_steps": 1000}), Counting(99)
    if own_loop:
        observation, _ = env.reset()
        for _ in range(40):
            action, _ = agent.act(observation, explore=True)
            following, reward, *_ = env.step(action)
            agent.observe(observation, action, reward, following, terminated=False)
            observation = following
    else:
        with pytest.warns(UserWarning, match="without a single update"):
            agent.train(env, 40, progress=False)
    columns = {name: column[:40] for name, column in agent.buffer.contents()["columns"].items()}
    greedy = agent.predict(columns["observation_0"], phase=rlphase.EVAL)[0]["actions"]
    assert 10 < columns["random"].sum() < 30
    assert (columns["action"] == greedy)[~columns["random"]].all() and (columns["action"] != greedy).any()


@pytest.mark.parametrize(
    ("observations", "steps"),
    [
        (spaces.Box(0, 1, (4,)), 5000),
        (spaces.Tuple([spaces.Box(0, 1, (2, 3)), spaces.Discrete(2)]), 500 * 8 * 2),
        (spaces.Box(0, 1, (500,)), 15_000),
        (spaces.Discrete(16), 5000),
        (spaces.Discrete(500), 15 * 500 * 2),
        (spaces.Tuple([spaces.Discrete(10), spaces.MultiDiscrete([4, 5])]), 15 * 200 * 2),
        (spaces.MultiDiscrete([9] * 40), 50_000),
        (spaces.Dict(board=spaces.Box(-1, 1, (6,), np.int8), action_mask=spaces.MultiBinary(2)), 15 * 3**6 * 2),
        (spaces.Dict(stock=spaces.Box(0, 99, (6,), np.int8), action_mask=spaces.MultiBinary(2)), 500 * 8 * 2),
        (spaces.Dict(bits=spaces.Box(0, 1, (20,), np.int8)), 15_000),
    ],
)
def test_exploration_lasts_longer_with_more_states_or_features(observations, steps):
    policy = rlphase.DQN(observations, spaces.Discrete(2), torso=list).policy
    assert policy.random_share(steps // 2) == pytest.approx(0.525)


@pytest.mark.parametrize(
    ("observations", "torso", "steps"),
    [
        (spaces.Box(0, 1, (14,)), None, 50_000),
        (spaces.Box(0, 1, (15,)), None, 105_000),
        (spaces.Box(0, 1, (500,)), None, 105_000),
        (spaces.Discrete(500), None, 50_000),
        (spaces.Box(0, 1, (500,)), list, 50_000),
        (spaces.Discrete(1000), None, 3 * 15 * 1000 * 2),
    ],
)
def test_the_rate_falls_for_longer_with_many_features_and_the_default_torso(observations, torso, steps):
    agent = rlphase.DQN(observations, spaces.Discrete(2), torso=torso)
    assert agent.optimizers["optimizer"].learning_rate == Linear(3e-3, 1e-4, steps)


def test_a_checkpoint_of_older_defaults_keeps_its_rate(tmp_path):
    both_spaces = spaces.Box(0, 1, (20,)), spaces.Discrete(2)
    with _defaults.as_of(2):
        rlphase.DQN(*both_spaces).save(tmp_path / "older.ckpt")
    agent = rlphase.DQN(*both_spaces)
    agent.restore(tmp_path / "older.ckpt")
    for opened in (agent, rlphase.load(tmp_path / "older.ckpt")):
        assert opened.optimizers["optimizer"].learning_rate == Linear(3e-3, 1e-4, 50_000)
