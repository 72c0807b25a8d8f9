"""`rlphase.load`. That every agent goes on bit for bit in a new process is in test_checkpoints.py."""

import copy
import json
import random
import struct
import sys
import tracemalloc
import zlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import optimizers as o
from rlphase._keras_compat import global_policy, under_policy
from rlphase.checkpoints._describe import Undescribable, describe
from rlphase.checkpoints._rebuild import rebuild
from rlphase.networks import MLP, NatureCNN, NestMap, NoisyDense
from rlphase.schedules import Linear
from tests.checkpoints import test_format_1
from tests.kit import (
    ROOT,
    TWO,
    VECTOR,
    Wander,
    agent_values,
    env_for,
    example,
    identical,
    keras_3_only,
    layers,
    small,
)

pytestmark = pytest.mark.filterwarnings("error:The agent is restored")


def dense():
    return layers.Dense(2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.ckpt"


def assert_loads_as_it_was(agent, path, **overrides):
    """The loaded agent computes the same, and saves the very same file."""
    agent.save(path)
    loaded = rlphase.load(path, **overrides)
    loaded.save(again := path.with_name("again"))
    assert again.read_bytes() == path.read_bytes()
    agent.observation_space.seed(0)
    batch = tf.nest.map_structure(lambda *rows: np.stack(rows), *(agent.observation_space.sample() for _ in range(3)))
    ours, theirs = (tf.nest.flatten(each.predict(batch, phase=rlphase.TRAIN.probe())) for each in (agent, loaded))
    assert identical(ours, theirs)
    return loaded


def assert_goes_on_as_it_would(agent, path, make_env=Wander, **overrides):
    agent.train(env := make_env(), 13, progress=False)
    loaded = assert_loads_as_it_was(agent, path, **overrides)
    agent.train(env, 4, progress=False)
    loaded.train(make_env(), 4, progress=False)
    assert identical(agent_values(loaded), agent_values(agent))
    return loaded


def residual():
    inputs, shared = keras.Input((3,)), layers.Dense(3, activation=tf.nn.relu, name="shared")
    hidden = layers.Add()([shared(inputs), shared(layers.Dropout(0.5)(inputs))])
    return keras.Model(inputs, keras.Sequential([layers.Dense(2), layers.LeakyReLU(0.3)])(hidden), name="residual")


def arithmetic():
    inputs = keras.Input((3,))
    hidden = layers.Dense(3)(inputs)
    hidden = 2 * hidden + inputs - keras.ops.mean(hidden, axis=1, keepdims=True)
    first, rest = keras.ops.split(hidden, [1], axis=1)
    parts = [first**2, keras.ops.softmax(rest), keras.ops.clip(hidden[..., ::-1], -0.1, 0.2), inputs[:, -1, None]]
    return keras.Model(inputs, keras.ops.concatenate(parts, axis=1))


def explicit_state():
    inputs, state = keras.Input((1, 3)), keras.Input((2,))
    return keras.Model([inputs, state], list(layers.GRU(2, return_state=True)(inputs, initial_state=state)))


def windowed():
    steps = [layers.Reshape((3, 1)), layers.TimeDistributed(layers.Dense(2)), layers.Bidirectional(layers.SimpleRNN(1))]
    return keras.Sequential([keras.Input((3,)), *steps])


def constrained():
    options = {"kernel_regularizer": keras.regularizers.L2(0.5), "kernel_constraint": keras.constraints.MaxNorm(0.1)}
    first = layers.Dense(2, trainable=False, kernel_initializer=lambda shape, dtype=None: tf.ones(shape))
    return [first, layers.Dense(2, **options), NoisyDense(2, activation="tanh", sigma=0.3)]


@pytest.mark.parametrize(
    "torso", [None, residual, pytest.param(arithmetic, marks=keras_3_only), explicit_state, windowed, constrained]
)
def test_networks_of_stock_layers_load(torso, path):
    loaded = assert_loads_as_it_was(small("DQN", torso=torso), path)
    if torso is residual:
        assert rlphase.networks.unwrap(loaded.networks["online"], name="shared").units == 3


def test_one_sequential_factory_serves_inputs_of_two_widths(path):
    assert_loads_as_it_was(small("TD3", torso=lambda: keras.Sequential([layers.Dense(2)])), path)


def test_nested_spaces_and_rlphases_blocks_load(path):
    choices = (spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[1, 0]), spaces.MultiBinary([2, 2]))
    entries = [("view", spaces.Box(0.0, 1.0, (36, 36, 1), np.float32)), ("rest", spaces.Tuple(choices))]
    space = spaces.Dict([*entries, ("count", spaces.Box(0, np.inf, (), np.int32))])

    def torso():
        rest = NestMap((None, dense(), None))
        branches = NestMap({"view": NatureCNN(2, pixel_range=(0, 1)), "rest": rest, "count": None})
        return [branches, MLP((3, 2), activation="elu", layer_norm=True, dropout=0.25)]

    agent = small("DQN", Wander(space), torso=torso, optimizer=keras.optimizers.SGD())
    loaded = assert_loads_as_it_was(agent, path)
    assert loaded.observation_space == space and list(loaded.observation_space.spaces) == ["view", "rest", "count"]


