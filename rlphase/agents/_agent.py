"""What all agents offer."""

import dataclasses
import math
import secrets
import types
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rlphase import _stack
from rlphase._archive import PathLike
from rlphase._checks import check_count
from rlphase._compiled import Compiler
from rlphase.agents._policy import Policy
from rlphase.experience._envs import check_env
from rlphase.experience._stepper import Stepper
from rlphase.experience._transitions import Relabel, Sight, Transition, as_reward, same_leaves, see
from rlphase.networks._factories import Builder
from rlphase.networks._network import Network
from rlphase.optimizers._gradient import as_optimizer
from rlphase.optimizers._optimizer import IDLE_UPDATES, Optimizer
from rlphase.phase import PhaseContext, check_phase
from rlphase.runs import _checkpoints
from rlphase.runs._export import export
from rlphase.runs._run import Callback, Means, Options, Report, Row, Run
from rlphase.spaces import describe

_OWN_LOOP = -1
"""The stream of the transitions that `observe` records."""


class Agent:
    """The base class of all agents.

    Attributes:
        config: the agent's settings.
        seed: its seed, drawn at random if none was given.
    """

    _policy: Policy
    _memory: Any
    _phases: dict[str, PhaseContext]
    _family = 0
    """Keeps apart the generators of two agents that work together under one seed."""

    def __init__(self, config: Any, seed: int | None) -> None:
        if seed is not None:
            check_count("seed", seed, minimum=0)
        self.config = config
        self.seed = secrets.randbits(31) if seed is None else int(seed)
        # Acting has its own generator, so that a call of `act` does not change the course of training.
        building, self._generator, self._act_generator = np.random.default_rng([self.seed, self._family]).spawn(3)
        self._builder, self._compiler = Builder(building), Compiler(config.compile)
        self._optimizers: dict[str, Optimizer] = {}
        self._steps = self._updates = 0
        self._stepper: Stepper | None = None
        self._saved_episode: dict[str, Any] | None = None
        self._last_act: tuple[Sight, Any, Any] | None = None
        self._own_episode: dict[str, Any] | None = None

    @property
    def steps(self) -> int:
        """How many transitions the agent has recorded."""
        return self._steps

    @property
    def updates(self) -> int:
        """How many batches it has learned from."""
        return self._updates

    @property
    def networks(self) -> Mapping[str, Network]:
        """The agent's networks by name."""
        return types.MappingProxyType(self._builder.networks)

    @property
    def observation_space(self) -> Any:
        return self._policy.observations.space

    @property
    def action_space(self) -> Any:
        return self._policy.actions.space

    def train(
        self,
        env: Any,
        steps: int,
        *,
        eval_env: Any = None,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        log_every: int = 1000,
        callbacks: Sequence[Callback] = (),
        progress: bool | None = None,
        run_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
    ) -> list[Row]:
        """Learns for `steps` more transitions, and returns the metrics of each log point.

        Args:
            env: a Gymnasium env or vector env. If nothing has used it since the last call, its episodes go on.
            steps: how many transitions; a vector env may overshoot by less than its size.
            eval_env: a separate single env, to evaluate on every `eval_every` steps and at the end.
            eval_every: 10,000 by default.
            eval_episodes: the episodes of each evaluation.
            log_every: the steps between log points.
            callbacks: functions `f(agent, metrics)`, called at each log point. They may raise `StopTraining`.
            progress: False for silence. Otherwise a terminal shows a bar, and a log gets plain lines.
            run_dir: a folder for the config, the metrics, and the latest and the best checkpoint.
            checkpoint_every: the steps between checkpoints; by default they come every five minutes.
            resume: go on from the latest checkpoint in `run_dir`, if there is one. `steps` is then the total.
        """
        self._check_env(env)
        if eval_env is not None and getattr(eval_env, "unwrapped", None) is env.unwrapped:
            raise ValueError("eval_env is the training env, whose episodes it would break off. Make a second env.")
        options = Options(
            steps=steps,
            eval_env=eval_env,
            eval_every=eval_every,
            eval_episodes=eval_episodes,
            log_every=log_every,
            callbacks=callbacks,
            progress=progress,
            run_dir=run_dir,
            checkpoint_every=checkpoint_every,
            resume=resume,
        )
        with Run(self, options).running() as run:
            if run.goes_on():
                with self._stepping(env) as stepper:
                    while run.goes_on():
                        run.note(self._step_and_learn(stepper), stepper.returns)
        return run.history

    def _step_and_learn(self, stepper: Stepper) -> list[Report]:
        actions, state = self._policy.act(stepper.sights, stepper.state, self._generator, stepper.plan)
        for transition in stepper.step(actions, state):
            self._record(transition)
        return self._learn_and_check(stepper)

    def act(
        self, observation: Any, state: Any = None, *, explore: bool = False, action_mask: Any = None
    ) -> tuple[Any, Any]:
        """Returns a member of the action space for one observation, and the state for the next call.

        Args:
            observation: as the env gives it.
            state: what the previous call returned, or None at the start of an episode.
            explore: act as in training, in place of greedily in EVAL.
            action_mask: true for each legal action.
        """
        policy = self._policy
        sight = see(policy.observations, policy.actions, observation, action_mask)
        if sight.mask is not None:
            policy.actions.check_playable(sight.mask)
        actions, state = policy.act([sight], policy.flat_state(state, 1), self._act_generator if explore else None)
        member = policy.actions.to_env(actions)[0]
        self._last_act = sight, member, actions[0]
        return member, policy.nested_state(state)

    def predict(
        self, observations: Any, state: Any = None, *, phase: PhaseContext
    ) -> tuple[dict[str, np.ndarray], Any]:
        """The networks' outputs for a batch of observations, by name, and the next state."""
        check_phase(phase)
        codec = self._policy.observations
        rows = len(np.atleast_1d(codec.pick(observations)[0]))
        return self._policy.predict(codec.split(observations, (rows,)), self._policy.flat_state(state, rows), phase)

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        *,
        terminated: bool,
        truncated: bool = False,
        next_action_mask: Any = None,
    ) -> None:
        """Records one transition from a loop of your own, over one env. It never trains: call `update`."""
        policy = self._policy
        before = see(policy.observations, policy.actions, observation, None)
        after = see(policy.observations, policy.actions, next_observation, next_action_mask)
        chosen, reward = policy.actions.from_env(action), as_reward(reward)
        if after.mask is not None and not (terminated or truncated):
            policy.actions.check_playable(after.mask)
        episode = self._own_episode
        if episode is not None and not same_leaves(episode["observation"], before.leaves):
            episode = None
        if episode is not None and before.mask is None:
            before = Sight(before.leaves, episode["mask"])
        if self._last_act is not None:
            sight, member, unclipped = self._last_act
            if same_leaves([*sight.leaves, member], [*before.leaves, action]):
                before, chosen = Sight(before.leaves, before.mask if sight.mask is None else sight.mask), unclipped
        state = policy.flat_state(None, 1) if episode is None else episode["state"]
        next_state = policy.act([before], state, None)[1] if state else state
        rows = [leaf[0] for leaf in state], [leaf[0] for leaf in next_state]
        self._record(Transition(_OWN_LOOP, episode is None, before, chosen, reward, after, bool(terminated), *rows))
        goes_on = {"observation": after.leaves, "mask": after.mask, "state": next_state}
        self._own_episode = None if terminated or truncated else goes_on

    def update(self) -> Row:
        """Runs the updates that are due, and returns the means of their metrics; empty if none was."""
        return Means(self._learn_and_check(None)).result()

    def save(self, path: PathLike, *, replay: bool = True) -> None:
        """Writes a checkpoint to one file, atomically. Without `replay` it is small, but resumes inexactly."""
        self._contents().save(path, memory=replay)

    def restore(self, path: PathLike) -> None:
        """Loads a checkpoint into an agent that was built the same way. If it does not fit, nothing changes."""
        self._contents().restore(path)

    def export(self, path: PathLike) -> None:
        """Writes the EVAL policy as a SavedModel, with `initial_state(batch_size)` and `act(observation, state)`."""
        policy = self._policy
        export(
            path,
            policy.observations,
            policy.actions,
            initial_state=policy.initial_state,
            greedy=policy.choose,
            variables=[
                *(v for name in self._acting_networks() for v in _variables(self.networks[name])),
                *policy.normalizer.variables,
            ],
            masked=policy.masked,
        )

    def summary(self) -> None:
        """Prints the networks, and the phase of each forward pass."""
        sizes = [(name, f"{sum(math.prod(w.shape) for w in net.weights):,}") for name, net in self.networks.items()]
        passes = [(name, networks, repr(phase)) for name, networks, phase in self._passes()]
        print(f"{type(self).__name__}: {self.steps:,} steps, {self.updates:,} updates")
        for table in ([("network", "weights"), *sizes], [("pass", "networks", "phase"), *passes]):
            widths = [max(map(len, column)) for column in zip(*table)]
            print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table), sep="\n")

    # What each agent defines.

    def _learn(self, stepper: Stepper | None, generator: np.random.Generator, relabel: Relabel | None) -> list[Report]:
        """Runs the updates that are due. It may leave the stepper a plan for its next step."""
        raise NotImplementedError

    def _passes(self) -> list[tuple[str, str, PhaseContext]]:
        """Each forward pass: its name, its networks and its phase."""
        raise NotImplementedError

    def _acting_networks(self) -> list[str]:
        raise NotImplementedError

    # What agents share, and may extend.

    def _record(self, transition: Transition) -> None:
        self._memory.add(transition)
        self._policy.normalizer.add(transition.before.leaves)
        self._policy.masked |= transition.after.mask is not None
        self._steps += 1

    def _learn_and_check(self, stepper: Stepper | None) -> list[Report]:
        before = self.updates
        reports = self._learn(stepper, self._generator, None)
        if reports and (
            self.updates // IDLE_UPDATES > before // IDLE_UPDATES
            or not all(math.isfinite(sum(metrics.values())) for _, metrics in reports)
        ):
            self._health()
        return reports

    def _health(self) -> Row:
        """Raises or warns if an optimizer has cause to."""
        for optimizer in self._optimizers.values():
            optimizer.check()
        return {"skipped_updates": sum(optimizer.skipped for optimizer in self._optimizers.values())}

    def _reseed(self, seed: int) -> None:
        """Sets the agent on a course of its own from here: its exploration, draws, noise and episodes."""
        self.seed, self._episode = seed, None
        noise, self._generator, self._act_generator = np.random.default_rng([seed, self._family]).spawn(3)
        for variable in (each for network in self.networks.values() for each in _stack.seeds(network)):
            variable.assign(noise.integers(2**31, size=tuple(variable.shape)).astype(variable.dtype.as_numpy_dtype))

    def _serve(self, name: str, optimizer: Any, variables: Sequence[Any], *, has_kl: bool = False) -> Optimizer:
        optimizer = as_optimizer(optimizer)
        optimizer._check_kl(has_kl, f"the loss that {type(self).__name__} gives its {name}")
        optimizer._bind(variables, self._builder.seed())
        self._optimizers[name] = optimizer
        return optimizer

    def _check_env(self, env: Any) -> None:
        check_env(env, self.observation_space, self.action_space)

    def _stepping(self, env: Any) -> Stepper:
        """A stepper that goes on where the last call or a checkpoint left off, if it can."""
        if self._stepper is not None and self._stepper.go_on_with(env):
            return self._stepper
        policy = self._policy
        stepper = Stepper(env, policy.observations, policy.actions, policy.flat_state(None, 1))
        saved, self._saved_episode = self._saved_episode, None
        lost = None if saved is None else stepper.resume(saved)
        if lost is not None:
            warnings.warn(f"The agent is restored exactly, but its episodes start afresh: {lost}.", stacklevel=3)
        if saved is None or lost is not None:
            stepper.start(int(self._generator.integers(2**31)))
        self._stepper = stepper
        return stepper

    @property
    def _episode(self) -> dict[str, Any] | None:
        """Where training stands in its env."""
        return self._saved_episode if self._stepper is None else self._stepper.snapshot()

    @_episode.setter
    def _episode(self, saved: dict[str, Any] | None) -> None:
        self._stepper, self._saved_episode, self._last_act = None, saved, None

    def _contents(self) -> _checkpoints.Contents:
        policy = self._policy
        return _checkpoints.Contents(
            identity={
                "agent": next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("rlphase.")),
                "observation space": describe(self.observation_space),
                "action space": describe(self.action_space),
                "action bounds": policy.actions.bounds(),
                "frame_stack": policy.frame_stack,
                **{f"{name} layers": _stack.layer_kinds(network) for name, network in self.networks.items()},
            },
            variables={
                **{name: _variables(network) for name, network in self.networks.items()},
                **{name: optimizer._state() for name, optimizer in self._optimizers.items()},
                "normalizer": policy.normalizer.variables,
            },
            parts={
                "agent": _checkpoints.Attributes(self, "seed", "_steps", "_updates", "_episode", "_own_episode"),
                "policy": _checkpoints.Attributes(policy, "masked"),
                "normalizer": policy.normalizer,
                "generator": _checkpoints.Generator(self._generator),
                "act generator": _checkpoints.Generator(self._act_generator),
            },
            memory=self._memory,
        )

    def _settings(self) -> dict[str, Any]:
        """What a run's config.json says."""
        return {
            "agent": type(self).__name__,
            "seed": self.seed,
            "observation_space": describe(self.observation_space),
            "action_space": describe(self.action_space),
            "config": {field.name: getattr(self.config, field.name) for field in dataclasses.fields(self.config)},
            "optimizers": dict(self._optimizers),
        }


def _variables(network: Network) -> list[tf.Variable]:
    return [*map(_stack.raw, network.weights), *_stack.seeds(network)]
