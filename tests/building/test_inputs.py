"""Each network gets its inputs in the form that it was written for, in every agent."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import rlphase
from rlphase import EVAL, TRAIN, _compiled, _tf_internals
from rlphase.networks import MLP, NestMap, unwrap
from tests.kit import (
    AGENTS,
    ROOT,
    TORQUE,
    TWO,
    VECTOR,
    Wander,
    agent_values,
    identical,
    keras_3_only,
    layers,
    small,
    values,
)
from tests.networks.models import PAIR_KINDS, Through, Written, X, built

WORDS = spaces.Discrete(50_000, start=1)
FIVE = spaces.Discrete(5)
ROLLOUT = {"train_every": 8, "batch_size": 8}


def counting(size, name="table"):
    """An Embedding whose one feature is the id."""
    table = keras.initializers.Constant(np.arange(size, dtype=np.float32)[:, None])
    return layers.Embedding(size, 1, embeddings_initializer=table, name=name)


def seen_by(agent, name, observations, second=None):
    """The outputs of a network's torso."""
    preprocessor, network = agent._preprocessor, agent.networks[name]
    leaves = [tf.constant(leaf) for leaf in preprocessor.observations.pick(observations)]
    return network.parts[0](preprocessor.inputs(network, leaves, second), phase=EVAL)[0].numpy().tolist()


def dqn(space, torso, **options):
    return small("DQN", Wander(space), torso=torso, **options)


@pytest.fixture
def no_wide_one_hots(monkeypatch):
    one_hot = tf.one_hot

    def narrow(indices, depth, *args, **kwargs):
        if depth > 100:
            pytest.fail(f"A one-hot of width {depth} was made.")
        return one_hot(indices, depth, *args, **kwargs)

    monkeypatch.setattr(tf, "one_hot", narrow)


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_trains_a_large_embedding_without_one_hots(name, no_wide_one_hots):
    env = Wander(WORDS, TORQUE if name in ("SAC", "TD3", "XQC") else TWO)
    undelayed = {"policy_delay": 1}
    settings = {"PPO": ROLLOUT, "TRPO": ROLLOUT, "PQN": ROLLOUT, "TD3": undelayed, "XQC": undelayed}.get(name)
    agent = small(name, env, torso=lambda: [layers.Embedding(50_000, 2, name="table")], settings=settings)
    tables = [unwrap(net, name="table").embeddings for key, net in agent.networks.items() if "target" not in key]
    before = values(tables)
    agent.train(env, 16 if name in ("GAIL", "AIRL", "A2C") else 12, progress=False)
    moved = [np.flatnonzero((old != new).any(axis=1)) for old, new in zip(before, values(tables))]
    assert all(len(rows) and rows.min() > 1 for rows in moved)


def test_the_audit_gives_ids_and_pairs_too(no_wide_one_hots):
    assert rlphase.audit(lambda: [layers.Embedding(50_000, 2), layers.GRU(2)], WORDS).problems == ()
    assert rlphase.audit(lambda: PAIR_KINDS["unpacking"](layers.Dense(2)), VECTOR, TORQUE).problems == ()
    (problem,) = rlphase.audit(lambda: layers.Embedding(40_000, 2), WORDS).problems
    assert "Give it input_dim=50000" in problem


def test_ids_are_for_one_network_and_one_leaf():
    inner = spaces.Tuple([spaces.Discrete(3), spaces.MultiDiscrete([4, 6], start=[1, -2])])
    space = spaces.Dict(pair=inner, word=FIVE)

    def actor():
        return NestMap({"pair": NestMap([None, counting(6, "first")]), "word": counting(5)})

    agent = small("PPO", Wander(space), torso=None, actor_torso=actor, critic_torso=lambda: MLP(()))
    observations = {"pair": ([1], [[4, 3]]), "word": [2]}
    assert seen_by(agent, "actor", observations) == [[0, 1, 0, 3, 5, 2]]
    assert np.flatnonzero(seen_by(agent, "critic", observations)).tolist() == [1, 3 + 3, 7 + 5, 13 + 2]


