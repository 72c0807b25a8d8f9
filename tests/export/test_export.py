import functools
import importlib.util
import logging
import pickle
import re
import runpy
import sys

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import rlphase
from rlphase.networks import MLP
from tests.kit import AGENTS, ROOT, TORQUE, VECTOR, Wander, env_for, layers, python, recurrent, small

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")

RUNTIMES = {"saved_model": "tensorflow", "litert": "ai_edge_litert", "onnx": "tf2onnx"}
FORMATS = [
    pytest.param(name, marks=pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}"))
    for name, module in RUNTIMES.items()
]
ROWS, STEPS = 7, 3
DTYPES = ["bool", "float16", "float32", "float64", *(f"{sign}int{n}" for sign in ("", "u") for n in (8, 16, 32, 64))]

PLAYER = """
import pathlib, pickle, sys
format, folder = sys.argv[1], pathlib.Path(sys.argv[2])
sys.modules["rlphase"] = None
if format != "saved_model":
    sys.modules["tensorflow"] = None
import numpy as np

def load(path):
    if format == "saved_model":
        import tensorflow as tf
        serve = tf.saved_model.load(path).signatures["serving_default"]
        specs = {name: (s.shape, s.dtype.as_numpy_dtype) for name, s in serve.structured_input_signature[1].items()}
        return specs, lambda **inputs: {name: value.numpy() for name, value in serve(**inputs).items()}
    if format == "litert":
        from ai_edge_litert.interpreter import Interpreter
        run = Interpreter(path).get_signature_runner("serving_default")
        return {name: (entry["shape"], entry["dtype"]) for name, entry in run.get_input_details().items()}, run
    import onnxruntime
    session = onnxruntime.InferenceSession(path)
    specs = {x.name: (x.shape, "int64" if "int64" in x.type else "float32") for x in session.get_inputs()}
    names = [output.name for output in session.get_outputs()]
    return specs, lambda **inputs: dict(zip(names, session.run(None, inputs)))

played = {}
for name, steps in pickle.loads((folder / "steps").read_bytes()).items():
    specs, run = load(str(folder / name))
    for rows in (1, 7):
        state = {key: np.ones((rows, *shape[1:]), dtype) for key, (shape, dtype) in specs.items() if "state_" in key}
        played[name, rows] = []
        for step in steps:
            outputs = run(**{key: value[:rows] for key, value in step.items()}, **state)
            state = {key: outputs["next_" + key] for key in state}
            played[name, rows].append(outputs)
(folder / "played").write_bytes(pickle.dumps(played))
"""


class StartsAtOne(rlphase.Network):
    def initial_state(self, batch_size):
        return {"sum": tf.ones((batch_size, 3))}

    def call(self, inputs, state, *, phase):
        return inputs + state["sum"], {"sum": state["sum"] + inputs}


def plain():
    return [layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(8, activation="gelu")]


def box(dtype, high=100):
    return spaces.Box(0, 1 if dtype == "bool" else high, (2,), np.dtype(dtype).type)


