import itertools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from rlphase.buffers._priorities import Priorities
from rlphase.inputs._moments import Moments
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.inputs._spec import Spec
from rlphase.parts import ReplayBuffer, Transitions
from tests.kit import TWO, StepCounter, identical

NUMBER = spaces.Box(0, 1e6, (), np.float32)


def replay(capacity, space=NUMBER, discount=0.5, frame_stack=1, networks=(), batch_size=400, **options):
    spec = Spec(Preprocessor(space, TWO, frame_stack=frame_stack), networks, {})
    return ReplayBuffer(spec, capacity=capacity, discount=discount, batch_size=batch_size, warmup_steps=0, **options)


def step(number, *, reward=0.0, env_id=0, first=False, terminated=False):
    before, after, state = [np.float32([number])], [np.float32([number + 1])], [np.zeros((1, 1))]
    columns = map(np.array, ([0], [reward], [terminated]))
    return Transitions(np.array([env_id]), np.array([first]), before, None, state, *columns, after, None, state)


def add(memory, number, **options):
    memory.add(step(number, **options))


def draw(memory):
    return memory.sample(np.random.default_rng(0), 0).arrays


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.25), (True, 0.0)])
def test_n_step_stops_at_the_end_of_an_episode(terminated, discount):
    memory = replay(20, n_step=3)
    add(memory, 0, reward=1.0)
    add(memory, 1, reward=2.0, terminated=terminated)
    add(memory, 50, reward=100.0, first=True)
    batch = draw(memory)
    row = batch.observations[0].argmin()
    assert (batch.rewards[row], batch.discounts[row], batch.next_observations[0][row]) == (2, discount, 2)


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        (True, {0: (1 + 2 / 2, 0.25, 2), 1: (2, 0.5, 2), 2: (4 + 8 / 2, 0.25, 4), 3: (8, 0.5, 4), 4: (16, 0, 5)}),
        (False, {0: (3, 0.125, 3), 1: (6, 0.125, 4), 2: (12, 0, 5), 3: (16, 0, 5), 4: (16, 0, 5)}),
    ],
)
def test_a_return_is_cut_before_a_random_action(cut, expected):
    memory = replay(20, n_step=3, cut_returns=cut)
    steps = [step(time, reward=2.0**time, terminated=time == 4) for time in range(5)]
    for time in (2, 4):
        steps[time] = steps[time]._replace(random=np.array([True]))
    memory.add(Transitions.join(steps))
    batch = draw(memory)
    found = zip(batch.rewards, batch.discounts, batch.next_observations[0])
    assert dict(zip(batch.observations[0], found)) == expected


@pytest.mark.parametrize(
    ("offline", "reached"),
    # The ring has wrapped. It holds the observations 6 to 13, and the newest four are 10 to 13.
    [
        (False, {6: 7, 7: 8, 8: 9, 9: 10, 10: 13, 11: 13, 12: 13}),
        (True, {6: 9, 7: 10, 8: 11, 9: 12, 10: 13, 11: 13, 12: 13}),
    ],
)
def test_only_recent_steps_get_long_returns_unless_they_are_logs(offline, reached):
    memory = replay(8, discount=1.0, n_step=3, n_step_recent=4).empty_copy(8, offline=offline)
    for time in range(13):
        add(memory, time, reward=1.0)
    batch = draw(memory)
    assert dict(zip(batch.observations[0], batch.next_observations[0])) == reached
    assert np.array_equal(batch.rewards, batch.next_observations[0] - batch.observations[0])


