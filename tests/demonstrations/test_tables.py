"""CSV and Parquet files, as programs and spreadsheets save them."""

import numpy as np
import pytest

from rlphase import Demonstrations

arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TABLE = """episode,step,obs_0,obs_1,action,reward,terminated
7,0,0.5,-1,0,1,false
7,1,1.5,-2,1,2,true
3,0,10.5,-3,1,4,false
"""
EXPECTED = [([[0.5, -1], [1.5, -2]], [0, 1], [1, 2], True), ([[10.5, -3]], [1], [4], False)]
HEADER, *ROWS = TABLE.splitlines()


def contents(demos):
    return [(e.observations.tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminated) for e in demos]


def with_column(name, *cells):
    return "\n".join(f"{line},{cell}" for line, cell in zip([HEADER, *ROWS], [name, *cells])) + "\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def read(saved):
    """Reads a table that is written on one line, with a space between its rows."""
    return lambda rows, **columns: Demonstrations.from_table(saved(rows.replace(" ", "\n")), **columns)


SEMICOLONS = TABLE.replace(",", ";")
HARMLESS = {
    "clean": TABLE,
    "windows": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "old mac": TABLE.replace("\n", "\r"),
    "capitals": TABLE.upper(),
    "spaces": TABLE.replace(",", " , "),
    "gaps": TABLE.replace("\n3,", "\n,,,,,,\n\n  \n3,"),
    "trailing comma": TABLE.replace("\n", ",\n"),
    "trailing comma in the rows": "\n".join([HEADER, *(row + "," for row in ROWS)]),
    "trailing comma in the header": "\n".join([HEADER + ",", *ROWS]),
    "code fence": f"```csv\n{TABLE}```\n",
    "numpy.savetxt": "# " + TABLE,
    "a smaller table above": "episode,steps,reward\n2,3,7\n\n" + TABLE,
    "a title of two lines": '"My\nrobot"\n' + TABLE,
    "empty steps": TABLE.replace("7,0,", "7,,").replace("7,1,", "7,,").replace("3,0,", "3,,"),
    "blank flags": TABLE.replace("false", "").replace("true", "1"),
    "minus sign": TABLE.replace("-", "\N{MINUS SIGN}"),
    "id as a float": TABLE.replace("7,1,", "7.0,1,"),
    "quoted": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in TABLE.splitlines()),
    "reversed": "\n".join(",".join(line.split(",")[::-1]) for line in TABLE.splitlines()),
    "sorted": "\n".join([HEADER, ROWS[1], ROWS[2], ROWS[0]]),
    "no ids": "\n".join(line.split(",", 2)[2] for line in TABLE.splitlines()),
    "tabs": TABLE.replace(",", "\t"),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas and tabs": TABLE.replace(",", "\t").replace(".", ","),
    "sep line": "sep=;\n" + SEMICOLONS,
    "sep line with a colon": "sep=:\n" + TABLE.replace(",", ":"),
    "titles": 'State, action and reward of the 12" robot\n\nseed,5\n# episode: 7\n' + TABLE,
    "log probability": with_column("action_logp", -1, -2, -3),
    "value": with_column("state_value", 1, 2, 3),
    "notes": with_column('"my\nnote"', '"slipped, fell,\ngot up"', '"a ""b""\n"', '5" off'),
    "other bytes": with_column("note", "é", "\0", "ü").encode("latin-1"),
    "a note under the table": with_column("note", "", "", "") + ",,,,,,,checked",
    "one env": with_column("env", "Arm-v0", "", ""),
}


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.lowest
def test_how_a_table_was_saved_makes_no_difference(change, saved):
    assert contents(Demonstrations.load(saved(HARMLESS[change]))) == EXPECTED


@pytest.mark.parametrize(
    ("rows", "number", "marks"),
    [
        ("episode;obs;action 0;950;1 0;1.050;1", "1.050", {"decimal": "."}),
        ("episode;obs;action 0;950;1 0;1.050;1", "1.050", {"delimiter": ";"}),
        ("episode\tobs\taction 0\t950\t1 0\t1,050\t1", "1,050", {"decimal": ","}),
    ],
)
def test_a_mark_that_may_group_thousands_is_not_guessed(rows, number, marks, read):
    with pytest.raises(ValueError, match=f"row 3 has '{number}' in the column 'obs'.*decimal="):
        read(rows)
    assert read(rows, **marks)[0].observations.tolist() == [950, 1.05]


@pytest.mark.parametrize("cells", ["-1,250.5 2,000", "-1.250,5 2.000", "-1\u00a0250,5 2\u00a0000"])
def test_a_column_may_show_that_it_groups_thousands(cells, read):
    (episode,) = read("episode;obs;action 0;{};1 0;{};1".format(*cells.split(" ")))
    assert episode.observations.tolist() == [-1250.5, 2000]


