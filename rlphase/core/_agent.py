"""The base class of all agents."""

import contextlib
import dataclasses
import functools
import signal
import types
import typing
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NoReturn, Self

import numpy as np
import tensorflow as tf
from gymnasium.vector import AutoresetMode

from rlphase._checks import check_count
from rlphase._compiled import Compiler, Metrics
from rlphase._defaults import Defaults
from rlphase._metrics import Means
from rlphase._signals import HeldSignals, uninterrupted
from rlphase._storage._archive import PathLike
from rlphase._types import AnyOptimizer, Env, Factory, Nest, Row, Space
from rlphase.acting._actor import Actor, Situation
from rlphase.acting._collector import Collector
from rlphase.acting._observer import Observer
from rlphase.acting._policies import Policy
from rlphase.buffers._buffer import Buffer
from rlphase.building._maker import Builder, NetworkMaker
from rlphase.checkpoints import _file
from rlphase.checkpoints._registry import Randomness, Registry
from rlphase.checkpoints._restore import construction_of, remember_construction, restore
from rlphase.core import _offline
from rlphase.core._clock import Clock
from rlphase.core._config import Config, ConfigT, for_images
from rlphase.core._loop import Feeder, Pool, Position, RemoteEnvs, feed, running
from rlphase.core._rehearsal import Rehearsal
from rlphase.core._summary import summary
from rlphase.core._updater import Source, Updater
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.envs._batched import observed, observed_batch
from rlphase.envs._checks import as_reward, check_env, env_count, registered_id
from rlphase.envs._transitions import Transitions
from rlphase.export._export import export
from rlphase.inputs._preprocessor import Preprocessor, Spec
from rlphase.networks import MLP, Network
from rlphase.optimizers import Optimizer, Synchronization
from rlphase.optimizers._ownership import attach
from rlphase.phase import EVAL, TRAIN, PhaseContext, Phases, check_phase, resolve_phases
from rlphase.runs._run import Callback, Options, Run
from rlphase.schedules import Rate
from rlphase.spaces import describe

_USUAL_PHASES = Phases(act=EVAL, target=EVAL, loss=TRAIN)


