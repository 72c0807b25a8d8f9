"""Builds a network on the form of inputs that it was written for: ids or one-hots, joined or apart.

The search begins with the form that the model declares. While a form does not suit, it follows what the trial
suggests, and then tries the other forms, the likeliest first. The first trial is the build itself, so most factories
are called once. Each further trial needs a new network, since a pass fixes the shapes of the weights.
"""

import contextlib
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._types import Factory, Nest
from rlphase.building._form_trial import (
    WIDE,
    BadEmbedding,
    SilentlyWrong,
    Trial,
    input_names,
    keeps_rows,
    run_trial,
    takes_dict,
)
from rlphase.inputs._input_forms import ACTION, Examples, Form, Keys
from rlphase.networks._adapters import as_network, followed_by, in_order, made_from
from rlphase.networks._blocks import NestMap, branch_keys, join
from rlphase.networks._heads import Float32
from rlphase.networks._network import Network
from rlphase.networks._recurrent_critic import RecurrentCritic
from rlphase.phase import EVAL, PhaseContext

_MOST_GUESSES = 32
_NAME_OF_SECOND_INPUT = {"action": r"(^|[^a-z])act|^[au]$", "next_observation": r"next"}
"""What the name of a `keras.Input` looks like if it is meant for the second input."""


class Built(NamedTuple):
    """A built network, the form that it takes, example inputs and outputs, and warnings about it."""

    network: Network
    form: Form
    inputs: Nest
    outputs: Nest
    warnings: tuple[str, ...] = ()


def find_form(factory: Factory, head: Factory | None, examples: Examples, saved: Form | None = None) -> Built:
    """Builds a network on the form that suits it. The `saved` form of a checkpoint is taken if the network runs."""
    if not examples.discrete and not examples.second_input:
        return build_on(Form(), factory, head, examples)
    if saved is not None:
        with contextlib.suppress(Exception):  # The weights may be meant for a torso that is written in another way.
            if keeps_rows((built := build_on(saved, factory, head, examples)).outputs):
                return built
    return _Search(factory, head, examples).run()


def build_on(form: Form, factory: Factory, head: Factory | None, examples: Examples) -> Built:
    """Builds a network on a form that is known."""
    network = _with_head(torso_of(factory(), form), head)
    inputs = examples.inputs(form)
    return _in_float32(Built(network, form, inputs, network(inputs, phase=EVAL)[0]))


def torso_of(source: Any, form: Form) -> Network:
    """The network for what a factory returned."""
    if not form.embeds_first:
        return as_network(source)
    embedding, *rest = in_order(source)
    return made_from(source, as_network([_EmbedAndJoin(embedding), *rest]))


def _with_head(torso: Network, head: Factory | None) -> Network:
    return torso if head is None else followed_by(torso, as_network(head()))


def _in_float32(built: Built) -> Built:
    """Adds a cast to a network whose outputs are in half precision, since losses are computed in float32."""
    if not tf.is_tensor(built.outputs) or built.outputs.dtype not in (tf.float16, tf.bfloat16):
        return built
    network = followed_by(built.network, Float32())
    return built._replace(network=network, outputs=network(built.inputs, phase=EVAL)[0])


class _EmbedAndJoin(Network):
    """Joins a critic's two inputs into one vector, with embeddings in the place of the observation's one-hots."""

    def __init__(self, embedding: keras.layers.Embedding) -> None:
        super().__init__()
        self.embedding = embedding

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        return join([self.embedding(part) if part.dtype.is_integer else part for part in inputs]), state


class _Search:
    """One search, which remembers its trials so that no form is tried twice."""

    def __init__(self, factory: Factory, head: Factory | None, examples: Examples) -> None:
        self._factory = factory
        self._head = head
        self._examples = examples
        self._trials: list[Trial] = []

    def run(self) -> Built:
        source = self._factory()
        closest = trial = self._follow_suggestions(self._try(_declared_form(source, self._examples), source))
        for form in itertools.islice(_other_forms(closest.form, self._examples), _MOST_GUESSES):
            if _is_final(trial):
                break
            if self._trial_of(form) is None:
                trial = self._follow_suggestions(self._try(form, self._factory()))
        if trial.problem is None:
            return _accepted(trial)
        return self._default_form_or_error(trial if _is_final(trial) else closest)

    def _try(self, form: Form, source: Any) -> Trial:
        torso = torso_of(source, form)
        self._trials.append(run_trial(_with_head(torso, self._head), torso, form, self._examples))
        return self._trials[-1]

    def _trial_of(self, form: Form) -> Trial | None:
        return next((trial for trial in self._trials if trial.form == form), None)

    def _follow_suggestions(self, trial: Trial) -> Trial:
        while not _is_final(trial) and self._trial_of(trial.suggestion) is None:
            trial = self._try(trial.suggestion, self._factory())
        return trial

    def _default_form_or_error(self, closest: Trial) -> Built:
        """When no form suits. A network that runs on the default form keeps it, as it did in the first release."""
        problem: Any = closest.problem
        default = self._trial_of(Form())
        if default is None and all(each.width <= WIDE for each in self._examples.discrete.values()):
            default = self._try(Form(), self._factory())
        if default is not None and default.outputs is not None:
            if not isinstance(default.problem, SilentlyWrong):
                return _accepted(default)
            on_ids = f"On ids it fails: {_gist(problem)} " if closest.form.ids else ""
            fix = problem if _is_final(closest) else on_ids + _advice(self._examples)
            return _accepted(default, f"{default.problem}. {fix}")
        if not _is_final(closest):
            for trial in self._trials[:4]:
                if trial is not closest and trial.problem is not None:
                    problem.add_note(f"On {_types(trial.inputs)} it fails too: {_gist(trial.problem)}")
            problem.add_note(f"The network got {_types(closest.inputs)}. {_advice(self._examples)}")
        raise problem


