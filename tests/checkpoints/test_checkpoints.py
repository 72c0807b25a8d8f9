import contextlib
import copy
import errno
import os
import pickle
import shutil
import tracemalloc

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import _keras_compat
from rlphase._storage import _archive
from rlphase.building import _form_search
from rlphase.checkpoints import _file, _migrations
from rlphase.checkpoints._registry import LEARNERS
from rlphase.networks import MLP
from rlphase.optimizers import Adam, Clip
from tests.kit import (
    AGENTS,
    CLASSES,
    ROOT,
    TWO,
    VECTOR,
    Wander,
    agent_values,
    env_for,
    identical,
    keras_3_only,
    layers,
    python,
    recurrent,
    small,
)
from tests.networks.models import PAIR_KINDS

pytestmark = pytest.mark.filterwarnings("ignore:Dropout and noise in the actor")


def masked():
    return Wander(action_space=spaces.Discrete(3), masks="info")


def noisy():
    return [layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(4)]


def build(case):
    """An agent and its env."""
    settings = {"normalize_observations": True}
    if case == "Rainbow":
        settings |= {
            "prioritized": True,
            "noisy": True,
            "frame_stack": 2,
            "sequence_length": 2,
            "burn_in": 1,
            "replay_capacity": 16,
            "epsilon": 0.3,
        }
        return small("DQN", masked(), torso=recurrent, settings=settings), masked()
    if case == "recurrent PPO":
        return small("PPO", masked(), torso=recurrent, settings=settings | {"sequence_length": 4}), masked()
    return small(case, torso=noisy, settings=settings, mode="xla" if case == "DQN" else "eager"), env_for(case)


CASES = [*AGENTS, "Rainbow", "recurrent PPO"]


def finish_all(folder):
    for case in CASES:
        agent = rlphase.load(f"{folder}/{case}", agent_class=None if case in vars(rlphase) else CLASSES.get(case))
        agent.train(env_for(case) if case in AGENTS else masked(), 12, progress=False)
        agent.save(f"{folder}/{case} resumed")


def test_every_agent_loads_in_mid_episode_in_a_new_process_and_goes_on_bit_for_bit(tmp_path):
    for case in CASES:
        agent, env = build(case)
        agent.train(
            env,
            32,
            log_every=20,
            callbacks=[lambda agent, row, case=case: agent.steps == 20 and agent.save(tmp_path / case)],
            progress=False,
        )
        agent.save(tmp_path / f"{case} unbroken")
    python("-c", f"from tests.checkpoints.test_checkpoints import finish_all; finish_all({str(tmp_path)!r})")
    for case in CASES:
        assert (tmp_path / f"{case} resumed").read_bytes() == (tmp_path / f"{case} unbroken").read_bytes(), case


def plain(units=2, **options):
    return small("DQN", torso=lambda: layers.Dense(units), **options)


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory):
    agent = plain()
    agent.train(Wander(), 14, progress=False)
    agent.save(path := tmp_path_factory.mktemp("trained") / "saved")
    return path


@pytest.fixture
def saved(trained_once, tmp_path):
    return shutil.copyfile(trained_once, tmp_path / "saved")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (gym.vector.SyncVectorEnv([Wander]), "vector env"),
        (gym.wrappers.TransformObservation(Wander(), lambda x: x + 1, VECTOR), "another way"),
    ],
)
def test_the_user_is_told_when_episodes_start_afresh(saved, env, words):
    (agent := plain()).restore(saved)
    with pytest.warns(UserWarning, match=f"afresh.*{words}"):
        assert agent.train(env, 4, progress=False)[-1]["updates"] == 2


def test_without_its_replay_an_agent_warms_up_again(saved):
    (agent := plain()).restore(saved)
    agent.save(saved, replay=False)
    agent.restore(saved)
    assert [row["updates"] for row in agent.train(Wander(), 12, log_every=2, progress=False)] == [1, 1, 1, 1, 1, 2]