class Agent(Generic[ConfigT]):
    """Keeps the list of an agent's parts, and from it gives `train`, `act`, `save`, `export` and `summary`.

    To write an agent, subclass `Agent[YourConfig]`. In the constructor, add networks and optimizers, and set
    `self.policy` and then `self.buffer`. Then define `train_step`.

    Args:
        observation_space: the env's.
        action_space: the env's.
        config: the settings. By default, those of `YourConfig()`.
        seed: fixes the weights, the exploration, the batches and the env's first reset.
        phases: the passes that the agent has, each with its default phase.

    Attributes:
        config: the settings, with the defaults that suit the observations.
        phases: the phase of each pass: the config's, or else the default.
        clock: reads schedules inside `train_step`.
    """

    config: ConfigT
    config_class: ClassVar[type[Config]] = Config
    _family = 0
    _learns_from_rewards = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in typing.get_args(base):
                if isinstance(argument, type) and issubclass(argument, Config):
                    cls.config_class = argument

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        agent = super().__new__(cls)
        remember_construction(agent, cls.config_class, args, kwargs)
        return agent

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "An agent cannot be copied or pickled, since its compiled code is tied to its own variables. "
            "Use agent.save(path), and then rlphase.load(path)."
        )

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        config: ConfigT | None = None,
        seed: int | None = None,
        phases: Phases = _USUAL_PHASES,
    ) -> None:
        config, defaults = self._checked_config(config), Defaults()
        self._randomness = Randomness(seed, self._family)
        self._preprocessor = Preprocessor(
            observation_space,
            action_space,
            normalize=config.normalize_observations,
            frame_stack=config.frame_stack,
            defaults=defaults,
        )
        self.config = for_images(config, defaults) if any(self._preprocessor.observations.images) else config
        self.phases = resolve_phases(config.phases, phases, type(self).__name__)
        self.clock = Clock()
        self.registry = Registry(construction_of(self), self._preprocessor, self._randomness, defaults)
        self._builder, self._compiler = Builder(self._randomness.building), Compiler(config.compile)
        self._maker = NetworkMaker(self._preprocessor, self._builder, defaults)
        self.registry.default_torsos = self._maker.default_torsos
        self._updater = Updater(self.train_step, self.clock, self._compiler, self.registry.optimizers)
        self._position, self._observer = Position(), Observer()
        self._actor: Actor | None = None
        self._learner: Agent[Any] | None = None
        self._warned_of_no_update = False
        self._register()

    @classmethod
    def _checked_config(cls, config: ConfigT | None) -> ConfigT:
        kind = cls.config_class
        if config is not None and not isinstance(config, kind):
            module = "rlphase." if kind.__module__.startswith("rlphase.") else ""
            raise TypeError(f"{cls.__name__} takes config={module}{kind.__name__}(...), got {config!r}.")
        return typing.cast(ConfigT, kind()) if config is None else config

    def _register(self) -> None:
        lineage = [kind for kind in type(self).__mro__ if issubclass(kind, Agent) and kind is not Agent]
        # A subclass of one of rlphase's agents shares its checkpoints.
        ours = [kind for kind in lineage if kind.__module__.startswith("rlphase.")]
        observation_space, action_space = describe(self.observation_space), describe(self.action_space)
        self.registry.identity |= {
            "agent": (ours or lineage[::-1] or [Agent])[0].__name__,
            "observation space": observation_space,
            "action space": action_space,
            "action bounds": self._preprocessor.actions.bounds(),
            "frame_stack": self.config.frame_stack,
        }
        self.registry.settings |= {
            "agent": type(self).__name__,
            "seed": self.seed,
            "observation_space": observation_space,
            "action_space": action_space,
            "config": {field.name: getattr(self.config, field.name) for field in dataclasses.fields(self.config)},
        }
        self.registry.parts |= {
            "clock": self.clock,
            "position": self._position,
            "observer": self._observer,
        }

    # What an agent's author defines.

    def train_step(self, batch: Any) -> Metrics | None:
        """Learns from one `Minibatch` or `Rollout` of the buffer, and returns metrics by name.

        It is traced once and then runs compiled, so read schedules through `self.clock`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define train_step(self, batch).")

    def train_loop(self, collector: Iterable[Transitions]) -> None:
        """The loop of `train`. The collector ends with the run, and logs and saves between its batches."""
        for transitions in collector:
            self.record(transitions)
            self.update()

    def passes(self) -> list[tuple[str, str, PhaseContext]]:
        """For `summary`, each forward pass: its name, its networks and its phase."""
        return [(name, "", getattr(self.phases, name)) for name in self.phases.names]

    # What an agent's author builds with.

    def add_network(
        self,
        name: str,
        torso: Factory | None = None,
        *,
        head: Factory | None = None,
        dense: Factory = MLP,
        beside: str | None = None,
    ) -> Network:
        """Builds a network under the agent's seed, audits it, and saves it with the agent.

        Args:
            name: its key in `networks`.
            torso: makes its first part. By default that is `dense`, with convolutions for each image.
            head: makes its last part, if it has one.
            dense: makes the default torso's dense layers.
            beside: "actions" for a critic that takes them beside the observations, or "next_observations".
        """
        self.registry.claim(name)
        self.registry.networks[name] = self._maker.make(name, torso, head, dense, beside)
        self.registry.factories[name] = torso
        return self.registry.networks[name]

    def add_target(self, name: str, source: Network) -> Network:
        """A copy of a network that `add_network` gave, from a second call of its factories."""
        self.registry.claim(name)
        self.registry.networks[name] = self._maker.make_target(name, source)
        return self.registry.networks[name]

    def add_synchronization(
        self, *targets: Network, tau: Rate = 1.0, every: Rate = 1, name: str = "synchronization"
    ) -> Optimizer:
        """An optimizer whose `update()` moves targets by `tau` towards their sources, on every `every`-th call."""
        if not all(target in self._maker.sources for target in targets):
            raise ValueError("add_synchronization takes networks that `add_target` gave.")
        sources = [weight for target in targets for weight in self._maker.sources[target].weights]
        return self.add_optimizer(name, Synchronization(sources, tau, every), *targets)

    def add_variable(self, name: str, value: float | np.ndarray, *, trainable: bool = True) -> tf.Variable:
        """A variable outside any network, such as a temperature, that is saved with the agent."""
        self.registry.claim(name)
        self.registry.variables[name] = [tf.Variable(value, trainable=trainable, name=name)]
        return self.registry.variables[name][0]

    def add_optimizer(
        self, name: str, optimizer: AnyOptimizer, *trained: Network | tf.Variable, has_kl: bool = False
    ) -> Optimizer:
        """Ties an optimizer, rlphase's or Keras', to networks or variables, and saves it with the agent.

        Its schedules follow the agent's steps, and the networks' regularisers are added to its loss. Without
        `has_kl`, an optimizer that needs an objective with a KL divergence is refused.
        """
        self.registry.claim(name)
        networks = [each for each in trained if isinstance(each, Network)]
        self.registry.optimizers[name] = attach(
            optimizer,
            [weight for each in trained for weight in (each.weights if isinstance(each, Network) else [each])],
            seed=self._builder.seed(),
            clock=self.clock.now,
            penalized=networks,
            has_kl=has_kl,
            holder=f"the loss that {type(self).__name__} gives its {name}",
        )
        return self.registry.optimizers[name]

    def report(self, metrics: Mapping[str, tf.Tensor | float]) -> None:
        """Logs the means of tensors from anywhere inside `train_step`: a loss, `clock.every` or a minibatch."""
        self._updater.meters.add(metrics)

    @property
    def policy(self) -> Policy:
        """How the agent chooses actions."""
        return self.actor.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        if not isinstance(policy, Policy):
            raise TypeError(f"An agent's `policy` must be a rlphase.parts.Policy, got {policy!r}.")
        if self._actor is not None:
            self._actor.policy = policy
            return
        self._actor = Actor(policy, self._preprocessor, self._compiler, self.config.act_with)
        self._rehearsal = Rehearsal(self._actor, self.phases.loss, self.config.compile)
        self.registry.parts["rehearsal"] = self._rehearsal

    @property
    def actor(self) -> Actor:
        """Runs the policy."""
        if self._actor is None:
            raise AttributeError(f"{type(self).__name__} has no policy yet. Set self.policy in its constructor.")
        return self._actor

    @property
    def spec(self) -> Spec:
        """What a buffer is made from. It follows from the policy, so set that first."""
        return Spec(self._preprocessor, self.policy.networks, self._maker.sources)

    @property
    def buffer(self) -> Buffer:
        """Keeps the transitions, and says when updates are due."""
        if self.registry.buffer is None:
            raise AttributeError(f"{type(self).__name__} has no buffer yet. Set self.buffer in its constructor.")
        return self.registry.buffer

    @buffer.setter
    def buffer(self, buffer: Buffer) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"An agent's `buffer` must be a rlphase.parts.Buffer, got {buffer!r}.")
        self.registry.buffer = self.registry.parts["buffer"] = buffer

    def _train_through(self, learner: "Agent[Any]") -> None:
        """Makes this agent act, count and record with another, whose state it also saves."""
        self._learner, self._actor, self.clock = learner, learner.actor, learner.clock
        self._updater = Updater(self.train_step, self.clock, self._compiler, self.registry.optimizers)
        self.registry.learner, self.registry.buffer = learner.registry, learner.buffer
        del self.registry.parts["clock"]

    def _has_images(self) -> bool:
        """Whether the defaults for images apply."""
        return any(self._preprocessor.observations.images) and self.registry.defaults.at_least(2)

    # What every agent offers.

    @property
    def seed(self) -> int:
        """The agent's seed, drawn at random if none was given."""
        return self._randomness.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._randomness.seed = seed

    @property
    def steps(self) -> int:
        """How many transitions the agent has recorded."""
        return self.clock.steps

    @property
    def updates(self) -> int:
        """How many batches it has learned from."""
        return self.clock.updates

    @property
    def networks(self) -> Mapping[str, Network]:
        """The agent's networks by name."""
        return types.MappingProxyType(self.registry.all_networks())

    @property
    def observation_space(self) -> Space:
        """The space of one env's observations."""
        return self._preprocessor.observations.space

    @property
    def action_space(self) -> Space:
        """The space of one env's actions."""
        return self._preprocessor.actions.space

    def train(
        self,
        env: Env | Pool,
        steps: int,
        *,
        eval_env: Env | None = None,
        eval_every: int | None = None,
        eval_episodes: int = 10,
        log_every: int = 1000,
        log_info: Sequence[str] = (),
        callbacks: Sequence[Callback] = (),
        progress: bool | None = None,
        run_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> list[Row]:
        """Learns for `steps` more transitions, and returns the metrics of each log point.

        Args:
            env: a Gymnasium env or vector env, or `rlphase.distributed.Actors`. If nothing has used it since the
                last call, its episodes go on.
            steps: how many transitions; a vector env may overshoot by less than its size.
            eval_env: a separate env or vector env, to evaluate on every `eval_every` steps and at the end.
            eval_every: 10,000 by default.
            eval_episodes: the episodes of each evaluation.
            log_every: the steps between log points.
            log_info: keys of `info`. Each is logged as "info/<key>", the mean over the steps that have it.
            callbacks: functions `f(agent, metrics)`, called at each log point. Keys that they add to `metrics`
                are logged. They may raise `StopTraining`.
            progress: False for silence. Otherwise a terminal shows a bar, and a log gets plain lines.
            run_dir: a folder for the config, the metrics, and the latest and the best checkpoint.
            checkpoint_every: the steps between checkpoints; by default they come every five minutes.
            resume: go on from the latest checkpoint in `run_dir`, if there is one. `steps` is then the total.
            autoreset_mode: "NextStep", "SameStep" or "Disabled", for a vector env that does not state its own.
        """
        if eval_env is not None and getattr(eval_env, "unwrapped", eval_env) is getattr(env, "unwrapped", None):
            raise ValueError("eval_env is the training env, whose episodes it would break off. Make a second env.")
        options = Options(
            steps=steps,
            eval_env=eval_env,
            eval_every=eval_every,
            eval_episodes=eval_episodes,
            log_every=log_every,
            log_info=log_info,
            callbacks=callbacks,
            progress=progress,
            run_dir=run_dir,
            checkpoint_every=checkpoint_every,
            resume=resume,
            autoreset_mode=autoreset_mode,
        )
        run = Run(self, options, registered_id(env))
        try:
            with running(env, self.registry) as envs:
                self._prepare_for(envs)
                current = functools.partial(self._collector, envs, options)
                with run.running(), contextlib.closing(feed(self, run, current)) as collector:
                    start = self.steps, self.updates
                    self.train_loop(collector)
        finally:
            self.buffer.expect_envs(1)
        self._warn_if_idle(*start)
        return run.history

    def _prepare_for(self, env: Env) -> None:
        check_env(env, self.observation_space, self.action_space)
        self.buffer.expect_envs(env_count(env))

    def _collector(self, env: Env, options: Options) -> Feeder:
        def make() -> Feeder:
            mode, finite = options.autoreset_mode, self._learns_from_rewards
            if isinstance(env, RemoteEnvs):
                return env.collector(self.actor, self.registry, self.clock, autoreset_mode=mode, finite_rewards=finite)
            return Collector(env, self.actor, self._randomness.training, autoreset_mode=mode, finite_rewards=finite)

        self._prepare_for(env)
        collector = self._position.collector(env, options.autoreset_mode, make)
        collector.statistics.info_keys = options.log_info
        return collector

    def _warn_if_idle(self, steps: int, updates: int) -> None:
        idle = self.steps > steps and self.updates == updates and (not updates or self.buffer.warming_up)
        if idle and not self._warned_of_no_update:
            self._warned_of_no_update = True
            warnings.warn(
                f"Training ended without a single update, so nothing was learned: {self.buffer.why_no_update()}. "
                "Train for more steps, or lower that setting.",
                stacklevel=3,
            )

    def train_offline(
        self,
        demonstrations: Demonstrations,
        updates: int,
        *,
        eval_env: Env | None = None,
        eval_episodes: int = 10,
        log_every: int = 1000,
        callbacks: Sequence[Callback] = (),
        progress: bool | None = None,
    ) -> list[Row]:
        """Learns from stored episodes and their rewards alone, and returns the metrics of each log point.

        It is for an agent with a replay, which it leaves as it was. `steps`, and with them schedules, stand still.

        Args:
            demonstrations: episodes with actions and rewards. They may be good or bad.
            updates: how many batches to learn from.
            eval_env: an env or vector env, to evaluate on at each log point.
            eval_episodes: the episodes of each evaluation.
            log_every: the updates between log points.
            callbacks: as in `train`.
            progress: as in `train`.
        """
        check_count("updates", updates, minimum=0)
        options = Options(
            steps=updates,
            eval_env=eval_env,
            eval_episodes=eval_episodes,
            log_every=log_every,
            callbacks=callbacks,
            progress=progress,
        )
        return _offline.train_offline(self, demonstrations, options)

    def fill_replay(self, demonstrations: Demonstrations) -> None:
        """Adds episodes with their rewards to the replay. They count towards `warmup_steps`, but not as `steps`."""
        _offline.fill_replay(self, demonstrations)

    def record(self, transitions: Transitions) -> None:
        """Adds transitions to the buffer, the normaliser and `steps`. It never trains."""
        with uninterrupted:
            self.buffer.add(transitions)
            self._preprocessor.add(transitions)
            self.clock.steps += transitions.size

    def update(self) -> Row:
        """Runs the updates that are due, and returns the means of their metrics; empty if none was."""
        return self.learn_from(self.buffer, self._randomness.training)

    def learn_from(self, source: Source, generator: np.random.Generator) -> Row:
        """`update` on another buffer than the agent's own, or a view of it, with the draws of `generator`."""
        if not source.updates_due:
            return {}
        learn = functools.partial(self._updater.run_due, source, self.actor, generator)
        totals = self._rehearsal.around(learn, self.clock, generator)
        self.registry.metrics.add(totals)
        return Means(totals).result()

    def act(
        self, observation: Nest, state: Nest = None, *, explore: bool = False, action_mask: Nest = None
    ) -> tuple[Nest, Nest]:
        """Returns a member of the action space for one observation, and the state for the next call.

        Args:
            observation: as the env gives it.
            state: what the previous call returned, or None at the start of an episode.
            explore: act as in training, in place of greedily in EVAL.
            action_mask: true for each legal action.
        """
        actor, codec = self.actor, self.actor.preprocessor.actions
        seen = observed(actor.preprocessor.observations, codec, observation, action_mask)
        if seen.masks is not None:
            codec.check_playable(seen.masks)
        generator = self._randomness.acting if explore else None
        situation = Situation(seen, actor.flat_state(state, 1))
        actions, state = actor.select_actions(situation, generator, self.steps)
        member = codec.first_to_env(actions)
        self._observer.note_act(actor, situation, member, actions)
        return member, actor.nested_state(state)

    def predict(
        self, observations: Nest, state: Nest = None, *, phase: PhaseContext, action_mask: Nest = None
    ) -> tuple[dict[str, Nest], Nest]:
        """For a batch of observations: the greedy "actions" and the networks' outputs by name, and the next state."""
        check_phase(phase)
        preprocessor = self.actor.preprocessor
        seen = observed_batch(preprocessor.observations, preprocessor.actions, observations, action_mask)
        return self.actor.predict(seen, self.actor.flat_state(state, len(seen.leaves[0])), phase)

    def observe(
        self,
        observation: Nest,
        action: Nest,
        reward: float,
        next_observation: Nest,
        *,
        terminated: bool,
        truncated: bool = False,
        next_action_mask: Nest = None,
        env_id: int | str = 0,
    ) -> None:
        """Records one transition from a loop of your own. It never trains: call `update`.

        With several envs, give each its own `env_id`.
        """
        step = observation, action, as_reward(reward, must_be_finite=self._learns_from_rewards), next_observation
        ending = {"terminated": bool(terminated), "ended": bool(terminated or truncated)}
        with HeldSignals(signal.SIGINT), uninterrupted:
            self.record(self._observer.transition(self.actor, env_id, step, **ending, next_mask=next_action_mask))

    def save(self, path: PathLike, *, replay: bool = True) -> None:
        """Writes a checkpoint to one file, atomically. Without `replay` it is small, but resumes inexactly."""
        _file.save(self.registry, path, memory=replay)

    def restore(self, path: PathLike, *, weights_only: bool = False) -> None:
        """Loads a checkpoint into an agent that was built the same way. If it does not fit, nothing changes.

        With `weights_only`, it takes the networks and normalisers alone, so optimizers and settings may differ.
        """
        restore([self] if self._learner is None else [self, self._learner], path, weights_only=weights_only)

    def export(self, path: PathLike, *, format: str = "saved_model") -> None:
        """Writes the EVAL policy, with its preprocessing and state, for a runtime that has no rlphase.

        Args:
            path: a folder for a SavedModel, and else a file. If the export fails, what is there stays.
            format: "saved_model", "litert" or "onnx".
        """
        export(self.actor, path, format)

    def summary(self) -> None:
        """Prints how the observations are read, the networks, the phase of each forward pass, and how it acts."""
        title = f"{type(self).__name__}: {self.steps:,} steps, {self.updates:,} updates"
        default_torsos = [name for _, each in self.registry.with_learner() for name in each.default_torsos]
        print(summary(title, self.actor, self.networks, default_torsos, self.passes()))