def test_a_functional_model_declares_the_form_of_each_leaf():
    def torso():
        shapes = {"a": (5,), "b": (1,), "c": ()}
        inputs = {key: keras.Input(shape, name=key) for key, shape in shapes.items()}
        embedded = [layers.Flatten()(counting(5, key + "_table")(inputs[key])) for key in "bc"]
        return keras.Model(inputs, layers.Concatenate()([inputs["a"], *embedded]))

    agent = dqn(spaces.Dict(a=FIVE, b=FIVE, c=FIVE), torso)
    assert seen_by(agent, "target", {"a": [1], "b": [3], "c": [4]}) == [[0, 1, 0, 0, 0, 3, 4]]


def test_a_subclassed_model_may_embed_each_entry_apart():
    def call(ids, first, second):
        return tf.concat([first(ids[:, 0]), second(ids[:, 1])], axis=1)

    agent = dqn(spaces.MultiDiscrete([3, 9]), lambda: Written(call, counting(3, "first"), counting(9)))
    assert seen_by(agent, "online", [[2, 8], [1, 0]]) == [[2, 8], [1, 0]]


@pytest.mark.parametrize(
    "torso",
    [
        lambda: Through(counting(2000)),
        lambda: Written(lambda one_hots, table: table(tf.argmax(one_hots, axis=-1)), counting(2000)),
    ],
    ids=["hidden", "own argmax"],
)
def test_a_wide_observation_reaches_an_embedding_that_the_first_guess_gets_wrong(torso):
    assert seen_by(dqn(spaces.Discrete(2000), torso), "target", [1999, 7]) == [[1999], [7]]


def test_stacked_ids_repeat_the_first_frame_before_an_episode():
    agent = dqn(spaces.Discrete(5, start=1), lambda: counting(5), settings={"frame_stack": 3})
    padding = agent._preprocessor.padding[0].item()
    stacks = [[padding, padding, 4], [padding, 4, 1], [4, 1, 5]]
    assert np.squeeze(seen_by(agent, "online", stacks)).tolist() == [[3, 3, 3], [3, 3, 0], [3, 0, 4]]
    agent.train(Wander(agent.observation_space), 12, progress=False)
    assert agent.updates


@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_a_recurrent_model_on_ids_trains(name):
    def torso():
        return keras.Sequential([keras.Input((None,)), layers.Embedding(5, 2, name="table"), layers.SimpleRNN(2)])

    env, settings = Wander(FIVE), {"sequence_length": 2} | ({"burn_in": 1} if name == "DQN" else ROLLOUT)
    agent = small(name, env, torso=torso, settings=settings)
    table = unwrap(agent.policy.networks[0], name="table").embeddings
    before = table.numpy()
    agent.train(env, 12, progress=False)
    assert agent.policy.recurrent
    assert (table.numpy() != before)[2:].any()


def test_ids_and_a_hidden_frozen_layer_compile_and_export(tmp_path):
    frozen = built(layers.Dense(2, kernel_initializer=keras.initializers.Constant([[1, -1]] * 3), trainable=False))

    def network():
        table = keras.initializers.Constant(np.repeat([[1.0], [-1.0], [1.0], [-1.0], [-1.0]], 3, axis=1))
        return [layers.Embedding(5, 3, embeddings_initializer=table), Through(frozen)]

    agent = dqn(spaces.Discrete(5, start=10), None, network=network, mode="xla")
    agent.train(Wander(agent.observation_space), 12, progress=False)
    agent.export(tmp_path / "policy")
    policy = tf.saved_model.load(str(tmp_path / "policy"))
    assert agent.updates
    assert policy.act(tf.range(10, 15, dtype=tf.int64), ())[0].numpy().tolist() == [0, 1, 0, 1, 1]


