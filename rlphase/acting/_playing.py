"""Plays whole episodes with anything that acts, for evaluation and for recording demonstrations."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import AutoresetMode

from rlphase._checks import check_count
from rlphase._types import Env, Nest
from rlphase.acting._controllers import Controller, Prompt, controller_for
from rlphase.envs import _info
from rlphase.envs._batched import MemberCodec, Observed, copy_member
from rlphase.envs._checks import check_env_of, space_of, step_limit
from rlphase.envs._stepping import EnvStep, StepOptions, Stepper, steppers_for
from rlphase.spaces._observations import has_mask

LONGEST_UNLIMITED_EPISODE = 100_000


@dataclasses.dataclass
class Played:
    """One episode. Its observations and actions are there only if they were asked for."""

    observations: list[Nest] = dataclasses.field(default_factory=list)
    actions: list[Nest] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    """One for each action."""
    other_rewards: float = 0.0
    """What a player of a game was paid before its first action."""
    terminated: bool = False
    success: bool | None = None

    @property
    def total(self) -> float:
        """The return."""
        return math.fsum([*self.rewards, self.other_rewards])


def play(
    agent: Any,
    env: Env,
    episodes: int,
    seed: int | None,
    *,
    explore: bool = False,
    max_steps: int | None = None,
    keep: bool = False,
    finite_rewards: bool = True,
    autoreset_mode: AutoresetMode | str | None = None,
    stop: Callable[[], bool] = bool,
) -> Iterator[Played]:
    """Yields each episode as it ends. `evaluate` documents the other arguments.

    Args:
        keep: whether to keep the observations and actions.
        finite_rewards: whether to refuse rewards that are NaN or infinite.
        stop: asked after every step. Once it is true, no more episodes follow.
    """
    check_env_of(agent, env)
    check_count("episodes", episodes)
    if max_steps is not None:
        check_count("max_episode_steps", max_steps)
    if seed is not None:
        check_count("seed", seed, minimum=0)
        seed = int(seed)
    codec = MemberCodec(space_of(env, "observation"), space_of(env, "action"))
    controller = controller_for(agent, space_of(env, "action"), explore=explore)
    controller.meet(env)
    options = StepOptions(autoreset_mode, finite_rewards, controller.uses_masks)
    steppers = steppers_for(env, codec, options, evaluating=True)

    for stepper, share in zip(steppers, _shares(episodes, len(steppers))):
        playthrough = _Playthrough(controller, env, stepper, share, max_steps=max_steps, keep=keep)
        while any(playthrough.shares):
            for finished in playthrough.from_reset(seed):
                if stop():
                    return
                yield from finished
            seed = None


def _shares(episodes: int, count: int) -> list[int]:
    """Splits a number of episodes into `count` parts, as evenly as it goes."""
    return [len(range(index, episodes, count)) for index in range(count)]


class _Playthrough:
    """Plays some episodes with one stepper.

    Each row has a share of them that is fixed beforehand, since the first episodes to end would be the short ones.

    Attributes:
        shares: how many episodes each row has still to finish.
    """

    def __init__(
        self, controller: Controller, env: Env, stepper: Stepper, episodes: int, *, max_steps: int | None, keep: bool
    ) -> None:
        self.shares = _shares(episodes, stepper.count)
        self._controller = controller
        self._stepper = stepper
        self._max_steps = max_steps
        self._keep = keep
        self._is_unlimited = max_steps is None and step_limit(env) is None
        self._observation_space = space_of(env, "observation")
        self._action_space = space_of(env, "action")
        self._observations_have_masks = has_mask(self._observation_space)
        self._rows_in_use = math.ceil(episodes / stepper.rows_per_env) * stepper.rows_per_env
        self._running: dict[int, Played] = {}
        """The episodes that count, by row."""
        self._actions: list[Nest] = [None] * stepper.count

    def from_reset(self, seed: int | None) -> Iterator[list[Played]]:
        """Resets all rows and steps them while any episode counts. Yields the episodes that each step has finished.

        Not every vector env can reset one of its envs alone. So a row whose episode is cut short at `max_steps` has
        to wait for the next call.
        """
        now = self._stepper.reset(seed)
        self._running = {row: Played() for row, share in enumerate(self.shares) if share}
        for row in range(self._stepper.count):
            self._controller.forget(row)
        while True:
            self._choose_actions(now)
            step = self._stepper.step(self._actions)
            yield self._take_in(step)
            if not self._running:
                return
            now = self._stepper.observe_next(step)

    def _choose_actions(self, now: Observed) -> None:
        """A vector env needs actions for its spare envs too. Those copy another env's, unless a mask may forbid it."""
        waiting = self._stepper.waiting
        rows = [row for row in range(self._stepper.count) if waiting is None or not waiting[row]]
        observations = now.leaves[0]
        masks = now.masks
        assert masks is not None
        asked = [r for r in rows if r < self._rows_in_use or self._observations_have_masks or masks[r] is not None]
        prompts = {row: Prompt(observations[row], masks[row]) for row in asked or rows[:1]}
        chosen = self._controller.act(prompts) if prompts else {}
        example = next(iter(chosen.values()), None)
        for row in rows:
            self._actions[row] = chosen.get(row, example)
        for row in chosen.keys() & self._running.keys() if self._keep else ():
            self._running[row].observations.append(copy_member(self._observation_space, prompts[row].observation))
            self._running[row].actions.append(copy_member(self._action_space, chosen[row]))

    def _take_in(self, step: EnvStep) -> list[Played]:
        finished = []
        for row, played in list(self._running.items()):
            if step.skipped is not None and step.skipped[row]:
                played.other_rewards += step.rewards.item(row)
            else:
                played.rewards.append(step.rewards.item(row))
            ended = step.ended is not None and step.ended[row]
            if ended and self._keep and not played.actions:  # The game was over before this player's first turn.
                self._running[row] = Played()
            elif ended or len(played.rewards) == self._max_steps:
                finished.append(self._finish(row, step))
                if ended and self.shares[row]:
                    self._running[row] = Played()
            elif self._is_unlimited and len(played.rewards) == LONGEST_UNLIMITED_EPISODE:
                raise RuntimeError(
                    f"An episode has not ended in {len(played.rewards):,} steps, and the env states no step limit. "
                    "Wrap it in gymnasium.wrappers.TimeLimit, or give `evaluate` a max_episode_steps."
                )
        for row in () if step.ended is None else step.ended.nonzero()[0].tolist():
            self._controller.forget(row)
        for absent, present in self._stepper.absent_rows():
            self._hand_over(absent, present)
        return finished

    def _finish(self, row: int, step: EnvStep) -> Played:
        played = self._running.pop(row)
        self.shares[row] -= 1
        if self._keep:
            played.observations.append(copy_member(self._observation_space, step.reached.leaves[0][row]))
        success = _info.step_entry(step.infos, "is_success", row)
        played.success = None if success is None else bool(success)
        played.terminated = bool(step.terminated[row])
        return played

    def _hand_over(self, absent: int, present: int) -> None:
        """Moves an episode from the share of a player that stayed out of a game, as it may do for ever."""
        if absent in self._running:
            self.shares[absent] -= 1
            self.shares[present] += 1
            self._running.setdefault(present, Played())
            if not self.shares[absent]:
                del self._running[absent]