@pytest.mark.parametrize("no_action", ["", "nan", "NA"])
def test_words_for_numbers(no_action, read):
    (episode,) = read(f"episode,obs,action NA,TRUE,1 NA,FALSE,{no_action}")
    assert (episode.observations.tolist(), episode.actions.tolist()) == ([1, 0], [1])


def test_the_columns_that_were_taken_are_printed(read):
    assert repr(read("ep,obs_x,obs_probe_temp,action,action_prob,note 0,1,2,1,0.5,ok")) == (
        "Demonstrations(1 episodes, 1 steps; observation=['obs_x', 'obs_probe_temp'], action='action', episode='ep', "
        "unused=['action_prob', 'note'])"
    )


def test_a_column_is_not_guessed_for_a_second_role(read):
    (episode,) = read("episode,state_x,state_command 0,5,1", action="state_command")
    assert episode.observations.tolist() == [5]


def test_tables_whose_features_stand_in_different_orders_are_not_joined(read):
    first = "episode,obs_x,obs_v,action 0,1,9,1"
    second = "episode,OBS_V,OBS_X,action 0,9,1,1"
    with pytest.raises(ValueError, match=r"different orders.*observation=\["):
        read(first)[:1] + read(second)
    joined = read(first) + read(second, observation=["obs_x", "obs_v"])
    assert [each.observations.tolist() for each in joined] == [[[1, 9]], [[1, 9]]]
    assert len(read(first, observation=["obs_x", "obs_v"]) + read(first, observation=["obs_v", "obs_x"])) == 2
    with pytest.raises(ValueError, match="different orders"):
        read(first) + read("episode,state_v,state_x,action 0,9,1,1")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("env,episode,obs,action 0,0,1,1 1,0,5,1 0,0,2,1 1,0,6,1", [[1, 2], [5, 6]]),
        ("env_id,obs,action,done 0,1,1,0 1,5,1,1 0,2,1,1 1,7,1,0", [[1, 2], [5], [7]]),
        ("episode,obs,action 0,1,1 1,5,1 0,2,1 1,6,1", [[1, 2], [5, 6]]),
        ("episode,obs,action,next_obs 0,1,1,2 0,2,1,3 1,5,1,6", [[1, 2, 3], [5, 6]]),
        ("step,obs,action,next_obs,done 0,1,1,2,0 1,2,1,3,0 0,5,1,6,1", [[1, 2, 3], [5, 6]]),
        ("env,episode,step,obs,action 0,0,0,1,1 1,0,0,5,1 0,1,1,2,1", [[1], [5], [2]]),
        ("obs,action,done 1,1,1 2,,0 5,1,0 6,,1", [[1, 2], [5, 6]]),
        ("step,obs,action,done 0,1,1,0 1,2,1,1 2,5,1,0 3,6,1,1", [[1, 2], [5, 6]]),
        ("episode,t,obs,action 0,0,1,1 0,33,2,1 0,67,3,1 0,140,4,1", [[1, 2, 3, 4]]),
    ],
)
def test_rows_find_their_episodes(rows, expected, read):
    assert [episode.observations.tolist() for episode in read(rows)] == expected


def test_rewards_beside_the_observations_that_they_came_with(read):
    (episode,) = read("episode,obs,action,reward 0,1,1, 0,2,0,5 0,3,,7")
    assert episode.rewards.tolist() == [5, 7]
    with pytest.warns(UserWarning, match="row 4 has '1' in the column 'reward'.*row above"):
        assert read("episode,obs,action,reward 0,1,1,0 0,2,0,0 0,3,,1")[0].rewards.tolist() == [0, 1]


def test_next_observations_from_after_a_reset_are_not_final_ones(read):
    with pytest.warns(UserWarning, match="row 3 has '5' in the column 'next_obs', where the next episode starts"):
        demos = read("obs,action,next_obs,done 1,1,2,0 2,1,5,1 5,1,1,1")
    assert [episode.observations.tolist() for episode in demos] == [[1, 2], [5]]


def test_a_jump_ends_an_episode_where_no_column_marks_time_outs(read):
    with pytest.warns(UserWarning, match="row 2 has '2' in the column 'next_state', and is taken to end"):
        demos = read("state,action,next_state,terminated 1,1,2,0 5,1,6,0 6,1,7,1")
    assert [episode.observations.tolist() for episode in demos] == [[1, 2], [5, 6, 7]]


