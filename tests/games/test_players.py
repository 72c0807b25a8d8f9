"""`Players` on small scripted games, each with one of PettingZoo's traps."""

import numpy as np
import pytest
from gymnasium import spaces

import rlphase
from rlphase.parts import Collector
from tests.envs.kit import QUIET, idle, shared
from tests.kit import TWO, VECTOR, StepCounter, small

pettingzoo = pytest.importorskip("pettingzoo")
pytestmark = pytest.mark.filterwarnings("ignore:Training ended")


class Scripted:
    """Shows each player [its seat, the game's number, the time]. `log` may list the moves."""

    possible_agents = ("a", "b", "c")
    game = -1

    def observation_space(self, seat):
        return VECTOR

    def action_space(self, seat):
        return TWO

    def observe(self, seat):
        self.shown[:] = self.possible_agents.index(seat), self.game, self.time
        return self.shown  # Always the same array.

    def start(self):
        self.game += 1
        self.time = 0
        self.shown = np.zeros(3, np.float32)
        self.log = getattr(self, "log", [])


class Uneven(Scripted, pettingzoo.AECEnv):
    """Moves go by `order`. Each pays 1 to all, and "a" wins 10 from "b" at the end. Only `time % 2` is legal."""

    possible_agents = ("a", "b")

    def __init__(self, order="aaba", times_out=False):
        self.order = order
        self.times_out = times_out

    def reset(self, seed=None, options=None):
        self.start()
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.tell(np.array([1, 0]))

    def tell(self, mask):
        self.infos = {seat: {"action_mask": mask} for seat in self.agents}
        self.agent_selection = self.order[self.time % len(self.order)]

    def step(self, action):
        seat = self.agent_selection
        if self.terminations[seat] or self.truncations[seat]:
            return self._was_dead_step(action)
        assert action == self.time % 2, "an illegal action"
        self._cumulative_rewards[seat] = 0
        self.time += 1
        is_over = self.time == len(self.order)
        self.rewards = {"a": 1 + 10 * is_over, "b": 1 - 10 * is_over}
        self._accumulate_rewards()
        (self.truncations if self.times_out else self.terminations).update(dict.fromkeys(self.agents, is_over))
        self.tell(np.zeros(2) if is_over else np.arange(2) == self.time % 2)


class ComingAndGoing(Scripted, pettingzoo.ParallelEnv):
    """Player "b" dies at time 1 and is back at 2, when "c" may join. Time runs out at 4. A step pays its time."""

    def __init__(self, c_joins=True):
        self.c_joins = c_joins

    def reset(self, seed=None, options=None):
        self.start()
        self.agents = ["a", "b"]
        return {seat: self.observe(seat).copy() for seat in self.agents}, {"common": {}}

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.log += [(self.observe(seat).tolist(), action) for seat, action in actions.items()]
        self.time += 1
        self.agents = {1: ["a"], 4: []}.get(self.time, ["a", "b", "c"][: 2 + self.c_joins])
        seats = {*actions, *self.agents}
        return (
            {"common": None} | {seat: self.observe(seat).copy() for seat in seats},
            dict.fromkeys(actions, self.time),
            {seat: seat == "b" and self.time == 1 for seat in seats},
            dict.fromkeys(seats, self.time == 4),
            {},
        )


def collected(env, steps, agent=None):
    collector = Collector(env, (agent or shared()).actor, np.random.default_rng(0))
    whole = collector.collect(steps)
    return collector, [whole.take(row) for row in range(whole.size)]


def stream(transitions, env_id):
    """For each transition of a row: first, the time before, the reward, the time after, terminated."""
    rows = [t for t in transitions if t.env_ids == env_id]
    return [(t.first, t.observations[0][2], t.rewards, t.next_observations[0][2], t.terminated) for t in rows]


def legal(observation, action_mask):
    return action_mask.argmax()


@pytest.mark.parametrize("times_out", [False, True])
def test_a_transition_runs_from_one_turn_of_a_player_to_its_next(times_out):
    collector, transitions = collected(rlphase.Players(lambda: Uneven("aaba", times_out), games=2), 16)
    for game in range(2):
        assert stream(transitions, 2 * game) == 2 * [(1, 0, 1, 1, 0), (0, 1, 2, 3, 0), (0, 3, 11, 4, not times_out)]
        assert stream(transitions, 2 * game + 1) == 2 * [(1, 2, -8, 4, not times_out)]
    for t in transitions:
        assert t.observations[0][0] == t.next_observations[0][0] == t.env_ids % 2
        assert t.masks.tolist() == [t.actions == 0, t.actions == 1] and t.actions == t.observations[0][2] % 2
    assert {tuple(t.next_masks) for t in transitions if t.next_observations[0][2] == 4} == {(times_out, times_out)}
    # The return of "b" includes what it was paid before its first turn.
    assert {episode[:2] for episode in collector.statistics.episodes} == {(14, 3), (-6, 1)}


def test_players_may_die_and_join_late():
    env = rlphase.Players(ComingAndGoing)
    _, transitions = collected(env, 18)
    assert stream(transitions, 0) == 2 * [(time == 0, time, time + 1, time + 1, 0) for time in range(4)]
    assert stream(transitions, 1) == 2 * [(1, 0, 1, 1, 1), (1, 2, 3, 3, 0), (0, 3, 4, 4, 0)]
    assert stream(transitions, 2) == 2 * [(1, 2, 3, 3, 0), (0, 3, 4, 4, 0)]
    assert sorted((t.observations[0].tolist(), t.actions) for t in transitions) == sorted(env.envs[0].log)


