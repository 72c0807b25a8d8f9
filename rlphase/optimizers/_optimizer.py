"""The base class: turns a rule for the step into safe, explicit deltas."""

import numbers
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from rlphase import _keras_compat, _tf_internals
from rlphase._compiled import Metrics, map_tensors
from rlphase.networks import Network
from rlphase.objectives._objective import as_objective, fixed_reference
from rlphase.optimizers._dead_variables import DeadVariableWatch
from rlphase.optimizers._learning_rate import LearningRate
from rlphase.optimizers._problem import LossInspector, Outcome, Problem, Task, is_tracing_for_use
from rlphase.optimizers._variables import Served, Tensors, changes, choose, norm, raw_variables, read, write
from rlphase.phase import TRAIN, PhaseContext, check_phase
from rlphase.schedules import Linear, Rate

MOST_SKIPS_IN_A_ROW = 5


class NonFiniteError(FloatingPointError):
    """Several steps in a row had a loss, gradient or step that was not finite."""


class _DeltasAndMetrics(NamedTuple):
    deltas: Tensors
    metrics: Metrics


class Update(_DeltasAndMetrics):
    """What `Optimizer.update` did. It unpacks as `deltas, metrics`.

    Attributes:
        deltas: the change of each variable.
        metrics: "loss", "gradient_norm" and "update_norm".
        outputs: the dict that the loss returned beside its losses, for the whole batch and before the step.
    """

    outputs: dict[str, Any]


class Counts(NamedTuple):
    """An optimizer's counters. One variable holds them, in this order, which checkpoints rely on.

    Attributes:
        calls: all steps.
        skipped: those that changed nothing because they were not finite.
        skipped_in_a_row: those since the last one that was finite.
        moves: the steps that were meant to move the variables.
    """

    calls: Any
    skipped: Any
    skipped_in_a_row: Any
    moves: Any

    def after(self, outcome: Outcome) -> Self:
        """The counts, in tensors, after one more step."""
        taken = tf.cast(outcome.finite, tf.int64)
        return self._replace(
            calls=self.calls + 1,
            skipped=self.skipped + 1 - taken,
            skipped_in_a_row=(self.skipped_in_a_row + 1) * (1 - taken),
            moves=self.moves + taken * tf.cast(outcome.should_move, tf.int64),
        )


class Attachment(NamedTuple):
    """What an optimizer has from the agent that owns it.

    Attributes:
        seed: for the draws of the optimizers that make any.
        clock: gives the step that schedules are read at.
        penalized: the networks whose regularisers count in each loss.
        inspect_loss: looks on while the loss is computed.
    """

    seed: int
    clock: Callable[[], tf.Tensor]
    penalized: tuple[Network, ...]
    inspect_loss: LossInspector | None = None


