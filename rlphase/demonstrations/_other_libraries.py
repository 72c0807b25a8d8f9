"""Recognises a file or folder, and reads the formats of imitation, Stable-Baselines 2, D4RL and Minari."""

import itertools
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlphase._checks import check_fits_in_memory, import_extra
from rlphase.demonstrations._arrays import rows_differ
from rlphase.demonstrations._cells import arrow, as_array
from rlphase.demonstrations._episode import Episode, RawEpisodes
from rlphase.demonstrations._tables import PARQUET_MAGIC, read_table

_MAX_NAMES_LISTED = 12
_OTHER_LAYOUTS = "For other layouts, read the arrays yourself and use Demonstrations.from_arrays."
_PICKLE_ADVICE = (
    "is a pickle, which can run any code when it is opened, so rlphase never opens one. If you trust it, "
    "load it yourself, cut each episode at its first `done`, and call Demonstrations.from_arrays("
    "observations=[...], actions=[...]) with one entry for each episode."
)


def read_file(path: Path, start: bytes) -> RawEpisodes:
    """Reads a file with the reader that its first bytes, `start`, call for. CSV goes by the file's name."""
    if start.startswith(b"PK"):
        return _read_npz(path)
    if start.startswith(b"\x89HDF"):
        return _read_d4rl(path)
    if start.startswith(b"\x80") or path.suffix in (".pkl", ".pickle", ".joblib"):
        raise ValueError(f"it {_PICKLE_ADVICE}")
    if start.startswith(PARQUET_MAGIC) or path.suffix.lower() in (".csv", ".tsv"):
        return read_table(path, {})
    raise ValueError(
        f"it begins with {start!r}, and is no rlphase, imitation, Stable-Baselines 2, D4RL, .csv or Parquet file. "
        f"For a table under another name, use Demonstrations.from_table. {_OTHER_LAYOUTS}"
    )


def read_folder(path: Path) -> RawEpisodes:
    """Reads a dataset of imitation or Minari."""
    if (path / "state.json").exists():
        return _read_imitation_folder(path)
    if folder := _minari_folder(path):
        return read_minari(folder)
    raise ValueError(
        f"it is a folder that holds {_listed(sorted(each.name for each in path.iterdir()))}, and no dataset of "
        f"imitation or Minari. Load each file in it, and join them with + or sum. {_OTHER_LAYOUTS}"
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES_LISTED} more" if len(names) > _MAX_NAMES_LISTED else ""
    return (", ".join(names[:_MAX_NAMES_LISTED]) or "nothing") + more


def _check_size(size: int) -> None:
    # Splitting into episodes makes a second copy.
    check_fits_in_memory("unpacking it", 2 * size, "Save fewer episodes.")


def _check_same_lengths(arrays: Mapping[str, np.ndarray]) -> None:
    lengths = {name: len(np.atleast_1d(array)) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"its arrays should have a row for each step, but have the lengths {lengths}.")


def _read_npz(path: Path) -> RawEpisodes:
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


def _split_imitation(arrays: dict[str, np.ndarray]) -> RawEpisodes:
    """Splits imitation's flat arrays at `indices`, which count actions. Each episode has one observation more."""
    actions = arrays["acts"]
    _check_same_lengths({name: arrays[name] for name in ("acts", "rews") if name in arrays})
    bounds = [0, *arrays["indices"].astype(np.int64).ravel().tolist(), len(actions)]
    count = len(bounds) - 1
    terminal = arrays.get("terminal", np.ones(count)).ravel()
    if len(terminal) != count or bounds != sorted(bounds):
        raise ValueError(f"its `indices` must rise to at most {len(actions)}, with one entry fewer than `terminal`.")
    for index, (start, end) in enumerate(itertools.pairwise(bounds)):
        observations = arrays["obs"][start + index : end + index + 1 if index < count - 1 else None]
        rewards = arrays["rews"][start:end] if "rews" in arrays else None
        is_terminal = terminal[index] if "terminal" in arrays else None
        yield _imitation_episode(observations, actions[start:end], rewards, is_terminal)


def _imitation_episode(observations: Any, actions: Any, rewards: Any, terminal: Any) -> tuple[Episode, bool]:
    """imitation's `terminal` is true for time-outs too, so only a false one tells whether the task ended."""
    terminated = None if terminal is None or terminal else False
    return Episode(observations, actions, rewards, terminated, ended=bool(terminal)), True


def _read_imitation_folder(folder: Path) -> RawEpisodes:
    """Reads Arrow streams with a row for each episode. Their `infos` are pickles as text, and are never read."""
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
            observations, actions, rewards = (_array_in_cell(table, name, row) for name in ("obs", "acts", "rews"))
            yield _imitation_episode(observations, actions, rewards, terminal)