class Case:
    """A trained agent, the inputs of a few steps by name, and the outputs that it gives for them."""

    def __init__(self, kind, env, observation_names=("observation",), action_names=("action",), **options):
        settings = {"normalize_observations": True, **options.pop("settings", {})}
        self.env, self.agent = env, small(kind, env, settings=settings, **options)
        self.agent.train(env, 16, progress=False)
        self.batches, self.inputs, self.outputs = [], [], []
        preprocessor, space = self.agent.actor.preprocessor, batch_space(env.observation_space, ROWS)
        space.seed(0)
        states = [None] * ROWS
        for step in range(STEPS):
            batch = space.sample()
            if isinstance(batch, dict) and "uint64" in batch:
                batch["uint64"][step] = 2**63 + 1  # Gymnasium cannot sample beyond the largest int64.
            inputs = dict(zip(observation_names, preprocessor.observations.pick(batch), strict=True))
            masks = np.arange(3) != (np.arange(ROWS)[:, None] + step) % 3 if env.masks else [None] * ROWS
            if env.masks:
                inputs["action_mask"] = masks
            if env.masks == "observation":
                batch["action_mask"] = masks.astype(np.int8)
            starts = np.arange(ROWS) % 3 == 1 if step == 2 else np.full(ROWS, step == 0)
            rows = []
            for row in range(ROWS):
                observation = tf.nest.map_structure(lambda leaf, row=row: leaf[row], batch)
                state = None if starts[row] else states[row]
                action, states[row] = self.agent.act(observation, state, action_mask=masks[row])
                named = dict(zip(action_names, preprocessor.actions.structure.pick(action), strict=True))
                rows.append(named | {f"next_state_{i}": x[0] for i, x in enumerate(tf.nest.flatten(states[row]))})
            if "next_state_0" in rows[0]:
                inputs["episode_start"] = starts
            self.batches.append(batch)
            self.inputs.append(inputs)
            self.outputs.append({name: np.array([row[name] for row in rows]) for name in rows[0]})
        self.action_spaces = dict(zip(action_names, (leaf.space for leaf in preprocessor.actions.structure.leaves)))


class Unrewarded(Wander):
    """Takes nests as actions."""

    def step(self, action):
        return self._show()[0], 0.0, False, False, {}


def frames():
    seen = spaces.Tuple([spaces.Discrete(4, start=2), box("float64"), spaces.Box(0, 255, (8, 8, 3), np.uint8)])
    return Case(
        "DQN",
        Wander(seen, spaces.Discrete(3), masks="info"),
        ["observation_0", "observation_1", "observation_2"],
        torso=lambda: [MLP(()), *recurrent()],
        settings={"frame_stack": 3},
    )


def keys():
    seen = {"A b": VECTOR, "a/b": spaces.MultiDiscrete([2, 3]), "é": spaces.Dict({2: TORQUE, 10: spaces.Discrete(3)})}
    return Case(
        "PPO",
        Wander(spaces.Dict(seen | {"action_mask": spaces.MultiBinary(3)}), spaces.Discrete(3), masks="observation"),
        ["observation_a_b", "observation_a_b_2", "observation___2", "observation___10"],
        torso=lambda: [MLP(()), layers.GRU(3, dropout=0.2), StartsAtOne()],
        settings={"sequence_length": 4},
    )


def dtypes():
    seen = {dtype: box(dtype) for dtype in DTYPES} | {"z": spaces.MultiBinary([2, 2])}
    actions = {dtype: box(dtype, 3 if "8" in dtype else 1000) for dtype in DTYPES}
    actions["mask"] = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
    action_names = [f"action_{key}" for key in sorted([*DTYPES, "mask_0", "mask_1", "mask_2"])]
    env = Unrewarded(spaces.Dict(seen), spaces.Dict(actions))
    return Case("PPO", env, [f"observation_{key}" for key in sorted(seen)], action_names, torso=lambda: MLP((8,)))


def images():
    seen = spaces.Dict(large=spaces.Box(0, 255, (64, 64), np.uint8), small=spaces.Box(0, 1, (2, 6, 6), bool))
    return Case(
        "DQN", Wander(seen), ["observation_large", "observation_small"], torso=None, settings={"frame_stack": 2}
    )


def saturated():
    """Its actions are at their float64 bounds, which no float32 equals."""
    large = keras.initializers.Constant(1e3)
    env = Wander(action_space=spaces.Box(-0.1, 0.1, (4,), np.float64))
    return Case("TD3", env, torso=lambda: layers.Dense(4, bias_initializer=large))


def window():
    """Its LSTM runs over the rows of one observation."""

    def torso():
        return keras.Sequential([keras.Input((2, 3)), layers.LSTM(3), layers.Activation(tf.math.expm1)])

    return Case("PPO", Wander(spaces.Box(-3, 3, (2, 3)), TORQUE), torso=torso)


