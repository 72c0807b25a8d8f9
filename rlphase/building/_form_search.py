"""Builds a network on the form of inputs that it was written for.

The first trial is the build itself, so most factories are called once. Each further trial needs a new network,
since a pass fixes the shapes of the weights.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from rlphase import _keras_compat
from rlphase._defaults import Defaults
from rlphase._types import Factory, Nest
from rlphase.building._form_trial import WIDE, Trial, input_names, takes_dict
from rlphase.inputs._input_forms import ACTION, Examples, Form, Keys
from rlphase.networks._adapters import as_network, followed_by, in_order, made_from
from rlphase.networks._blocks import NestMap, branch_keys, join
from rlphase.networks._heads import Float32
from rlphase.networks._network import Network
from rlphase.phase import EVAL, PhaseContext

_MOST_GUESSES = 32
_ACTION_NAME = re.compile(r"(^|[^a-z])act|^[au]$", re.IGNORECASE)
_NEXT_NAME = re.compile(r"next", re.IGNORECASE)


class Fitted(NamedTuple):
    """A built network, its form, example inputs of that form, and what is suspect about it."""

    network: Network
    form: Form
    inputs: Nest
    doubts: tuple[str, ...] = ()


def fit(
    factory: Factory, head: Factory | None, examples: Examples, defaults: Defaults, form: Form | None = None
) -> Fitted:
    """Makes and builds a network. Its form is found by trial, unless it is given."""
    if form is None and (examples.choices or examples.has_beside):
        return _Search(factory, head, examples, defaults).run()
    return _built(factory, head, examples, form or Form())


def _built(factory: Factory, head: Factory | None, examples: Examples, form: Form) -> Fitted:
    network, inputs = _with_head(torso_of(factory(), form), head), examples.inputs(form)
    outputs, _ = network(inputs, phase=EVAL)
    return Fitted(_in_float32(network, inputs, outputs), form, inputs)


def torso_of(source: Any, form: Form) -> Network:
    if not form.embeds_first:
        return as_network(source)
    embedding, *rest = in_order(source)
    return made_from(source, as_network([_EmbedAndJoin(embedding), *rest]))


def _with_head(torso: Network, head: Factory | None) -> Network:
    return torso if head is None else followed_by(torso, as_network(head()))


def _in_float32(network: Network, inputs: Nest, outputs: Nest) -> Network:
    if tf.is_tensor(outputs) and outputs.dtype in (tf.float16, tf.bfloat16):
        network = followed_by(network, Float32())
        network(inputs, phase=EVAL)
    return network


class _EmbedAndJoin(Network):
    """Joins a step into one vector, with embeddings in the place of the observation's one-hots."""

    def __init__(self, embedding: keras.layers.Embedding) -> None:
        super().__init__()
        self.embedding = embedding

    def call(self, inputs: Any, state: Any, *, phase: PhaseContext) -> tuple[Any, Any]:
        return join([self.embedding(part) if part.dtype.is_integer else part for part in inputs]), state


class _Search:
    """Tries forms until one fits: first what the model declares, then what a trial suggests, then the others."""

    def __init__(self, factory: Factory, head: Factory | None, examples: Examples, defaults: Defaults) -> None:
        self._factory, self._head, self._examples, self._defaults = factory, head, examples, defaults
        self._trials: list[Trial] = []

    def run(self) -> Fitted:
        source = self._factory()
        first = self._try(_first_guess(source, self._examples), source)
        trial = lead = self._follow(first)
        for form in itertools.islice(_guesses(lead.form, self._examples), _MOST_GUESSES):
            if trial.fits or trial.fault:
                break
            if self._trial_of(form) is None:
                trial = self._follow(self._try(form, self._factory()))
        if not trial.fits:
            return self._without_a_fit(trial if trial.fault else lead)
        if self._differs_from_version_1(trial) and not self._defaults.at_least(2):
            return _built(self._factory, self._head, self._examples, Form())
        return _accepted(trial)

    def _try(self, form: Form, source: Any) -> Trial:
        torso = torso_of(source, form)
        self._trials.append(Trial(_with_head(torso, self._head), torso, form, self._examples))
        return self._trials[-1]

    def _trial_of(self, form: Form) -> Trial | None:
        return next((trial for trial in self._trials if trial.form == form), None)

    def _follow(self, trial: Trial) -> Trial:
        while not trial.fits and not trial.fault and self._trial_of(trial.wanted) is None:
            trial = self._try(trial.wanted, self._factory())
        return trial

    def _differs_from_version_1(self, trial: Trial) -> bool:
        """That version gave every network the default form, so it could not build one that fails on it."""
        if (plain := self._trial_of(Form())) is not None:
            return plain is not trial and (plain.error is None or plain.cut_short)
        return not (trial.form.keys and self._examples.joins)

    def _without_a_fit(self, closest: Trial) -> Fitted:
        """A network that runs on the default form keeps it, so that its checkpoints restore. Others are refused."""
        plain = self._trial_of(Form())
        if plain is None and all(choice.width <= WIDE for choice in self._examples.choices.values()):
            plain = self._try(Form(), self._factory())
        if plain is not None and plain.ran:
            reason = closest.fault or self._advice()
            if not closest.fault and closest.form.ids and closest.error is not None:
                reason = f"On ids it fails: {_gist(closest.error)} {reason}"
            return _accepted(plain, *([f"{plain.misfed}. {reason}"] if plain.misfed else []))
        if closest.fault or closest.error is None:
            raise ValueError(closest.fault or self._advice())
        for trial in self._trials[:4]:
            if trial is not closest and trial.error is not None:
                closest.error.add_note(f"On {_describe(trial.inputs)} it fails too: {_gist(trial.error)}")
        closest.error.add_note(f"The network got {_describe(closest.inputs)}. {self._advice()}")
        raise closest.error

    def _advice(self) -> str:
        advice = [
            f"Take the {choice.name} as one-hots {_shape((choice.width,))}, or as int32 ids {_shape(choice.shape)} "
            "for an Embedding."
            for choice in self._examples.choices.values()
        ]
        if self._examples.has_beside:
            name = _beside_name(self._examples)
            advice.append(
                f"This network judges a step, so it must also take the {name}: write it as "
                f"keras.Model([observation, {name}], ...), or start a list with NestMap([encoder, None])."
            )
        return " ".join(advice)


