"""The envs of running actors, as the agent sees them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from rlphase.acting._actor import Actor
from rlphase.agents._clock import Clock
from rlphase.agents._sources import RemoteEnvs
from rlphase.distributed._blueprint import Acting, blueprint
from rlphase.distributed._exploration import Exploration, spread
from rlphase.distributed._processes import Died, Processes
from rlphase.distributed._remote_collector import RemoteCollector
from rlphase.distributed._requests import LOST, Rounds, Streams, Team
from rlphase.distributed._runner import Outline, Setup
from rlphase.runs._registry import Registry
from rlphase.schedules import Rate


@dataclasses.dataclass(frozen=True)
class Settings:
    """Arguments of `Actors`, which documents them."""

    count: int
    exploration: Sequence[Rate] | None
    steps_per_message: int
    weights_every: int | None

    def explorations(self, on_policy: bool) -> list[Exploration]:
        if self.exploration is None:
            return [Exploration()] * self.count if on_policy else spread(self.count)
        if on_policy:
            raise ValueError(
                "An on-policy agent learns only from the actions of its own policy, so its actors cannot explore in "
                "other ways. Leave out exploration=."
            )
        return [Exploration(rate=rate) for rate in self.exploration]


class ActorEnvs(RemoteEnvs):
    """They serve one collector at a time."""

    def __init__(self, processes: Processes, settings: Settings) -> None:
        self._processes, self._settings = processes, settings
        self._serving: RemoteCollector | None = None
        outline = self._outlines()[0]
        self.single_observation_space = self.observation_space = outline.observation_space
        self.single_action_space = self.action_space = outline.action_space
        self.num_envs, self._envs_each = settings.count * outline.envs, outline.envs
        self.spec = EnvSpec("Actors", max_episode_steps=outline.step_limit)

    def _outlines(self) -> list[Outline]:
        """Waits until every actor has made its env."""
        processes, outlines = self._processes, []
        places = {processes.call(index, "outline"): index for index in range(self._settings.count)}
        while places:
            for future in processes.finished(list(places), 1.0, needs_all=True):
                index = places.pop(future)
                try:
                    outlines.append(processes.result(future))
                except Died as death:
                    processes.replace_dead(index, death, LOST)
                    places[processes.call(index, "outline")] = index
        return outlines

    def collector(
        self,
        actor: Actor,
        registry: Registry,
        clock: Clock,
        *,
        autoreset_mode: AutoresetMode | str | None,
        finite_rewards: bool,
    ) -> RemoteCollector:
        settings, buffer = self._settings, registry.buffer
        assert buffer is not None
        recipe, explorations = blueprint(registry), settings.explorations(buffer.on_policy)

        def begin(collector: RemoteCollector) -> Streams | Rounds:
            self.break_off()
            self._serving = collector
            # Not from the agent's generators, whose course would then depend on the deaths of actors.
            seeds = np.random.default_rng([registry.randomness.seed, clock.steps])

            def setup(index: int) -> Setup:
                seed = int(seeds.integers(2**31))
                return Setup(recipe, seed, index, self._envs_each, explorations[index], autoreset_mode, finite_rewards)

            acting, reports = Acting(actor, registry), collector.statistics
            team = Team(self._processes, settings.count, acting, clock, setup, lambda: reports.info_keys)
            if buffer.on_policy:
                return Rounds(team, buffer, self._envs_each)
            size = settings.steps_per_message
            return Streams(team, clock, size, settings.weights_every or settings.count * size)

        return RemoteCollector(self, clock, begin)

    def break_off(self) -> None:
        """Ends the episodes of the collector that they serve."""
        if self._serving is not None:
            self._serving.break_off()
        self._serving = None
