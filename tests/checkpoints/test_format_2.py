"""The files of release 0.2 open, act as they did, hold their replay whole, and train on.

That release wrote the fixtures, and version_2_expected.json holds what it did with them. Never write either again.
A name that ends in a version of Keras was written under that version, and any other under Keras 3.16.

This file uses public names only, and has its own env, so that no change elsewhere moves what it compares.
"""

import csv
import dataclasses
import functools
import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import rlphase
from rlphase import parts
from rlphase.networks import MLP, NestMap, NoisyDense
from rlphase.optimizers import Adam, Clip, DoubleCheck, Evolutionary, MultiStep, Plus, Subsample
from rlphase.schedules import Linear

pytestmark = pytest.mark.filterwarnings("error:The agent is restored")

FIXTURES = Path(__file__).parents[1] / "fixtures"
KERAS = tuple(map(int, keras.__version__.split(".")[:2]))
RUN_STEPS = 40

VECTOR = spaces.Box(-1.0, 1.0, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (6, 6, 2), np.uint8)
WINDOW = spaces.Box(-2.0, 2.0, (4, 2), np.float32)
TORQUE = spaces.Box(-2.0, 2.0, (2,), np.float32)
THREE, FIVE, PAIR = spaces.Discrete(3), spaces.Discrete(5), spaces.MultiDiscrete([3, 4])
NAMED = spaces.Dict({"cell": FIVE, "place": VECTOR})
MASKED = spaces.Dict({"action_mask": spaces.MultiBinary(3), "cell": FIVE, "place": VECTOR})


def draw(space, generator):
    """Unlike `space.sample`, this does not depend on the version of Gymnasium."""
    if isinstance(space, spaces.Dict):
        return {key: draw(space[key], generator) for key in sorted(space.keys())}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(entry, generator) for entry in space)
    if isinstance(space, spaces.Discrete):
        return space.start + generator.integers(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return generator.integers(space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return generator.integers(2, size=space.shape).astype(np.int8)
    return generator.uniform(space.low, space.high).astype(space.dtype)


class Drift(gym.Env):
    """Random observations, in episodes of 5 to 8 steps that end in either way."""

    def __init__(self, observation_space=VECTOR, action_space=THREE, masks=None):
        self.observation_space, self.action_space, self.masks = observation_space, action_space, masks

    def _show(self):
        observation, info = draw(self.observation_space, self.np_random), {}
        if self.masks:
            mask = (np.arange(3) != self.np_random.integers(3)).astype(np.int8)
            (info if self.masks == "info" else observation)["action_mask"] = mask
        return observation, info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(5, 9))
        return self._show()

    def step(self, action):
        self.left -= 1
        observation, info = self._show()
        ended, timed_out = self.left == 0, self.np_random.random() < 0.5
        reward = float(np.sum(action)) / 4 + self.np_random.random()
        return observation, reward, ended and not timed_out, ended and timed_out, info


# Torsos.


def dense():
    return layers.Dense(3, activation="tanh")


def embedding(rows=5):
    return [layers.Embedding(rows, 2), layers.Flatten(), dense()]


def joined(*tensors):
    return dense()(layers.Concatenate()([layers.Flatten()(tensor) for tensor in tensors]))


def ids_as_column():
    ids = keras.Input((1,), dtype="int32")
    return keras.Model(ids, dense()(layers.Flatten()(layers.Embedding(5, 2)(ids))))


def one_hots_for_embedding():
    return [layers.Lambda(lambda x: tf.argmax(x, axis=1)), *embedding()]


def pair():
    observation, action = keras.Input((3,)), keras.Input((2,))
    return keras.Model([observation, action], joined(dense()(observation), action))


def reversed_pair():
    """Its inputs are equally wide, so only the outputs show which went where."""
    action, observation = keras.Input((3,), name="action"), keras.Input((3,), name="seen")
    return keras.Model([action, observation], joined(dense()(observation), action))


def dict_of_two(beside="act", width=2):
    inputs = {"seen": keras.Input((3,), name="seen"), beside: keras.Input((width,), name=beside)}
    return keras.Model(inputs, joined(dense()(inputs["seen"]), inputs[beside]))


def entries_and_action():
    return [NestMap({"cell": layers.Embedding(5, 2), "place": None, "push": None}), dense()]


def action_ids():
    observation, action = keras.Input((3,)), keras.Input((), dtype="int32")
    return keras.Model([observation, action], joined(observation, layers.Embedding(3, 2)(action)))


class Picks(keras.Model):
    """Declares no inputs, so their form can only be found by trial."""

    def __init__(self, pick):
        super().__init__()
        self.pick, self.first, self.last = pick, dense(), dense()

    def call(self, inputs):
        observation, action = self.pick(inputs)
        return self.last(tf.concat([self.first(observation), action], axis=1))


def picks_pair():
    return Picks(lambda x: (x[0], x[1]))


def picks_dict():
    return Picks(lambda x: (x["observation"], x["action"]))


def picks_entries():
    return Picks(lambda x: (tf.concat([x["cell"], x["place"]], axis=1), x["action"]))


def explicit_state():
    x, h, c = keras.Input((None, 3)), keras.Input((2,)), keras.Input((2,))
    return keras.Model([x, h, c], list(layers.LSTM(2, return_state=True)(x, initial_state=[h, c])))


class OwnNetwork(rlphase.Network):
    def __init__(self):
        super().__init__()
        self.norm, self.cell = layers.BatchNormalization(), layers.GRUCell(2)

    def initial_state(self, batch_size):
        return [tf.zeros((batch_size, 2))]

    def encode(self, inputs, *, phase):
        return self.norm(inputs)

    def call(self, inputs, state, *, phase):
        return self.cell(inputs, state)


def vector_layers():
    return [
        layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.01), kernel_constraint=keras.constraints.MaxNorm()),
        layers.BatchNormalization(), layers.PReLU(), layers.Dropout(0.2), layers.GaussianNoise(0.1),
        layers.GroupNormalization(2), layers.LeakyReLU(), layers.SpectralNormalization(layers.Dense(4)), layers.ELU(),
        layers.EinsumDense("ab,bc->ac", 3, bias_axes="c"), layers.UnitNormalization(), layers.ReLU(6.0, 0.1),
        layers.Normalization(mean=[0.5] * 3, variance=[2.0] * 3), layers.Activation("gelu"), layers.Softmax(),
    ]  # fmt: skip