@pytest.mark.parametrize("streams", [1, 2])
def test_windows_stay_consecutive_and_in_one_env_as_the_ring_wraps(streams):
    memory = replay(8, discount=1.0, n_step=3)
    for time in range(13):
        for stream in range(streams):
            add(memory, 100 * stream + time, reward=100 * stream + time, env_id=stream)
    batch = draw(memory)
    starts, ends = batch.observations[0].astype(int), batch.next_observations[0].astype(int)
    assert set(starts) == {100 * stream + time for stream in range(streams) for time in range(14 - 8 // streams, 13)}
    assert np.array_equal(ends, np.minimum(starts + 3, starts // 100 * 100 + 13))
    assert batch.rewards.tolist() == [sum(range(start, end)) for start, end in zip(starts, ends)]


SEQUENCES = {"n_step": 2, "frame_stack": 3, "burn_in": 1, "sequence_length": 3, "networks": (StepCounter(),)}


@pytest.mark.parametrize("seed", range(8))
def test_stacks_and_sequences_match_the_episodes_that_were_played(seed):
    generator = np.random.default_rng(seed)
    memory = replay(int(generator.integers(30, 60)), **SEQUENCES, priority_alpha=0.5 if seed % 2 else None)
    chains, stacks, fresh = {0: [], 1: []}, {}, {0: True, 1: True}
    for stream in generator.integers(2, size=150):
        chain = chains[stream]
        if fresh[stream]:
            chain.append(10 + 10_000 * stream + len(chain))
            stacks[chain[-1]] = [0, 0, chain[-1]]
        add(memory, chain[-1], env_id=stream, first=fresh[stream])
        chain.append(chain[-1] + 1)
        stacks[chain[-1]] = [*stacks[chain[-2]][1:], chain[-1]]
        fresh[stream] = generator.random() < 0.2
    drawn = draw(memory)
    for frames, resets, acted, bootstrap in zip(drawn.observations[0], *drawn.windows[:3]):
        assert frames.tolist() == [stacks[frames[0, -1] + time] for time in range(6)]
        assert np.array_equal(resets, frames[:, 1] == 0)
        assert np.array_equal(acted, ~resets[2:5])
        assert [b for b, a in zip(bootstrap, acted) if a] == [
            t + 1 + (not resets[t + 2]) for t in (1, 2, 3) if acted[t - 1]
        ]


def test_stacked_frames_cost_one_byte_a_pixel():
    memory = replay(1000, spaces.Box(0, 255, (84, 84), np.uint8), frame_stack=4)
    assert sum(column.nbytes for column in memory._ring._columns.values()) <= 1.1 * 84 * 84 * 1000


@pytest.mark.parametrize("capacity", [3, 4, 5, 2000])
def test_draws_follow_priorities(capacity):
    tree, rows = Priorities(capacity), np.array([0, capacity // 2, capacity - 1])
    tree.set(rows, np.array([1.0, 1.0, 8.0]))
    counts = np.bincount(tree.draw(np.random.default_rng(0), 20_000), minlength=capacity)
    assert counts[rows].sum() == 20_000
    assert counts[rows] / 20_000 == pytest.approx([0.1, 0.1, 0.8], abs=0.01)


def test_extreme_and_repeated_priorities_never_draw_an_empty_row():
    memory, generator = replay(100, priority_alpha=1.0), np.random.default_rng(0)
    for time in range(400):
        add(memory, time, first=time % 7 == 0)
        rows, weights = memory._ring.draw(generator, 16, 1.0)
        assert memory._ring.acted[rows].all() and np.isfinite(weights).all() and weights.max() == 1
        memory._ring.prioritize(rows, np.append(10 ** generator.uniform(-6, 6, 15), np.nan))


def test_a_replay_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="GiB.*replay_capacity"):
        replay(10**9, spaces.Box(0, 255, (84, 84, 3), np.uint8))


def test_running_moments_do_not_depend_on_how_values_arrive():
    data = np.random.default_rng(0).normal(5e6, 3, (50, 2))
    whole, cut, merged, rest = (Moments((2,)) for _ in range(4))
    whole.add(data)
    for piece in np.split(data, [1, 2, 20]):
        cut.add(piece)
    merged.add(data[:20]), rest.add(data[20:]), merged.merge(rest.snapshot())
    assert identical([whole.mean, whole.deviation], [cut.mean, cut.deviation])
    for moments in (whole, merged):
        np.testing.assert_allclose([moments.mean, moments.deviation], [data.mean(axis=0), data.std(axis=0)])


@pytest.mark.parametrize("seed", range(12))
def test_a_replay_is_the_same_however_its_transitions_are_cut_into_batches(seed):
    generator = np.random.default_rng(seed)
    options = (SEQUENCES if seed % 2 else {"frame_stack": 1 + seed % 3}) | {"priority_alpha": 0.5}
    capacity = int(generator.integers(12, 70))
    singly, batched = replay(capacity, **options), replay(capacity, **options)
    env_ids = generator.choice(4, 300, p=[0.5, 0.3, 0.17, 0.03])  # The ring catches up with the last ones.
    steps = [
        step(n, reward=n, env_id=env_id, first=generator.random() < 0.2, terminated=n % 9 == 0)._replace(
            actions=np.array([n % 2]),
            masks=np.array([[True, n % 3 == 0]]),
            next_masks=np.array([[n % 4 == 0, True]]) if n % 7 else None,
            random=np.array([n % 2 == 0]) if n % 5 else None,
        )
        for n, env_id in enumerate(env_ids)
    ]
    cuts = [0, *sorted(generator.choice(np.arange(1, 300), 6, replace=False)), 300]
    for start, end in itertools.pairwise(cuts):
        for each in steps[start:end]:
            singly.add(each)
        batched.add(Transitions.join(steps[start:end]))
        assert identical(*(tf.nest.flatten(memory.contents()) for memory in (singly, batched)))
        assert singly.termination_rate == batched.termination_rate
        assert batched._ring._drawable_count == batched.contents()["columns"]["drawable"].sum()