def test_each_player_has_its_own_state_and_frames():
    agent = small("DQN", torso=StepCounter, settings={"frame_stack": 2})
    _, transitions = collected(rlphase.Players(lambda: Uneven("abbab")), 10, agent)
    for row, turns in enumerate([[0, 3], [1, 2, 4]]):
        own = [t for t in transitions if t.env_ids == row]
        assert [(t.states[0][0], t.next_states[0][0]) for t in own] == 2 * [(n, n + 1) for n in range(len(turns))]
        assert [t.states[1][0, 2] for t in own] == 2 * [0, *turns[:-1]]


def test_an_action_that_waits_for_its_result_stays_marked_as_random():
    agent = idle(epsilon=0.5)
    select, drawn = agent.actor.select_actions, {}

    def noting(situation, *rest):
        result = select(situation, *rest)
        for observation, random in zip(situation.observed.leaves[0].tolist(), situation.random):
            drawn.setdefault(tuple(observation), random)
        return result

    agent.actor.select_actions = noting
    _, transitions = collected(rlphase.Players(lambda: Uneven("abbab")), 20, agent)
    assert [t.random for t in transitions] == [drawn[tuple(t.observations[0].tolist())] for t in transitions]


def test_the_learners_seat_is_drawn_in_training_and_shared_evenly_in_evaluation():
    env = rlphase.Players(lambda: Uneven("aaba"), games=3, opponent=legal)
    seats = [[t.observations[0][0] for t in collected(env, 60)[1] if t.first] for _ in range(2)]
    assert seats[0] == seats[1] and 0.3 < np.mean(seats[0]) < 0.7
    assert sorted(rlphase.evaluate(shared(), env, 8).returns) == [-6] * 4 + [14] * 4
    assert sorted(rlphase.evaluate(legal, env, 8, max_episode_steps=2).lengths) == [1] * 4 + [2] * 4


def test_a_game_that_ends_before_the_learners_turn_counts_but_gives_no_transition():
    env = rlphase.Players(lambda: Uneven("a"), opponent=legal)
    result = rlphase.evaluate(shared(), env, 4)
    assert (result.returns.tolist(), result.lengths.tolist()) == ([11, 11, -9, -9], [1, 1, 0, 0])
    assert set(stream(collected(env, 5)[1], 0)) == {(1, 0, 11, 1, 1)}


def test_a_seat_that_stays_empty_does_not_hold_an_evaluation_up():
    result = rlphase.evaluate(shared(), rlphase.Players(lambda: ComingAndGoing(c_joins=False)), 6)
    assert len(result.returns) == 6 and set(result.returns) == {10, 1, 7}


def test_each_seat_may_have_an_opponent_of_its_own():
    env = rlphase.Players(ComingAndGoing, opponent={"a": lambda _: 0, "c": lambda _: 1})
    assert {t.observations[0][0] for t in collected(env, 6)[1]} == {1}
    assert {(seen[0], action) for seen, action in env.envs[0].log if seen[0] != 1} == {(0, 0), (2, 1)}


def test_an_opposing_agent_is_one_call_for_all_games_with_a_state_in_each():
    opponent = small("DQN", torso=StepCounter)
    select, calls = opponent.actor.select_actions, []
    opponent.actor.select_actions = lambda now, *rest: calls.append(now.state[0].ravel().tolist()) or select(now, *rest)
    collected(rlphase.Players(lambda: Uneven("abab"), games=2, seats="a", opponent=opponent), 8)
    assert calls == [[0, 0], [1, 1], [0, 0], [1, 1]]


def test_players_can_be_told_their_seat_and_a_checkpoint_can_oppose_them(tmp_path):
    env = rlphase.Players(Uneven, observe_seat=True)
    assert env.observation_space == spaces.Dict(observation=VECTOR, seat=TWO)
    agent = idle(env)
    agent.train(env, 4, run_dir=tmp_path, eval_env=rlphase.Players(Uneven, observe_seat=True), **QUIET)
    assert {(t.observations[0][0], t.observations[1].item()) for t in agent.seen} == {(0, 0), (1, 1)}
    against = rlphase.Players(Uneven, opponent=rlphase.load(tmp_path / "latest.ckpt"))
    assert rlphase.evaluate(legal, against, 2).returns.tolist() == [14, -6]


def test_an_evaluation_on_the_training_games_breaks_their_episodes_off():
    agent, env = idle(), rlphase.Players(Uneven)
    agent.train(env, 1, **QUIET)
    rlphase.evaluate(agent, env, 1)
    agent.train(env, 1, **QUIET)
    assert [t.first for t in agent.seen] == [True, True]


class Unequal(ComingAndGoing):
    def action_space(self, seat):
        return spaces.Discrete(3) if seat == "c" else TWO


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: rlphase.Players(Unequal), r"cannot play both.*seats=\['a', 'b'\], opponent="),
        (lambda: rlphase.Players(Unequal, seats=["a", "b"], opponent=shared()), "cannot play 'c'"),
        (lambda: rlphase.Players(Uneven, seats="a"), "Give every other seat an opponent"),
        (lambda: rlphase.Players(Uneven, seats="z", opponent=legal), "the seats of this game are"),
        (lambda: rlphase.Players(Uneven, opponent="old.ckpt"), "rlphase.load"),
        (lambda: rlphase.Players(Uneven()), "a function that makes the game"),
        (lambda: rlphase.Players(Uneven).reset(), "wrappers around the game"),
        (lambda: shared().train(Uneven(), 1), r"rlphase.Players\(make_game\)"),
        (lambda: rlphase.DQN(Uneven().observation_space, Uneven().action_space), r"rlphase.Players\(make_game\)"),
    ],
)
def test_a_mistake_is_told_what_to_write(use, words):
    with pytest.raises((TypeError, ValueError), match=words):
        use()