def image_layers():
    return [
        layers.Rescaling(1 / 255), layers.ZeroPadding2D(1), layers.Conv2D(2, 3, activation="tanh"),
        layers.BatchNormalization(), layers.SpatialDropout2D(0.2), layers.MaxPooling2D(), layers.UpSampling2D(),
        layers.DepthwiseConv2D(2), layers.SeparableConv2D(2, 2), layers.Conv2DTranspose(2, 2), layers.Cropping2D(1),
        layers.Resizing(5, 5), layers.CenterCrop(4, 4), layers.AveragePooling2D(2), layers.GlobalAveragePooling2D(),
    ]  # fmt: skip


def attention_layers():
    ids = keras.Input((2,), dtype="int32")
    x = layers.Embedding(4, 2)(ids)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 2)(x, x)])
    x = layers.Concatenate()([layers.Attention()([x, x]), layers.AdditiveAttention()([x, x])])
    x = layers.Conv1D(2, 2, padding="causal")(layers.Permute((2, 1))(x))
    y = layers.Multiply()([layers.GlobalMaxPooling1D()(x), keras.ops.mean(x, axis=-1)[:, :2] * 2.0])
    return keras.Model(ids, joined(y, layers.Dot(-1)([y, y]), layers.Reshape((8,))(x), keras.ops.softmax(y)))


def recurrent_layers():
    window = [keras.Input((4, 2)), layers.TimeDistributed(dense()), layers.Bidirectional(layers.SimpleRNN(1))]
    return [keras.Sequential(window), layers.GRU(2), layers.LSTM(2)]