def test_observations_alone(read):
    with pytest.warns(UserWarning, match="row 3 has '2' in the column 'reward', which is left out"):
        assert read("episode,obs,reward 0,1,1 0,2,2", action=[]).returns.tolist() == [1]
    assert read("episode,x,y,reward 0,1,2,1 0,2,3,2", observation="x", next_observation="y", action=[]).returns == [3]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("episode,obs_0,obs_rain_prob,action 0,1,1,1", r"did not take \['obs_rain_prob'\]"),
        ("episode,obs,action_0,action_time 0,1,1,1", "took all of.*action_time"),
        ("episode,obs_0,obs_1,next_obs_0,action 0,1,1,1,1", r"passed over \['next_obs_0'\]"),
        ("episode,obs,action 0,1,1 0,2,1 1,3,1 0,4,1", "row 5.*continues an earlier episode"),
        ("obs,action,done 1,1,0 2,NA,0 3,1,1", "row 3 has 'NA'.*taken to end its episode"),
        ("step,obs,action,done 0,1,1,1 1,2,1,1 0,3,1,1", "row 3.*starts an episode, later than most"),
        ("episode,step,obs,action 0,0,1,1 1,0,2,1 2,1,3,1", "row 4.*starts an episode, later than most"),
        ("episode,obs,action,next_obs 0,1,1,2 0,2,,3", "row 3 has '3' in the column 'next_obs', but no action"),
        ("episode,T,obs,action 0,20.5,1,1 0,19.1,2,1 0,22.4,3,1", "row 3.*If it is no time"),
        ("step,obs,action,done 0,1,1,0 1,2,1,0 0,5,1,1", "row 3.*before the count starts anew"),
    ],
)
def test_a_doubtful_reading_is_named_in_a_warning(rows, words, read):
    with pytest.warns(UserWarning, match=words):
        read(rows)


@pytest.mark.parametrize(
    ("rows", "words", "unused"),
    [
        ("episode,step,obs,action 0,0,1,1 0,1,2,1 0,3,3,1", "row 3 has '1'.*steps after it are missing", "step"),
        ("episode,t,obs,action 0,0.1,1,1 0,0.2,2,1 0,0.4,3,1", "row 3 has '0.2'.*missing", "step"),
        ("episode,obs,action,obs_next 0,1,1,2 0,3,1,4", "row 2 has '2'.*observes something else", "next_observation"),
        ("obs,action,terminated,done 1,1,1,0", "row 2.*flags contradict", "done"),
        ("obs,action,terminated,truncated,done 1,1,0,0,1", "row 2.*flags contradict", "done"),
        ("episode,obs,action,reward 0,1,1,1 0,2,,5", "row 3 has '5' in the column 'reward', but no action", "reward"),
    ],
)
def test_a_column_that_contradicts_the_rest_is_refused_unless_it_is_left_out(rows, words, unused, read):
    with pytest.raises(ValueError, match=words):
        read(rows)
    assert len(read(rows, **{unused: []})) == 1


def test_named_columns_and_a_row_for_the_final_observation(saved):
    path = saved("run,x,y,push\na,0,1,1\na,2,3,\n")
    with pytest.raises(ValueError, match=r"\['run', 'x', 'y', 'push'\].*observation=..."):
        Demonstrations.load(path)
    (episode,) = Demonstrations.from_table(path, observation={"at": ["y", "x"]}, action="push", episode="run")
    assert episode.observations["at"].tolist() == [[1, 0], [3, 2]] and episode.actions.tolist() == [1]
    assert episode.rewards is None and episode.terminated is None


def test_done_alone_does_not_tell_a_termination_from_a_time_out(saved):
    demos = Demonstrations.load(saved(TABLE.replace("terminated", "done")))
    assert [(episode.terminated, episode.ended) for episode in demos] == [(None, True), (False, False)]


def test_an_empty_column_says_nothing(saved):
    demos = Demonstrations.load(saved(TABLE.replace("true", "").replace("false", "")))
    assert [episode.terminated for episode in demos] == [None, None]


def test_parquet_types(tmp_path):
    images = np.arange(18, dtype=np.uint8).reshape(3, 2, 3)
    columns = {
        "episode": arrow.array(["a"] * 3, arrow.string_view()),
        "obs": arrow.FixedShapeTensorArray.from_numpy_ndarray(images),
        "action": [[1.0, 2.0], [3.0, 4.0], [np.nan, np.nan]],
        "t": 2**62 + np.arange(3),
        "info": [{"raw": b"\xff"}] * 3,
    }
    parquet.write_table(arrow.table(columns), tmp_path / "log")
    (episode,) = Demonstrations.load(tmp_path / "log")
    assert episode.observations.dtype == np.uint8 and np.array_equal(episode.observations, images)
    assert episode.actions.tolist() == [[1, 2], [3, 4]]