class Optimizer:
    """Moves one set of variables, and says by how much. To write a new one, override `compute_step`."""

    _needs_objective = True
    _needs_kl = False
    _served: Served | None = None
    _attachment: Attachment | None = None
    _has_been_called = False
    _traced = False

    def __init_subclass__(cls) -> None:
        if "compute_step" in vars(cls) and cls._run is not Optimizer._run:
            raise TypeError(
                f"{cls.__name__} overrides compute_step, which its base class never calls. "
                "Subclass rlphase.optimizers.Optimizer itself."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not isinstance(getattr(type(self), name, None), property):
            self._check_assignment(name, value)
        super().__setattr__(name, value)

    def _check_assignment(self, name: str, value: Any) -> None:
        """A setting that is assigned to must not be ignored in silence."""
        kind = type(self).__name__
        if type(self).__module__.startswith("rlphase.") and (f"_{name}" in vars(self) or name == "learning_rate"):
            raise AttributeError(
                f"{kind}'s {name} cannot be assigned to. Only the learning_rate of an Adam, Gradient or Evolutionary "
                "can; for another setting, give the constructor a schedule."
            )
        is_setting = isinstance(value, numbers.Real | Linear | LearningRateSchedule) and hasattr(self, name)
        if self._traced and is_setting and tf.executing_eagerly() and value is not getattr(self, name):
            warnings.warn(
                f"The compiled update keeps the {name} that this {kind} had when it was traced. Use a schedule, or "
                "keep the value in a tf.Variable and call its `assign`.",
                stacklevel=3,
            )

    def compute_step(self, problem: Problem) -> Sequence[tf.Tensor]:
        """What to add to each of `problem.variables`."""
        raise NotImplementedError(f"{type(self).__name__} must define compute_step(self, problem).")

    def build(self, variables: Sequence[tf.Variable]) -> None:
        """Called once with the trainable variables. Create slots here, as attributes or lists of variables."""

    def step(
        self, variables: Sequence[Any], objective: Any = None, batch: Any = (), *, phase: PhaseContext = TRAIN
    ) -> Tensors:
        """Takes one step, and returns a delta for each variable: the forward pass's writes plus the step.

        Args:
            variables: the same list at every call. `network.weights` includes BatchNorm's statistics.
            objective: `objective(batch, phase)` gives a scalar or a loss per example.
            batch: a nest of `[B, ...]` arrays.
            phase: the phase of the pass that the step learns from.
        """
        return self._call(variables, objective, batch, phase, keep=True).deltas

    def propose(
        self, variables: Sequence[Any], objective: Any = None, batch: Any = (), *, phase: PhaseContext = TRAIN
    ) -> Tensors:
        """Like `step`, but `variables` keep their values. Slots and seeds advance."""
        return self._call(variables, objective, batch, phase, keep=False).deltas

    def update(
        self,
        objective: Any = None,
        batch: Any = (),
        *,
        phase: PhaseContext = TRAIN,
        variables: Sequence[Any] | None = None,
        clock: Any = None,
        reference: Any = None,
    ) -> Update:
        """Like `step`, but returns `deltas`, `metrics` and the loss's further `outputs`.

        Args:
            objective: `objective(batch, phase)` gives a scalar or a loss per example. It may also give a pair of
                that and a dict of tensors, such as errors or metrics, which come back as `outputs`.
            batch: a nest of `[B, ...]` arrays.
            phase: the phase of the pass that the step learns from.
            variables: as in `step`. Leave them out for an optimizer that `Agent.add_optimizer` gave.
            clock: the step that schedules are read at. By default the agent's steps, or else this optimizer's calls.
            reference: what the objective's `reference` gave earlier, such as the policy at the start of a rollout.
        """
        if self._attachment is not None and variables is None:
            check_phase(phase)
            clock = self._attachment.clock() if clock is None else clock
            return self._update(objective, batch, phase, clock, reference)
        if variables is None:
            raise TypeError("This optimizer belongs to no agent, so `update` needs variables=network.weights.")
        return self._call(variables, objective, batch, phase, clock, reference, keep=True)

    @property
    def skipped(self) -> int:
        """How many steps changed nothing because they, their loss or their gradient were not finite."""
        return 0 if self._served is None else self._counts().skipped

    def check(self) -> None:
        """Raises `NonFiniteError` or warns of dead variables, if the latest steps call for it.

        Eager steps and agents do this themselves. Call it between calls of a `tf.function` of your own.
        """
        if self._served is None:
            return
        counts = self._counts()
        if changed := self._served.newly_frozen_or_thawed():
            warnings.warn(
                f"`trainable` of {', '.join(changed)} has changed, but an optimizer keeps to what it was at the "
                "start. Set it inside the network's factory, and build a new agent or optimizer.",
                stacklevel=2,
            )
        self._watch.look(counts.moves)
        if (skips := counts.skipped_in_a_row) >= MOST_SKIPS_IN_A_ROW:
            self._counters.assign(list(counts._replace(skipped_in_a_row=0)))
            raise NonFiniteError(
                f"The loss, its gradient, the step or a layer's statistics were NaN or infinite in {skips} steps in a "
                "row, which changed nothing. Look at the scale of rewards and observations, the learning rate, and "
                'any log, root or division in the network or loss. compile="eager" lets a debugger in.'
            )

    def _counts(self) -> Counts:
        return Counts(*_tf_internals.value_of(self._counters).tolist())

    def _call(
        self,
        variables: Sequence[Any],
        objective: Any,
        batch: Any,
        phase: PhaseContext,
        clock: Any = None,
        reference: Any = None,
        *,
        keep: bool,
    ) -> Update:
        """An update outside an agent. An error leaves everything as it was, and so does `keep=False` the variables."""
        check_phase(phase)
        served = self._bind(variables)
        eager = tf.executing_eagerly()
        undone_on_error = [*served.touched, *self._state()] if eager else []
        before_error = read(undone_on_error)
        before_step = [] if keep else read(served.all)
        moves = self._counts_in_graph().moves
        try:
            update = self._update(objective, map_tensors(tf.convert_to_tensor, batch), phase, clock, reference)
        except BaseException:
            write(undone_on_error, before_error)
            raise
        if not keep:
            write(served.all, before_step)
            self._counters.assign(tf.stack(self._counts_in_graph()._replace(moves=moves)))
        if eager:
            self.check()
        return update

    def _counts_in_graph(self) -> Counts:
        return Counts(*tf.unstack(self._counters.read_value()))

    def _update(
        self, objective: Any, batch: Any, phase: PhaseContext, clock: Any = None, reference: Any = None
    ) -> Update:
        """Computes the step and takes it. If it is not finite, puts back all that it and its pass have changed."""
        counts = self._counts_in_graph()
        task = self._task_for(objective, batch, phase, counts.calls if clock is None else clock, reference)
        rewindable = self._rewindable(task.served)
        variables_before = read(task.served.all)
        rewindable_before = read(rewindable)

        outcome = self._run(task)
        outputs = self._outputs(task, outcome)
        task.take(outcome)
        step_norm = norm(outcome.step)
        if outcome.finite is not True:
            outcome = outcome._replace(finite=outcome.finite & tf.math.is_finite(step_norm))
            write(rewindable, choose(outcome.finite, read(rewindable), rewindable_before))

        self._counters.assign(tf.stack(counts.after(outcome)), read_value=False)
        self._has_been_called = True
        for part in self._parts():
            part._traced |= is_tracing_for_use()
        metrics = {
            "loss": outcome.loss,
            "gradient_norm": outcome.gradient_norm,
            "update_norm": tf.where(outcome.finite, step_norm, 0.0),
        }
        update = Update(changes(read(task.served.all), variables_before), metrics)
        update.outputs = outputs
        return update

    def _task_for(self, objective: Any, batch: Any, phase: PhaseContext, clock: Any, reference: Any) -> Task:
        assert self._served is not None
        if objective is not None or any(part._needs_objective for part in self._parts()):
            objective = as_objective(objective)
            self._check_kl(objective._has_kl(), "the objective")
            reference = fixed_reference(objective, batch, phase) if reference is None else reference
        if (attachment := self._attachment) is None:
            return Task(self._served, objective, batch, reference, phase, clock)
        return Task(
            self._served, objective, batch, reference, phase, clock, attachment.penalized, attachment.inspect_loss
        )

    def _rewindable(self, served: Served) -> list[tf.Variable]:
        """The variables that are copied before each step, to be put back if it is not finite."""
        guarded = set(map(id, self._guarded_by_itself(served)))
        return [each for each in (*served.touched, *self._slots(), *self._generators()) if id(each) not in guarded]

    def _outputs(self, task: Task, outcome: Outcome) -> dict[str, Any]:
        """The loss's further outputs. A probe gives them if the real pass was in a loop, or on a part of the batch."""
        outputs = outcome.outputs
        if outputs is None:
            outputs = task.evaluate(task.phase.probe())[1] if task.output_names else {}
        return map_tensors(tf.stop_gradient, outputs)

    def _run(self, task: Task) -> Outcome:
        """Computes the step without taking it. The library's own rules and wrappers override this."""
        problem = Problem(task)
        step = [tf.convert_to_tensor(entry) for entry in self.compute_step(problem)]
        if [entry.shape for entry in step] != [variable.shape for variable in problem.variables]:
            raise ValueError(
                f"{type(self).__name__}.compute_step must return one tensor for each of problem.variables, of "
                f"shapes {[tuple(v.shape) for v in problem.variables]}; got {[tuple(s.shape) for s in step]}."
            )
        return problem._outcome(step, problem._finite)

    def _guarded_by_itself(self, served: Served) -> list[tf.Variable]:
        """The slots that this optimizer leaves alone in a step that is not finite, so that they need no copy."""
        return []

    def _inner(self) -> list["Optimizer"]:
        """The optimizers that this one wraps."""
        return []

    def _parts(self) -> Iterator["Optimizer"]:
        """This optimizer and all inside it, outermost first."""
        yield self
        for inner in self._inner():
            yield from inner._parts()

    def _check_kl(self, has_kl: bool, holder: str) -> None:
        for part in self._parts():
            if part._needs_kl and not has_kl:
                raise ValueError(
                    f"{type(part).__name__} needs a KL divergence, and {holder} has none. Use it on a policy, "
                    "with an Objective that defines `kl` such as PolicyGradient, or choose another optimizer."
                )

    def _bind(self, variables: Sequence[Any], seed: int = 0) -> Served:
        """Ties the optimizer and those inside it to their variables, the first time."""
        given = list(map(id, raw_variables("variables", variables)))
        if self._served is not None and given == list(map(id, self._served.all)):
            return self._served
        parts = list(self._parts())
        for part in parts:
            if part._served is not None or parts.count(part) > 1:
                raise ValueError(
                    f"This {type(part).__name__} already serves a set of variables, and its state belongs to "
                    "them. Create a new optimizer for each use."
                )
        served = Served(variables)
        if not served.trainable:
            raise ValueError("None of the variables is trainable. Unfreeze a layer, or pass other variables.")
        with tf.init_scope():
            for index, part in enumerate(parts):
                part._prepare(served, seed + index)
            self._counters = tf.Variable(tf.zeros(len(Counts._fields), tf.int64), trainable=False)
            self._watch = DeadVariableWatch(served)
        for part in parts:
            part._served = served
        return served

    def _prepare(self, served: Served, seed: int) -> None:
        self.build(served.trainable)

    def _own_slots(self) -> list[tf.Variable]:
        """The state of this optimizer's rule, such as momentum. By default, each variable among its attributes."""
        lists = [
            value if isinstance(value, list | tuple) else [value]
            for name, value in sorted(vars(self).items())
            if name != "_counters"
        ]
        return [
            _keras_compat.raw(entry)
            for entries in lists
            for entry in entries
            if isinstance(entry, _keras_compat.VARIABLE_TYPES)
        ]

    def _slots(self) -> list[tf.Variable]:
        return [slot for part in self._parts() for slot in part._own_slots()]

    def _generators(self) -> list[tf.Variable]:
        """The states of the random draws. They are no slots: rewinding them with a rejected step would repeat it."""
        return [part._draws.state for part in self._parts() if isinstance(part, Random)]

    def _state(self) -> list[tf.Variable]:
        """All that a checkpoint keeps of the optimizer."""
        return [self._counters, *self._slots(), *self._generators()]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._inner()))})"