def test_damage_anywhere_is_found_before_anything_changes(saved):
    agent, whole = plain(seed=1), saved.read_bytes()
    before = agent_values(agent)
    for position in [*range(30), *range(30, len(whole), 97), len(whole) - 1]:
        for broken in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            saved.write_bytes(broken)
            with pytest.raises(ValueError, match="saved'.*damaged"):
                agent.restore(saved)
    assert identical(agent_values(agent), before) and agent.steps == 0


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: plain(units=3), "online variables"),
        (lambda: plain(env=Wander(spaces.Discrete(3))), "observation space"),
        (lambda: plain(settings={"prioritized": True}), "prioritized.*weights_only"),
        (lambda: plain(optimizer=rlphase.optimizers.Evolutionary(0.1)), "optimizer variables"),
        (lambda: small("CategoricalDQN"), "For agent"),
    ],
)
def test_another_agents_checkpoint_is_refused(saved, make, words):
    agent = make()
    before = agent_values(agent)
    with pytest.raises(ValueError, match=words):
        agent.restore(saved)
    assert identical(agent_values(agent), before)


def test_newer_versions_and_other_kinds_are_refused(saved):
    with pytest.raises(ValueError, match="not a demonstrations file"):
        rlphase.Demonstrations.load(saved)
    _archive.write(saved, "checkpoint", 99, {})
    with pytest.raises(ValueError, match="newer.*Upgrade"):
        plain().restore(saved)


def test_a_full_disk_spares_the_last_checkpoint(saved, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="saved'.*No space left"):
        plain().save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_saving_streams_the_replay(tmp_path):
    env = Wander(spaces.Box(0, 255, (250, 400, 1), np.uint8))
    settings = {"warmup_steps": 999, "epsilon": 1.0}
    agent = small("DQN", env, torso=lambda: layers.Lambda(lambda x: x[:, 0, 0]), settings=settings)
    agent.train(env, 200, progress=False)
    tracemalloc.start()
    agent.save(tmp_path / "large")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.05 * (tmp_path / "large").stat().st_size


def version_1_agent():
    """Spelled out, so that no later default changes it."""
    config = rlphase.DQNConfig(
        batch_size=4, replay_capacity=16, warmup_steps=4, train_every=2, updates_per_train=1, n_step=2, dueling=False,
        prioritized=True, normalize_observations=True, compile="eager",
    )  # fmt: skip
    return rlphase.DQN(VECTOR, TWO, torso=noisy, optimizer=rlphase.optimizers.Adam(0.01), config=config, seed=1)


@pytest.mark.skipif(not rlphase._keras_compat.KERAS_3, reason="its dropout seeds are Keras 3's")
@pytest.mark.filterwarnings("error:The agent is restored")
def test_format_version_1_opens_whole(tmp_path):
    agent = version_1_agent()
    agent.restore(ROOT / "tests/fixtures/version_1.ckpt")
    assert (agent.steps, agent.updates) == (21, 8)
    stored = _archive.read(ROOT / "tests/fixtures/version_1.ckpt", "checkpoint", 1)["variables"]
    (mean, deviation), (gamma, beta, centre, variance, kernel, bias, head, offset, _) = (
        stored["normalizer"][0],
        stored["online"],
    )
    expected = (
        (((1 - mean) / deviation - centre) / np.sqrt(variance + 1e-3) * gamma + beta) @ kernel + bias
    ) @ head + offset
    assert agent.predict(np.ones((1, 3)), phase=rlphase.EVAL)[0]["q_values"][0] == pytest.approx(expected, abs=1e-5)
    assert agent.train(Wander(), 1, progress=False)[-1]["updates"] == 9


