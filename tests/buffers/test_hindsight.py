import collections
import itertools
import json
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase import Hindsight
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.inputs._spec import Spec
from rlphase.parts import ReplayBuffer, Transitions
from tests.buffers.kit import Ladder, dqn, ladder
from tests.kit import TWO, VECTOR, StepCounter, agent_values, identical

pytestmark = pytest.mark.filterwarnings("error:compute_")

GOAL = spaces.Box(-1e6, 1e6, (2,), np.float32)
"""A cell, which is all that the functions look at, and the number of the observation that achieved it, or -1."""
SPACE = spaces.Dict(achieved_goal=GOAL, desired_goal=GOAL, observation=spaces.Box(0, 1e6, (), np.float32))


def reward_of(achieved, desired, info):
    return (achieved[..., 0] == desired[..., 0]) - 1.0


def reached(achieved, desired, info):
    return achieved[..., 0] == desired[..., 0]


def never(achieved, desired, info):
    return False


def replay(capacity=100, space=SPACE, frame_stack=1, networks=(), **options):
    spec = Spec(Preprocessor(space, TWO, frame_stack=frame_stack, normalize=True), networks, {})
    return ReplayBuffer(spec, capacity=capacity, discount=0.5, batch_size=300, warmup_steps=0, **options)


class Seen(NamedTuple):
    number: int
    cell: int
    goal: int
    crashed: bool = False

    def leaves(self):
        return [np.float32([[self.cell, self.number]]), np.float32([[self.goal, -1]]), np.float32([self.number])]


def add(memory, before, after, *, env_id=0, first=False, terminated=False, reward=None, next_mask=None):
    reward = (after.cell == after.goal) - 1.0 if reward is None else reward
    columns = np.array([0]), np.float32([reward]), np.array([terminated])
    ids, first = np.array([env_id]), np.array([first])
    memory.add(Transitions(ids, first, before.leaves(), None, [], *columns, after.leaves(), next_mask, []))


def play(memory, cells, goal, *, terminated=False, start=1, **last):
    """Adds one episode, whose observations are numbered from `start`."""
    seen = [Seen(start + time, cell, goal) for time, cell in enumerate(cells)]
    for before, after in itertools.pairwise(seen):
        ending = {"terminated": terminated, **last} if after is seen[-1] else {}
        add(memory, before, after, first=before is seen[0], **ending)
    return memory


def draw(memory, seed=0):
    return memory.sample(np.random.default_rng(seed), 0).arrays


def outcomes(memory):
    """The distinct (observation, goal's cell, reward, terminated) of a batch."""
    batch = draw(memory)
    return set(zip(batch.observations[2], batch.observations[1][:, 0], batch.rewards, batch.terminated))


def expected_step(episode, time, goal, *, n_step, frame_stack, ends_on_success):
    """The plain model: a step's frames, return, discount and next frames under a goal `[cell, number]`."""

    def frames(time):
        shown = [episode[each] if each >= 0 else None for each in range(time - frame_stack + 1, time + 1)]
        return [[x.cell, x.number, *goal, x.number] if x else [0] * 5 for x in shown]

    total, weight, now = 0.0, 1.0, time
    while now < min(time + n_step, len(episode) - 1) and weight:
        now += 1
        success = episode[now].cell == goal[0]
        total += weight * (success - 1)
        weight *= 0.0 if episode[now].crashed or (success and ends_on_success) else 0.5
    return frames(time), total, weight, frames(now)


