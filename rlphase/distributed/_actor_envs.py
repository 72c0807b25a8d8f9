"""The envs of running actors, as the agent sees them."""

from collections.abc import Sequence
from typing import NamedTuple

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from rlphase.acting._actor import Actor
from rlphase.checkpoints._registry import Registry
from rlphase.core._clock import Clock
from rlphase.core._loop import RemoteEnvs
from rlphase.distributed._acting import Acting
from rlphase.distributed._blueprint import blueprint
from rlphase.distributed._exploration import explorations
from rlphase.distributed._pacing import Rounds, Streams
from rlphase.distributed._processes import Died, Processes
from rlphase.distributed._remote_collector import RemoteCollector
from rlphase.distributed._runner import Job, Outline
from rlphase.distributed._team import LOST, Team
from rlphase.schedules import Rate

_SECONDS_BETWEEN_LOOKS = 1.0


class Settings(NamedTuple):
    """Arguments of `Actors`, which documents them."""

    exploration: Sequence[Rate] | None
    steps_per_message: int
    weights_every: int | None


class ActorEnvs(RemoteEnvs):
    """They serve one collector at a time."""

    def __init__(self, processes: Processes, settings: Settings) -> None:
        self._processes, self._settings = processes, settings
        self._serving: RemoteCollector | None = None
        outline = _common_outline(processes)
        self.single_observation_space = self.observation_space = outline.observation_space
        self.single_action_space = self.action_space = outline.action_space
        self.num_envs, self._envs_each = processes.count * outline.envs, outline.envs
        self.spec = EnvSpec("Actors", max_episode_steps=outline.step_limit)

    def collector(
        self,
        actor: Actor,
        registry: Registry,
        clock: Clock,
        *,
        autoreset_mode: AutoresetMode | str | None,
        finite_rewards: bool,
    ) -> RemoteCollector:
        settings, processes, buffer = self._settings, self._processes, registry.buffer
        assert buffer is not None
        recipe, acting = blueprint(registry), Acting(actor, registry)
        jobs = [
            Job(recipe, index * self._envs_each, each, autoreset_mode, finite_rewards)
            for index, each in enumerate(
                explorations(processes.count, settings.exploration, on_policy=buffer.on_policy)
            )
        ]

        def begin(collector: RemoteCollector) -> Streams | Rounds:
            self.break_off()
            self._serving = collector
            team = Team(processes, jobs, acting, clock, collector.statistics, registry.randomness.seed)
            if buffer.on_policy:
                return Rounds(team, buffer, self._envs_each)
            message = max(settings.steps_per_message, self._envs_each)
            return Streams(team, clock, message, settings.weights_every or processes.count * message)

        return RemoteCollector(self, clock, begin)

    def break_off(self) -> None:
        """Ends the episodes of the collector that they serve."""
        if self._serving is not None:
            self._serving.break_off()
        self._serving = None


def _common_outline(processes: Processes) -> Outline:
    """Waits until every actor has made its env."""
    outlines: dict[int, Outline] = {}
    awaited = {processes.call(index, "outline"): index for index in range(processes.count)}
    while awaited:
        for future in processes.finished(list(awaited), _SECONDS_BETWEEN_LOOKS, needs_all=True):
            index = awaited.pop(future)
            try:
                outlines[index] = processes.result(future)
            except Died as death:
                processes.replace_dead(index, death, LOST)
                awaited[processes.call(index, "outline")] = index
    if len(sizes := sorted({outline.envs for outline in outlines.values()})) > 1:
        raise ValueError(
            f"make_env gave {sizes[0]} env(s) in one actor and {sizes[-1]} in another. Give each the same number."
        )
    return outlines[0]