def test_the_defaults_for_images_stay_defaults(path):
    agent = rlphase.DQN(spaces.Box(0, 255, (6, 6, 1), np.uint8), TWO, config=rlphase.DQNConfig(compile="eager"))
    assert assert_loads_as_it_was(agent, path).config.batch_size == 32


def test_composed_optimizers_schedules_and_phases_load(path):
    decay = keras.optimizers.schedules.ExponentialDecay(0.1, 3, 0.5, staircase=True)
    first = o.Clip(o.Gradient(keras.optimizers.AdamW(decay, weight_decay=0.1), clip_norm=1.0), 0.05, mode="value")
    second = o.DoubleCheck(o.Subsample(o.Evolutionary(Linear(0.1, 0.01, 20), 2, seed=3), 0.5))
    phases = rlphase.Phases(act=rlphase.PhaseContext(False, stochastic=True, fresh_noise=False))
    agent = small("DQN", optimizer=o.Plus(first, o.MultiStep(second, 1)), settings={"phases": phases, "epsilon": decay})
    assert assert_goes_on_as_it_would(agent, path).config.phases == phases


def test_a_value_goes_to_json_and_back_by_itself():
    optimizer = rebuild(json.loads(json.dumps(describe(o.Adam(Linear(0.1, 0.01, 20))))))
    assert type(optimizer) is o.Adam and optimizer.learning_rate == Linear(0.1, 0.01, 20)
    first, second = rebuild(json.loads(json.dumps(describe([layers.Dense(5, "tanh"), layers.ELU(0.5)]))))
    assert (first.units, first.activation, second.alpha) == (5, keras.activations.tanh, 0.5)
    with pytest.raises(Undescribable, match="Lambda"):
        describe(layers.Lambda(tf.abs))


def test_a_setting_that_this_keras_lacks_is_dropped_only_if_it_is_off():
    assert rebuild(layer("Dense", units=2, later=False, another=None)).units == 2
    with pytest.raises((TypeError, ValueError), match="later"):
        rebuild(layer("Dense", units=2, later=True))


def test_a_rate_that_was_assigned_is_the_one_that_loads(path):
    agent = small("DQN", torso=dense, optimizer=(optimizer := o.Adam(0.5)))
    optimizer.learning_rate = 0.125
    agent.save(path)
    assert rlphase.load(path).registry.optimizers["optimizer"].learning_rate == 0.125


def test_a_recurrent_agent_in_bfloat16_loads_and_the_global_policy_stays(path):
    with under_policy("mixed_bfloat16"):
        agent = small("DQN", torso=lambda: layers.SimpleRNN(2), settings={"sequence_length": 2, "burn_in": 0})
    loaded = assert_goes_on_as_it_would(agent, path)
    assert loaded.act(np.ones(3))[1][0][0].dtype.name == "bfloat16" and global_policy() == "float32"