@pytest.mark.parametrize("seed", range(24))
def test_relabeled_batches_equal_those_of_a_plain_model(seed):
    generator = np.random.default_rng(seed)
    ends_on_success, has_function, is_final = seed % 2 == 0, seed % 4 < 2, seed % 3 == 0
    sizes = {"n_step": int(generator.integers(1, 5)), "frame_stack": int(generator.integers(1, 4))}
    hindsight = Hindsight(
        strategy="final" if is_final else "future",
        compute_reward=reward_of,
        compute_terminated=(reached if ends_on_success else never) if has_function else None,
    )
    options = sizes | {"hindsight": hindsight, "prioritized": seed % 5 == 0}
    memory = replay(int(generator.integers(35, 70)), **options)
    places, running = {}, {}

    def see(episode, goal, may_crash):
        cell = int(generator.integers(5))
        episode.append(Seen(len(places) + 1, cell, goal, may_crash and cell != goal and generator.random() < 0.1))
        places[episode[-1].number] = episode, len(episode) - 1
        return episode[-1]

    checked = 0
    for count, env_id in enumerate(np.concatenate([generator.permutation(3) for _ in range(70)]).tolist()):
        if first := env_id not in running:
            see(running.setdefault(env_id, []), int(generator.integers(5)), may_crash=False)
        before = running[env_id][-1]
        after = see(running[env_id], before.goal, may_crash=True)
        terminated = after.crashed or (ends_on_success and after.cell == after.goal)
        add(memory, before, after, env_id=env_id, first=first, terminated=terminated)
        if terminated or generator.random() < 0.05:
            del running[env_id]
        if count == 150:
            saved, memory = memory, replay(int(generator.integers(35, 70)), **options)
            memory.load_contents(memory.fit_contents(saved.layout(), saved.contents()))
        if count < 30 or generator.random() > 0.04:
            continue
        batch = draw(memory, count)
        frames, next_frames = (
            np.concatenate([leaf.reshape(300, sizes["frame_stack"], -1) for leaf in leaves], axis=2).tolist()
            for leaves in (batch.observations, batch.next_observations)
        )
        assert np.array_equal(batch.terminated, batch.discounts == 0)
        for found in zip(frames, batch.rewards, batch.discounts, next_frames):
            *_, cell, source, number = found[0][-1]
            episode, time = places[number]
            later = episode[-1:] if is_final else episode[time + 1 :]
            assert (cell, source) in [(episode[0].goal, -1), *((x.cell, x.number) for x in later)]
            assert found == expected_step(episode, time, [cell, source], ends_on_success=ends_on_success, **sizes)
            checked += source > 0
    assert checked > 300


def test_the_share_is_kept_and_every_later_goal_is_as_likely():
    memory = play(replay(hindsight=Hindsight(share=0.6, compute_reward=reward_of)), [0, 1, 2, 3], goal=9)
    batches = [draw(memory, seed).observations for seed in range(30)]
    counts = collections.Counter(pair for each in batches for pair in zip(each[2], each[1][:, 0]))
    shares = {(1, 1): 0.2, (1, 2): 0.2, (1, 3): 0.2, (2, 2): 0.3, (2, 3): 0.3, (3, 3): 0.6}
    shares |= {(number, 9): 0.4 for number in (1, 2, 3)}
    assert {pair: count / 3000 for pair, count in counts.items()} == pytest.approx(shares, abs=0.04)


def test_an_episode_may_outlast_the_ring_many_times():
    memory = replay(6, hindsight=Hindsight(share=1.0, compute_reward=reward_of))
    for time in range(40):
        add(memory, Seen(time, time, 99), Seen(time + 1, time + 1, 99))
        starts = range(max(0, time - 4), time + 1)
        assert {each[:2] for each in outcomes(memory)} == {(x, y) for x in starts for y in range(x + 1, time + 2)}


def test_without_compute_terminated_a_dense_reward_shows_where_success_begins():
    def closeness(achieved, desired, info):
        return -np.abs(achieved[..., 0] - desired[..., 0])

    memory = replay(hindsight=Hindsight(strategy="final", share=1.0, compute_reward=closeness))
    for start, cells, ended in ((1, [0, 7], False), (11, [0, 2], True), (21, [0, 8], True)):  # At 8, the goal 9 is met.
        play(memory, cells, goal=9, start=start, terminated=ended, reward=cells[-1] - 9)
    for time, (before, after) in enumerate([(9, 3), (3, 4), (4, 5)]):
        add(memory, Seen(31 + time, before, 50), Seen(32 + time, after, 50), first=not time, reward=after - 50)
    assert {each for each in outcomes(memory) if each[0] > 30} == {
        (31, 5, -2, False),
        (32, 5, -1, True),
        (33, 5, 0, True),
    }


def test_a_crash_keeps_its_penalty_under_a_new_goal_and_a_success_loses_its_bonus():
    memory = replay(hindsight=Hindsight(share=1.0, compute_reward=reward_of, compute_terminated=reached))
    play(memory, [0, 1], goal=9, terminated=True, reward=-1.0 - 5)
    play(memory, [0, 2], goal=2, terminated=True, reward=0.0 + 7, start=11)
    with pytest.warns(UserWarning, match="compute_reward gives -1 .* gave -6"):
        assert outcomes(memory) == {(1, 1, -5, True), (11, 2, 0, True)}


def test_what_endings_have_shown_is_saved_even_after_the_ring_has_dropped_them():
    options = {"capacity": 6, "hindsight": Hindsight(strategy="final", share=1.0, compute_reward=reward_of)}
    saved, memory = replay(**options), replay(**options)
    draw(play(saved, [0, 1, 2], goal=2, terminated=True))
    play(saved, [0, 1, 2, 3, 4, 5], goal=9, start=11)
    memory.load_contents(memory.fit_contents(saved.layout(), saved.contents()))
    assert (15, 5, 0, True) in outcomes(memory)