def test_a_model_that_runs_on_one_hots_alone_keeps_them_and_warns():
    with pytest.warns(UserWarning, match="gets the observation as one-hots, and not as ids.*input_dim=5"):
        agent = dqn(FIVE, lambda: [counting(2), layers.Flatten()])
    assert seen_by(agent, "online", [3]) == [[0, 0, 0, 1, 0]]


def test_ids_that_half_precision_would_round_are_refused():
    with pytest.raises(ValueError, match='as float16, which rounds those above 2048.*dtype="int32"'):
        dqn(WORDS, lambda: keras.Sequential([keras.Input((), dtype="float16"), layers.Embedding(50_000, 1)]))


@keras_3_only
@pytest.mark.parametrize("name", ["embedding", "hidden_dropout"])
def test_a_checkpoint_of_format_1_acts_as_it_did(name, tmp_path):
    """The first release wrote the fixtures, and gave these values."""

    def hidden_dropout():
        dropout = layers.Dropout(0.5)
        return [layers.Dense(2), layers.Lambda(lambda x: dropout(x))]

    torso, expected = {
        "embedding": (
            lambda: [layers.Embedding(3, 2), layers.Flatten()],
            [[0.036217, -0.013985], [-0.027236, -0.014169], [-0.005329, 0.016123]],
        ),
        "hidden_dropout": (hidden_dropout, [[0.498605, -0.355623], [-0.113272, -0.192822], [-0.203673, 0.055726]]),
    }[name]
    path = ROOT / "tests" / "fixtures" / f"version_1_{name}.ckpt"
    for _ in range(2):  # The second time from what the restored agent saves.
        agent = dqn(spaces.Discrete(3), torso, settings={"dueling": False, "normalize_observations": False})
        agent.restore(path)
        assert agent.predict(np.arange(3), phase=EVAL)[0]["q_values"] == pytest.approx(np.array(expected), abs=1e-5)
        agent.save(path := tmp_path / "again")


def test_a_critic_on_a_pair_learns_bit_for_bit_as_one_on_the_joined_vector():
    def trained(kind):
        env = Wander(VECTOR, TORQUE)
        torsos = {"actor_torso": lambda: MLP((2,)), "critic_torso": lambda: PAIR_KINDS[kind](layers.Dense(3))}
        agent = small("TD3", env, torso=None, **torsos)
        agent.train(env, 12, progress=False)
        assert agent.updates
        return agent_values(agent)

    assert identical(trained("unpacking"), trained("joined"))


def test_a_critic_may_name_the_entries_of_a_dict_and_the_action():
    def critic():
        inputs = [keras.Input((1,), name=name) for name in ("y", "torque", "x")]
        return keras.Model(inputs, layers.Concatenate()(inputs))

    env = Wander(spaces.Dict(x=TORQUE, y=TORQUE), TORQUE)
    agent = small("SAC", env, torso=None, actor_torso=lambda: MLP(()), critic_torso=critic)
    assert seen_by(agent, "target_critic_2", {"x": [[1.0]], "y": [[-2.0]]}, tf.constant([[0.5]])) == [[-2, 0.5, 1]]


def test_a_critic_may_nest_a_dict_with_ids_and_the_action():
    def critic():
        observation, action = {"word": keras.Input((), name="word")}, keras.Input((1,), name="action")
        return keras.Model([observation, action], layers.Concatenate()([counting(5)(observation["word"]), action]))

    env = Wander(spaces.Dict(word=FIVE), TORQUE)
    agent = small("TD3", env, torso=None, actor_torso=lambda: MLP(()), critic_torso=critic)
    assert seen_by(agent, "critic_2", {"word": [3]}, tf.constant([[0.5]])) == [[3, 0.5]]


