"""Reads the demonstrations that other libraries write. Each reader yields unchecked episodes."""

import itertools
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from rlphase._checks import check_fits_in_memory, import_extra
from rlphase.data._episode import Episode

Found: TypeAlias = Iterator[tuple[Episode, bool]]
"""Each episode, and whether its format gives it a final observation."""

_PICKLE_ADVICE = (
    "is a pickle, which can run any code when it is opened, so rlphase never opens one. If you trust it, "
    "load it yourself, cut each episode at its first `done`, and call Demonstrations.from_arrays("
    "observations=[...], actions=[...]) with one entry for each episode."
)


def read_file(path: Path, start: bytes) -> Found:
    if start.startswith(b"PK"):
        return _read_npz(path)
    if start.startswith(b"\x89HDF"):
        return _read_d4rl(path)
    if start.startswith(b"\x80") or path.suffix in (".pkl", ".pickle", ".joblib"):
        raise ValueError(f"it {_PICKLE_ADVICE}")
    raise ValueError(
        "it is no rlphase, imitation, Stable-Baselines 2 or D4RL file. For other formats, use "
        "Demonstrations.from_arrays."
    )


def _check_size(size: int) -> None:
    # Splitting into episodes makes a second copy.
    check_fits_in_memory("unpacking it", 2 * size, "Save fewer episodes.")


def _same_lengths(arrays: Mapping[str, np.ndarray]) -> None:
    lengths = {name: len(np.atleast_1d(array)) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"its arrays should have a row for each step, but have the lengths {lengths}.")


def _read_npz(path: Path) -> Found:
    wanted = ("obs", "acts", "indices", "terminal", "rews", "actions", "rewards", "episode_starts")
    arrays = {}
    try:
        with np.load(path, allow_pickle=False) as archive:
            _check_size(sum(entry.file_size for entry in archive.zip.infolist() if Path(entry.filename).stem in wanted))
            names = archive.files
            for name in set(wanted) & set(names):
                try:
                    arrays[name] = archive[name]
                except ValueError as error:
                    raise ValueError(
                        f"its {name!r} {_PICKLE_ADVICE if 'pickle' in str(error) else f'is damaged: {error}'}"
                    ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        raise ValueError(f"it is cut off or damaged ({error}). Use another copy.") from None
    if arrays.keys() >= {"obs", "acts", "indices"}:
        return _split_imitation(arrays)
    if arrays.keys() >= {"obs", "actions", "episode_starts"}:
        return _split_stable_baselines(arrays)
    raise ValueError(
        f"it holds {names}, but imitation's files hold obs, acts and indices, and those of Stable-Baselines 2 "
        "hold obs, actions and episode_starts. For other layouts, use Demonstrations.from_arrays."
    )


def _split_imitation(arrays: dict[str, np.ndarray]) -> Found:
    observations, actions, rewards = arrays["obs"], arrays["acts"], arrays.get("rews")
    _same_lengths({name: arrays[name] for name in ("acts", "rews") if name in arrays})
    bounds = [0, *arrays["indices"].astype(np.int64).ravel().tolist(), len(actions)]
    count = len(bounds) - 1
    terminal = arrays.get("terminal", np.ones(count)).ravel()
    if len(terminal) != count or bounds != sorted(bounds):
        raise ValueError(f"its `indices` must rise to at most {len(actions)}, with one entry fewer than `terminal`.")
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        seen = observations[start + index : end + index + 1 if index < count - 1 else None]
        # `terminal` is true for time-outs too.
        terminated = None if terminal[index] else False
        yield (Episode(seen, actions[start:end], None if rewards is None else rewards[start:end], terminated), True)


def _split_stable_baselines(arrays: dict[str, np.ndarray]) -> Found:
    if arrays["obs"].dtype.kind in "US":
        raise ValueError("its observations are paths of image files. Read them, and use Demonstrations.from_arrays.")
    _same_lengths({name: arrays[name] for name in ("obs", "actions", "rewards", "episode_starts") if name in arrays})
    bounds = sorted({0, *np.flatnonzero(arrays["episode_starts"]).tolist(), len(arrays["obs"])})
    for rows in map(slice, bounds, bounds[1:]):
        rewards = arrays["rewards"][rows] if "rewards" in arrays else None
        yield Episode(arrays["obs"][rows], arrays["actions"][rows], rewards, None), False


def _read_d4rl(path: Path) -> Found:
    import h5py  # It comes with TensorFlow.

    needed = ("observations", "actions", "terminals")
    try:
        with h5py.File(path, "r") as file:
            names = (*needed, "rewards", "timeouts", "next_observations")
            sets = {name: file[name] for name in names if isinstance(file.get(name), h5py.Dataset)}
            if not sets.keys() >= set(needed):
                raise ValueError(
                    f"it holds {list(file)[:8]}, but D4RL's files hold {', '.join(needed)}. "
                    "For a Minari dataset, pass its folder."
                )
            _check_size(sum(entry.size * entry.dtype.itemsize for entry in sets.values()))
            arrays = {name: entry[()] for name, entry in sets.items()}
    except OSError as error:
        raise ValueError(f"it is cut off or damaged ({error}). Use another copy.") from None
    _same_lengths(arrays)
    observations, following = arrays["observations"], arrays.get("next_observations")
    terminals = arrays["terminals"].ravel() != 0
    timeouts = arrays.get("timeouts", np.zeros(len(terminals))).ravel() != 0
    ends = terminals | timeouts
    if following is not None and "timeouts" not in arrays:  # An unmarked time-out shows as a jump.
        ends[:-1] |= (following[:-1] != observations[1:]).reshape(len(ends) - 1, -1).any(axis=1)
    bounds = sorted({0, *(np.flatnonzero(ends) + 1).tolist(), len(ends)})
    for rows in map(slice, bounds, bounds[1:]):
        last = rows.stop - 1
        seen = (
            observations[rows]
            if following is None
            else np.concatenate([observations[rows], following[last : last + 1]])
        )
        # Without `timeouts`, some files mark them as terminals.
        terminated = None if terminals[last] and "timeouts" not in arrays else bool(terminals[last])
        rewards = arrays["rewards"][rows] if "rewards" in arrays else None
        yield Episode(seen, arrays["actions"][rows], rewards, terminated), following is not None


def read_minari(source: Any) -> Found:
    """Reads a dataset object, its folder, or the id of a dataset on this machine."""
    if not hasattr(source, "iterate_episodes"):
        minari = import_extra("minari", "minari")
        folder = next(
            (each for each in (Path(source) / "data", Path(source)) if (each / "metadata.json").exists()), None
        )
        if folder is None and Path(source).is_dir():
            raise ValueError("it is a folder, but no Minari dataset. Pass the path of a file in it.")
        source = minari.load_dataset(source) if folder is None else minari.MinariDataset(folder)
    for episode in source.iterate_episodes():
        yield (Episode(episode.observations, episode.actions, episode.rewards, episode.terminations[-1:].any()), True)