def test_a_success_that_is_none_under_a_new_goal_leaves_actions_to_bootstrap_from():
    def exactly(achieved, desired, info):  # It knows a real goal by its number, so no new goal ends an episode.
        return reached(achieved, desired, info) & (desired[..., 1] < 0)

    memory = replay(hindsight=Hindsight(compute_reward=reward_of, compute_terminated=exactly))
    batch = draw(play(memory, [0, 1], goal=1, terminated=True, next_mask=np.zeros((1, 2), bool)))
    assert set(zip(batch.terminated, batch.next_masks.all(axis=1))) == {(True, False), (False, True)}


def in_place(achieved, desired, info):
    desired -= achieved
    return desired[..., 0] == 0


def abstract(achieved, desired, info):
    raise NotImplementedError


@pytest.mark.parametrize(
    "function",
    [
        lambda a, d, info: True if a[0] == d[0] else False,  # noqa: SIM210
        lambda a, d, info: bool(np.linalg.norm((a - d)[..., 0]) < 0.5),
        lambda a, d, info: np.full(a.shape[:-1], np.all(a[..., 0] == d[..., 0])),
        lambda a, d, info: a[:, :1] == d[:, :1],
        in_place,
    ],
    ids=["no batch", "one value", "one value repeated", "only batches", "in place"],
)
def test_functions_of_any_habit_give_right_results(function):
    hindsight = Hindsight(share=1.0, compute_reward=lambda *x: function(*x) - 1.0, compute_terminated=function)
    expected = {(1, 1, 0, True), (1, 2, -1, False), (2, 2, 0, True)}
    assert outcomes(play(replay(hindsight=hindsight), [0, 1, 2], goal=9)) == expected


def test_a_compute_terminated_that_is_not_implemented_counts_as_absent():
    memory = replay(hindsight=Hindsight(share=1.0, compute_reward=reward_of, compute_terminated=abstract))
    assert (1, 1, 0, True) in outcomes(play(memory, [0, 1, 2], goal=2, terminated=True))


