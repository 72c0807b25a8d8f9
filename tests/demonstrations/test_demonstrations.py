import json
import os
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from rlphase import Demonstrations
from rlphase.imitation._steps import Expert
from rlphase.inputs._preprocessor import Preprocessor
from tests.kit import ROOT, TORQUE, TWO, VECTOR, Wander, identical

NUMBER = spaces.Box(-100, 100, (1,))


def contents(demonstrations):
    return [(e.observations.ravel().tolist(), e.actions.ravel().tolist(), e.terminated) for e in demonstrations]


def expert(demonstrations, space=NUMBER, actions=TWO, only=False):
    return Expert(demonstrations, Preprocessor(space, actions), needs_actions=not only, needs_next=only)


def imitation_file(path, **changes):
    arrays = {
        "obs": np.array([0.0, 1, 2, 10, 11])[:, None],
        "acts": [0, 1, 1],
        "indices": [2],
        "terminal": [True, False],
    }
    np.savez(path / "d.npz", infos=np.array([{}] * 3), **arrays | changes)
    return path / "d.npz"


def test_no_pair_crosses_episodes():
    demos = Demonstrations.from_arrays([[0, 1, 2], [10, 11]])
    steps = expert(demos, only=True).sample_steps(np.random.default_rng(0), 100)
    assert set(zip(steps.observations[0].ravel(), steps.next_observations[0].ravel())) == {(0, 1), (1, 2), (10, 11)}


def test_record_save_and_load_with_nested_observations(tmp_path):
    env = Wander(spaces.Dict(a=VECTOR, b=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])))
    demos = Demonstrations.record(lambda observation: observation["b"][0] % 2, env, 4, seed=0)
    demos.save(tmp_path / "demos.npz")
    loaded = Demonstrations.load(tmp_path / "demos.npz")
    assert (len(loaded), len(loaded[1:3]), loaded.returns.tolist()) == (4, 2, demos.returns.tolist())
    for old, new in zip(demos, loaded):
        fields = [vars(episode) | {"name": None} for episode in (old, new)]
        tf.nest.assert_same_structure(*fields)
        assert identical(*map(tf.nest.flatten, fields))
        assert np.array_equal(new.actions, new.observations["b"][0][:-1] % 2)


def test_format_version_1_opens():
    demos = Demonstrations.load(ROOT / "tests/fixtures/version_1.demos")
    assert contents(demos) == [([0, 1, 2], [0, 1], True), ([10, 11], [1], False)]
    assert demos.returns.tolist() == [1.5, -1]


def test_imitation_files(tmp_path):
    assert contents(Demonstrations.load(imitation_file(tmp_path))) == [
        ([0, 1, 2], [0, 1], None),
        ([10, 11], [1], False),
    ]
    single = imitation_file(tmp_path, obs=np.arange(4.0), indices=np.array([]), terminal=[True])
    assert contents(Demonstrations.load(single)) == [([0, 1, 2, 3], [0, 1, 1], None)]


def test_stable_baselines_files_with_columns_of_floats(tmp_path):
    np.savez(
        tmp_path / "d.npz",
        obs=[[0], [1], [2]],
        actions=[[1.0], [0.0], [1.0]],
        rewards=[1, 2, 4],
        episode_starts=[True, False, True],
    )
    demos = Demonstrations.load(tmp_path / "d.npz")
    assert demos.returns.tolist() == [3, 4]
    steps = expert(demos, spaces.Discrete(3)).sample_steps(np.random.default_rng(0), 50)
    assert set(zip(steps.observations[0], steps.actions)) == {(0, 1), (1, 0), (2, 1)}


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"timeouts": [0, 0, 1, 0]}, [([0, 1], [0, 1], True), ([10], [1], False), ([20], [0], False)]),
        (
            {"next_observations": [[1], [2], [11], [21]]},
            [([0, 1, 2], [0, 1], None), ([10, 11], [1], False), ([20, 21], [0], False)],
        ),
    ],
)
def test_d4rl_files(tmp_path, extra, expected):
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        file.update(
            {
                "observations": [[0], [1], [10], [20]],
                "actions": [0, 1, 1, 0],
                "terminals": [[0], [1], [0], [0]],
                **extra,
            }
        )
    assert contents(Demonstrations.load(tmp_path / "d.hdf5")) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.lowest
