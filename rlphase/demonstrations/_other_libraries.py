"""Reads the demonstrations that other libraries write. Each reader yields unchecked episodes."""

import itertools
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlphase._checks import check_fits_in_memory, import_extra
from rlphase.demonstrations._cells import PARQUET, arrow, as_array
from rlphase.demonstrations._episode import Episode, Found
from rlphase.demonstrations._tables import read_table

_MOST_LISTED = 12
_OTHER_LAYOUTS = "For other layouts, read the arrays yourself and use Demonstrations.from_arrays."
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
    if start.startswith(PARQUET) or path.suffix.lower() in (".csv", ".tsv"):
        return read_table(path, {}, delimiter=None, decimal=".")
    raise ValueError(
        f"it begins with {start!r}, and is no rlphase, imitation, Stable-Baselines 2, D4RL, .csv or Parquet file. "
        f"For a table under another name, use Demonstrations.from_table. {_OTHER_LAYOUTS}"
    )


def read_folder(path: Path) -> Found:
    if (path / "state.json").exists():
        return _read_imitation_folder(path)
    if _minari_folder(path) is not None:
        return read_minari(path)
    raise ValueError(
        f"it is a folder that holds {_listed(sorted(each.name for each in path.iterdir()))}, and no dataset of "
        f"imitation or Minari. Load each file in it, and join them with + or sum. {_OTHER_LAYOUTS}"
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return (", ".join(names[:_MOST_LISTED]) or "nothing") + more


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
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise ValueError("it is a spreadsheet's own file. Save its table as CSV in UTF-8.")
    raise ValueError(
        f"it holds {_listed(names)}, but imitation's files hold obs, acts and indices, and those of "
        f"Stable-Baselines 2 hold obs, actions and episode_starts. {_OTHER_LAYOUTS}"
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
        earned = None if rewards is None else rewards[start:end]
        yield _imitation_episode(seen, actions[start:end], earned, terminal[index] if "terminal" in arrays else None)


def _imitation_episode(observations: Any, actions: Any, rewards: Any, terminal: Any) -> tuple[Episode, bool]:
    """`terminal` is true for time-outs too."""
    terminated = None if terminal is None or terminal else False
    return Episode(observations, actions, rewards, terminated, ended=bool(terminal)), True


def _read_imitation_folder(folder: Path) -> Found:
    """Arrow streams with a row for each episode. Their `infos` are pickles as text, and are never read."""
    pyarrow = arrow()
    try:
        state = json.loads((folder / "state.json").read_bytes())
        paths = [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
        _check_size(sum(path.stat().st_size for path in paths))
        tables = [pyarrow.ipc.open_stream(path.read_bytes()).read_all() for path in paths]
        for table in tables:
            table.validate(full=True)
    except (pyarrow.ArrowException, OSError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"it is cut off or damaged ({error!r:.300}). Use another copy.") from None
    for table in tables:
        if not {"obs", "acts", "terminal"} <= set(table.column_names):
            raise ValueError(
                f"it holds {_listed(table.column_names)}, but imitation's datasets hold obs, acts and terminal. "
                f"{_OTHER_LAYOUTS}"
            )
        for row, terminal in enumerate(table["terminal"].to_pylist()):
            observations, actions, rewards = (_list_in(table, name, row) for name in ("obs", "acts", "rews"))
            yield _imitation_episode(observations, actions, rewards, terminal)


def _list_in(table: Any, name: str, row: int) -> np.ndarray | None:
    if name not in table.column_names or not (cell := table[name][row]).is_valid:
        return None
    if not hasattr(cell, "values") or arrow().types.is_struct(cell.type):
        raise ValueError(f"its {name} are {cell.type}, and no lists of numbers. {_OTHER_LAYOUTS}")
    return as_array(cell.values)


def _split_stable_baselines(arrays: dict[str, np.ndarray]) -> Found:
    if arrays["obs"].dtype.kind in "US":
        raise ValueError("its observations are paths of image files. Read them, and use Demonstrations.from_arrays.")
    _same_lengths({name: arrays[name] for name in ("obs", "actions", "rewards", "episode_starts") if name in arrays})
    bounds = sorted({0, *np.flatnonzero(arrays["episode_starts"]).tolist(), len(arrays["obs"])})
    for rows in map(slice, bounds, bounds[1:]):
        rewards = arrays["rewards"][rows] if "rewards" in arrays else None
        yield Episode(arrays["obs"][rows], arrays["actions"][rows], rewards, None, ended=True), False


def _read_d4rl(path: Path) -> Found:
    import h5py  # It comes with TensorFlow.

    needed = ("observations", "actions", "terminals")
    try:
        with h5py.File(path, "r") as file:
            names = (*needed, "rewards", "timeouts", "next_observations")
            sets = {name: file[name] for name in names if isinstance(file.get(name), h5py.Dataset)}
            if not sets.keys() >= set(needed):
                raise ValueError(
                    f"it holds {_listed(_datasets_in(file))}, but D4RL's files hold {', '.join(needed)} at their "
                    f"top. For a Minari dataset, pass its folder. {_OTHER_LAYOUTS}"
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
    if following is not None:
        if following.size != observations.size:
            raise ValueError(f"its observations are {observations.shape}, but the next ones {following.shape}.")
        following = following.reshape(observations.shape)
        if "timeouts" not in arrays:  # An unmarked time-out shows as a jump.
            ends[:-1] |= _differ(following[:-1], observations[1:])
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
        yield Episode(seen, arrays["actions"][rows], rewards, terminated, ended=terminals[last]), following is not None


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which rows differ by more than rounding to the coarser of their dtypes, or to float32, explains."""
    floats = [np.finfo(dtype) for dtype in (first.dtype, second.dtype) if dtype.kind == "f"]
    if floats:
        coarsest = max([np.finfo(np.float32), *floats], key=lambda each: float(each.eps))
        same = np.isclose(first, second, rtol=float(coarsest.eps), atol=float(coarsest.smallest_subnormal))
    else:
        same = first == second
    return ~same.all(axis=tuple(range(1, same.ndim)))


def _datasets_in(file: Any) -> list[str]:
    """The path and the shape of each array in an HDF5 file."""
    found: list[str] = []
    file.visititems(lambda name, entry: found.append(f"{name} {entry.shape}") if hasattr(entry, "shape") else None)
    return found


def _minari_folder(path: Path) -> Path | None:
    return next((each for each in (path / "data", path) if (each / "metadata.json").exists()), None)


def read_minari(source: Any) -> Found:
    """Reads a dataset object, its folder, or the id of a dataset on this machine."""
    if not hasattr(source, "iterate_episodes"):
        minari = import_extra("minari", "minari")
        folder = _minari_folder(Path(source))
        source = minari.load_dataset(source) if folder is None else minari.MinariDataset(folder)
    for episode in source.iterate_episodes():
        yield (Episode(episode.observations, episode.actions, episode.rewards, episode.terminations[-1:].any()), True)