def _is_final(trial: Trial) -> bool:
    """Whether a trial ends the search: its form suits, or no form will."""
    return trial.problem is None or isinstance(trial.problem, BadEmbedding)


def _accepted(trial: Trial, *own_warnings: str) -> Built:
    for each in {str(each.message): each for each in trial.held_warnings}.values():
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    return _in_float32(Built(trial.network, trial.form, trial.inputs, trial.outputs, own_warnings))


# The forms to try.


def _declared_form(source: Any, examples: Examples) -> Form:
    """The form that a model's layers and inputs point to, before it has run."""
    entries = in_order(source)
    first = entries[0] if entries else None
    observation_is_discrete = 0 in examples.discrete and not examples.observations.leaves[0].path
    if examples.second_input and observation_is_discrete and isinstance(first, keras.layers.Embedding):
        return Form({0: examples.discrete[0].shape}, embeds_first=True)
    outer = [entry for entry in entries if isinstance(entry, keras.layers.Layer)]
    layers = [layer for each in outer for layer in (each, *_keras_compat.sublayers(each))]
    embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    ids = {index: each.shape for index, each in examples.discrete.items() if embeds and each.width > WIDE}
    return Form(ids, _declared_keys(first, examples))


def _declared_keys(model: Any, examples: Examples) -> Keys | None:
    """Where a Functional model or a NestMap expects the observation and the second input, if it says so."""
    if examples.second_input is None:
        return None
    if isinstance(model, RecurrentCritic):
        return 0, 1
    if isinstance(model, NestMap):
        names = list(map(str, branch_keys(model)))
        by_name = any(isinstance(key, str) for key in branch_keys(model))
    else:
        names = input_names(model)
        by_name = takes_dict(model)
    others = [name for name in names if name not in _observation_keys(examples)]
    if len(others) == 1 < len(names):
        return None, others[0]
    if len(names) != 2:
        return None
    is_second = [bool(re.search(_NAME_OF_SECOND_INPUT[examples.second_input], name.lower())) for name in names]
    if not by_name:
        in_order_of_inputs = (0, 1) if examples.joined_by_default else None
        return (1, 0) if is_second == [True, False] else in_order_of_inputs
    if sum(is_second) != 1:
        raise ValueError(
            f"The network takes a dict with the keys {names}, which do not say where the observation goes. "
            f'Name them "observation" and "{examples.second_input}".'
        )
    return names[is_second.index(False)], names[is_second.index(True)]


def _other_forms(failed: Form, examples: Examples) -> Iterator[Form]:
    """The forms to try after one that failed, the likeliest first."""
    layouts = [failed.keys, None]
    if examples.joined_by_default:
        layouts.append((0, 1))
    if examples.second_input:
        layouts.append(("observation", examples.second_input))
        if _observation_keys(examples):
            layouts.append((None, examples.second_input))
    seen: list[Form] = []
    for ids in _other_ids(failed, examples):
        as_columns = {index: shape or (1,) for index, shape in ids.items()}
        for shapes, keys in itertools.product((ids, as_columns), layouts):
            if (form := Form(shapes, keys)) not in seen:
                seen.append(form)
                yield form


def _other_ids(failed: Form, examples: Examples) -> Iterator[dict[int, tuple[int, ...]]]:
    """Which inputs come as ids: the same, then the observation's, then those with one, two, ... inputs switched."""
    shapes = {index: each.shape for index, each in examples.discrete.items()}
    yield dict(failed.ids)
    yield {index: shape for index, shape in shapes.items() if index != ACTION}
    for count in range(1, len(shapes) + 1):
        for switched in itertools.combinations(shapes, count):
            yield {index: failed.ids.get(index, shapes[index]) for index in failed.ids.keys() ^ switched}


def _observation_keys(examples: Examples) -> set[str]:
    """The keys of the observation, if it is a Dict."""
    return {leaf.path[0] for leaf in examples.observations.leaves if leaf.path and isinstance(leaf.path[0], str)}


# The words of errors and warnings.


def _advice(examples: Examples) -> str:
    advice = [
        f"Take the {each.name} as one-hots {batch_shape((each.width,))}, or as int32 ids {batch_shape(each.shape)} "
        "for an Embedding."
        for each in examples.discrete.values()
    ]
    if name := examples.second_input:
        advice.append(
            f"This network must take the {name} as well as the observation: write it as "
            f"keras.Model([observation, {name}], ...), or start a list with NestMap([encoder, None])."
        )
    return " ".join(advice)


def batch_shape(after_batch: Any) -> str:
    """A shape as the docs write it, such as `[B, 3]`."""
    return f"[{', '.join(['B', *map(str, after_batch)])}]"


def _types(inputs: Nest) -> str:
    return str(tf.nest.map_structure(lambda x: f"{x.dtype.name} {batch_shape(x.shape[1:])}", inputs))


def _gist(error: Exception) -> str:
    """An error's own message, without the lines that Keras puts around it."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Exception encountered")]
    return re.sub(r"\x1b\[\d+m", "", lines[0])[:300] if lines else type(error).__name__