def test_a_dataset_that_minari_wrote(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, episodes, played = (
        gym.make("CartPole-v1"),
        [],
        Demonstrations.record(lambda _: 1, gym.make("CartPole-v1"), 2, seed=0),
    )
    for episode in played:
        ends = [False] * (len(episode) - 1)
        episodes.append(
            minari.data_collector.EpisodeBuffer(
                observations=episode.observations,
                actions=episode.actions,
                rewards=list(episode.rewards),
                terminations=[*ends, True],
                truncations=[*ends, False],
            )
        )
    dataset = minari.create_dataset_from_buffers("push-v0", episodes, env=env)
    for source in (dataset, "push-v0", tmp_path / "push-v0"):
        assert contents(Demonstrations.load(source)) == contents(played)
    with pytest.raises(FileNotFoundError, match="pull-v0"):
        Demonstrations.load("pull-v0")

    data = tmp_path / "push-v0/data/main_data.hdf5"
    data.write_bytes(data.read_bytes()[:-2000])
    with pytest.raises(ValueError, match="push-v0.*cut off"):
        Demonstrations.load("push-v0")

    monkeypatch.setattr(gym, "make", lambda *_: pytest.fail("The env that the file names was made."))
    file = data.with_name("metadata.json")
    metadata = json.loads(file.read_text())
    del metadata["action_space"]
    for text, words in [(json.dumps(metadata), "no action_space"), ('{"a": 1}', "not Minari's"), ("{", "cut off")]:
        file.write_text(text)
        for source in ("push-v0", tmp_path / "push-v0"):
            with pytest.raises(ValueError, match=words):
                Demonstrations.load(source)


@pytest.mark.skipif("RLPHASE_IMITATION_DATA" not in os.environ, reason="needs imitation's test data")
@pytest.mark.parametrize(("name", "figures"), [("cartpole", (57, 26_964, 473.05)), ("pendulum", (56, 11_200, -189.40))])
def test_real_files(name, figures):
    demos = Demonstrations.load(Path(os.environ["RLPHASE_IMITATION_DATA"]) / f"{name}.npz")
    assert (len(demos), sum(map(len, demos)), round(demos.returns.mean(), 2)) == figures


def termination_rates(demonstrations, step_limit):
    demos = expert(demonstrations)
    demos.step_limit = step_limit
    return demos.termination_rates()


def test_the_step_limit_tells_how_the_env_ended_an_episode(tmp_path):
    demos = Demonstrations.load(imitation_file(tmp_path, terminal=[True, True]))  # Of 2 steps and of 1.
    with pytest.warns(UserWarning, match="1 taken as terminated, because the env ended them early"):
        assert termination_rates(demos, 2) == (1 / 3, 1 / 3)
    with pytest.warns(UserWarning, match="2 taken as terminated"):
        assert termination_rates(demos, 10) == (2 / 3, 2 / 3)


def test_a_short_episode_is_no_proof_of_a_termination():
    clips = Demonstrations.from_arrays([[0, 1, 2], [2, 3, 4]], [[0, 0], [0, 0]])
    with pytest.warns(UserWarning, match="2 taken as cut off, for stopping after the same number of steps"):
        assert termination_rates(clips, 500) == (0, 0)
    uneven = Demonstrations.from_arrays([[0, 1, 2, 3], [0, 1]], [[0, 0, 0], [0]])
    with pytest.warns(UserWarning, match="2 with no evidence either way.*pass `terminated`"):
        assert termination_rates(uneven, 500) == (0, 2 / 4)


def test_flags_for_each_step():
    observations, actions = [[0, 1, 2], [10, 11, 12]], [[0, 1], [1, 0]]
    demos = Demonstrations.from_arrays(observations, actions, terminated=[[False, False], [False, True]])
    assert [episode.terminated for episode in demos] == [False, True]
    with pytest.raises(ValueError, match="episode 1.*`terminated` at step 0, but goes on"):
        Demonstrations.from_arrays(observations, actions, terminated=[[0, 0], [1, 0]])


def test_a_log_without_final_observations():
    demos = Demonstrations.from_arrays([[0, 1], [10]], [[0, 1], [1]])
    steps = expert(demos).sample_steps(np.random.default_rng(0), 50)
    assert set(zip(steps.observations[0].ravel(), steps.actions)) == {(0, 0), (1, 1), (10, 1)}
    with pytest.raises(ValueError, match="episode 1.*1 observations for 1 actions, but needs 2"):
        Demonstrations.from_arrays([[0, 1, 2], [10]], [[0, 1], [1]])


@pytest.mark.parametrize("starts", [[True, False, True], [1.0, 0.0, 1.0], [0, 2]])
@pytest.mark.parametrize(("observations", "cut"), [([0, 1, 10], 2), ([0, 1, 2, 10, 11], 3)])
def test_flat_arrays(observations, cut, starts):
    demos = Demonstrations.from_arrays(
        observations, [0, 1, 1], rewards=[1, 2, 4], terminated=[0, 1, 0], episode_starts=starts
    )
    assert contents(demos) == [(observations[:cut], [0, 1], True), (observations[cut:], [1], False)]
    assert demos.returns.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("starts", "words"), [(None, "pass episode_starts="), ([0, 0, 1], "mark the last steps"), ([0, 7], "rising")]
)
def test_flat_arrays_need_their_starts(starts, words):
    with pytest.raises(ValueError, match=words):
        Demonstrations.from_arrays(np.zeros((3, 2)), np.zeros(3), episode_starts=starts)


