"""Decides from their names which columns of a table hold the observations, the actions and the rest."""

import collections
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Columns: TypeAlias = str | Sequence[str] | Mapping[Any, "Columns"]

_SUFFIX = r"(\d+|[\W_].+)?"
_ID = r"([\W_]?(id|idx|index|no|num|number))"
# Each role is a keyword of `from_table`. A pattern is tried only if no column matches the ones before it.
_USUAL_NAMES = {
    "observation": [rf"(observations?|obs|states?){_SUFFIX}"],
    "action": [rf"(actions?|acts?){_SUFFIX}"],
    "episode": [r"episode([\W_]?(id|index))?", rf"(episodes?|ep|traj|trajectory){_ID}?|eps_id"],
    "env": [rf"env{_ID}", "env", rf"worker{_ID}?"],
    "step": [r"step|time[\W_]?step", "t", rf"step{_ID}"],
    "reward": [r"rewards?", r"rews?"],
    "terminated": [r"terminated|terminations?", r"is[\W_]?terminated"],
    "truncated": [r"truncated|truncations?|timeouts?", r"is[\W_]?truncated"],
    "done": [r"dones?|terminals?", r"is[\W_]?(done|terminal)"],
}
_ANY_USUAL_NAME = re.compile("|".join(f"(?P<{role}>{'|'.join(each)})" for role, each in _USUAL_NAMES.items()), re.I)
ENDS = ("terminated", "truncated", "done")
_VECTORS = ("observation", "action", "next_observation")  # The roles that may take several columns.
# These match a name's `_words`. Side data and statistics are named like an observation or action, but are neither.
_NEXT = re.compile(r"\bnext\b|^new\b")
_SIDE_DATA = re.compile(r"\b(next|mask(s|ed)?|(log)?prob(s|as?|abilit\w+)?|log ?pi?|logits?)\b")
_STATISTIC = re.compile(r"(states? values?|(act|action)s? ((q ?)?values?|mean|(log ?)?std|entropy|name|label))( \d+)*")


def _words(name: str) -> str:
    """A name's words and numbers, in lower case: "Obs_nextX[0]" gives "obs next x 0"."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _feature(name: str) -> tuple[str, ...]:
    """What a column measures, however it is spelt: "state_x" and "nextObs.X" both give ("obs", "x")."""
    words = re.sub(r"\b(observations?|states?)\b", "obs", _NEXT.sub("", _words(name)))
    return tuple(re.sub(r"\b(actions?|acts)\b", "act", words).split())


def role_finder(given: Mapping[str, Any]) -> Callable[[str], str | None]:
    """Makes a function that gives the role that a column's name suggests, or None."""
    named = {str(name).strip().lower(): role for role, names in given.items() for name in tf.nest.flatten(names)}
    return lambda name: named.get(name.lower()) or getattr(_ANY_USUAL_NAME.fullmatch(name), "lastgroup", None)