@pytest.mark.parametrize(
    ("functions", "ending", "message"),
    [
        ({}, {"reward": 5.0}, "compute_reward gives 0 .* gave 5"),
        ({"compute_terminated": reached}, {}, "compute_terminated gives True .* gave False"),
        ({"compute_terminated": never}, {"terminated": True}, "compute_terminated gives False .* gave True"),
    ],
)
def test_a_function_that_disagrees_with_step_draws_one_warning_however_late(functions, ending, message):
    memory = play(replay(hindsight=Hindsight(compute_reward=reward_of, **functions)), [0, 1], goal=2)
    draw(memory)
    with pytest.warns(UserWarning, match=message):
        draw(play(memory, [0, 1, 2], goal=2, **ending))
    draw(play(memory, [0, 1, 2], goal=2, **ending))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, d, info: reward_of(a, d, info) - info["cost"], r"compute_reward reads info\['cost'\]"),
        (lambda a, d, info: reward_of(a, d, info) - info.get("cost", 0), r"compute_reward reads info\['cost'\]"),
        (lambda a, d, info: [each["cost"] for each in info], "compute_reward reads info,"),
        (lambda a, d, info: None, "compute_reward must give one finite number"),
        (lambda a, d, info: a - d, "compute_reward must give one finite number"),
        (None, r"Hindsight needs compute_reward.*`observe`"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused_by_name(function, message):
    with pytest.raises(ValueError, match=message):
        draw(play(replay(hindsight=Hindsight(compute_reward=function)), [0, 1], goal=2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replay(space=VECTOR, hindsight=True), r'spaces.Dict\({"observation".*got Box'),
        (lambda: replay(space=spaces.Dict(desired_goal=GOAL), hindsight=True), "two goals"),
        (lambda: replay(space=spaces.Dict(desired_goal=GOAL, achieved_goal=VECTOR), hindsight=True), "same shape"),
        (lambda: replay(networks=(StepCounter(),), hindsight=True), "network with state"),
        (lambda: play(replay(hindsight=True), [0, 1], 2).sample(np.random.default_rng(0), 0, len), "GAIL and AIRL"),
        (lambda: rlphase.SACConfig(hindsight="future"), "hindsight must be True, False or"),
        (lambda: Hindsight(strategy="episode"), "strategy must be one of"),
        (lambda: Hindsight(share=4), "share must be"),
        (lambda: Hindsight(compute_reward=1.0), "compute_reward must be a function"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_dqn_learns_new_goals_from_single_steps_unless_n_step_is_given():
    configs = {"hindsight": True}, {"hindsight": True, "n_step": 8}, {}
    assert [rlphase.DQNConfig(**each).n_step for each in configs] == [1, 8, 8]


def test_scaled_rewards_leave_room_for_the_values_of_new_goals():
    hindsight = Hindsight(compute_reward=lambda *pair: 8.0 * reached(*pair))
    memory = play(replay(hindsight=hindsight, normalize_rewards=True, value_limit=5.0), [0, 1], goal=9, reward=0.0)
    assert set(draw(memory).rewards) == {0, 2.5}  # At a discount of 0.5, earning that for ever is worth 5.


def test_both_goals_are_standardized_by_the_values_of_both():
    preprocessor = Preprocessor(SPACE, TWO, normalize=True)
    ReplayBuffer(Spec(preprocessor, (), {}), capacity=10, hindsight=True)
    for cell in (100, 500):
        preprocessor.normalizer.add(Seen(0, cell, goal=300).leaves())
    preprocessor.normalizer.publish()
    features = preprocessor.features(Seen(0, 500, goal=500).leaves())
    # 100, 300, 500 and 300 have the mean 300 and the deviation 100 * sqrt(2).
    assert [float(features[key][0, 0]) for key in ("achieved_goal", "desired_goal")] == pytest.approx([2**0.5] * 2)


@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_the_functions_are_found_in_vector_envs_and_steps_count_once(kind):
    agent = dqn()
    env = gym.wrappers.vector.RecordEpisodeStatistics(kind([ladder] * 2, autoreset_mode="SameStep"))
    agent.train(env, 16, progress=False)
    env.close()
    batch = draw(agent.buffer)
    assert (agent.steps, agent.updates, agent.buffer.contents()["added"]) == (16, 1, 16)
    assert np.array_equal(batch.terminated, batch.next_observations[0] == batch.next_observations[1])


def test_an_env_without_compute_reward_is_refused_before_its_first_step():
    agent, env = dqn(), Ladder()
    env.compute_reward = None
    with pytest.raises(ValueError, match="Hindsight needs compute_reward"):
        agent.train(env, 16, progress=False)
    assert agent.steps == 0


def test_a_loaded_agent_resumes_exactly(tmp_path):
    whole = dqn(Hindsight(share=0.5), prioritized=True)
    env = ladder()
    whole.train(env, 42, progress=False)
    whole.save(tmp_path / "agent.ckpt")
    whole.train(env, 16, progress=False)
    resumed = rlphase.load(tmp_path / "agent.ckpt")
    resumed.train(ladder(), 16, progress=False)
    assert resumed.config.hindsight == Hindsight(share=0.5)
    assert identical(agent_values(whole), agent_values(resumed))


def test_a_loaded_agent_acts_without_its_functions_and_asks_for_them_to_train(tmp_path, capsys):
    hindsight = Hindsight(compute_reward=Ladder().compute_reward)
    agent = dqn(hindsight)
    agent.train(ladder(), 16, progress=False, run_dir=tmp_path)
    assert "share=0.8" in json.loads((tmp_path / "config.json").read_text())["config"]["hindsight"]
    loaded = rlphase.load(tmp_path)
    observation, _ = Ladder().reset(seed=0)
    assert loaded.act(observation)[0] == agent.act(observation)[0]
    loaded.summary()
    assert "next_action" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"pass them again: rlphase.load\(path, hindsight="):
        loaded.train(ladder(), 8, progress=False)
    given = rlphase.load(tmp_path, hindsight=hindsight)
    given.train(ladder(), 8, progress=False)
    assert given.updates == 2


def test_observe_and_train_offline_relabel_with_the_given_function():
    asked = set()

    def compute_reward(achieved, desired, info):
        asked.update(np.ravel(desired["rung"]).tolist())
        return (achieved["rung"] == desired["rung"]) - 1.0

    def learned_goals():
        """Those that the function is asked about once it has been tried."""
        found = set(asked)
        asked.clear()
        return found

    observations = [{"achieved_goal": {"rung": rung}, "desired_goal": {"rung": 3}} for rung in (0, 1, 2)]
    agent = dqn(Hindsight(compute_reward=compute_reward), warmup_steps=0, train_every=1)
    for before, after in itertools.pairwise(observations):
        learned_goals()
        agent.observe(before, 1, -1.0, after, terminated=False)
        agent.update()
    assert learned_goals() == {1, 2, 3}

    shown = {"achieved_goal": {"rung": np.array([2, 1, 0])}, "desired_goal": {"rung": np.array([3, 3, 3])}}
    data = rlphase.Demonstrations.from_arrays([shown], [[0, 0]], rewards=[[-1.0, -1.0]], terminated=[False])
    callbacks = [lambda agent, metrics: metrics.update(goals=str(sorted(learned_goals())))]
    history = agent.train_offline(data, 2, log_every=1, callbacks=callbacks, progress=False)
    assert history[-1]["goals"] == "[0, 1]"