def version_1_imitator(name):
    """GAIL over a learner of each other family, so that every kind of part is in a fixture."""
    env, torso = env_for("SAC"), lambda: layers.Dense(2)
    own = {"train_every": 8, "epochs": 1} if name == "PPO" else {"replay_capacity": 16, "warmup_steps": 8}
    config = getattr(rlphase, f"{name}Config")(batch_size=4, compile="eager", **own)
    learner = getattr(rlphase, name)(env.observation_space, env.action_space, torso=torso, config=config, seed=1)
    shown = rlphase.Demonstrations.from_arrays([np.ones((2, 3))], [[0.25]], terminated=[True])
    config = rlphase.GAILConfig(batch_size=4, updates_per_train=1, normalize_observations=True, compile="eager")
    return rlphase.GAIL(learner, shown, torso=torso, config=config), env


@pytest.mark.skipif(not rlphase._keras_compat.KERAS_3, reason="it was written with Keras 3")
@pytest.mark.filterwarnings("error:The agent is restored")
@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3"])
def test_format_version_1_of_the_other_agents_opens_whole(name, tmp_path):
    (agent, env), fixture = version_1_imitator(name), ROOT / f"tests/fixtures/version_1_{name.lower()}.ckpt"
    agent.restore(fixture)
    agent.save(tmp_path / "again")
    migrated, again = (
        _file.read(path) | dict.fromkeys(("defaults", "forms", "architecture", "recipe"))
        for path in (fixture, tmp_path / "again")
    )
    # The learner kept no statistics of observations then. They start anew.
    assert again["parts"][LEARNERS + "preprocessor"]["moments"].pop()["count"] == 0
    assert identical(tf.nest.flatten(migrated), tf.nest.flatten(again))
    assert agent.train(env, 5, progress=False)[-1]["steps"] == 16


def test_a_new_rate_for_a_keras_optimizer_survives_a_restore(tmp_path):
    small("DQN", optimizer=keras.optimizers.Adam(0.5)).save(tmp_path / "old")
    small("DQN", optimizer=(optimizer := keras.optimizers.Adam(0.25))).restore(tmp_path / "old")
    assert float(optimizer.learning_rate) == 0.25


@pytest.mark.parametrize("wrap", [lambda agent: agent, lambda agent: small("GAIL", learner=agent)])
def test_another_support_is_refused(wrap, tmp_path):
    wrap(small("CategoricalDQN")).save(tmp_path / "old")
    with pytest.raises(ValueError, match="v_min and v_max"):
        wrap(small("CategoricalDQN", settings={"v_max": 500.0})).restore(tmp_path / "old")


def functional(combine):
    inputs = keras.Input((3,))
    return keras.Model(inputs, combine(inputs, layers.Dense(3)(layers.Dense(3)(inputs))))


def over(layer):
    """The layer on inputs `[B, 3, 3]`, where no shape tells one axis from the other."""
    return [layers.RepeatVector(3), layer, layers.Flatten()]


class Own(layers.Dense):
    pass


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        (lambda: MLP((2,)), lambda: MLP((2,), activation="tanh"), "activation=relu.*activation=tanh"),
        (lambda: Own(2, "relu"), lambda: Own(2, "tanh"), "activation=relu.*activation=tanh"),
        (lambda: layers.GRU(2), lambda: layers.GRU(2, recurrent_activation="relu"), "recurrent_activation"),
        (lambda: layers.Rescaling(2.0), lambda: layers.Rescaling(3.0), "scale=2.0.*scale=3.0"),
        (lambda: [layers.Dense(2), layers.ReLU()], lambda: [layers.Dense(2)], "ReLU"),
        (lambda: over(layers.LayerNormalization(-1)), lambda: over(layers.LayerNormalization(1)), r"\[2\].*\[1\]"),
        (lambda: layers.ELU(0.5), lambda: layers.ELU(), "0.5.*1.0"),
        (lambda: functional(lambda x, y: layers.Add()([x, y])), lambda: functional(lambda x, y: y), "wiring"),
    ],
)
def test_layers_that_compute_another_function_are_refused(one, other, words, tmp_path):
    small("DQN", torso=one).save(tmp_path / "old")
    agent = small("DQN", torso=other)
    for weights_only in (False, True):
        with pytest.raises(ValueError, match=f"a layer of the online network.*{words}"):
            agent.restore(tmp_path / "old", weights_only=weights_only)


