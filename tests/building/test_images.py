"""Images of every layout and range get convolutions, the same numbers, and a mode that runs them fast."""

import warnings
from unittest import mock

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import EVAL, _compiled, _keras_compat, _tf_internals
from rlphase import optimizers as o
from rlphase.networks import NatureCNN, NestMap
from rlphase.spaces._images import image_in, other_reading
from tests.kit import TORQUE, TWO, VECTOR, Wander, layers, small

FOUR = spaces.Discrete(4)
LAYOUTS = {
    "last": lambda frames: frames,
    "first": lambda frames: np.moveaxis(frames, -1, 0),
    "stacked": lambda frames: np.stack(np.split(frames, 2, axis=-1)),
    "stacked first": lambda frames: np.stack(np.split(np.moveaxis(frames, -1, 0), 2)),
}
RANGES = {
    "bytes": (0, 255, np.uint8),
    "unit": (0, 1, np.float32),
    "signed": (-1, 1, np.float64),
    "float bytes": (0, 255, np.float32),
    "bool": (0, 1, bool),
    "words": (0, 65535, np.uint16),
}
FORMS = [
    ("last", "bytes"),
    ("first", "unit"),
    ("stacked", "signed"),
    ("stacked first", "bool"),
    ("last", "float bytes"),
]
RARER_FORMS = [(64, "first", "bytes"), (10, "last", "words")]


def laid_out(picture, layout, scale):
    """A black and white `[H, W, 4]` picture in one of the forms, and its space."""
    low, high, dtype = RANGES[scale]
    pixels = LAYOUTS[layout](low + (high - low) * picture).astype(dtype)
    return pixels, spaces.Box(low, high, pixels.shape, dtype)


def first_convolution_input(agent, observation):
    """What the first convolution gets when the agent acts."""
    convolve = layers.Conv2D.convolution_op
    with mock.patch.object(layers.Conv2D, "convolution_op", autospec=True, side_effect=convolve) as calls:
        agent.act(observation)
    return calls.call_args_list[0].args[1].numpy()[0]


def default(kind, space, actions=FOUR, **settings):
    config = getattr(rlphase, f"{kind}Config")(compile="eager", **settings)
    return getattr(rlphase, kind)(space, actions, config=config, seed=0)


@pytest.mark.parametrize(("side", "layout", "scale"), [*[(10, *form) for form in FORMS], *RARER_FORMS])
def test_the_first_convolution_sees_the_same_numbers(side, layout, scale):
    picture = np.random.default_rng(0).integers(2, size=(side, side + 2, 4))
    pixels, space = laid_out(picture, layout, scale)
    # Before any update the mean is the middle of the range, and the deviation a quarter of it.
    np.testing.assert_allclose(
        first_convolution_input(default("DQN", space, replay_capacity=9), pixels), 4 * picture - 2
    )


class Quadrants(gym.Env):
    """A bright square in one quadrant. The action that names it earns 1."""

    action_space = FOUR

    def __init__(self, layout, scale):
        self.form, self.observation_space = (layout, scale), laid_out(np.zeros((8, 8, 4)), layout, scale)[1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.quadrant, picture = self.np_random.integers(4), np.zeros((8, 8, 4))
        top, left = 4 * np.array(divmod(self.quadrant, 2)) + self.np_random.integers(3, size=2)
        picture[top : top + 2, left : left + 2] = 1
        self.pixels = laid_out(picture, *self.form)[0]
        return self.pixels, {}

    def step(self, action):
        return self.pixels, float(action == self.quadrant), True, False, {}


@pytest.mark.parametrize(("kind", "form"), [*[("DQN", form) for form in FORMS], ("PPO", FORMS[1])], ids=str)
def test_a_bright_square_is_found(kind, form):
    env = Quadrants(*form)
    config = rlphase.DQNConfig(warmup_steps=200) if kind == "DQN" else rlphase.PPOConfig(train_every=128, batch_size=64)
    agent = getattr(rlphase, kind)(env.observation_space, FOUR, config=config, seed=0)
    agent.train(env, 640, progress=False)
    assert rlphase.evaluate(agent, env, 40, seed=1).mean_return >= 0.95


def test_centred_pixels_follow_the_training_passes():
    agent = default("DQN", spaces.Box(0, 255, (5, 5), np.uint8), replay_capacity=9)
    frames = np.full((2, 5, 5), 100, np.uint8)
    frames[1, 0, 0] = 200
    agent.predict(frames, phase=rlphase.TRAIN)
    # One pixel is 50 from its mean in both frames, so the deviation over all 25 is 10.
    expected = np.zeros((5, 5, 1))
    expected[0, 0] = 50 / 10
    np.testing.assert_allclose(first_convolution_input(agent, frames[1]), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 3), (3, 6, 7)])