def layer_norms():
    return [
        layers.Rescaling(1 / 255), layers.Conv2D(2, 5), layers.LayerNormalization(),
        layers.LayerNormalization(axis=[-2, -1]), layers.LayerNormalization(axis=3), layers.Flatten(), dense(),
        layers.LayerNormalization(),
    ]  # fmt: skip


# Agents.

COMMON = {"discount": 0.9, "batch_size": 4, "compile": "eager"}
OFF_POLICY = COMMON | {
    "replay_capacity": 20, "warmup_steps": 4, "train_every": 8, "updates_per_train": 1, "target_sync_every": 2,
    "target_tau": 0.5, "n_step": 2,
}  # fmt: skip
DQN = OFF_POLICY | {"epsilon": Linear(0.8, 0.2, 40), "sequence_length": 2, "burn_in": 1}
ON_POLICY = COMMON | {"train_every": 8, "epochs": 1, "entropy_weight": 0.01}
IMITATION = {"batch_size": 4, "train_every": 8, "updates_per_train": 1, "compile": "eager"}
SETTINGS = {
    "DQN": DQN,
    "CategoricalDQN": DQN | {"atoms": 5, "v_min": -4.0, "v_max": 4.0},
    "PPO": ON_POLICY | {"sequence_length": 2},
    "TRPO": ON_POLICY,
    "SAC": OFF_POLICY,
    "TD3": OFF_POLICY | {"policy_delay": 1},
}


def sgd():
    """It has no slots, which keeps the fixtures of large networks small."""
    return keras.optimizers.SGD(0.01)


def make(name, env, settings=None, kind=None, **arguments):
    """`arguments` hold factories, of optimizers too. Unless they name a torso, it is `dense`."""
    arguments = {key: each() if key.endswith("optimizer") else each for key, each in arguments.items()}
    if not arguments.keys() & {"torso", "shared_torso", "network"}:
        sides = ("actor_torso", "critic_torso") if "critic_torso" in arguments else ("torso",)
        arguments = dict.fromkeys(sides, dense) | arguments
    config = getattr(rlphase, f"{name}Config")(**SETTINGS[name] | (settings or {}))
    return (kind or getattr(rlphase, name))(env.observation_space, env.action_space, config=config, seed=1, **arguments)


def shown(env):
    generator = np.random.default_rng(0)

    def expert(observation):
        if env.masks:
            return int(np.argmax(observation["action_mask"]))
        return draw(env.action_space, generator)

    return rlphase.Demonstrations.record(expert, env, 2, seed=0)


def imitator(name, learner, env, settings=None, **arguments):
    config = getattr(rlphase, f"{name}Config")(**IMITATION | (settings or {}))
    return getattr(rlphase, name)(make(learner, env), shown(env), config=config, seed=2, **{"torso": dense} | arguments)


def plain(name, env, **settings):
    """With the default torso, optimizers and settings. The files have the default `compile` too, which is slow here."""
    config = getattr(rlphase, f"{name}Config")(compile="eager", **settings)
    return getattr(rlphase, name)(env.observation_space, env.action_space, config=config, seed=1)


def composed():
    step = Clip(Adam(Linear(0.01, 0.001, 50)), threshold=0.05)
    return Plus(MultiStep(Subsample(step, fraction=0.5), steps=2), DoubleCheck(Evolutionary(0.01, 2)))


def keras_adam():
    return keras.optimizers.AdamW(keras.optimizers.schedules.ExponentialDecay(0.01, 4, 0.5), amsgrad=True)


class DoubledDQN(rlphase.DQN):
    def loss(self, outputs, next_outputs, batch):
        return 2 * super().loss(outputs, next_outputs, batch)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnConfig(parts.Config):
    epsilon: float = 0.1