def test_joining_and_choosing_episodes():
    a, b, c = (Demonstrations.from_arrays([[0, 1]], [[0]], rewards=[[reward]]) for reward in (1, 5, 3))
    demos = a + b + c
    assert demos.returns.tolist() == sum([a, b, c]).returns.tolist() == [1, 5, 3]
    assert demos[demos.returns > 2].returns.tolist() == [5, 3] and demos[[-1, 0]].returns.tolist() == [3, 1]
    with pytest.raises(IndexError, match="2 entries.*3 episodes"):
        demos[[True, False]]
    with pytest.raises(ValueError, match="empty"):
        expert(demos[demos.returns > 9])


def test_an_env_without_rewards_can_be_recorded():
    demos = Demonstrations.record(lambda _: 0, gym.wrappers.TransformReward(Wander(), lambda _: np.nan), 1, seed=0)
    assert demos[0].rewards is None and np.isnan(demos.returns).all()


def test_saving_keeps_that_the_env_ended_an_episode(tmp_path):
    Demonstrations.load(imitation_file(tmp_path)).save(tmp_path / "own")
    assert [(each.terminated, each.ended) for each in Demonstrations.load(tmp_path / "own")] == [
        (None, True),
        (False, False),
    ]


def test_d4rl_observations_of_two_dtypes_stay_one_episode(tmp_path):
    seen = np.array([[0.1], [0.2], [0.3], [0.4]])
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        file.update(observations=np.float32(seen[:-1]), next_observations=seen[1:], actions=[0] * 3, terminals=[0] * 3)
    assert list(map(len, Demonstrations.load(tmp_path / "d.hdf5"))) == [3]


def test_an_unknown_layout_is_listed(tmp_path):
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.zeros((5, 7))
    np.savez(tmp_path / "d.npz", states=[0], moves=[0])
    for name, found in [("d.hdf5", r"data/demo_0/actions \(5, 7\)"), ("d.npz", "states, moves"), ("", "d.hdf5, d.npz")]:
        with pytest.raises(ValueError, match=f"holds {found}.*from_arrays"):
            Demonstrations.load(tmp_path / name)


