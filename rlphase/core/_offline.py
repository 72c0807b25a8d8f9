"""Puts demonstrations into a replay, and learns from them alone."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rlphase._signals import uninterrupted
from rlphase._types import Row
from rlphase.acting._actor import Actor
from rlphase.acting._episodes import Episode
from rlphase.buffers._replay import ReplayBuffer
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.demonstrations._encoding import EncodedEpisode, encode_episodes
from rlphase.demonstrations._episode import endings
from rlphase.demonstrations._steps import as_transitions, checksum_of, states_along
from rlphase.runs._activity import Activity
from rlphase.runs._run import Options, Run

if TYPE_CHECKING:
    from rlphase.core._agent import Agent

_UPDATES_AT_ONCE = 100


def fill_replay(agent: "Agent[Any]", demonstrations: Demonstrations) -> None:
    replay = _replay_of(agent)
    episodes = _with_rewards(demonstrations, agent.actor)
    needed = _places_for(episodes)
    if needed > (capacity := replay.layout()["replay_capacity"]):
        raise ValueError(
            f"The demonstrations take {needed:,} places in the replay, but replay_capacity is {capacity:,}. Raise it, "
            "or choose fewer episodes."
        )
    with uninterrupted:
        _add_to_normalizer(episodes, agent.actor)
        _add_to_replay(episodes, agent.actor, replay)


def train_offline(agent: "Agent[Any]", demonstrations: Demonstrations, options: Options) -> list[Row]:
    """`options` count updates."""
    offline = _Offline(agent, demonstrations)
    with Run(agent, options, activity=offline).running() as run:
        while run.goes_on():
            offline.learn(min(_UPDATES_AT_ONCE, run.steps_until_due))
            run.note()
    return run.history


class _Offline(Activity):
    """Learning from a data set, which has a replay of its own with the settings of the agent's."""

    name = "train_offline"
    unit = "updates"

    def __init__(self, agent: "Agent[Any]", demonstrations: Demonstrations) -> None:
        super().__init__(agent)
        own = _replay_of(agent)
        self._episodes = _with_rewards(demonstrations, agent.actor)
        self.data_checksum = checksum_of(self._episodes)
        capacity = max(own.layout()["replay_capacity"], _places_for(self._episodes))
        self._replay = own.empty_copy(capacity, offline=True)
        self._is_filled = False

    @property
    def count(self) -> int:
        return self.agent.updates

    def learn(self, updates: int) -> None:
        if not self._is_filled:
            with uninterrupted:
                _add_to_normalizer(self._episodes, self.agent.actor)
                self._fill()
        self._replay.load({"updates_due": updates})
        if not self._replay.updates_due:
            raise ValueError(
                "The demonstrations are too short to learn from: they hold no step with the observation after it or, "
                "for a network with state, no whole sequence. Give more of them."
            )
        self.agent.learn_from(self._replay, self.agent.registry.randomness.training)

    def _fill(self) -> None:
        _add_to_replay(self._episodes, self.agent.actor, self._replay)
        self._is_filled = True

    def row(self, means: Row, episodes: Sequence[Episode]) -> Row:
        return {"updates": self.count} | means | self.about_optimizers()

    def snapshot(self) -> Any:
        """The data set is given again on resume. Its replay is kept only if it holds priorities or states."""
        if not self._is_filled:
            return None
        layout = self._replay.layout()
        is_kept = layout["prioritized"] or self.agent.policy.recurrent
        return {"layout": layout, "replay": self._replay.contents() if is_kept else None}

    def load(self, snapshot: Any) -> None:
        if snapshot["replay"] is None:
            restored = self._replay.snapshot()  # Its reward scale has seen these steps already.
            self._fill()
            self._replay.load(restored)
        else:
            self._replay.load_contents(self._replay.fit_contents(snapshot["layout"], snapshot["replay"]))
            self._is_filled = True


def _replay_of(agent: "Agent[Any]") -> ReplayBuffer:
    name = type(agent).__name__
    if agent.registry.learner is not None:
        raise TypeError(
            f"{name} takes the steps in the replay for the learner's own, and ignores rewards. To give it a start, use "
            "rlphase.clone_behavior, or call train_offline on its `learner`."
        )
    if not isinstance(agent.buffer, ReplayBuffer):
        raise TypeError(
            f"{name} has no replay, and learns only from its own steps. Use IQL, or another agent with a "
            "replay, such as DQN or SAC; or rlphase.clone_behavior, which takes any agent."
        )
    return agent.buffer


def _with_rewards(demonstrations: Demonstrations, actor: Actor) -> list[EncodedEpisode]:
    episodes = encode_episodes(demonstrations, actor.preprocessor)
    for episode in demonstrations:
        if episode.rewards is None:
            raise ValueError(
                f"Cannot use {episode.name}: it has no rewards, which a replay needs. Give them, or use "
                "rlphase.clone_behavior or GAIL."
            )
    return episodes


def _places_for(episodes: list[EncodedEpisode]) -> int:
    """The rows that they take in a replay: one for each step, and one for each final observation."""
    return sum(len(each.episode) + 1 for each in episodes)


def _add_to_normalizer(episodes: list[EncodedEpisode], actor: Actor) -> None:
    for each in episodes:
        actor.preprocessor.normalizer.add(each.leaves)
    actor.preprocessor.normalizer.publish()


def _add_to_replay(episodes: list[EncodedEpisode], actor: Actor, replay: ReplayBuffer) -> None:
    """The steps count towards the warm-up, but make no update due."""
    due = replay.snapshot()["updates_due"]
    ended = endings([each.episode for each in episodes], None, "taken as cut off")
    for each, states, terminated in zip(episodes, states_along(actor, episodes), ended):
        replay.add(as_transitions(each, states, bool(terminated)))
    replay.load({"updates_due": due})