class OwnAgent(rlphase.Agent[OwnConfig]):
    def __init__(self, observation_space, action_space, *, torso=None, config=None, seed=None):
        super().__init__(observation_space, action_space, config=config, seed=seed)
        self.online = self.add_network("online", torso, head=lambda: parts.LinearHead(action_space.n))
        self.target = self.add_target("target", self.online)
        self.offset = self.add_variable("offset", 0.5)
        self.optimizer = self.add_optimizer("optimizer", Adam(0.01), self.online, self.offset)
        self.sync = self.add_synchronization(self.target, every=2)
        self.policy = parts.EpsilonGreedy(self.online, self.config.epsilon, phase=self.phases.act)
        self.buffer = parts.ReplayBuffer(self.spec, capacity=20, batch_size=4, warmup_steps=4, train_every=4)

    def train_step(self, batch):
        next_values = tf.reduce_max(batch.forward_next(self.target, phase=self.phases.target), axis=1)
        batch = batch.with_values(targets=batch.rewards + batch.discounts * next_values)

        def loss(batch, phase):
            values = parts.of_actions(batch.forward(self.online, phase=phase), batch.actions) + self.offset
            return batch.weighted(rlphase.objectives.value_loss(values, batch["targets"]))

        update = self.optimizer.update(loss, batch, phase=self.phases.loss)
        self.sync.update()
        return update.metrics


def own_agent(env):
    config = OwnConfig(epsilon=0.4, compile="eager")
    return OwnAgent(env.observation_space, env.action_space, torso=dense, config=config, seed=1)


@dataclasses.dataclass(frozen=True)
class Case:
    """`build` takes an env of `world`. `keywords` are what `rlphase.load` needs apart from the file."""

    world: tuple
    build: Callable
    keywords: dict = dataclasses.field(default_factory=dict)

    def env(self):
        return Drift(*self.world)

    def agent(self):
        return self.build(self.env())


def case(name, world=(), settings=None, **arguments):
    return Case(world, lambda env: make(name, env, settings, **arguments))


def own_code(name, world=(), **factories):
    return Case(world, lambda env: make(name, env, **factories), factories)


def imitation(name, learner, world=(), settings=None, **arguments):
    return Case(world, lambda env: imitator(name, learner, env, settings, **arguments))