def operation(function):
    return lambda: functional(lambda x, y: function(keras.ops.stack([x, y, x], axis=1)))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda: over(layers.BatchNormalization(-1)), lambda: over(layers.BatchNormalization(2))),
        (lambda: over(layers.Softmax([-1, -2])), lambda: over(layers.Softmax((1, 2)))),
        (lambda: layers.Dense(2, "swish"), lambda: layers.Dense(2, tf.nn.silu)),
        (lambda: layers.Rescaling(2), lambda: layers.Rescaling([2.0, 2.0, 2.0])),
        pytest.param(
            operation(lambda x: keras.ops.divide(keras.ops.mean(x, -1), 2)),
            operation(lambda x: keras.ops.mean(x, [2]) / 2.0),
            marks=keras_3_only,
        ),
    ],
)
def test_another_spelling_of_a_setting_is_no_other_function(one, other, tmp_path):
    (first := small("DQN", torso=one)).save(tmp_path / "old")
    (second := small("DQN", torso=other, seed=1)).restore(tmp_path / "old")
    values, again = (each.predict([[1.0, 2.0, 4.0]], phase=rlphase.EVAL)[0]["q_values"] for each in (first, second))
    assert again == pytest.approx(values)


def rewrite(path, change, version=_migrations.VERSION):
    content = _file.read(path)
    change(content)
    _archive.write(path, "checkpoint", version, content)


@keras_3_only
@pytest.mark.parametrize(
    ("settings", "fits"), [([-1, False], True), ([1, False], False), ([2, "a later setting", False], True)]
)
def test_the_unnamed_settings_of_an_operation_in_format_2_are_compared(settings, fits, tmp_path):
    def as_format_2(content):
        wiring = [["Stack", "#0", "#2", "#0", 1], ["Mean", "#3", *settings]]
        for entries in content["architecture"]["layers"].values():
            entries[:2] = [{"kind": "Functional", "settings": {"wiring": wiring}}]

    (agent := small("DQN", torso=operation(lambda x: keras.ops.mean(x, 2)))).save(tmp_path / "old")
    rewrite(tmp_path / "old", as_format_2, version=2)
    with contextlib.nullcontext() if fits else pytest.raises(ValueError, match=r"Mean\(axis=\[1\]\).*axis=\[2\]"):
        agent.restore(tmp_path / "old")


@keras_3_only
def test_the_masks_that_keras_passes_on_are_no_part_of_a_model(tmp_path):
    def torso():
        ids = keras.Input((2,), dtype="int32")
        return keras.Model(ids, layers.GlobalAveragePooling1D()(layers.Embedding(3, 2, mask_zero=True)(ids)))

    def as_under_keras_3_15(content):
        wiring = [["NotEqual", "#0", 0], ["GlobalAveragePooling1D", "#1", "#2"]]
        for entries in content["architecture"]["layers"].values():
            entries.insert(0, {"kind": "Functional", "settings": {"wiring": wiring}})

    (agent := small("DQN", Wander(spaces.MultiDiscrete([3, 3])), torso=torso)).save(tmp_path / "old")
    rewrite(tmp_path / "old", as_under_keras_3_15, version=2)
    assert identical(agent_values(rlphase.load(tmp_path / "old")), agent_values(agent))


@keras_3_only
def test_the_slots_of_an_optimizer_may_come_in_the_order_of_either_keras(tmp_path):
    def build():
        return plain(optimizer=keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2))

    averages = [np.full(shape, index, np.float32) for index, shape in enumerate([(3, 2), (2,), (2, 3), (3,)])]
    sums = [each + 10 for each in averages]
    build().save(tmp_path / "old")
    for slots in ([*averages, *sums], [slot for pair in zip(averages, sums) for slot in pair]):

        def put_in(content, slots=slots):
            content["variables"]["optimizer"][-8:] = slots

        rewrite(tmp_path / "old", put_in)
        (agent := build()).restore(tmp_path / "old")
        restored = agent.registry.all_variables()["optimizer"]
        assert [slot.numpy().max() for slot in restored if "average" in slot.name] == [0, 1, 2, 3]
        assert [slot.numpy().max() for slot in restored if "accumulator" in slot.name] == [10, 11, 12, 13]


