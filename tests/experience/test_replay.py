import numpy as np
import pytest
from gymnasium import spaces

from rlphase.experience._normalizer import Moments
from rlphase.experience._priorities import Priorities
from rlphase.experience._replay import Replay
from rlphase.experience._transitions import Sight, Transition
from rlphase.spaces import Actions, Observations
from tests.kit import TWO

NUMBER = spaces.Box(0, 1e6, (), np.float32)


def replay(capacity, space=NUMBER, discount=0.5, **options):
    return Replay(capacity, Observations(space), Actions(TWO), discount=discount, **options)


def add(memory, number, *, reward=0.0, stream=0, first=False, terminated=False):
    memory.add(
        Transition(stream, first, Sight([number], None), 0, reward, Sight([number + 1], None), terminated, [], [])
    )


def draw(memory, count=400, beta=0.0):
    return memory.draw(np.random.default_rng(0), count, beta)


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.25), (True, 0.0)])
def test_n_step_stops_at_the_end_of_an_episode(terminated, discount):
    memory = replay(20, n_step=3)
    add(memory, 0, reward=1.0)
    add(memory, 1, reward=2.0, terminated=terminated)
    add(memory, 50, reward=100.0, first=True)
    batch = memory.batch(np.array([0]))
    assert (batch.rewards, batch.discounts, batch.next_observations[0]) == ([2], [discount], [2])


@pytest.mark.parametrize("streams", [1, 2])
def test_windows_stay_consecutive_and_in_one_env_as_the_ring_wraps(streams):
    memory = replay(8, discount=1.0, n_step=3)
    for step in range(13):
        for stream in range(streams):
            add(memory, 100 * stream + step, reward=100 * stream + step, stream=stream)
    batch = memory.batch(draw(memory)[0])
    starts, ends = batch.observations[0].astype(int), batch.next_observations[0].astype(int)
    assert set(starts) == {100 * stream + step for stream in range(streams) for step in range(14 - 8 // streams, 13)}
    assert np.array_equal(ends, np.minimum(starts + 3, starts // 100 * 100 + 13))
    assert batch.rewards.tolist() == [sum(range(start, end)) for start, end in zip(starts, ends)]


@pytest.mark.parametrize("seed", range(8))
def test_stacks_and_sequences_match_the_episodes_that_were_played(seed):
    generator = np.random.default_rng(seed)
    memory = replay(int(generator.integers(30, 60)), n_step=2, frame_stack=3, window=6, alpha=0.5 if seed % 2 else None)
    chains, stacks, fresh = {0: [], 1: []}, {}, {0: True, 1: True}
    for stream in generator.integers(2, size=150):
        chain = chains[stream]
        if fresh[stream]:
            chain.append(10 + 10_000 * stream + len(chain))
            stacks[chain[-1]] = [0, 0, chain[-1]]
        add(memory, chain[-1], stream=stream, first=fresh[stream])
        chain.append(chain[-1] + 1)
        stacks[chain[-1]] = [*stacks[chain[-2]][1:], chain[-1]]
        fresh[stream] = generator.random() < 0.2
    drawn = memory.sequences(draw(memory, 100)[0], burn_in=1, length=3)
    for frames, resets, acted, bootstrap in zip(drawn.observations[0], drawn.resets, drawn.acted, drawn.bootstrap):
        assert frames.tolist() == [stacks[frames[0, -1] + time] for time in range(6)]
        assert np.array_equal(resets, frames[:, 1] == 0)
        assert np.array_equal(acted, ~resets[2:5])
        assert [b for b, a in zip(bootstrap, acted) if a] == [
            t + 1 + (not resets[t + 2]) for t in (1, 2, 3) if acted[t - 1]
        ]


def test_stacked_frames_cost_one_byte_a_pixel():
    memory = replay(1000, spaces.Box(0, 255, (84, 84), np.uint8), frame_stack=4)
    assert sum(column.nbytes for column in memory._columns.values()) <= 1.1 * 84 * 84 * 1000


@pytest.mark.parametrize("capacity", [3, 4, 5, 2000])
def test_draws_follow_priorities(capacity):
    tree, rows = Priorities(capacity), np.array([0, capacity // 2, capacity - 1])
    tree.set_many(rows, np.array([1.0, 1.0, 8.0]))
    counts = np.bincount(tree.draw(np.random.default_rng(0), 20_000), minlength=capacity)
    assert counts[rows].sum() == 20_000
    assert counts[rows] / 20_000 == pytest.approx([0.1, 0.1, 0.8], abs=0.01)


def test_extreme_and_repeated_priorities_never_draw_an_empty_row():
    memory, generator = replay(100, alpha=1.0), np.random.default_rng(0)
    for step in range(400):
        add(memory, step, first=step % 7 == 0)
        rows, weights = memory.draw(generator, 16, 1.0)
        assert memory._acted[rows].all() and np.isfinite(weights).all() and weights.max() == 1
        memory.prioritize(rows, np.append(10 ** generator.uniform(-6, 6, 15), np.nan))


def test_a_replay_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="GiB.*replay_capacity"):
        replay(10**9, spaces.Box(0, 255, (84, 84, 3), np.uint8))


def test_running_moments():
    data, moments = np.random.default_rng(0).normal(5, 3, (50, 2)), Moments((2,))
    for row in data[:20]:
        moments.add(row)
    moments.add_many(data[20:])
    np.testing.assert_allclose([moments.mean, moments.deviation], [data.mean(axis=0), data.std(axis=0)])