CONTROL = (VECTOR, TORQUE)
CASES = {
    "dqn": case("DQN"),
    "dqn_without_replay": case("DQN"),
    "dqn_prioritized": case("DQN", (), {"prioritized": True}),
    "dqn_recurrent": case("DQN", (), {"prioritized": True}, torso=lambda: layers.LSTM(2)),
    "dqn_images": case(
        "DQN", (IMAGE,), {"frame_stack": 2}, torso=lambda: [layers.Rescaling(0.01), layers.Conv2D(1, 5)]
    ),
    "dqn_stacked": case("DQN", (), {"frame_stack": 3, "normalize_observations": True}),
    "dqn_masked_dict": case("DQN", (MASKED, THREE, "observation"), torso=lambda: MLP((3,))),
    "dqn_noisy": case("DQN", (), {"noisy": True}, torso=lambda: [MLP((3,), dropout=0.2), NoisyDense(3)]),
    "dqn_network": case("DQN", network=lambda: keras.Sequential([keras.Input((3,)), dense(), layers.Dense(3)])),
    "categorical": case("CategoricalDQN"),
    "ppo_mid_rollout": case("PPO", CONTROL, {"normalize_observations": True}),
    "ppo_without_rollout": case("PPO", (spaces.Tuple([VECTOR, FIVE]), PAIR), torso=lambda: MLP((3,))),
    "ppo_recurrent": case("PPO", (VECTOR, THREE, "info"), torso=lambda: layers.GRU(2)),
    "ppo_shared_torso": case("PPO", shared_torso=dense),
    "ppo_mid_rehearsal": case("PPO", (MASKED, THREE, "observation"), torso=lambda: MLP((3,))),
    "trpo": case("TRPO", CONTROL),
    "sac": case("SAC", CONTROL, {"normalize_observations": True}),
    "sac_joined_pass": case(
        "SAC", CONTROL, {"joined_pass": True}, torso=lambda: [dense(), layers.BatchNormalization()]
    ),
    "td3": case("TD3", CONTROL),
    "td3_mid_rehearsal": case("TD3", CONTROL),
    "gail": imitation("GAIL", "PPO"),
    "gail_without_replay": imitation("GAIL", "DQN"),
    "airl": imitation("AIRL", "SAC", CONTROL),
    "airl_state_only": imitation("AIRL", "PPO", (), {"state_only": True}),
    "composed_optimizer": case("DQN", optimizer=composed),
    "keras_optimizer": case("PPO", actor_optimizer=keras_adam, critic_optimizer=lambda: keras.optimizers.Nadam(0.01)),
    "own_agent": Case((), own_agent, {"agent_class": OwnAgent}),
    "own_subclass": Case((), lambda env: make("DQN", env, kind=DoubledDQN), {"agent_class": DoubledDQN}),
    "own_network": own_code("DQN", torso=OwnNetwork),
    # The default torsos.
    "default_dqn": Case((), lambda env: plain("DQN", env, replay_capacity=64), {"compile": "eager"}),
    "default_ppo": Case((), lambda env: plain("PPO", env), {"compile": "eager", "epochs": 1}),
    "default_sac": case("SAC", CONTROL, torso=None, actor_optimizer=sgd, critic_optimizer=sgd),
    "default_images": case("PPO", (IMAGE,), actor_torso=None, critic_torso=lambda: MLP(()), actor_optimizer=sgd),
    "default_gail": Case((), lambda env: imitator("GAIL", "DQN", env, torso=None, optimizer=sgd())),
    # The forms of inputs.
    "form_ids": case("DQN", (spaces.Discrete(5, start=2),), torso=embedding),
    "form_ids_wide": case("DQN", (spaces.Discrete(1100),), torso=lambda: layers.Embedding(1100, 1), optimizer=sgd),
    "form_ids_column": case("DQN", (FIVE,), torso=ids_as_column),
    "form_ids_stacked": case("DQN", (PAIR,), {"frame_stack": 2}, torso=embedding),
    "form_ids_in_dict": case("DQN", (NAMED,), torso=lambda: NestMap({"cell": embedding(), "place": None})),
    "form_one_hots": own_code("DQN", (FIVE,), torso=one_hots_for_embedding),
    "form_embeds_first": case("TD3", (FIVE, TORQUE), critic_torso=lambda: [layers.Embedding(5, 2), dense()]),
    "form_pair": case("SAC", CONTROL, critic_torso=pair),
    "form_pair_reversed": case("TD3", (VECTOR, VECTOR), critic_torso=reversed_pair),
    "form_pair_nest_map": imitation("GAIL", "DQN", torso=lambda: [NestMap([dense(), None]), dense()]),
    "form_pair_by_trial": own_code("TD3", CONTROL, critic_torso=picks_pair),
    "form_dict": case("TD3", CONTROL, critic_torso=dict_of_two),
    "form_dict_by_trial": own_code("TD3", CONTROL, critic_torso=picks_dict),
    "form_entries": case("TD3", (NAMED, TORQUE), actor_torso=lambda: MLP((3,)), critic_torso=entries_and_action),
    "form_entries_by_trial": own_code(
        "TD3", (NAMED, TORQUE), actor_torso=lambda: MLP((3,)), critic_torso=picks_entries
    ),
    "form_action_ids": imitation("GAIL", "DQN", torso=action_ids),
    "form_next_observation": imitation(
        "GAIL", "DQN", (), {"observations_only": True}, torso=lambda: dict_of_two("next_observation", 3)
    ),
    "form_explicit_state": case("DQN", torso=explicit_state),
}
STOCK_LAYERS = {
    "vector_layers": case("DQN", torso=vector_layers, optimizer=lambda: keras.optimizers.Adam(0.01)),
    "image_layers": case("DQN", (IMAGE,), torso=image_layers),
    "attention_layers": case("DQN", (PAIR,), torso=attention_layers),
    "recurrent_layers": case("DQN", (WINDOW,), torso=recurrent_layers),
    "layer_norms": case("DQN", (IMAGE,), torso=layer_norms),
}
CASES |= {
    f"{name}_keras_{version}": each
    for name, each in (STOCK_LAYERS | {"default_dqn": CASES["default_dqn"]}).items()
    for version in ("3_7", "3_15")
}
CASES |= {"layer_norms": STOCK_LAYERS["layer_norms"], "default_dqn_keras_2": CASES["default_dqn"]}
RUN = case("DQN", (), {"prioritized": True})