def test_frame_stack_keeps_each_frame_whole(shape):
    agent = default("DQN", spaces.Box(0, 255, shape, np.uint8), frame_stack=2, replay_capacity=9)
    picture = np.random.default_rng(0).integers(2, size=shape)
    seen = first_convolution_input(agent, np.uint8(255 * picture))
    newest = np.moveaxis(picture, 0, -1) if shape[0] == 3 else picture.reshape(6, 7, -1)
    np.testing.assert_allclose(seen, 4 * np.concatenate([0 * newest, newest], axis=-1) - 2)


@pytest.mark.parametrize(
    ("space", "reading", "warning"),
    [
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), "84x84 with 4 channels or frames first", None),
        (spaces.Box(0, 255, (4, 210, 160, 3), np.uint8), "210x160 with 3 channels last, in a stack of 4", None),
        (spaces.Box(0, 1, (10, 10, 7), bool), "10x10 with 7 channels last", None),
        (spaces.Box(0, 1, (7, 7, 20), np.uint8), "7x7 with 20 channels last", None),
        (spaces.Box(0, 1, (84, 84)), "84x84, from 0 to 1", None),
        (spaces.Box(0, 1, (10, 10, 10), bool), "10x10 with 10 channels last", "other end"),
        (spaces.Box(0, 65535, (48, 64), np.uint16), "48x64, from 0 to 65535", None),
        (spaces.Box(0.5, 10, (64, 64, 1)), "64x64 with 1 channels last, from 0.5 to 10", None),
        (spaces.Box(0, 1000, (64, 40, 4)), None, "If it is an image"),
        (spaces.Box(-1e30, 1e30, (64, 64, 4)), None, "If it is an image"),
        (spaces.Box(-np.inf, np.inf, (64, 40)), None, None),
        (spaces.Box(0, 1000, (64, 40)), None, "If it is an image"),
        (spaces.Box(0, 1, (64, 40)), None, "If it is an image"),
        (spaces.Box(-np.inf, np.inf, (84, 84, 3)), None, "If it is an image"),
        (spaces.Box(0, 255, (4, 128), np.uint8), None, None),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), None, None),
    ],
)
def test_what_counts_as_an_image(space, reading, warning):
    assert image_in(space) is None if reading is None else reading in str(image_in(space))
    assert other_reading(space) is None if warning is None else warning in other_reading(space)


def test_torso_normaliser_and_summary_follow_the_rule_at_any_depth(capsys):
    image, table = spaces.Box(0, 1, (2, 8, 8)), spaces.Box(0, 1000, (64, 40))
    space = spaces.Dict(a=spaces.Tuple([VECTOR, spaces.Dict(image=image)]), prices=table)
    with pytest.warns(UserWarning, match=r"observation\['prices'\].*table"):
        agent = default("SAC", space, TORQUE, normalize_observations=True, replay_capacity=9)
    assert list(agent.actor.preprocessor.normalizer.moments) == [0, 2]
    for network in agent.networks.values():
        assert sum(isinstance(layer, layers.Conv2D) for layer in _keras_compat.sublayers(network)) == 2
    agent.summary()
    text = capsys.readouterr().out
    assert "8x8 with 2 channels or frames first, from 0 to 1" in text and "small CNN" in text and "as a table" in text


def test_defaults_for_images_give_way_to_the_users():
    image = spaces.Box(0, 255, (8, 8), np.uint8)
    config = default("DQN", image, batch_size=64).config
    assert (config.batch_size, config.target_sync_every) == (64, 200)
    assert default("DQN", VECTOR).config.target_sync_every == rlphase.DQNConfig().target_sync_every == 10


def test_a_users_own_network_gets_the_values_unchanged():
    space = spaces.Box(0, 255, (2, 6, 6), np.uint8)
    agent = small("DQN", Wander(space), torso=lambda: layers.Conv2D(1, 1))
    assert np.array_equal(first_convolution_input(agent, pixels := space.sample()), pixels)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_nature_cnn_reads_either_layout_whatever_keras_prefers(data_format):
    picture, outputs = np.random.default_rng(0).uniform(size=(1, 36, 40, 4)), []
    for pixels, options in ((255 * picture, {}), (np.moveaxis(picture, -1, 1), {"pixel_range": (0, 1)})):
        keras.utils.set_random_seed(0)
        keras.backend.set_image_data_format(data_format if options else "channels_last")
        try:
            outputs.append(NatureCNN(8, **options)(pixels, phase=EVAL)[0])
        finally:
            keras.backend.set_image_data_format("channels_last")
    np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.parametrize(
    ("space", "torso", "words"),
    [
        (spaces.Box(0, 1, (36, 36, 1)), NatureCNN, r"reach about 1\. .*pixel_range"),
        (spaces.Box(0, 255, (36, 36), np.uint8), lambda: [layers.Rescaling(1 / 255), NatureCNN()], "pixel_range"),
        (spaces.Dict(a=spaces.Box(0, 65535, (36, 36), np.uint16)), lambda: NestMap({"a": NatureCNN()}), "pixel_range"),
        (spaces.Box(0, 255, (4, 20, 20), np.uint8), NatureCNN, "at least 36x36, got 20x20"),
    ],
)
def test_nature_cnn_refuses_what_it_would_misread(space, torso, words):
    with pytest.raises(ValueError, match=words):
        small("DQN", Wander(space), torso=torso)