def _array_in_cell(table: Any, name: str, row: int) -> np.ndarray | None:
    if name not in table.column_names or not (cell := table[name][row]).is_valid:
        return None
    if not hasattr(cell, "values") or arrow().types.is_struct(cell.type):
        raise ValueError(f"its {name} are {cell.type}, and no lists of numbers. {_OTHER_LAYOUTS}")
    return as_array(cell.values)


def _split_stable_baselines(arrays: dict[str, np.ndarray]) -> RawEpisodes:
    """Splits the flat arrays of Stable-Baselines 2, which hold whole episodes without their final observations."""
    if arrays["obs"].dtype.kind in "US":
        raise ValueError("its observations are paths of image files. Read them, and use Demonstrations.from_arrays.")
    _check_same_lengths(
        {name: arrays[name] for name in ("obs", "actions", "rewards", "episode_starts") if name in arrays}
    )
    bounds = sorted({0, *np.flatnonzero(arrays["episode_starts"]).tolist(), len(arrays["obs"])})
    for rows in map(slice, bounds, bounds[1:]):
        rewards = arrays["rewards"][rows] if "rewards" in arrays else None
        yield Episode(arrays["obs"][rows], arrays["actions"][rows], rewards, None, ended=True), False


def _read_d4rl(path: Path) -> RawEpisodes:
    """Splits D4RL's flat arrays after each terminal step and each time-out."""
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
    _check_same_lengths(arrays)
    observations = arrays["observations"]
    next_observations = arrays.get("next_observations")
    terminals = arrays["terminals"].ravel() != 0
    timeouts = arrays.get("timeouts", np.zeros(len(terminals))).ravel() != 0
    ends = terminals | timeouts
    if next_observations is not None:
        if next_observations.size != observations.size:
            raise ValueError(f"its observations are {observations.shape}, but the next ones {next_observations.shape}.")
        next_observations = next_observations.reshape(observations.shape)
        if "timeouts" not in arrays:  # An unmarked time-out shows as a jump.
            ends[:-1] |= rows_differ(next_observations[:-1], observations[1:])
    bounds = sorted({0, *(np.flatnonzero(ends) + 1).tolist(), len(ends)})
    for rows in map(slice, bounds, bounds[1:]):
        last = rows.stop - 1
        observed = observations[rows]
        if next_observations is not None:
            observed = np.concatenate([observed, next_observations[last : last + 1]])
        # Without `timeouts`, some files mark them as terminals.
        terminated = None if terminals[last] and "timeouts" not in arrays else bool(terminals[last])
        rewards = arrays["rewards"][rows] if "rewards" in arrays else None
        episode = Episode(observed, arrays["actions"][rows], rewards, terminated, ended=terminals[last])
        yield episode, next_observations is not None


def _datasets_in(file: Any) -> list[str]:
    """The path and the shape of each array in an HDF5 file."""
    arrays: list[str] = []
    file.visititems(lambda name, entry: arrays.append(f"{name} {entry.shape}") if hasattr(entry, "shape") else None)
    return arrays


def _minari_folder(path: Path) -> Path | None:
    """The folder with a dataset's metadata.json, given that folder or the dataset's own."""
    return next((each for each in (path / "data", path) if (each / "metadata.json").exists()), None)


def _check_minari_metadata(folder: Path) -> None:
    """Refuses metadata without both spaces. To find them, Minari would import and call whatever the file names."""
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
    except ValueError as error:
        raise ValueError(f"its metadata.json is cut off or damaged ({error}). Use another copy.") from None
    if not isinstance(metadata, dict) or not metadata.keys() & {"minari_version", "dataset_id"}:
        raise ValueError(
            f"its metadata.json is not Minari's. Load each file in it, and join them with + or sum. {_OTHER_LAYOUTS}"
        )
    for space in ("observation_space", "action_space"):
        if not isinstance(metadata.get(space), str):
            raise ValueError(
                f"its metadata.json has no {space}, so Minari would run the code that it names to make the env. If "
                "you trust it, open it yourself with minari.MinariDataset, and pass that to Demonstrations.load."
            )


def read_minari_id(dataset_id: str) -> RawEpisodes:
    """Reads a Minari dataset that is stored on this machine. Nothing is downloaded."""
    path = import_extra("minari.storage.datasets_root_dir", "minari").get_dataset_path(dataset_id)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {dataset_id!r}, and no Minari dataset at {str(path)!r}.")
    yield from read_folder(path)


def read_minari(source: Any) -> RawEpisodes:
    """Reads a `MinariDataset`, or the folder that holds its metadata.json."""
    if isinstance(source, Path):
        _check_minari_metadata(source)
    try:
        dataset = import_extra("minari", "minari").MinariDataset(source) if isinstance(source, Path) else source
        for each in dataset.iterate_episodes():
            yield Episode(each.observations, each.actions, each.rewards, each.terminations[-1:].any()), True
    # Minari has no error class of its own, and checks much of a dataset with `assert`.
    except (AssertionError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"Minari cannot read it ({error!r:.300}). It may be cut off or damaged: use another copy."
        ) from error