def marked(names):
    def marks(name):
        return [pytest.mark.skip(reason="Keras 3 wrote it")] if KERAS < (3, 0) and not name.endswith("keras_2") else []

    return [pytest.param(name, marks=marks(name)) for name in names]


# What is compared.


@functools.cache
def expected():
    return json.loads((FIXTURES / "version_2_expected.json").read_text())


def path_of(name):
    return FIXTURES / f"version_2_{name}.ckpt"


def as_batch(nest):
    return tf.nest.map_structure(lambda leaf: np.array([leaf]), nest)


def conduct(agent, env):
    """What the agent predicts and does over the first steps of an episode, and what an imitator pays for them."""
    (observation, info), predict_state, act_state, rows = env.reset(seed=7), None, None, []
    for _ in range(3):
        outputs, predict_state = agent.predict(as_batch(observation), predict_state, phase=rlphase.EVAL)
        action, act_state = agent.act(observation, act_state, action_mask=info.get("action_mask"))
        after, *_, info = env.step(action)
        rows.append({**outputs, "act": action})
        if isinstance(agent, rlphase.GAIL) and agent.config.observations_only:
            rows[-1]["reward"] = agent.reward(as_batch(observation), next_observations=as_batch(after))
        elif isinstance(agent, rlphase.GAIL | rlphase.AIRL):
            rows[-1]["reward"] = agent.reward(as_batch(observation), as_batch(action))
        observation = after
    return {key: np.concatenate([np.ravel(row[key]) for row in rows]).tolist() for key in rows[0]}


def digest(nest):
    """Of the values, shapes and dtypes of arrays, and of the keys and order of what holds them."""

    def spelled(value):
        if isinstance(value, dict):
            return [[key, spelled(value[key])] for key in sorted(value)]
        if isinstance(value, list | tuple):
            return [spelled(entry) for entry in value]
        if isinstance(value, np.ndarray):
            return [value.dtype.name, value.shape, value.tolist()]
        return value.item() if isinstance(value, np.generic) else value

    return hashlib.sha256(json.dumps(spelled(nest)).encode()).hexdigest()[:8]


def replay_digests(agent):
    """One for each column and counter, so that a later release may add others."""
    found = {}
    for key, value in agent.buffer.contents().items():
        found |= value if isinstance(value, dict) else {key: value}
    return {key: digest(value) for key, value in found.items()}


def episode_digests(demonstrations):
    fields = ("observations", "actions", "rewards", "terminated", "ended")
    return [{"steps": len(each)} | {key: digest(getattr(each, key)) for key in fields} for each in demonstrations]


def flat_weights(agent):
    return {
        name: np.concatenate([np.ravel(weight) for weight in network.get_weights()]).astype(np.float64)
        for name, network in agent.networks.items()
    }


def weight_sums(agent):
    """For each network, the sum of its weights and that of their sizes."""
    return {name: [flat.sum(), np.abs(flat).sum()] for name, flat in flat_weights(agent).items()}


def movement(agent, before):
    """For each network, the sum of how its weights moved, and that of how far."""
    moves = {name: flat - before[name] for name, flat in flat_weights(agent).items()}
    return {name: [moved.sum(), np.abs(moved).sum()] for name, moved in moves.items()}


def resume(agent, folder, steps=RUN_STEPS, **options):
    logging = {"eval_env": RUN.env(), "eval_every": 8, "eval_episodes": 1, "log_every": 4, "progress": False}
    return agent.train(RUN.env(), steps, run_dir=folder, resume=True, **logging, **options)


def assert_close(found, recorded, tolerance=1e-5):
    for key, values in recorded.items():
        assert found[key] == pytest.approx(values, abs=tolerance, rel=tolerance), key


def assert_acts_as_recorded(agent, env, recorded):
    assert_close(weight_sums(agent), recorded["weights"])
    assert_close(conduct(agent, env), recorded["conduct"], 1e-4)