def test_load_and_restore_take_the_form_from_the_file_and_not_from_the_search(tmp_path, monkeypatch):
    def critic():
        first, second = keras.Input((3,)), keras.Input((3,))
        return keras.Model([first, second], layers.Dense(2)(layers.Concatenate()([first, second])))

    def build():
        env = Wander(VECTOR, spaces.Box(-1.0, 1.0, (3,)))
        return small("TD3", env, torso=None, actor_torso=lambda: MLP(()), critic_torso=critic)

    def q_values(agent):
        return agent.predict([[1.0, 2.0, 4.0]], phase=rlphase.EVAL)[0]["q_values"]

    (agent := build()).save(tmp_path / "old")
    monkeypatch.setattr(_form_search, "_declared_keys", lambda model, examples: examples.second_input and (1, 0))
    restored, tuned = build(), build()
    assert q_values(restored) != q_values(agent)
    restored.restore(tmp_path / "old")
    tuned.restore(tmp_path / "old", weights_only=True)
    assert q_values(agent) == q_values(restored) == q_values(tuned) == q_values(rlphase.load(tmp_path / "old"))


def test_a_torso_that_cannot_run_on_the_saved_form_keeps_its_own(tmp_path):
    def build(kind, seed):
        torsos = {"actor_torso": lambda: MLP(()), "critic_torso": lambda: PAIR_KINDS[kind](layers.Dense(2))}
        return small("TD3", torso=None, seed=seed, **torsos)

    (first := build("joined", 0)).save(tmp_path / "old")
    (second := build("unpacking", 1)).restore(tmp_path / "old")
    values, again = (each.predict(np.ones((1, 3)), phase=rlphase.EVAL)[0]["q_values"] for each in (first, second))
    assert again == values


def test_settings_of_training_may_differ(tmp_path):
    def build(rate, optimizer, seed):
        def torso():
            dense = layers.Dense(2, kernel_regularizer=keras.regularizers.L2(rate), name=f"layer_{seed}")
            return [dense, layers.BatchNormalization(momentum=rate), layers.Dropout(rate)]

        return small("DQN", torso=torso, optimizer=optimizer, seed=seed)

    (first := build(0.1, Adam(0.1), 0)).save(tmp_path / "old")
    (second := build(0.5, Clip(Adam(0.5, beta_1=0.5), 1.0), 1)).restore(tmp_path / "old")
    assert identical(agent_values(first), agent_values(second))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda: keras.optimizers.SGD(momentum=0.9), keras.optimizers.Adagrad),
        (lambda: keras.optimizers.RMSprop(momentum=0.9), lambda: keras.optimizers.RMSprop(centered=True)),
    ],
)
def test_another_optimizer_with_as_many_slots_is_refused(one, other, tmp_path):
    plain(optimizer=one()).save(tmp_path / "old")
    with pytest.raises(ValueError, match="For optimizer, it has.*momentum.*weights_only=True"):
        plain(optimizer=other()).restore(tmp_path / "old")


def addons(name, **options):
    return getattr(pytest.importorskip("tensorflow_addons").optimizers, name)(
        keras.optimizers.legacy.Adam(0.1), **options
    )