def test_stacked_discrete_observations_are_padded_with_zeros():
    seen = []

    def torso():
        return layers.Lambda(lambda x: seen.append(x.numpy().tolist()) or x, output_shape=lambda shape: shape)

    space = spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2], dtype=np.uint8, start=[0])])
    agent = small("DQN", Wander(space), torso=lambda: [rlphase.networks.MLP(()), torso()], settings={"frame_stack": 2})
    seen.clear()
    agent.act((0, [0]))
    agent.observe((0, [0]), 0, 0.0, (1, [1]), terminated=False)
    assert seen[0] == [[0, 0, 1, 0, 0, 0, 1, 0]]
    assert agent.buffer._ring.frames(np.array([0]))[0].tolist() == [[-1, 0]]


def test_an_env_that_stacks_frames_is_told_what_frame_stack_saves():
    single = Wander(spaces.Box(0, 255, (10, 10), np.uint8))
    options = {"torso": list, "settings": {"replay_capacity": 10_000, "warmup_steps": 0}}
    env = gym.wrappers.FrameStackObservation(single, 4)
    with pytest.warns(UserWarning, match=r"4\.0 MB.*frame_stack=4.*saves 3\.0 MB"):
        small("DQN", env, **options).train(env, 8, progress=False)
    env = Wander(env.observation_space)
    with warnings.catch_warnings(action="error"):
        small("DQN", env, **options).train(env, 8, progress=False)


class ByHand(layers.Layer):
    def build(self, input_shape):
        self.kernel = self.add_weight(name="kernel", shape=(2, input_shape[-1], 2))

    def call(self, inputs):
        return tf.nn.conv1d(inputs, self.kernel, 1, "VALID")


@pytest.mark.parametrize(
    ("name", "torso", "arguments"),
    [
        ("DQN", ByHand, {"optimizer": o.MultiStep(o.Adam(), 2)}),
        ("PPO", lambda: layers.DepthwiseConv1D(2), {}),
        ("TD3", lambda: layers.Conv1DTranspose(1, 2), {}),
        ("DQN", lambda: layers.Dense(2), {}),
    ],
)
def test_auto_keeps_convolutions_out_of_xla_and_all_else_in(name, torso, arguments, monkeypatch):
    run, direct_call = [], _tf_internals.direct_call

    def noting(trace, *, inline):
        run.append((_compiled.has_slow_convolution(trace), inline))
        return direct_call(trace, inline=inline)

    monkeypatch.setattr(_tf_internals, "direct_call", noting)
    env = Wander(spaces.Box(-1, 1, (3, 2)), TORQUE if name == "TD3" else TWO)
    torsos = {"torso": None, "actor_torso": torso, "critic_torso": list} if name != "DQN" else {"torso": torso}
    agent = small(name, env, mode="auto", **torsos, **arguments)
    assert np.isfinite(agent.train(env, 16, progress=False)[-1]["loss"])
    dense = name == "DQN" and not arguments
    assert set(run) == {(not dense, dense)}


@pytest.mark.parametrize(
    ("layer", "settings", "in_xla"),
    [
        (lambda: layers.Conv2D(2, 3), {}, True),
        (lambda: layers.Conv2D(2, 3), {"updates_per_train": 2}, False),
        (lambda: layers.Conv2D(2, 3, dilation_rate=2), {}, False),
        (lambda: layers.Conv2DTranspose(2, 3), {}, False),
    ],
)
def test_only_a_plain_convolution_outside_a_loop_is_learned_in_xla(layer, settings, in_xla, monkeypatch):
    modes, direct_call = [], _tf_internals.direct_call
    monkeypatch.setattr(
        _tf_internals, "direct_call", lambda trace, inline: modes.append(inline) or direct_call(trace, inline=inline)
    )
    env = Wander(spaces.Box(0, 1, (6, 6, 2)))
    small("DQN", env, mode="auto", torso=layer, settings=settings | {"epsilon": 1.0}).train(env, 12, progress=False)
    assert modes == [in_xla]