class WithLearningRate(Optimizer):
    """An optimizer whose learning rate can be read and assigned to."""

    _rate: LearningRate

    @property
    def learning_rate(self) -> Rate:
        """The number or schedule. A number that is assigned holds from the next step on, compiled or not."""
        return self._rate.setting

    @learning_rate.setter
    def learning_rate(self, setting: Rate) -> None:
        if hasattr(self, "_rate"):
            self._rate.assign(setting)
        else:
            self._rate = LearningRate(setting)

    def _prepare(self, served: Served, seed: int) -> None:
        super()._prepare(served, seed)
        self._rate.build()


def count_skipped(optimizer: Optimizer, count: int) -> None:
    """Adds steps that a copy of this optimizer skipped elsewhere."""
    if count:
        counts = optimizer._counts()
        optimizer._counters.assign(list(counts._replace(skipped=counts.skipped + count)))


class Draws:
    """A stream of random numbers that is the same in every compile mode."""

    def __init__(self, seed: int) -> None:
        self.state = tf.Variable([seed, 0], dtype=tf.int64, trainable=False)

    def uniform(self, size: int) -> tf.Tensor:
        return _keras_compat.portable_uniform([size], self.state.assign_add(tf.constant([0, 1], tf.int64)))

    def normal(self, size: int) -> tf.Tensor:
        return tf.math.ndtri(self.uniform(size) + 2**-24)


class Random(Optimizer):
    """An optimizer that draws numbers. Without a seed of its own, it takes its agent's."""

    _seed: int | None = None

    def _prepare(self, served: Served, seed: int) -> None:
        self._draws = Draws(seed if self._seed is None else self._seed)