@pytest.mark.filterwarnings("error:.*does not resume exactly")
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: (keras.optimizers if _keras_compat.KERAS_3 else keras.optimizers.legacy).Nadam(0.1),
        lambda: addons("Lookahead", sync_period=2),
        lambda: addons("MovingAverage"),
        lambda: addons("SWA", average_period=2),
    ],
    ids=["Nadam", "Lookahead", "MovingAverage", "SWA"],
)
@pytest.mark.keras2
def test_optimizers_with_hidden_state_resume_exactly(optimizer, tmp_path):
    agent, env = plain(optimizer=optimizer()), Wander()
    agent.train(env, 16, progress=False)
    agent.save(tmp_path / "old")
    agent.train(env, 8, progress=False)
    (loaded := rlphase.load(tmp_path / "old")).train(Wander(), 8, progress=False)
    assert identical(agent_values(loaded), agent_values(agent))


def test_nadams_slots_have_one_order_in_every_keras(tmp_path):
    plain(optimizer=keras.optimizers.Nadam()).save(tmp_path / "old")
    slots = _file.read(tmp_path / "old")["variables"]["optimizer"]
    pairs = [shape for shape in [(3, 2), (2,), (2, 3), (3,)] for _ in range(2)]
    assert [slot.shape for slot in slots] == [(4,), (), *pairs, ()] and slots[-1] == 1


@pytest.mark.skipif(_keras_compat.KERAS_3, reason="needs Keras 2")
@pytest.mark.keras2
def test_keras_2s_nadam_says_that_it_does_not_resume_exactly(tmp_path):
    (agent := plain(optimizer=keras.optimizers.Nadam())).save(tmp_path / "old")
    with pytest.warns(UserWarning, match="does not resume exactly.*legacy.Nadam"):
        agent.restore(tmp_path / "old")


@pytest.mark.keras2
def test_lookahead_starts_from_the_weights_that_were_taken(saved):
    agent = plain(optimizer=(optimizer := addons("Lookahead")), seed=5)
    agent.restore(saved, weights_only=True)
    kernel = agent.networks["online"].weights[0]
    assert np.array_equal(optimizer.get_slot(kernel, "slow"), kernel)


def test_the_weights_alone_go_into_an_agent_with_other_settings(tmp_path):
    def build(dropout, **options):
        return small("SAC", torso=lambda: MLP((2,), dropout=dropout), **options)

    trained = build(0.1, settings={"normalize_observations": True})
    trained.train(env_for("SAC"), 13, progress=False)
    trained.save(tmp_path / "old")
    settings = {"normalize_observations": True, "prioritized": True}
    agent = build(0.0, seed=1, critic_optimizer=keras.optimizers.SGD(0.1), settings=settings)
    agent.restore(tmp_path / "old", weights_only=True)
    assert (agent.steps, agent.updates, agent.seed, agent.buffer.contents()["added"]) == (0, 0, 1, 0)
    for name, network in trained.networks.items():
        assert identical(agent.networks[name].get_weights(), network.get_weights()), name
    assert agent.registry.variables["temperature"][0] == trained.registry.variables["temperature"][0] != 0
    assert np.array_equal(agent.act(np.ones(3))[0], trained.act(np.ones(3))[0])
    assert agent.actor.preprocessor.normalizer.moments[0].count == 13


def test_a_learner_takes_its_weights_out_of_an_imitators_checkpoint(tmp_path):
    (imitator := small("GAIL", learner=plain(), torso=lambda: layers.Dense(2))).save(tmp_path / "old")
    (agent := plain(seed=1)).restore(tmp_path / "old", weights_only=True)
    assert identical(agent.networks["online"].get_weights(), imitator.networks["online"].get_weights())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_copying_points_to_save_and_load(duplicate):
    with pytest.raises(TypeError, match=r"agent.save\(path\).*rlphase.load\(path\)"):
        duplicate(plain())