def test_parquet_structs_and_timestamps(tmp_path):
    columns = {
        "episode": [0, 0],
        "t": arrow.array([9, 8], arrow.timestamp("s")),
        "obs": [{"hand": {"at": [1, 2]}, "x": 3}, {"hand": {"at": [4, 5]}, "x": 6}],
        "action": [None, {"push": 7}],
    }
    parquet.write_table(arrow.table(columns), tmp_path / "log")
    (episode,) = Demonstrations.load(tmp_path / "log")
    assert (episode.observations.tolist(), episode.actions.tolist()) == ([[4, 5, 6], [1, 2, 3]], [7])
    parquet.write_table(arrow.table(columns | {"done": [[0, 1], [0, 0]]}), tmp_path / "log")
    with pytest.raises(ValueError, match=r"row 1 has \[0, 1\] in the column 'done'. It must be one number"):
        Demonstrations.load(tmp_path / "log")


@pytest.mark.lowest
def test_parquet_with_a_list_in_each_cell(tmp_path):
    columns = {"episode": [7, 7, 3], "observation": [[0.5, -1], [1.5, -2], [10.5, -3]], "action": [0, 1, 1]}
    parquet.write_table(arrow.table(columns | {"reward": [1, 2, 4], "terminated": [0, 1, 0]}), tmp_path / "log")
    assert contents(Demonstrations.load(tmp_path / "log")) == EXPECTED


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TABLE.replace("1.5", "#N/A"), "row 3 has '#N/A' in the column 'obs_0'"),
        (TABLE.replace("1.5", ""), "row 3 has nothing in the column 'obs_0'"),
        (TABLE.replace("true", "maybe"), "row 3 has 'maybe'.*true or false"),
        (TABLE.replace("-1,0,", "-1,,"), "row 2 has no action"),
        (TABLE.replace("1,false", "1,true"), "row 2 is marked as terminated, but its episode goes on"),
        (TABLE + ROWS[2], "row 4 and row 5 have the same 'step'"),
        (TABLE + "Total,1,12.5,-6,2,7,", "row 5.*summary"),
        (TABLE.replace("\n3,", "\n\n \n3,").replace("10.5", "x"), "row 6 has 'x' in the column 'obs_0'"),
        ("title\n" + TABLE.replace("1.5", "inf"), "row 4 has 'inf' in the column 'obs_0'"),
        (TABLE.replace("\n3,", "\nNA,"), "row 4 has 'NA' in the column 'episode'"),
        (TABLE.replace("7,0", "Ann,0").replace("7,1", "ann,1"), "row 3 has 'ann'.*spells differently"),
        ("episode,obs,action\nann,1,1\nann Total,1,1\nbob,1,1", "row 3.*summary"),
        (",episode,obs,action\n0,1,1,1\n1,1,2,0\nTotal,2,3,1", "row 4 begins with 'Total'"),
        ("step,obs,action,done\n0,1,1,0\n1,2,1,1\n1,2,1,1", "row 3 and row 4 have the same 'step'"),
        ("\n".join([HEADER, "-,-,m,m/s,-,-,", *ROWS]), "row 2 has 'm' in the column 'obs_0'.*holds units"),
        (SEMICOLONS.replace(".", ",").replace("1,5", "1.500"), "row 3 has '1.500'.*thousands separator"),
        ("episode,obs,action,note\n0,1,5,1,\n0,2,5,1,fell", "row 2, '0,1,5,1,', has 5 cells"),
        ("episode\tobs\taction\n0\t1 000\t1\n0\t1,050\t1", "row 3 has '1,050'"),
        (TABLE + "All,1,12.5,-6,2,7,", "row 5 has 'All'.*summary"),
        (("title\n\n" + TABLE + "3,1,11").replace("\n", "\r"), "row 7, '3,1,11', has 3 cells"),
        ("\n".join([ROWS[2], HEADER, *ROWS[:2]]), "row 1 holds data above the header"),
        (with_column("note", "ok", '"slipped', "ok"), "quote in row 3.*not closed"),
        (with_column("note", '"slipped', "ok", '"fell"'), "quote in row 2.*not closed"),
        (with_column("note", "ok", '"', '"'), "quote in row 3.*not closed"),
        (with_column("env", 0, "", 1), "row 3 has nothing in the column 'env'"),
        (with_column("reward", 1, 1, 1), "the reward could be in any"),
        (TABLE.encode("utf-16"), "UTF-8"),
        (HEADER + "\n", "empty"),
        (b"PAR1 and no more", "cut off"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_table_is_refused_with_the_place_and_the_cause(content, words, saved):
    with pytest.raises(ValueError, match=f"log.csv.*{words}"):
        Demonstrations.load(saved(content))