class ColumnRoles:
    """Which columns of a table are taken for what. `roles["reward"]` is that column's name, or None.

    Args:
        source: what warnings call the table.
        names: its columns.
        given: the keywords of `from_table` that the user passed. The other roles go by their usual names.

    Attributes:
        used: the role of each column that has one.
        numeric: those of them that hold numbers, and not ids.
        summary: the roles and the unused columns, for the user to read.
    """

    def __init__(self, source: str, names: list[str], given: Mapping[str, Any]) -> None:
        self.source = source
        self._names = names
        self._counts = collections.Counter(names)
        self._given = set(given)
        self._columns = {role: self._resolve(role, columns) for role, columns in given.items()}
        for role in _USUAL_NAMES:
            if role not in given:
                self._columns[role] = self._resolve(role, self._guess(role))
        for role, is_optional in [("observation", False), ("action", "action" in given), ("episode", self.flat(*ENDS))]:
            if not self[role] and not is_optional:
                raise ValueError(
                    f"none of its columns {names[:30]!r:.600} is known to hold the {role}. Say which it is with "
                    f"Demonstrations.from_table(path, {role}=...)"
                    + (", or pass action=[] if there is none." if role == "action" else ".")
                )
        if "next_observation" not in given:
            self._columns["next_observation"] = self._guess_next_observation()
        elif later := self.flat("next_observation"):
            if len(later) != len(self.flat("observation")):
                raise ValueError(f"next_observation must name a column for each of {self['observation']}.")
            self._columns["next_observation"] = tf.nest.pack_sequence_as(self["observation"], later)
        self.used = {name: role for role in self._columns for name in self.flat(role)}
        self.numeric = self.flat(*_VECTORS, "step", "reward", *ENDS)
        taken = [f"{role}={self[role]!r}" for role in (*_USUAL_NAMES, "next_observation") if self[role]]
        self.summary = f"{', '.join(taken)}, unused={[name for name in names if name and name not in self.used]}"
        self._warn_of_doubts()

    def __getitem__(self, role: str) -> Any:
        return self._columns.get(role)

    def flat(self, *roles: str) -> list[str]:
        """The names of all columns of these roles."""
        return [name for role in roles for name in tf.nest.flatten(self[role] or [])]

    def how_to_leave_out(self, name: str) -> str:
        """The last sentence of an error about a column, if the table can be read without it."""
        role = self.used[name]
        return "" if role in ("observation", "action", "episode") else f" To ignore it, pass {role}=[] to from_table."

    def _resolve(self, role: str, columns: Any) -> Any:
        """Spells the names as the table does. They match whatever their case, and the spaces around them."""
        if isinstance(columns, str):
            same = [columns] if self._counts[columns] == 1 else []
            same = same or [name for name in self._names if name.lower() == columns.strip().lower()]
            if len(same) != 1:
                raise ValueError(f"it needs one column named {columns!r}, but has {len(same)} in {self._names[:30]}.")
            return same[0]
        if not isinstance(columns, Iterable) or (role not in _VECTORS and columns):
            raise TypeError(f"{role} must be the name of a column, got {columns!r}.")
        if isinstance(columns, Mapping):
            return {key: self._resolve(role, entry) for key, entry in columns.items()}
        return [self._resolve(role, name) for name in columns]

    def _matching(self, pattern: str) -> list[str]:
        return [name for name in self._names if re.fullmatch(pattern, name, re.I)]

    def _guess(self, role: str) -> str | list[str]:
        """The columns with a role's usual names. Numbered ones are sorted, so that obs_2 comes before obs_10."""
        found = next(filter(None, map(self._matching, _USUAL_NAMES[role])), [])
        if role in (*_VECTORS, "env"):
            taken = set(self.flat(*_VECTORS, "episode"))
            found = [name for name in found if name not in taken and not _SIDE_DATA.search(_words(name))]
            found = [name for name in found if not _STATISTIC.fullmatch(_words(name))] or found
        if len({_words(name).split()[0] for name in found} if role in _VECTORS else found) > 1:
            raise ValueError(
                f"the {role} could be in any of the columns {found[:30]}. Say which with "
                f"Demonstrations.from_table(path, {role}=...)."
            )
        stems = {re.sub(r"\d+", "", name.lower()) for name in found}
        if len(stems) == 1 and all(re.fullmatch(r"\D+\d+\W?", name) for name in found):
            found.sort(key=lambda name: int(re.sub(r"\D", "", name)))
        return found[0] if len(found) == 1 else found

    def _guess_next_observation(self) -> Any:
        """The columns that are named like the observation's with "next" added, if each of those has one."""
        own = set(self.flat("observation"))
        later = [name for name in self._names if name not in own and _NEXT.search(_words(name))]
        stem = _words(self.flat("observation")[0]).partition(" ")[0]
        later.sort(key=lambda name: stem in _words(name).split())  # For obs, next_obs wins over next_state.
        by_feature = {_feature(name): name for name in later}
        found = [by_feature.get(_feature(name)) for name in self.flat("observation")]
        if None in found and any(found):
            self._warn(f"passed over {list(filter(None, found))}, as other features have no next", "next_observation")
        return None if None in found else tf.nest.pack_sequence_as(self["observation"], found)

    def _warn_of_doubts(self) -> None:
        """Warns where the usual names may have caught too much or too little."""
        for role in {"observation", "action"} - self._given:
            whole = r"\S+" if role == "observation" else r"\S+( \d+)*"  # Such as "action" beside "action time".
            if {bool(re.fullmatch(whole, _words(name))) for name in self.flat(role)} == {True, False}:
                self._warn(f"took all of {self[role]} for the {role}", role)
        if "observation" not in self._given:
            similar = [name for name in self._matching(_USUAL_NAMES["observation"][0]) if name not in self.used]
            if "next_observation" in self._given:
                similar = [name for name in similar if not _NEXT.search(_words(name))]
            if doubtful := [name for name in similar if not _STATISTIC.fullmatch(_words(name))]:
                self._warn(f"did not take {doubtful} for the observation", "observation")

    def _warn(self, guess: str, role: str) -> None:
        warnings.warn(f"The reader of {self.source} {guess}. To settle it, pass {role}= to from_table.", stacklevel=2)

    def check_same_order(self, other: "ColumnRoles") -> None:
        """Refuses to join tables that put a feature in different places, unless the user chose both orders."""
        for role in {"observation", "action"} - (self._given & other._given):  # noqa: SLF001
            ours, theirs = ([_feature(name) for name in each.flat(role)] for each in (self, other))
            places = {name: place for place, name in enumerate(ours)}
            if ours != theirs and any(places.get(name, place) != place for place, name in enumerate(theirs)):
                raise ValueError(
                    f"Cannot join tables whose {role} columns stand in different orders: {self[role]} and "
                    f"{other[role]}. Read each with Demonstrations.from_table(path, {role}=[...]), in the env's order."
                )