@pytest.mark.lowest
def test_imitations_folder(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    columns = {"obs": [[[0.0], [1.0], [2.0]], [[10.0], [11.0]]], "acts": [[0, 1], [1]], "terminal": [True, False]}
    table = arrow.table(columns | {"infos": [["not JSON"] * 2, ["{"]]})
    with arrow.ipc.new_stream(str(tmp_path / "data.arrow"), table.schema) as stream:
        stream.write_table(table)
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
    assert contents(Demonstrations.load(tmp_path)) == [([0, 1, 2], [0, 1], None), ([10, 11], [1], False)]
    (tmp_path / "data.arrow").write_bytes((tmp_path / "data.arrow").read_bytes()[:-50])
    with pytest.raises(ValueError, match="cut off or damaged"):
        Demonstrations.load(tmp_path)


@pytest.mark.skipif("RLPHASE_IMITATION_DATA" not in os.environ, reason="needs imitation's test data")
def test_a_real_folder_holds_what_the_older_file_does():
    pytest.importorskip("pyarrow")
    folder = Path(os.environ["RLPHASE_IMITATION_DATA"])
    newer, older = Demonstrations.load(folder / "pendulum-folder"), Demonstrations.load(folder / "pendulum.npz")
    assert contents(newer) == contents(older[:5]) and round(newer.returns.mean(), 2) == -255.20


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"obs": np.zeros((4, 1))}, "episode 1 of .*d.npz.*1 observations for 1 actions"),
        ({"obs": np.array([0, np.nan, 0, 0, 0])}, "episode 0 of .*d.npz.*NaN or infinity at step 1"),
        ({"obs": np.zeros((5, 4))}, r"episode 0 of .*d.npz.*shape \(3, 4\)"),
        ({"obs": np.full((5, 1), 500.0)}, "episode 0 of .*d.npz.*outside"),
        ({"obs": np.array([{}] * 5)}, "d.npz.*pickle"),
        ({"acts": [0, 1, 2]}, "episode 1 of .*d.npz.*outside"),
        ({"acts": [0.5, 1, 1]}, "episode 0 of .*d.npz.*outside"),
        ({"indices": [7]}, "d.npz.*indices"),
    ],
)
def test_bad_content_names_file_episode_and_cause(tmp_path, changes, words):
    with pytest.raises(ValueError, match=words):
        expert(Demonstrations.load(imitation_file(tmp_path, **changes)))


def test_continuous_actions_outside_the_space_are_refused():
    with pytest.raises(ValueError, match="episode 0.*1.5 lies outside"):
        expert(Demonstrations.from_arrays([[0, 1]], [[1.5]]), actions=TORQUE)


def test_bad_files(tmp_path):
    Demonstrations.from_arrays([[0, 1]], [[0]]).save(tmp_path / "own")
    for content, words in [
        (b"", "empty"),
        (imitation_file(tmp_path).read_bytes()[:300], "cut off"),
        ((tmp_path / "own").read_bytes()[:-9], "cut off"),
        (b"\x89HDF\r\n\x1a\n", "cut off"),
        (pickle.dumps({"obs": []}), "pickle.*from_arrays"),
        (b"obs,action\n", "from_arrays"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match=f"bad'.*{words}"):
            Demonstrations.load(tmp_path / "bad")


def test_small_files_that_would_unpack_beyond_memory(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("obs.npy", b"0")
        archive.infolist()[0].file_size = 2**45
    with h5py.File(tmp_path / "d.hdf5", "w") as file:
        for name in ("observations", "actions", "terminals"):
            file.create_dataset(name, (2**42,), "f4", chunks=(1024,))
    for name in ("d.npz", "d.hdf5"):
        with pytest.raises(ValueError, match=f"{name}.*GiB"):
            Demonstrations.load(tmp_path / name)