COMBINED = {make.__name__: make for make in (frames, keys, dtypes, images, saturated, window)}
OTHER_AGENTS = [name for name in AGENTS if name not in ("DQN", "PPO", "TD3")]


@functools.cache
def case(name):
    return COMBINED[name]() if name in COMBINED else Case(name, env_for(name), torso=plain)


@pytest.fixture(scope="module", autouse=True)
def _free_the_agents():
    yield
    case.cache_clear()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives the path of a case's export, which is made once."""
    root = tmp_path_factory.mktemp("exports")

    @functools.cache
    def export(name, format):
        case(name).agent.export(root / format / name, format=format)
        return root / format / name

    return export


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.keras2
def test_each_runtime_acts_as_the_live_agent_without_rlphase(format, exported, capfd):
    has_every_agent = format == "saved_model" and rlphase._keras_compat.KERAS_3
    others = OTHER_AGENTS if has_every_agent else ["CategoricalDQN", "SAC"]  # The rest add no operations.
    cases = {name: case(name) for name in [*COMBINED, *others]}
    capfd.readouterr()
    (folder,) = {exported(name, format).parent for name in cases}
    assert format == "saved_model" or capfd.readouterr() == ("", "")
    (folder / "steps").write_bytes(pickle.dumps({name: each.inputs for name, each in cases.items()}))
    python("-c", PLAYER, format, folder)
    played = pickle.loads((folder / "played").read_bytes())
    for name, each in cases.items():
        for rows in (1, ROWS):
            for live, outputs in zip(each.outputs, played[name, rows], strict=True):
                assert set(outputs) == set(live), name
                for key, values in outputs.items():
                    assert values.shape == live[key][:rows].shape, (name, key)
                    tolerance = 1e-3 if values.dtype == np.float16 else 1e-5
                    np.testing.assert_allclose(values, live[key][:rows], tolerance, 1e-5, err_msg=f"{name} {key}")
                for key, space in each.action_spaces.items():
                    assert outputs[key].dtype == space.dtype, (name, key)
                    assert all(space.contains(action) for action in outputs[key]), (name, key)


@pytest.mark.parametrize("name", ["frames", "keys", "SAC"])
def test_a_saved_model_also_acts_on_nests(name, exported):
    each, policy = case(name), tf.saved_model.load(str(exported(name, "saved_model")))
    state = policy.initial_state(ROWS)
    for batch, inputs, live in zip(each.batches[:2], each.inputs, each.outputs):
        if name == "keys":
            batch = batch | {"é": {str(key): value for key, value in batch["é"].items()}}
        mask = {"action_mask": inputs["action_mask"].astype(np.int8)} if each.env.masks == "info" else {}
        action, state = policy.act(batch, state, **mask)
        for given, expected in zip([action, *tf.nest.flatten(state)], live.values(), strict=True):
            np.testing.assert_allclose(given, expected, atol=1e-5)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tiny(seed=0, torso=lambda: layers.Dense(2)):
    return small("DQN", torso=torso, seed=seed)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_an_op_that_does_not_convert_is_named_and_the_earlier_export_stays(format, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "exports"  # ONNX Runtime may keep files of its own in the home folder.
    tiny().export("~/exports/policy", format=format)
    before = contents(folder)
    agent = tiny(torso=lambda: layers.Lambda(lambda x: tf.math.erfinv(tf.tanh(x) / 2)))
    capfd.readouterr()
    with pytest.raises(ValueError, match='Erfinv.*other ops.*format="saved_model"'):
        agent.export("~/exports/policy", format=format)
    assert capfd.readouterr() == ("", "")
    assert contents(folder) == before
    tiny(seed=1).export("~/exports/policy", format=format)
    assert list(contents(folder)) == ["policy"]
    assert contents(folder) != before


@pytest.mark.parametrize("format", FORMATS[1:])
def test_bfloat16_is_refused_with_the_way_round_it(format, tmp_path):
    agent = tiny(torso=lambda: layers.Dense(2, dtype="mixed_bfloat16"))
    with pytest.raises(ValueError, match="half precision: build the agent in float32"):
        agent.export(tmp_path / "policy", format=format)


def test_a_saved_model_replaces_the_earlier_one_and_leaves_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "policy"
    (folder / "variables").mkdir(parents=True)
    for name in ("notes.txt", "variables/notes.txt"):
        (folder / name).write_text("mine")
    tiny().export("~/policy")
    before = contents(tmp_path)
    agent = tiny(seed=1)

    def fill_the_disk(module, directory, signatures):
        (folder / directory / "saved_model.pb").write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left.*Choose a folder"):
        patch.setattr(tf.saved_model, "save", fill_the_disk)
        agent.export(folder)
    assert contents(tmp_path) == before

    agent.export(folder)
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert after["policy/notes.txt"] == after["policy/variables/notes.txt"] == b"mine"
    np.testing.assert_array_equal(tf.saved_model.load(str(folder)).weights[0], agent.actor.variables[0])


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_needs_no_gpu_and_leaves_the_root_logger_alone(format, tmp_path, monkeypatch):
    def torso():
        rnns = [layers.Bidirectional(layers.GRU(1, return_sequences=True)), layers.LSTM(1)]
        return keras.Sequential([keras.Input((2, 3)), *rnns])

    agent = small("DQN", Wander(spaces.Box(-3, 3, (2, 3))), torso=torso)
    devices = tf.config.list_logical_devices
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind=None: [gpu] if kind == "GPU" else devices(kind))
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.root.level
    agent.export(tmp_path / "policy", format=format)
    assert (logging.root.handlers, logging.root.level) == ([], level)
    assert not any(b"CudnnRNN" in content for content in contents(tmp_path).values())