@keras_3_only
def test_format_1_says_what_to_do_and_then_loads_with_its_own_defaults(path):
    with pytest.raises(ValueError, match=r"format 1.*agent.restore\(path\)"):
        rlphase.load(ROOT / "tests/fixtures/version_1_default_gail.ckpt")
    test_format_1.restored("default_gail").save(path)
    test_format_1.assert_goes_on_as_recorded("default_gail", rlphase.load(path))


def test_a_run_dir_gives_its_latest_and_settings_can_change(tmp_path):
    with pytest.raises(FileNotFoundError, match="no latest.ckpt"):
        rlphase.load(tmp_path)
    small("DQN", torso=dense).train(Wander(), 12, run_dir=tmp_path, progress=False)
    agent = rlphase.load(tmp_path, replay_capacity=8, discount=0.5)
    assert (agent.steps, agent.config.discount, agent.buffer.contents()["written"]) == (12, 0.5, 8)
    assert rlphase.load(tmp_path, weights_only=True, optimizer=keras.optimizers.SGD()).steps == 0
    with pytest.raises(TypeError, match="no argument or setting 'optimiser'"):
        rlphase.load(tmp_path, optimiser=None)


class Doubling(layers.Layer):
    def call(self, inputs):
        return 2 * inputs

    def get_config(self):
        raise NotImplementedError


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.5 ** tf.cast(step, tf.float32)


@pytest.mark.parametrize(
    ("name", "make", "culprit"),
    [
        ("torso", lambda: Doubling, "Doubling"),
        ("torso", lambda: lambda: [layers.Lambda(tf.abs)], "Lambda"),
        ("torso", lambda: lambda: layers.Dense(2, activation=lambda x: x), "<lambda>"),
        ("optimizer", lambda: o.Clip(o.Adam(Halving()), 1.0), "Halving"),
    ],
)
def test_what_a_file_cannot_describe_is_asked_for(name, make, culprit, path):
    (agent := small("DQN", **{"torso": dense, name: make()})).save(path)
    with pytest.raises(ValueError, match=rf"because of '{culprit}'.*rlphase.load\(path, {name}=...\)"):
        rlphase.load(path)
    assert identical(agent_values(rlphase.load(path, **{name: make()})), agent_values(agent))


def test_a_subclass_is_asked_for(path):
    kind = example("qr_dqn")["QRDQN"]
    agent = kind(VECTOR, TWO, torso=dense, config=rlphase.DQNConfig(compile="eager"))
    agent.save(path)
    with pytest.raises(ValueError, match=r"class, 'QRDQN'.*rlphase.load\(path, agent_class=...\)"):
        rlphase.load(path)
    assert type(assert_loads_as_it_was(agent, path, agent_class=kind)) is kind


def test_an_imitator_asks_for_its_own_and_its_learners_code(path):
    learner, form = small("DQN", torso=Doubling), lambda logits: logits
    (agent := small("GAIL", learner=learner, torso=dense, settings={"reward_form": form})).save(path)
    with pytest.raises(ValueError, match=r"load\(path, reward_form=..., learner=dict\(torso=...\)\)"):
        rlphase.load(path)
    assert identical(
        agent_values(rlphase.load(path, reward_form=form, learner={"torso": Doubling})), agent_values(agent)
    )


def test_without_its_replay_an_imitator_acts_and_rewards_but_needs_demonstrations_to_train(path):
    shown = rlphase.Demonstrations.record(lambda _: 1, Wander(), 1, seed=0)
    options = {"torso": None, "shown": shown, "settings": {"reward_form": tf.nn.softplus}}
    (agent := small("GAIL", learner=small("DQN", torso=dense), **options)).save(path, replay=False)
    loaded, steps = rlphase.load(path), (np.ones((1, 3)), [1])
    assert loaded.reward(*steps) == agent.reward(*steps) and loaded.act(np.ones(3)) == agent.act(np.ones(3))
    with pytest.raises(ValueError, match=r"rlphase.load\(path, demonstrations=...\)"):
        loaded.train(Wander(), 12, progress=False)
    assert rlphase.load(path, demonstrations=shown).train(Wander(), 12, progress=False)[-1]["updates"] == 1