@pytest.mark.parametrize("only", [False, True])
def test_a_discriminator_embeds_observations_and_actions(only):
    def network():
        first, second = keras.Input((), dtype="int32"), keras.Input((1,))
        tens = layers.Rescaling(10.0)(counting(5)(first))
        return keras.Model([first, second], layers.Add()([tens, layers.Flatten()(counting(5, "second")(second))]))

    env = Wander(FIVE, spaces.Discrete(4, start=1))
    learner, settings = small("PPO", env, torso=lambda: MLP(())), {"observations_only": only}
    agent = small("GAIL", env, torso=None, network=network, learner=learner, settings=settings)
    assert agent.reward([4, 2], [4, 1], next_observations=[3, 0]).tolist() == [43, 20]


def test_a_critic_that_fits_no_form_is_refused_with_the_fix():
    def encoder():
        return keras.Sequential([keras.Input((3,)), layers.Dense(2)])

    (problem,) = rlphase.audit(encoder, VECTOR, TORQUE).problems
    assert "keras.Model([observation, action], ...)" in problem
    (problem,) = rlphase.audit(lambda: NestMap({"left": None, "right": None}), VECTOR, TORQUE).problems
    assert 'Name them "observation" and "action"' in problem


def test_a_layer_whose_class_is_private_can_be_traced():
    class _Twice(layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    network = rlphase.as_network([_Twice()])
    assert np.array_equal(tf.function(lambda: network(X, phase=TRAIN)[0], autograph=False)(), 2 * X)


def test_a_hidden_layer_that_is_run_through_its_call_method_warns():
    with pytest.warns(UserWarning, match=r"Dropout 'bare' is run through its `call` method"):
        dqn(VECTOR, lambda: Through(layers.Dropout(0.5, name="bare").call))


def test_a_device_with_no_xla_compiler_falls_back_to_a_graph(monkeypatch):
    direct_call = _tf_internals.direct_call

    def no_compiler(arrays):
        raise tf.errors.NotFoundError(None, None, "could not find registered platform")

    def without_xla(trace, *, inline):
        return no_compiler if inline else direct_call(trace, inline=False)

    monkeypatch.setattr(_tf_internals, "direct_call", without_xla)
    compiler, arguments = _compiled.Compiler("auto"), (lambda x: [x + 1], np.array([1.0, 2.0]))
    with pytest.warns(UserWarning, match="runs in graph mode.*could not find registered platform"):
        assert compiler.run(*arguments)[0].tolist() == [2, 3]
    assert compiler.mode == "graph"
    with pytest.raises(tf.errors.NotFoundError):
        _compiled.Compiler("xla").run(*arguments)


def uneven(entries):
    return spaces.MultiDiscrete(2 + np.arange(entries) % 3)


@pytest.mark.parametrize("space", [spaces.MultiBinary, uneven])
def test_the_graphs_of_ppo_and_gail_do_not_grow_with_the_entries_of_an_action(space, monkeypatch):
    counts, direct_call = [], _tf_internals.direct_call

    def counted(trace, *, inline):
        graph = trace.graph.as_graph_def()
        counts[-1].append(len(graph.node) + sum(len(function.node_def) for function in graph.library.function))
        return direct_call(trace, inline=inline)

    monkeypatch.setattr(_tf_internals, "direct_call", counted)
    for entries in (4, 400):
        counts.append([])
        env, options = Wander(VECTOR, space(entries)), {"torso": lambda: MLP(()), "mode": "graph"}
        sgd = {name: keras.optimizers.SGD() for name in ("actor_optimizer", "critic_optimizer")}
        learner = small("PPO", env, settings=ROLLOUT, **options, **sgd)
        agent = small("GAIL", env, learner=learner, optimizer=keras.optimizers.SGD(), **options)
        agent.train(env, 8, progress=False)
        assert agent.updates
    assert len(counts[0]) >= 3  # The discriminator's update, its rewards, and PPO's update.
    assert counts[1] == counts[0]


def test_a_dropped_agent_is_freed():
    agent = dqn(FIVE, lambda: [layers.Embedding(5, 2)], mode="graph")
    agent.act(0)
    references = [weakref.ref(each) for each in (agent, agent._compiler, *agent.networks.values())]
    del agent
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