def test_what_is_no_export_is_never_overwritten(tmp_path):
    agent = tiny()
    agent.save(tmp_path / "agent.ckpt")
    tf.saved_model.save(tf.Module(), str(tmp_path / "other"))
    before = contents(tmp_path)
    for name, format, error, words in [
        ("agent.ckpt", "litert", FileExistsError, "not from an earlier export"),
        ("agent.ckpt", "saved_model", NotADirectoryError, "Choose a folder"),
        ("agent.ckpt/inside", "saved_model", OSError, "Choose a folder"),
        ("other", "saved_model", FileExistsError, "not from an earlier export"),
        ("other", "onnx", IsADirectoryError, "one file"),
        ("new", "tflite", ValueError, '"litert"'),
    ]:
        with pytest.raises(error, match=words):
            agent.export(tmp_path / name, format=format)
    assert contents(tmp_path) == before


def test_a_file_name_without_its_format_warns(tmp_path):
    with pytest.warns(UserWarning, match="format='litert'"):
        tiny().export(tmp_path / "policy.tflite")
    assert (tmp_path / "policy.tflite" / "saved_model.pb").exists()


def test_a_saved_model_goes_to_the_file_systems_of_tensorflow():
    tiny().export("ram://policy")
    assert tf.io.gfile.exists("ram://policy/saved_model.pb")


def test_the_play_example_scores_the_best_agent_of_a_run(tmp_path, monkeypatch, capsys):
    def play(*options):
        monkeypatch.setattr(sys, "argv", ["play.py", str(tmp_path), "--episodes", "1", *options])
        runpy.run_path(str(ROOT / "examples" / "play.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(ROOT / "examples")
    agent = small("DQN", gym.make("CartPole-v1"), torso=None)
    agent.save(tmp_path / "latest.ckpt")
    with pytest.raises(SystemExit):
        play()
    assert "--env CartPole-v1" in capsys.readouterr().err
    assert "latest.ckpt" in play("--env", "CartPole-v1")
    agent.save(tmp_path / "best.ckpt")
    agent.train(gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")]), 16, run_dir=tmp_path, resume=True)
    assert re.search(r"best\.ckpt.*mean return \d+\.\d$", play(), re.DOTALL)