class File:
    """A checkpoint's header as plain JSON, which can be written back with a checksum that fits."""

    def __init__(self, agent, path):
        agent.save(path)
        whole, self.path = path.read_bytes(), path
        end = 24 + struct.unpack("<Q", whole[16:24])[0]
        self.header, self.arrays = json.loads(whole[24:end]), whole[end:-4]

    def write(self, header):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        whole = struct.pack("<8sQQ", b"\x89rlphase", 28 + len(text) + len(self.arrays), len(text)) + text + self.arrays
        self.path.write_bytes(whole + struct.pack("<I", zlib.crc32(whole)))

    def write_with(self, argument, description):
        header = copy.deepcopy(self.header)
        arguments = header["content"]["recipe"]["arguments"]
        (arguments if argument in arguments else arguments["config"]["arguments"])[argument] = description
        self.write(header)


@pytest.fixture(scope="module")
def plain_file(tmp_path_factory):
    return File(small("DQN", torso=dense), tmp_path_factory.mktemp("plain") / "agent.ckpt")


def entry(kind, /, **arguments):
    return {"kind": kind, "arguments": arguments}


def layer(kind, **arguments):
    return entry(f"keras.layers.{kind}", dtype="float32", **arguments)


def factory(makes):
    return entry("factory", makes=makes)


def nested(wrap, innermost, levels):
    for level in range(levels):
        innermost = wrap(innermost, level)
    return innermost


def doubled(inner, level):
    return entry("Sequential", input=None, name=None, layers=[inner, entry("shared layer", number=level)])


ADAM = entry("rlphase.optimizers.Adam")
NAMED_MODULE = entry("dict", keys=["module", "class_name", "config"], values=["this", "function", "s"])


@pytest.mark.parametrize(
    ("argument", "description", "words"),
    [
        ("torso", factory(layer("Dense", units=10**9)), "'units' of"),
        ("torso", factory(layer("LSTM", units=10**9)), "'units' of"),
        ("torso", factory([layer("Dense", units=9000), layer("Dense", units=9000)]), "weights of"),
        ("torso", factory([layer("Dense", units=9000), layer("RepeatVector", n=60_000)]), "output of"),
        ("torso", factory([layer("RepeatVector", n=30_000), layer("UpSampling1D", size=30_000)]), "output of"),
        ("torso", factory(nested(doubled, layer("Flatten"), 20)), "an argument of"),
        ("optimizer", nested(lambda x, _: entry("rlphase.optimizers.Plus", first=x, second=ADAM), ADAM, 50), "of 1"),
        ("replay_capacity", 10**9, "replay_capacity of"),
        ("frame_stack", 10**6, "stack of frames of"),
        ("n_step", 10**9, "n_step of"),
        ("observation_space", entry("gymnasium.spaces.Discrete", n=10**9), "an argument of"),
        ("action_space", entry("gymnasium.spaces.MultiBinary", n=[10**5, 10**5]), "an argument of"),
        ("observation_space", entry("gymnasium.spaces.Box", low=0, high=1, shape=[10**9]), "an argument of"),
        ("torso", factory(layer("Lambda", function="4wEAAAA=")), "'keras.layers.Lambda', which is not among"),
        ("torso", factory(entry("this.s")), "'this.s', which is not among"),
        ("torso", entry("function", name="this.s"), "'this.s', which is not among"),
        ("torso", factory(layer("Dense", units=2, activation=NAMED_MODULE)), "'activation' of a Dense cannot be"),
        ("torso", factory(layer("Dense", units=2, activation="this.s")), "'activation' of a Dense cannot be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_description_gets_neither_much_memory_nor_an_import(plain_file, argument, description, words):
    header = plain_file.header["content"]["recipe"]["arguments"]
    header.setdefault("optimizer", None)
    plain_file.write_with(argument, description)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"agent.ckpt'.*{words}"):
            rlphase.load(plain_file.path)
        assert tracemalloc.get_traced_memory()[1] < 10**7 and "this" not in sys.modules
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "header", [b"", b"[]", b"\xff", b"[" * 10**5, b'{"kind": 1, "version": 2, "content": 0}'], ids=len
)
def test_a_header_that_is_no_header_is_refused(plain_file, header):
    plain_file.write(header)
    with pytest.raises(ValueError, match="agent.ckpt' is damaged: its header"):
        rlphase.load(plain_file.path)


def test_arrays_cannot_claim_more_than_the_file_has(plain_file):
    plain_file.write(plain_file.header | {"more": plain_file.header["content"]["variables"]})
    with pytest.raises(ValueError, match="larger than the file"):
        rlphase.load(plain_file.path)


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    10**12,
    10**30,
    0.5,
    float("nan"),
    "",
    "\x1b[2J",
    "<f8",
    [],
    [[]],
    [1, 2],
    {},
    {"a": 1},
]


