"""The base class of all agents."""

import collections
import dataclasses
import functools
import signal
import types
import typing
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, Self, overload

import numpy as np
import tensorflow as tf
from gymnasium.vector import AutoresetMode

from rlphase._checks import check_count
from rlphase._compiled import Compiler, Metrics
from rlphase._defaults import Defaults
from rlphase._habits import answer_to, answering_habits, check_keywords
from rlphase._keras_compat import global_policy
from rlphase._metrics import Means, Total
from rlphase._settings import for_images
from rlphase._signals import HeldSignals, uninterrupted
from rlphase._storage._archive import PathLike
from rlphase._types import AnyOptimizer, Env, Factory, Nest, Row, Space
from rlphase.acting._actor import Actor, Situation
from rlphase.acting._collector import Collector
from rlphase.acting._critics import Critics
from rlphase.acting._observer import Observer
from rlphase.acting._policies import Policy
from rlphase.buffers._buffer import Buffer
from rlphase.buffers._replay import ReplayBuffer
from rlphase.building._audit import is_noisy
from rlphase.building._maker import Builder, NetworkMaker, check_outputs
from rlphase.checkpoints import _file
from rlphase.checkpoints._registry import Construction, Randomness, Registry, is_built_in
from rlphase.checkpoints._restore import restore
from rlphase.core import _assignment, _offline
from rlphase.core._clock import Clock
from rlphase.core._config import Config, ConfigT
from rlphase.core._loop import Feed, Feeder, Pool, Position, RemoteEnvs, running
from rlphase.core._rehearsal import Rehearsal
from rlphase.core._runaway import RunawayWatch
from rlphase.core._summary import Pass, passes_in, summary
from rlphase.core._untrained import UntrainedWatch
from rlphase.core._updater import Updater
from rlphase.demonstrations._demonstrations import Demonstrations
from rlphase.envs._batched import observed, observed_batch
from rlphase.envs._checks import as_reward, check_env, env_count
from rlphase.envs._transitions import Transitions
from rlphase.export._export import export
from rlphase.inputs._preprocessor import Preprocessor
from rlphase.inputs._spec import Spec
from rlphase.networks import MLP, Network
from rlphase.networks._heads import LinearHead
from rlphase.networks._network import has_state
from rlphase.optimizers import Optimizer, Synchronization
from rlphase.optimizers._optimizer import Attachment
from rlphase.optimizers._ownership import also_train, attach, current_learning_rate, rate_settings
from rlphase.phase import EVAL, TRAIN, PhaseContext, Phases, PhaseTable, check_phase, resolve_phases
from rlphase.runs._run import Callback, Options, Run
from rlphase.schedules import Rate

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
        phases: the passes that the agent has, each with its default phase; or a function of the config that gives them.

    Attributes:
        config: the settings, with the defaults that suit the observations.
        phases: the phase of each pass: the config's, or else the default.
        clock: reads schedules inside `train_step`.
        optimizers: the agent's optimizers by name. Most have a `learning_rate` that can be assigned to.
        learning_rate: the first optimizer's present rate. Assigning to it sets that of every optimizer of a network.
        config_class: the class of its config. `Agent[YourConfig]` sets it.
    """

    config: ConfigT
    config_class: ClassVar[type[Config]] = Config
    _construction: Construction
    _family = 0
    """Keeps the generators of an imitator apart from those of its learner, which has the same seed."""
    _learns_from_rewards = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in typing.get_args(base):
                if isinstance(argument, type) and issubclass(argument, Config):
                    cls.config_class = argument

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if args and isinstance(args[0], str) and (answer := answer_to(args[0])):
            raise TypeError(answer)
        check_keywords(cls, kwargs, [field.name for field in dataclasses.fields(cls.config_class)])
        agent = super().__new__(cls)
        agent._construction = Construction(cls, args, kwargs, global_policy())
        return agent

    if not TYPE_CHECKING:  # A type checker would take any misspelt name for an attribute.

        def __setattr__(self, name: str, value: Any) -> None:
            if not _assignment.takes_over(self, name, value):
                super().__setattr__(name, value)

        def __getattr__(self, name: str) -> Any:
            if name == "learning_rate" and "registry" in vars(self) and self.registry.network_optimizers():
                return current_learning_rate(self.registry.network_optimizers()[0], self.steps)
            if not hasattr(type(self), name) and (answer := answer_to(name)):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}. {answer}")
            return super().__getattribute__(name)  # For the usual error, or that of a property.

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
        phases: Phases | Callable[[ConfigT], Phases] = _USUAL_PHASES,
    ) -> None:
        config = self._checked_config(config)
        defaults = Defaults()
        self._randomness = Randomness(seed, self._family)
        self._preprocessor = Preprocessor(
            observation_space,
            action_space,
            normalize=config.normalize_observations,
            frame_stack=config.frame_stack,
            defaults=defaults,
        )
        self.config = for_images(config, defaults) if any(self._preprocessor.observations.images) else config
        default_phases = phases if isinstance(phases, Phases) else phases(self.config)
        self.phases = resolve_phases(config.phases, default_phases, type(self).__name__)
        self.clock = Clock()
        self._runaway = RunawayWatch()
        self._position = Position()
        self._observer = Observer()
        saved_as = self._saved_as()
        self.registry = Registry(
            self._construction, saved_as.__name__, self.config, self._preprocessor, self._randomness, defaults
        )
        self.registry.parts |= {"clock": self.clock, "position": self._position, "observer": self._observer}
        self.optimizers: Mapping[str, Optimizer] = types.MappingProxyType(self.registry.optimizers)
        self._compiler = Compiler(config.compile)
        self._builder = Builder(self._randomness.building)
        self._maker = NetworkMaker(self._preprocessor, self._builder, defaults)
        self.registry.default_torsos = self._maker.default_torsos
        self._updater = Updater(self._watched_train_step, self.clock, self._compiler, self.registry.skipped_steps)
        self._untrained = UntrainedWatch(self.registry, self._maker.sources, extends_built_in=is_built_in(saved_as))
        self._actor: Actor | None = None
        self._learner: Agent[Any] | None = None
        self._warned_of_no_update = False

    @classmethod
    def _checked_config(cls, config: ConfigT | None) -> ConfigT:
        kind = cls.config_class
        if config is not None and not isinstance(config, kind):
            module = "rlphase." if is_built_in(kind) else ""
            raise TypeError(f"{cls.__name__} takes config={module}{kind.__name__}(...), got {config!r}.")
        return typing.cast(ConfigT, kind()) if config is None else config

    @classmethod
    def _saved_as(cls) -> type:
        """The class whose checkpoints this one shares: the nearest of rlphase's agents, or else the user's base."""
        lineage = [kind for kind in cls.__mro__ if issubclass(kind, Agent) and kind is not Agent]
        return next(filter(is_built_in, lineage), lineage[-1] if lineage else Agent)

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

    def passes(self) -> list[Pass]:
        """For `summary`, each forward pass: its name, its networks and its phase. A trace of the update finds them."""
        try:
            found = passes_in(self._trace_with, self.phases, self.networks)
        except (TypeError, AttributeError, NotImplementedError):  # It runs only eagerly, or its buffer has no example.
            return [(name, "", getattr(self.phases, name)) for name in self.phases.names]
        acting = ", ".join(name for name, network in self.networks.items() if network in self.policy.acting_networks)
        learners = [("act", acting, self.policy.phase)] if self._learner is None else self._learner.passes()
        return list(dict.fromkeys([*learners, *found]))

    def _trace_with(self, phases: PhaseTable) -> None:
        own = self.phases
        self.phases = phases
        try:
            self._trace_update()
        finally:
            self.phases = own

    def _trace_update(self) -> None:
        if (sample := self.buffer.example()) is None:
            raise NotImplementedError("The buffer gives no example.")
        self._updater.trace(sample)

    def _watched_train_step(self, batch: Any) -> Metrics | None:
        metrics = self.train_step(batch)
        self._untrained.check()
        return metrics

    # What an agent's author builds with.

    def add_network(
        self,
        name: str,
        torso: Factory | None = None,
        *,
        head: Factory | None = None,
        dense: Factory = MLP,
        beside: str | None = None,
        trained_by: str | None = None,
    ) -> Network:
        """Builds a network under the agent's seed, audits it, and saves it with the agent.

        Args:
            name: its key in `networks`.
            torso: makes its first part. By default that is `dense`, with convolutions for each image.
            head: makes its last part, if it has one.
            dense: makes the default torso's dense layers.
            beside: what it takes with each observation: "actions" for a critic, or "next_observations".
            trained_by: the name of an optimizer that the agent already has, which is to train this network too.
                So a subclass of an agent adds a network for a loss that it overrides.
        """
        if trained_by is not None and trained_by not in self.registry.optimizers:
            raise ValueError(f"trained_by must be one of {list(self.registry.optimizers)}, got {trained_by!r}.")
        self.registry.claim(name)
        network = self.registry.networks[name] = self._maker.make(name, torso, head, dense, beside)
        self.registry.factories[name] = torso
        if trained_by is not None:
            also_train(self.registry.optimizers[trained_by], network)
        return network

    def add_critics(
        self,
        name: str,
        torso: Factory | None = None,
        *,
        count: int = 2,
        head: Factory = lambda: LinearHead(1),
        dense: Factory = MLP,
    ) -> Critics:
        """`add_network` for `count` critics, "<name>_1" and so on, which take an action with each observation.

        A `torso` with state reads the observations alone. The action joins its outputs, and `dense` follows.
        """
        check_count("count", count)
        names = [f"{name}_{number}" for number in range(1, count + 1)]
        return Critics([self.add_network(each, torso, head=head, dense=dense, beside="actions") for each in names])

    @overload
    def add_target(self, name: str, source: Network) -> Network: ...
    @overload
    def add_target(self, name: str, source: Critics) -> Critics: ...
    def add_target(self, name: str, source: Network | Critics) -> Network | Critics:
        """A copy of what `add_network` or `add_critics` gave, from a second call of its factories."""
        if isinstance(source, Critics):
            return Critics([self.add_target(f"{name}_{number}", each) for number, each in enumerate(source, 1)])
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

    def add_constant(self, name: str, value: Any) -> None:
        """Notes a number, a string or a list that gives the weights their meaning. A checkpoint must agree on it."""
        self.registry.identity[name] = value

    def add_optimizer(
        self, name: str, optimizer: AnyOptimizer, *trained: Network | tf.Variable, has_kl: bool = False
    ) -> Optimizer:
        """Ties an optimizer, rlphase's or Keras', to networks or variables, and saves it with the agent.

        Its schedules follow the agent's steps, and the networks' regularisers are added to its loss. Without
        `has_kl`, an optimizer that needs an objective with a KL divergence is refused.
        """
        self.registry.claim(name)
        weights = [weight for each in trained for weight in (each.weights if isinstance(each, Network) else [each])]
        attachment = Attachment(
            seed=self._builder.seed(),
            clock=self.clock.now,
            penalized=tuple(each for each in trained if isinstance(each, Network)),
            inspect_loss=None if is_built_in(type(self)) else self._untrained.inspect_loss,
        )
        loss_name = f"the loss that {type(self).__name__} gives its {name}"
        self.registry.optimizers[name] = attach(optimizer, weights, attachment, has_kl=has_kl, loss_name=loss_name)
        self.registry.first_rates[name] = rate_settings(self.registry.optimizers[name])
        return self.registry.optimizers[name]

    def report(self, metrics: Mapping[str, tf.Tensor | float]) -> None:
        """Logs the means of tensors or numbers, from `train_loop` or from anywhere inside `train_step`."""
        if self._updater.in_train_step:
            self._updater.meters.add(metrics)
        else:
            self.registry.metrics.add((name, np.size(x), float(np.sum(x))) for name, x in metrics.items())

    def has_images(self) -> bool:
        """Whether the observations hold an image, so that the agent should take its defaults for images."""
        return any(self._preprocessor.observations.images) and self.registry.defaults.at_least(2)

    def is_noisy(self, network: Network) -> bool:
        """Whether one of the agent's networks has dropout or other noise, which a stochastic phase turns on."""
        return is_noisy(network, self._maker.example_for(network))

    def check_outputs(self, network: Network, *shapes: tuple[int, ...], logits: bool = False) -> None:
        """Refuses a user's whole network unless it gives one of `shapes` for each row; with `logits`, unsquashed."""
        check_outputs(network, self._maker.example_for(network), list(shapes), logits=logits)

    @property
    def policy(self) -> Policy:
        """How the agent chooses actions. One that is assigned later acts from the next step on."""
        return self.actor.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        if not isinstance(policy, Policy):
            raise TypeError(f"An agent's `policy` must be a rlphase.parts.Policy, got {policy!r}.")
        if self._learner is not None:
            self._learner.policy = policy
        elif self._actor is None:
            self._actor = Actor(policy, self._preprocessor, self._compiler, self.config.act_with)
            self._spec = Spec(self._preprocessor, policy.networks, self._maker.sources)
            self._rehearsal = Rehearsal(self._actor, self.phases.loss, self.config.compile)
            self.registry.parts["rehearsal"] = self._rehearsal
        else:
            self._replace_policy(policy)

    def _replace_policy(self, policy: Policy) -> None:
        if policy.networks != self.policy.networks:
            with_state = [[net for net in each.networks if has_state(net)] for each in (policy, self.policy)]
            if self.registry.buffer is not None and with_state[0] != with_state[1]:
                raise ValueError(
                    "The new policy has other networks with state than the old one, whose states the buffer stores. "
                    "Give it the same ones, or build a new agent."
                )
            self._spec = Spec(self._preprocessor, policy.networks, self._maker.sources)
            self._rehearsal.end()
        self.actor.policy = policy
        self._count_prefilled_steps()

    @property
    def actor(self) -> Actor:
        """Runs the policy."""
        if self._actor is None:
            raise AttributeError(f"{type(self).__name__} has no policy yet. Set self.policy in its constructor.")
        return self._actor

    @property
    def spec(self) -> Spec:
        """What a buffer is made from. It follows from the policy, so set that first."""
        _ = self.actor  # It says what to do if there is no policy.
        return self._spec if self._learner is None else self._learner.spec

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
        (self.registry.learner or self.registry).parts["buffer"] = buffer

    def _train_through(self, learner: "Agent[Any]") -> None:
        """Makes this agent act, count and record with another, whose state it also saves."""
        self._learner = learner
        self._actor = learner.actor
        self.clock = learner.clock
        self._updater = Updater(self._watched_train_step, self.clock, self._compiler, self.registry.skipped_steps)
        self.optimizers = types.MappingProxyType(
            collections.ChainMap(self.registry.optimizers, learner.registry.optimizers)
        )
        self.registry.learner = learner.registry
        self.registry.guard = learner.registry.guard
        del self.registry.parts["clock"]

    # What every agent offers.

    @property
    def seed(self) -> int:
        """The agent's seed, drawn at random if none was given. One that is assigned fixes the draws from then on."""
        return self._randomness.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        if not _assignment.is_assigned_by(self):
            check_count("seed", seed, minimum=0)
            for _, each in self.registry.with_learner():
                each.randomness.restart(seed)
        elif seed is not None and "_randomness" in vars(self):  # A constructor that notes its seed restarts nothing.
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
        run = Run(self, options, env=env)
        try:
            with running(env, self.registry) as envs:
                self._prepare_for(envs)
                get_collector = functools.partial(self._collector, envs, options)
                with run.running(), Feed(self.registry, self.clock, run, get_collector) as feed:
                    steps_before = self.steps
                    updates_before = self.updates
                    with self.actor.runtime.weights.holding():
                        self.train_loop(iter(feed))
        finally:
            self.buffer.expect_envs(1)
        self._warn_if_idle(steps_before, updates_before)
        return run.history

    def _prepare_for(self, env: Env) -> None:
        check_env(env, self.observation_space, self.action_space)
        self.actor.preprocessor.watch.check_pixel_ranges(env, "env")
        self.buffer.expect_envs(env_count(env))
        self.buffer.read_env(env)
        self.actor.preprocessor.normalizer.begin()

    def _collector(self, env: Env, options: Options) -> Feeder:
        def make() -> Feeder:
            mode = options.autoreset_mode
            finite = self._learns_from_rewards
            if isinstance(env, RemoteEnvs):
                return env.collector(self.actor, self.registry, self.clock, autoreset_mode=mode, finite_rewards=finite)
            return Collector(env, self.actor, self._randomness.training, autoreset_mode=mode, finite_rewards=finite)

        self._prepare_for(env)
        collector = self._position.collector(env, options.autoreset_mode, make)
        self.actor.preprocessor.watch.note_training_env(env)  # Only now has a resume restored the env's wrappers.
        collector.statistics.info_keys = options.log_info
        return collector

    def _warn_if_idle(self, steps_before: int, updates_before: int) -> None:
        only_collected = self.steps > steps_before and self.updates == updates_before
        has_yet_to_learn = not self.updates or self.buffer.warming_up
        if only_collected and has_yet_to_learn and not self._warned_of_no_update:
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
        run_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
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
            run_dir: as in `train`.
            checkpoint_every: the updates between checkpoints; by default they come every five minutes.
            resume: go on from the latest checkpoint in `run_dir`, if there is one. `updates` is then the total.
        """
        check_count("updates", updates, minimum=0)
        check_count("log_every", log_every)
        options = Options(
            steps=updates,
            eval_env=eval_env,
            eval_every=None if eval_env is None else log_every,
            eval_episodes=eval_episodes,
            log_every=log_every,
            callbacks=callbacks,
            progress=progress,
            run_dir=run_dir,
            checkpoint_every=checkpoint_every,
            resume=resume,
        )
        return _offline.train_offline(self, demonstrations, options)

    def fill_replay(self, demonstrations: Demonstrations) -> None:
        """Adds episodes with their rewards to the replay. They count towards `warmup_steps`, but not as `steps`."""
        _offline.fill_replay(self, demonstrations)
        self._count_prefilled_steps()

    def _count_prefilled_steps(self) -> None:
        """Steps in the replay that the agent did not take shorten its warm-up, and with it its random actions."""
        if isinstance(self.registry.buffer, ReplayBuffer):
            self.policy.prefilled_steps = max(0, self.buffer.contents()["added"] - self.steps)

    def record(self, transitions: Transitions) -> None:
        """Adds transitions to the buffer, the normaliser and `steps`. It never trains."""
        with self.registry.guard.changing, uninterrupted:
            self.buffer.add(transitions)
            self._preprocessor.add(transitions)
            self.clock.steps += transitions.size
            if self._preprocessor.normalizer.gives_zeros and self.buffer.updates_due:
                self._preprocessor.normalizer.publish()  # Here, since a loop of one's own may never call `update`.

    def update(self) -> Row:
        """Runs the updates that are due, and returns the means of their metrics; empty if none was."""
        return self.learn_from(self.buffer, self._randomness.training)

    def learn_from(self, source: Buffer, generator: np.random.Generator) -> Row:
        """`update` on another buffer than the agent's own, with the draws of `generator`."""
        if not source.updates_due:
            return {}
        with self.registry.guard.changing:
            totals = self._rehearsal.around(functools.partial(self._run_due, source, generator), self.clock, generator)
        self.registry.metrics.add(totals)
        means = Means(totals).result()
        self._runaway.check(means, source, self._maker.sources, self.phases)
        return means

    def _run_due(self, source: Buffer, generator: np.random.Generator) -> list[Total]:
        self._preprocessor.watch.check_own_torsos()
        normalizer = self._preprocessor.normalizer
        if not source.on_policy or normalizer.gives_zeros:
            normalizer.publish_if_due()
        new_batch_norms = {} if self.updates else self._maker.new_batch_norms()
        if not source.on_policy:
            self._maker.start_batch_norms(new_batch_norms)
        totals = []
        while source.updates_due:
            totals += self._updater.run(source.sample(generator, self.steps), self.seed, self.actor.runtime.weights)
        if source.on_policy:  # Only now: a rollout is learned from under the statistics that it was played with.
            normalizer.publish_if_due()
            self._maker.start_batch_norms(new_batch_norms)
        return totals

    @answering_habits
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
        actor = self.actor
        codec = actor.preprocessor.actions
        seen = observed(actor.preprocessor.observations, codec, observation, action_mask)
        if seen.masks is not None:
            codec.masks.check_playable(seen.masks)
        generator = self._randomness.acting if explore else None
        situation = Situation(seen, actor.flat_state(state, 1))
        actions, state = actor.select_actions(situation, generator, self.steps)
        member = codec.first_to_env(actions)
        self._observer.note_act(actor, situation, member, actions, explored=explore)
        return member, actor.nested_state(state)

    @answering_habits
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
        with HeldSignals(signal.SIGINT), uninterrupted:
            transitions = self._observer.transition(
                self.actor,
                env_id,
                step,
                terminated=bool(terminated),
                ended=bool(terminated or truncated),
                next_mask=next_action_mask,
                # A replay may be fed by an agent that has learned and is greedy on purpose, but not by a new one.
                must_explore=self.buffer.on_policy or self.buffer.warming_up,
            )
            self.record(transitions)

    def save(self, path: PathLike, *, replay: bool = True) -> None:
        """Writes a checkpoint to one file, atomically. Without `replay` it is small, but resumes inexactly."""
        _file.save(self.registry, path, memory=replay)

    def restore(self, path: PathLike, *, weights_only: bool = False) -> None:
        """Loads a checkpoint into an agent that was built the same way. If it does not fit, nothing changes.

        With `weights_only`, it takes the networks and normalisers alone, so optimizers and settings may differ.
        """
        stamps = self.registry.stamps  # Restoring may build the agent again, with a new registry.
        restore([self] if self._learner is None else [self, self._learner], path, weights_only=weights_only)
        self._position.note_restored_weights(self.actor)
        self.registry.stamps = stamps if weights_only else stamps | {_file.stamp(path)}
        self._count_prefilled_steps()

    def export(self, path: PathLike, *, format: str = "saved_model") -> None:
        """Writes the EVAL policy, with its preprocessing and state, for a runtime that has no rlphase.

        Args:
            path: a folder for a SavedModel, and else a file. If the export fails, what is there stays.
            format: "saved_model", "litert" or "onnx".
        """
        export(self.actor.deployed(), path, format)

    def summary(self) -> None:
        """Prints how the observations are read, the networks, the phase of each forward pass, and how it acts."""
        title = f"{type(self).__name__}: {self.steps:,} steps, {self.updates:,} updates"
        default_torsos = [name for _, each in self.registry.with_learner() for name in each.default_torsos]
        print(summary(title, self.actor, self.networks, default_torsos, self.passes()))
