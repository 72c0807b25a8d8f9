"""Behaviour cloning (Pomerleau, 1991): supervised learning of the demonstrated actions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlphase._checks import check_count, check_number
from rlphase._compiled import map_tensors
from rlphase._storage._archive import PathLike
from rlphase._storage._schema import check_shaped_like
from rlphase._types import AnyOptimizer, Row
from rlphase.acting._episodes import Episode
from rlphase.building._maker import copy_weights
from rlphase.core._agent import Agent
from rlphase.core._cloner import Cloner, spec_of
from rlphase.core._rehearsal import Rehearsal
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.demonstrations._encoding import EncodedEpisode, encode_episodes
from rlphase.demonstrations._steps import DemonstratedSteps, checksum_of, states_along
from rlphase.imitation._adversarial import Adversarial
from rlphase.optimizers import Adam
from rlphase.optimizers._ownership import start_from_weights
from rlphase.runs._activity import Activity
from rlphase.runs._run import Options, Run

_VALIDATE_EVERY = 100
_LEAST_GAIN = 1e-4
_REHEARSAL_ON_POLICY = 3000
_REHEARSAL_OFF_POLICY = 15_000
"""A critic that bootstraps from a slow target takes longer to learn."""


def clone_behavior(
    agent: Agent[Any],
    demonstrations: Demonstrations,
    *,
    updates: int = 10_000,
    batch_size: int = 128,
    optimizer: AnyOptimizer = None,
    held_out: float = 0.1,
    patience: int | None = 2000,
    sequence_length: int = 32,
    rehearsal_updates: int | None = None,
    progress: bool | None = None,
    run_dir: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
) -> list[Row]:
    """Trains the agent's own policy to take the demonstrated actions, and leaves it at its best weights.

    If the agent normalises its observations, the statistics are taken from the demonstrations and then kept fixed.

    Args:
        agent: any agent. For GAIL or AIRL, its learner is trained.
        demonstrations: episodes with actions.
        updates: the most that it makes.
        batch_size: steps per update.
        optimizer: one of rlphase's or of Keras', by default Adam at 1e-3. Its schedules count these updates.
        held_out: the share of the episodes, rounded, that validate the weights and are not learned from. Where that
            is none, those that are learned from validate them.
        patience: stop after so many updates without a better loss on those. None never stops early.
        sequence_length: for a network with state, consecutive steps that are learned from together.
        rehearsal_updates: over so many of the agent's next updates, their effect on the policy grows from nothing,
            and each is followed by a fading one of cloning. That gives its critic the time to learn. None is 15,000
            for an agent with a replay, and else 3,000.
        progress: False for silence. Otherwise a terminal shows a bar, and a log gets plain lines.
        run_dir: a folder for the config, the metrics and the latest checkpoint.
        checkpoint_every: the updates between checkpoints; by default they come every five minutes.
        resume: go on from the latest checkpoint in `run_dir`, if there is one. `updates` is then the total.

    Returns:
        For every 100 updates, a row with "updates", "loss" and, if episodes are held out, "held_out_loss".
    """
    if not isinstance(agent, Agent):
        raise TypeError(
            f"clone_behavior takes an agent, such as rlphase.PPO(...), and then demonstrations; got {agent!r}."
        )
    for name, count in {"updates": updates, "batch_size": batch_size, "sequence_length": sequence_length}.items():
        check_count(name, count)
    if patience is not None:
        check_count("patience", patience)
    check_number("held_out", held_out, 0.0, 1.0)
    learner = agent.learner if isinstance(agent, Adversarial) else agent
    if rehearsal_updates is None:
        rehearsal_updates = _REHEARSAL_ON_POLICY if learner.buffer.on_policy else _REHEARSAL_OFF_POLICY
    check_count("rehearsal_updates", rehearsal_updates, minimum=0)
    options = Options(
        steps=updates,
        log_every=_VALIDATE_EVERY,
        progress=progress,
        run_dir=run_dir,
        checkpoint_every=checkpoint_every,
        resume=resume,
    )
    optimizer = optimizer or Adam(1e-3)
    cloning = _Cloning(learner, demonstrations, optimizer, held_out, batch_size, sequence_length, patience)
    with Run(agent, options, activity=cloning).running() as run:
        try:
            while run.goes_on():
                cloning.learn(min(_VALIDATE_EVERY, run.end - cloning.count))
                run.note()
        finally:  # What was learned before a Ctrl-C or an error is fit to be used too.
            cloning.hand_over(rehearsal_updates)
    return run.history


class _Cloning(Activity):
    """One call of `clone_behavior`: its split of the episodes, its optimizer, and the best weights so far."""

    name = "clone_behavior"
    unit = "updates"
    print_every = 1000

    def __init__(
        self,
        agent: Agent[Any],
        demonstrations: Demonstrations,
        optimizer: AnyOptimizer,
        held_out: float,
        batch_size: int,
        sequence_length: int,
        patience: int | None,
    ) -> None:
        super().__init__(agent)
        self.title = "Cloning"
        self.settings = {
            "optimizer": optimizer,
            "held_out": held_out,
            "batch_size": batch_size,
            "sequence_length": sequence_length,
        }
        self._patience = patience
        self._episodes = encode_episodes(demonstrations, agent.actor.preprocessor)
        self.data_checksum = checksum_of(self._episodes)
        self._held_out = min(math.floor(held_out * len(self._episodes) + 0.5), len(self._episodes) - 1)
        self._batch_size = batch_size
        self._sequence_length = sequence_length
        self._cloner = Cloner(
            agent.actor,
            optimizer,
            phase=agent.phases.loss,
            mode=agent.config.compile,
            batch_size=batch_size,
            sequence_length=sequence_length,
            seed=agent.seed % 2**31,
        )
        self._order: list[int] | None = None
        """The episodes, shuffled: first those that are held out. None until cloning begins."""
        self._count = 0
        self._drawn = 0
        """The steps drawn since the states of the training steps were computed."""
        self._best_loss = math.inf
        self._best_count = 0
        self._best_weights = self._latest_weights = agent.actor.get_weights()
        self._losses: Row = {}
        self._has_new_weights = False

    @property
    def count(self) -> int:
        return self._count

    @property
    def has_stopped_early(self) -> bool:
        return self._patience is not None and self._count - self._best_count >= self._patience

    def learn(self, updates: int) -> None:
        """Makes so many updates, and then validates the weights."""
        actor = self.agent.actor
        generator = self.agent.registry.randomness.training
        if self._order is None:
            self._order = generator.permutation(len(self._episodes)).tolist()
            actor.preprocessor.normalizer.fit([each.leaves for each in self._episodes])
            actor.preprocessor.watch.check_own_torsos()
            self._best_weights = actor.get_weights()
            self._compute_steps(training_too=True)
        elif not self._has_new_weights:  # A checkpoint may hold the agent at its best weights.
            actor.set_weights(self._latest_weights)
            self._compute_steps(training_too=False)
        self._has_new_weights = True

        self._losses = {"loss": self._cloner.learn(self._training, generator, updates)}
        self._drawn += updates * self._batch_size
        if actor.policy.recurrent:  # Sequences start from stored states, which the new weights have made stale.
            self._compute_steps(training_too=self._drawn >= len(self._training))
        loss = self._cloner.validate(self._validation or self._training)
        if self._validation is not None:
            self._losses["held_out_loss"] = loss

        self._count += updates
        self._latest_weights = actor.get_weights()
        if loss < self._best_loss - _LEAST_GAIN:
            self._best_loss = loss
            self._best_count = self._count
            self._best_weights = self._latest_weights

    def _compute_steps(self, *, training_too: bool) -> None:
        """Lays the episodes out as steps, with the states that the present weights give."""
        episodes = [self._episodes[index] for index in self._order or ()]
        self._validation = self._steps_of(episodes[: self._held_out]) if self._held_out else None
        if training_too:
            self._training = self._steps_of(episodes[self._held_out :])
            self._drawn = 0

    def _steps_of(self, episodes: Sequence[EncodedEpisode]) -> DemonstratedSteps:
        actor = self.agent.actor
        return DemonstratedSteps.of(spec_of(actor), episodes, states_along(actor, episodes))

    def hand_over(self, rehearsal_updates: int) -> None:
        """Leaves the agent at its best weights, with all that depends on them up to date, and begins the rehearsal."""
        agent = self.agent
        if self._order is None:
            return
        agent.actor.set_weights(self._best_weights)
        if not self._count:
            return
        for target, source in agent.spec.sources.items():
            if source is agent.policy.networks[0]:
                copy_weights(source, target)
        for optimizer in agent.optimizers.values():
            start_from_weights(optimizer)
        if agent.buffer.on_policy:  # Its waiting steps were taken by another policy.
            agent.buffer.load_contents(None)
        rehearsal = agent.registry.parts["rehearsal"]
        assert isinstance(rehearsal, Rehearsal)
        steps = self._steps_of([self._episodes[index] for index in self._order[self._held_out :]])
        rehearsal.begin(steps, rehearsal_updates, self._batch_size, self._sequence_length)

    def row(self, means: Row, episodes: Sequence[Episode]) -> Row:
        return {"updates": self._count} | self._losses

    def snapshot(self) -> Any:
        if self._order is None:
            return None
        return {
            "order": self._order,
            "count": self._count,
            "drawn": self._drawn,
            "best_loss": self._best_loss,
            "best_count": self._best_count,
            "weights": [self._best_weights, self._latest_weights],
            "optimizer": self._cloner.optimizer_state(),
            "states": self._training.columns["states"],
        }

    def load(self, snapshot: Any) -> None:
        check_shaped_like("the weights of cloning", snapshot["weights"], [self._best_weights, self._latest_weights])
        self._best_weights, self._latest_weights = map_tensors(np.array, snapshot["weights"])
        self._order = snapshot["order"]
        self._compute_steps(training_too=True)
        if self.agent.policy.recurrent:
            self._training.columns["states"] = list(map(np.array, snapshot["states"]))
        self._count = self._cloner.clock.updates = snapshot["count"]
        self._drawn = snapshot["drawn"]
        self._best_loss = snapshot["best_loss"]
        self._best_count = snapshot["best_count"]
        self._cloner.load_optimizer_state(snapshot["optimizer"])
        weights = self.agent.actor.get_weights()
        if not any(all(map(np.array_equal, weights, saved)) for saved in snapshot["weights"]):
            # The agent has been changed since, and cloning goes on from what it is now.
            self._best_weights = self._latest_weights = weights
            self._best_loss = math.inf
            self._best_count = self._count