def places(nest):
    for key in nest if isinstance(nest, dict) else range(len(nest)):
        yield nest, key
        if isinstance(nest[key], dict | list):
            yield from places(nest[key])


def damaged(header, generator, section):
    """A copy with one entry replaced, removed, renamed, repeated, or swapped for another."""
    header = copy.deepcopy(header)
    everywhere = list(places(header if section is None else header["content"][section]))
    (holder, key), (other, other_key) = generator.choice(everywhere), generator.choice(everywhere)
    match generator.randrange(6):
        case 0:
            del holder[key]
        case 1 if isinstance(holder, dict):
            holder["\x1b[2J"] = holder.pop(key)
        case 1:
            holder.append(holder[key])
        case 2:
            holder[key] = copy.deepcopy(other[other_key])
        case _:
            holder[key] = generator.choice(ODD_VALUES)
    return header


def refusal(action, path):
    """The text of the ValueError, or None if the damage has left a sound file, as a changed counter does."""
    try:
        action(path)
    except ValueError as error:
        assert str(error).startswith(repr(str(path))) and "\x1b" not in str(error)
        return str(error)
    return None


@pytest.mark.parametrize("name", ["DQN", "GAIL"])
def test_restore_refuses_a_damaged_header_and_changes_nothing(name, path):
    def build(seed):
        settings = {"normalize_observations": True, "frame_stack": 2}
        if name == "DQN":
            return small("DQN", torso=dense, seed=seed, settings=settings | {"prioritized": True})
        return small("GAIL", torso=dense, learner=small("PPO", torso=dense, seed=seed, settings=settings))

    trained, agent, generator = build(0), build(1), random.Random(0)
    trained.train(env_for(name), 19, progress=False)
    trained.observe(np.ones(3), 0, 1.0, np.ones(3), terminated=False)
    file, before, after = File(trained, path), path.with_name("before"), path.with_name("after")
    agent.save(before)
    refused = 0
    for section in [None, "parts", "memory"] * 60:
        file.write(damaged(file.header, generator, section))
        if refusal(agent.restore, path) is None:
            agent.restore(before)
            continue
        refused += 1
        agent.save(after)
        assert after.read_bytes() == before.read_bytes()
    assert refused > 100


@pytest.mark.filterwarnings("ignore")
def test_load_refuses_a_damaged_recipe(path):
    optimizer = o.Clip(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 5)), 1.0)
    file, generator = File(small("DQN", torso=residual, optimizer=optimizer), path), random.Random(0)
    refusals = []
    for _ in range(80):
        file.write(damaged(file.header, generator, "recipe"))
        refusals.append(refusal(rlphase.load, path))
    assert refusals.count(None) < 30