def assert_is_as_recorded(agent, env, recorded):
    assert [agent.steps, agent.updates] == recorded["steps and updates"]
    assert_acts_as_recorded(agent, env, recorded)
    assert replay_digests(agent).items() >= recorded["replay"].items()


def assert_moved_as_recorded(agent, before, recorded):
    assert [agent.steps, agent.updates] == recorded["steps and updates"]
    assert all(np.isfinite(flat).all() for flat in flat_weights(agent).values())
    moved = movement(agent, before)
    assert any(distance for _, distance in moved.values())
    for name, (total, distance) in recorded.get("movement", {}).items():
        assert moved[name] == pytest.approx([total, distance], abs=1e-5 + 2e-3 * distance), name


# The tests.


def test_every_fixture_has_a_case():
    assert {path.name for path in FIXTURES.glob("version_2_*.ckpt")} == {path_of(name).name for name in CASES}
    assert expected()["checkpoints"].keys() == CASES.keys()


@pytest.mark.parametrize("name", marked(CASES))
def test_a_checkpoint_loads_as_it_was_and_trains_on(name):
    each, recorded = CASES[name], expected()["checkpoints"][name]
    keywords = each.keywords | ({"demonstrations": shown(each.env())} if name == "gail_without_replay" else {})
    agent = rlphase.load(path_of(name), **keywords)
    assert_is_as_recorded(agent, each.env(), recorded)
    before = flat_weights(agent)
    agent.train(each.env(), recorded["further training"]["steps"], progress=False)
    further = recorded["further training"]
    if name == "td3_mid_rehearsal":  # 0.2 chose each action before the rehearsal changed the weights, which was wrong.
        further = further | {"movement": {}}
    assert_moved_as_recorded(agent, before, further)


@pytest.mark.parametrize("name", marked(CASES))
def test_a_checkpoint_restores_into_an_agent_that_is_built_as_it_was(name):
    agent = CASES[name].agent()
    agent.restore(path_of(name))
    assert_is_as_recorded(agent, CASES[name].env(), expected()["checkpoints"][name])


@pytest.mark.parametrize("name", marked(["dqn_stacked", "sac", "form_ids", "default_dqn_keras_3_15"]))
def test_the_weights_alone_are_taken(name):
    restored = CASES[name].agent()
    restored.restore(path_of(name), weights_only=True)
    for agent in (restored, rlphase.load(path_of(name), weights_only=True)):
        assert (agent.steps, agent.updates, agent.buffer.warming_up) == (0, 0, True)
        assert_acts_as_recorded(agent, CASES[name].env(), expected()["checkpoints"][name])


@pytest.mark.parametrize("name", marked(["run"]))
def test_a_run_folder_loads_and_resumes(name, tmp_path):
    folder, recorded = shutil.copytree(FIXTURES / "version_2_run", tmp_path / name), expected()[name]
    assert_is_as_recorded(rlphase.load(folder / "best.ckpt"), RUN.env(), recorded["best"])
    latest = rlphase.load(folder)
    assert_is_as_recorded(latest, RUN.env(), recorded["latest"])

    agent = RUN.agent()
    history = resume(agent, folder)
    assert_moved_as_recorded(agent, flat_weights(latest), recorded["resumed"])
    for key, values in recorded["history"].items():
        assert [row.get(key, np.nan) for row in history] == pytest.approx(
            [np.nan if value is None else value for value in values], rel=1e-3, nan_ok=True
        ), key
    with open(folder / "metrics.csv", newline="") as file:
        assert [float(row["steps"]) for row in csv.DictReader(file)] == recorded["history"]["steps"]
    assert rlphase.load(folder).steps == RUN_STEPS
    assert rlphase.load(folder / "best.ckpt").steps == recorded["best steps after resuming"]


@pytest.mark.parametrize("name", ["flat", "dict", "masked", "observations_only", "ended"])
def test_demonstrations_open_whole(name):
    demonstrations = rlphase.Demonstrations.load(FIXTURES / f"version_2_{name}.demos")
    assert episode_digests(demonstrations) == expected()["demonstrations"][name]
