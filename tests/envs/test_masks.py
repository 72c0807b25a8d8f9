"""Masks are found where an env offers them, and read as it means them."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlphase
from rlphase.spaces import Actions
from tests.envs.kit import QUIET, collect, counting, idle, shared
from tests.kit import VECTOR, Counting, Wander

pytestmark = [pytest.mark.filterwarnings("ignore:Training ended"), pytest.mark.filterwarnings("error:The env seems")]


class Alternating(gym.Wrapper):
    """Only the action `time % 2` is legal, which it tells in `info`, or through a method or an attribute."""

    def __init__(self, env, way="info", form=lambda legal: legal):
        super().__init__(env)
        self.way, self.form = way, form
        if way == "method":
            self.action_masks = self._mask

    def _mask(self):
        return self.form(np.arange(2) == self.env.time % 2)

    def _info(self):
        if self.way == "attribute":
            self.action_masks = self._mask()
        return {"action_mask": self._mask()} if self.way == "info" else {}

    def reset(self, **options):
        return self.env.reset(**options)[0], self._info()

    def step(self, action):
        assert action == self.env.time % 2, "an illegal action"
        return *self.env.step(action)[:4], self._info()


@pytest.mark.parametrize("way", ["info", "method", "attribute"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("outer", [lambda env: env, gym.wrappers.vector.DictInfoToList])
def test_masks_are_found_wherever_the_env_gives_them(way, mode, outer):
    def wrap(env):
        return Alternating(env, way)

    env = wrap(Counting(3)) if mode is None else outer(counting(3, 4, mode=mode, wrap=wrap))
    assert all(t.masks.tolist() == [t.observations[0][2] % 2 == a for a in (0, 1)] for t in collect(env, 12))
    assert sorted(rlphase.evaluate(shared(), env, 2).returns) == ([6, 6] if mode is None else [6, 10])


@pytest.mark.parametrize("form", [list, tuple, np.float32, np.int8])
def test_a_mask_is_anything_of_zeros_and_ones(form):
    assert [t.actions for t in collect(Alternating(Counting(3), form=form), 3)] == [0, 1, 0]


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ([0, -np.inf], "is no mask"),
        ([0.5, 0.5], "is no mask"),
        ([1, np.nan], "is no mask"),
        ([1, 2], "is no mask"),
        (["1", "0"], "is no mask"),
        ([1], "has 1 entries"),
        ([0, 0], "no legal action"),
    ],
)
def test_what_is_no_mask_is_refused_everywhere(mask, words):
    def wrap(env):
        return Alternating(env, form=lambda _: mask)

    agent, zeros = shared(), np.zeros(3)
    for use in (
        lambda: collect(wrap(Counting(3)), 1),
        lambda: collect(counting(3, 3, wrap=wrap), 1),
        lambda: rlphase.evaluate(agent, wrap(Counting(3)), 1),
        lambda: agent.predict(zeros[None], phase=rlphase.EVAL, action_mask=[mask]),
        lambda: agent.observe(zeros, 0, 0.0, zeros, terminated=False, next_action_mask=mask),
    ):
        with pytest.raises(ValueError, match=words):
            use()


@pytest.mark.parametrize(
    ("space", "mask", "action"),
    [(spaces.MultiBinary(2), [1, 0, 0, 1], [0, 1]), (spaces.Box(0.5, 0.5, (2,)), None, [0.5, 0.5])],
)
def test_the_mask_method_binds_all_discrete_actions_and_no_continuous_ones(space, mask, action):
    env = Wander(action_space=space)
    env.action_masks = lambda: mask or [True]
    agent = idle(env, "PPO")
    agent.train(env, 8, **QUIET)
    assert agent.actor.preprocessor.actions.to_env(np.array([t.actions for t in agent.seen])).tolist() == [action] * 8
    assert (rlphase.Demonstrations.record(agent, env, 1)[0].actions == action).all()


VERB_FIRST = spaces.Dict(verb=spaces.Discrete(3), item=spaces.Discrete(2))


@pytest.mark.parametrize(
    "mask",
    [
        {"item": [0, 1], "verb": [1, 0, 0]},
        ([1, 0, 0], [0, 1]),
        [[1, 0, 0], [0, 1]],
        spaces.flatten(VERB_FIRST, {"verb": 0, "item": 1}),
    ],
)
def test_a_mask_follows_the_declared_order_and_is_kept_by_sorted_key(mask):
    assert Actions(VERB_FIRST).masks.read(mask, 1).tolist() == [[0, 1, 1, 0, 0]]


def test_nested_spaces_are_read_in_the_declared_order_at_each_level():
    masks = Actions(spaces.Dict(z=spaces.Tuple([VERB_FIRST, spaces.Box(0, 1)]), a=spaces.MultiBinary(1))).masks
    forms = [1, 0, 0, 0, 1, 1, 0], (({"item": [0, 1], "verb": [1, 0, 0]}, None), [1, 0])
    for mask in (*forms, {"a": [1, 0], "z": [1, 0, 0, 0, 1]}):
        assert masks.read(mask, 1).tolist() == [[1, 0, 0, 1, 1, 0, 0]]


def test_a_batch_of_masks_may_go_by_parts_or_by_rows():
    rows = [{"verb": [1, 0, 0], "item": [0, 1]}, {"verb": [0, 1, 0], "item": [1, 0]}]
    parts = {key: np.array([row[key] for row in rows]) for key in VERB_FIRST}
    for batch in (rows, parts, tuple(parts.values()), ([1, 0, 0, 0, 1], [0, 1, 0, 1, 0])):
        assert Actions(VERB_FIRST).masks.read_batch(batch, 2).tolist() == [[0, 1, 1, 0, 0], [1, 0, 0, 1, 0]]


@pytest.mark.parametrize(
    ("mask", "words"),
    [({"act": [1, 0, 0], "obj": [0, 1]}, "keys of the space"), (([0, 1], [1, 0, 0]), "in the order of the space")],
)
def test_a_mask_for_another_layout_is_refused(mask, words):
    with pytest.raises(ValueError, match=words):
        Actions(VERB_FIRST).masks.read(mask, 1)


class Verbs(Wander):
    """Allows only verb 0 with item 1, by a joined mask in its observation."""

    def __init__(self, action_space=VERB_FIRST):
        super().__init__(spaces.Dict(x=VECTOR, action_mask=spaces.MultiBinary(5)), action_space)

    def _show(self):
        mask = spaces.flatten(self.action_space, {"verb": 0, "item": 1}).astype(np.int8)
        return {"x": np.ones(3, np.float32), "action_mask": mask}, {}

    def step(self, action):
        assert action == {"verb": 0, "item": 1}
        return self._show()[0], 1.0, True, False, {}


def test_training_evaluation_and_export_read_the_order_of_the_env(tmp_path):
    agent = idle(Verbs(), "PPO")
    item_first = spaces.Dict(item=spaces.Discrete(2), verb=spaces.Discrete(3))
    for env in (Verbs(), SyncVectorEnv([Verbs] * 2), Verbs(item_first)):
        agent.train(env, 2, **QUIET)
        assert rlphase.evaluate(agent, env, 2).mean_return == 1
    agent.export(tmp_path / "policy")
    policy = tf.saved_model.load(tmp_path / "policy")
    batch = {key: value[None] for key, value in Verbs().reset()[0].items()}
    actions = policy.act(batch, policy.initial_state(1))[0]
    flat = policy.signatures["serving_default"](observation_x=batch["x"], action_mask=batch["action_mask"] == 1)
    assert (actions["verb"], actions["item"]) == (flat["action_verb"], flat["action_item"]) == (0, 1)


class Offering(gym.Wrapper):
    """Offers a mask under any name, in `info` or as a method."""

    def __init__(self, env, name, way):
        super().__init__(env)
        self.info = {name: np.ones(2, bool)} if way == "info" else {}
        if way == "method":
            setattr(self, name, lambda: np.ones(2, bool))

    def step(self, action):
        return *self.env.step(action)[:4], dict(self.info)


@pytest.mark.parametrize(
    ("name", "way"), [("action_masks", "info"), ("mask", "info"), ("legal_actions", "info"), ("action_mask", "method")]
)
@pytest.mark.parametrize("count", [None, 2])
def test_a_mask_that_is_not_read_draws_one_warning(name, way, count):
    def wrap(env):
        return Offering(env, name, way)

    env = wrap(Counting(3)) if count is None else counting(3, 3, wrap=wrap)
    for use in (lambda: collect(env, 8), lambda: rlphase.evaluate(shared(), env, 2)):
        with pytest.warns(UserWarning, match=f"legal actions in .*{name}") as warnings:
            use()
        assert len(warnings) == 1


def test_masks_that_observations_hide_draw_a_warning():
    def with_mask(name):
        return Wander(spaces.Dict({"x": VECTOR, name: spaces.MultiBinary(2)}))

    for env in (with_mask("mask"), gym.wrappers.FlattenObservation(with_mask("action_mask"))):
        with pytest.warns(UserWarning, match="legal actions in .*observation"):
            idle(env).train(env, 1, **QUIET)


def test_each_env_of_a_vector_env_may_give_its_mask_in_its_own_way():
    def both(way):
        env = Alternating(Counting(3), "method")
        env.way = way
        return env

    transitions = collect(SyncVectorEnv([lambda: both("info"), lambda: both("method")]), 8)
    assert [t.masks.sum() for t in transitions] == [1] * 8


def test_a_function_is_given_the_mask_if_it_asks_for_it():
    env = counting(3, 3, 3, wrap=Alternating)  # The spare env must be played by its mask too.
    assert rlphase.evaluate(lambda _, action_mask: action_mask.argmax(), env, 2).mean_return == 6