def _accepted(trial: Trial, *doubts: str) -> Fitted:
    trial.show_warnings()
    return Fitted(_in_float32(trial.network, trial.inputs, trial.outputs), trial.form, trial.inputs, doubts)


def _first_guess(source: Any, examples: Examples) -> Form:
    entries = in_order(source)
    first = entries[0] if entries else None
    whole_observation = examples.choices.get(0) if not examples.observations.leaves[0].path else None
    if examples.has_beside and whole_observation and isinstance(first, keras.layers.Embedding):
        return Form({0: whole_observation.shape}, embeds_first=True)
    holders = [entry for entry in entries if isinstance(entry, keras.layers.Layer)]
    layers = [layer for holder in holders for layer in (holder, *_keras_compat.sublayers(holder))]
    embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    ids = {index: choice.shape for index, choice in examples.choices.items() if embeds and choice.width > WIDE}
    return Form(ids, _declared_keys(first, examples) if examples.has_beside else None)


def _declared_keys(first: Any, examples: Examples) -> Keys | None:
    """Where a Functional model or a NestMap expects the two parts of a step."""
    if isinstance(first, NestMap):
        names = list(map(str, branch_keys(first)))
        by_name = any(isinstance(key, str) for key in branch_keys(first))
    else:
        names, by_name = input_names(first), takes_dict(first)
    others = [name for name in names if name not in _entries(examples)]
    if len(others) == 1 < len(names):
        return None, others[0]
    if len(names) != 2:
        return None
    is_beside = [bool((_NEXT_NAME if examples.following else _ACTION_NAME).search(name)) for name in names]
    if not by_name:
        return (1, 0) if is_beside == [True, False] else (0, 1) if examples.joins else None
    if sum(is_beside) != 1:
        raise ValueError(
            f"The network takes a dict with the keys {names}, which do not say where the observation goes. "
            f'Name them "observation" and "{_beside_name(examples)}".'
        )
    return names[is_beside.index(False)], names[is_beside.index(True)]


def _guesses(lead: Form, examples: Examples) -> Iterator[Form]:
    """Other forms than one that failed, the likeliest first."""
    layouts = [lead.keys, None]
    if examples.has_beside:
        layouts += [(0, 1)] * examples.joins + [("observation", _beside_name(examples))]
        layouts += [(None, _beside_name(examples))] * bool(_entries(examples))
    every = {index: choice.shape for index, choice in examples.choices.items()}
    observed = {index: shape for index, shape in every.items() if index != ACTION}
    flips = (flipped for count in range(1, len(every) + 1) for flipped in itertools.combinations(every, count))
    nearby = ({i: lead.ids.get(i, every[i]) for i in every if (i in lead.ids) != (i in flipped)} for flipped in flips)
    seen: list[Form] = []
    for ids in itertools.chain([dict(lead.ids), observed], nearby):
        columns = {index: shape or (1,) for index, shape in ids.items()}
        for shapes, keys in itertools.product((ids, columns), layouts):
            if (form := Form(shapes, keys)) not in seen:
                seen.append(form)
                yield form


def _entries(examples: Examples) -> set[str]:
    """The keys of the observation, if it is a Dict."""
    return {leaf.path[0] for leaf in examples.observations.leaves if leaf.path and isinstance(leaf.path[0], str)}


def _beside_name(examples: Examples) -> str:
    return "next_observation" if examples.following else "action"


def _shape(after_batch: tuple[int, ...]) -> str:
    return f"[{', '.join(['B', *map(str, after_batch)])}]"


def _describe(inputs: Nest) -> str:
    return str(tf.nest.map_structure(lambda x: f"{x.dtype.name} {_shape(tuple(x.shape[1:]))}", inputs))


def _gist(error: Exception | None) -> str:
    """An error's own message, without the lines that Keras puts around it."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Exception encountered")]
    return re.sub(r"\x1b\[\d+m", "", lines[0])[:300] if lines else type(error).__name__