def test_a_buffer_that_fails_to_load_leaves_the_agent_as_it_was(tmp_path, monkeypatch):
    trained, agent = (small("PPO", torso=lambda: layers.Dense(2), seed=seed) for seed in (0, 1))
    with pytest.warns(UserWarning, match="without a single update"):
        trained.train(Wander(), 5, progress=False)
        agent.train(Wander(), 3, progress=False)
    trained.save(tmp_path / "old")
    agent.save(tmp_path / "before")
    add = agent.buffer.add
    monkeypatch.setattr(agent.buffer, "add", lambda steps: add(steps) if steps.size == 3 else 1 / 0)
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        agent.restore(tmp_path / "old")
    agent.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def numbered(capacity, **settings):
    """An agent that only fills its replay."""
    settings |= {"replay_capacity": capacity, "warmup_steps": 999, "n_step": 1, "epsilon": 1.0}
    return small("DQN", torso=lambda: [], settings=settings)


def walk(agent, start, end):
    """Two envs take turns. Each shows [env, episode, time], in episodes of four steps, and pays the step's number."""
    for step in range(start, end):
        env, (episode, time) = step % 2, divmod(step // 2, 4)
        before, after = (np.array([env, episode, now], np.float32) for now in (time, time + 1))
        agent.observe(before, 0, step, after, terminated=time == 3, env_id=env)


def drawn(agent):
    """The stack of frames and the next stack of each step that can be drawn, by its number."""
    found, generator = {}, np.random.default_rng(0)
    for _ in range(40):
        arrays = agent.buffer.sample(generator, 0).arrays
        for row, reward in enumerate(arrays.rewards):
            found[int(reward)] = arrays.observations[0][row].tolist(), arrays.next_observations[0][row].tolist()
    return found


def stack(step, ahead):
    env, (episode, time) = step % 2, divmod(step // 2, 4)
    return [[env, episode, now] if now >= 0 else [0, 0, 0] for now in (time + ahead - 1, time + ahead)]


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    ("capacity", "at_once", "six_steps_later"),
    [
        # The 30 steps fill 38 rows, of which 21 are saved. Each episode's first step takes two.
        # Six more take eight rows, and one of those replaces the earlier frame of step 30.
        (11, range(24, 30), range(31, 36)),
        (100, range(16, 30), range(16, 36)),
    ],
)
def test_another_capacity_keeps_the_newest_steps(capacity, at_once, six_steps_later, prioritized, tmp_path):
    walk(old := numbered(21, frame_stack=2, prioritized=prioritized), 0, 30)
    old.save(tmp_path / "old")
    (agent := numbered(capacity, frame_stack=2, prioritized=prioritized)).restore(tmp_path / "old")
    assert drawn(agent) == {step: (stack(step, 0), stack(step, 1)) for step in at_once}
    walk(agent, 30, 36)
    assert drawn(agent) == {step: (stack(step, 0), stack(step, 1)) for step in six_steps_later}


def test_another_capacity_keeps_priorities_and_sequences(tmp_path):
    def build(capacity):
        settings = {"replay_capacity": capacity, "prioritized": True, "priority_alpha": 1.0, "n_step": 1}
        return small("DQN", torso=lambda: layers.SimpleRNN(1), settings=settings | {"sequence_length": 2, "burn_in": 0})

    walk(old := build(21), 0, 30)
    ring = old.buffer._ring
    rows = np.flatnonzero(ring._drawable)
    ring.prioritize(rows, ring.rewards[rows])
    old.save(tmp_path / "old")
    (agent := build(6)).restore(tmp_path / "old")
    # Of the fourth episodes, the times 0 to 3 of env 1 are left, and the times 2 and 3 of env 0, too few for a window.
    saved = agent.buffer.contents()
    assert saved["priorities"].tolist() == [25, 27, 0, 0, 0, 0]
    arrays = agent.buffer.sample(np.random.default_rng(0), 0).arrays
    for window, rewards, resets in zip(arrays.observations[0], arrays.rewards, arrays.windows.resets):
        time = window[0, 2]
        assert window.tolist() == [[1, 3, time], [1, 3, time + 1], [1, 3, time + 2]]
        assert rewards.tolist() == [25 + 2 * time, 27 + 2 * time] and resets.tolist() == [time == 0, False, False]
