"""The statistics of `compare`, against figures worked by hand."""

import json

import pytest

import rlphase


def test_the_interquartile_mean_the_worst_run_and_the_probability_of_improvement():
    result = rlphase.compare({"a": [100, 1, 2, 3, 4, 9, -50, 20], "b": [3, 20]})
    a = result.groups["a"]
    assert (a.iqm, a.worst, a.worst_run) == ((2 + 3 + 4 + 9) / 4, -50, "run 6")
    assert result.improvement == {("b", "a"): (3.5 + 6.5) / 16, ("a", "b"): 6 / 16}
    assert "Probability of improvement of b over a: 0.62" in str(result) and "too narrow" in str(result)


def test_the_interval_is_that_of_the_resampled_runs():
    # Of five draws, k are 1, with the binomial chances of p = 0.2. The mean of the middle three is 0 up to k = 1
    # (74 %), 1/3 at k = 2 (94 % so far) and 2/3 at k = 3 (99 %).
    assert rlphase.compare([[0, 0, 0, 0, 1]]).groups["group 1"].interval == pytest.approx((0, 2 / 3))


def write_run(folder, env, rows):
    folder.mkdir(parents=True)
    (folder / "metrics.csv").write_text("steps,updates,train/return,eval/return\n" + rows)
    record = dict.fromkeys(("agent", "seed", "observation_space", "action_space", "config")) | {"env": env}
    (folder / "config.json").write_text(json.dumps(record))


def test_folders_are_compared_env_by_env_on_their_last_evaluation(tmp_path):
    for group, env, score in [("a", "Easy", 100), ("a", "Hard", 0), ("b", "Easy", 101), ("b", "Hard", 1)]:
        write_run(tmp_path / group / env / "seed-0", env, f"5,0,7,999\n10,0,7,{score}\n")
    result = rlphase.compare({name: tmp_path / name for name in "ab"})
    assert (result.groups["a"].interval, result.improvement["b", "a"]) == ((50, 50), 1)

    write_run(tmp_path / "b" / "unfinished", "Easy", "5,0,7,\n")
    result = rlphase.compare([tmp_path / "a", tmp_path / "b"])
    assert result.metric == "train/return" and "from 5 to 10 steps" in str(result)
    with pytest.raises(FileNotFoundError, match="no run in"):
        rlphase.compare([tmp_path / "c"])
