"""CSV and Parquet files, as programs and spreadsheets save them."""

import pytest

from rlphase import Demonstrations

arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

TABLE = """episode,step,obs_0,obs_1,action,reward,terminated
7,0,0.5,-1,0,1,false
7,1,1.5,-2,1,2,true
3,0,10.5,-3,1,4,false
"""
EXPECTED = [([[0.5, -1], [1.5, -2]], [0, 1], [1, 2], True), ([[10.5, -3]], [1], [4], False)]
HEADER, *ROWS = TABLE.splitlines()


def contents(shown):
    return [(e.observations.tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminated) for e in shown]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.upper(),
        TABLE.replace(",", " , "),
        TABLE.replace("\n3,", "\n,,,,,,\n\n  \n3,"),
        TABLE.replace("\n", ",\n"),
        TABLE.replace("false", "").replace("true", "1"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in TABLE.splitlines()),
        "\n".join(",".join(line.split(",")[::-1]) for line in TABLE.splitlines()),
        "\n".join([HEADER, ROWS[1], ROWS[2], ROWS[0]]),
        "\n".join(line.split(",", 2)[2] for line in TABLE.splitlines()),
        "\n".join([HEADER + ",obs_0_next,action_prob", *(row + ",9,0.5" for row in ROWS)]),
    ],
    ids=[
        "clean",
        "windows",
        "capitals",
        "spaces",
        "gaps",
        "comma",
        "blank-flags",
        "quoted",
        "reversed",
        "sorted",
        "no-ids",
        "extras",
    ],
)
def test_what_a_spreadsheet_changes_makes_no_difference(text, saved):
    assert contents(Demonstrations.load(saved(text))) == EXPECTED


def test_other_marks_are_named_and_then_read(saved):
    path = saved(TABLE.replace(",", ";").replace(".", ","))
    with pytest.raises(ValueError, match="delimiter="):
        Demonstrations.load(path)
    with pytest.raises(ValueError, match="row 2 has '0,5' in the column 'obs_0'.*decimal="):
        Demonstrations.from_table(path, delimiter=";")
    assert contents(Demonstrations.from_table(path, delimiter=";", decimal=",")) == EXPECTED
    assert contents(Demonstrations.load(saved(TABLE.replace(",", "\t"), "log.tsv"))) == EXPECTED


def test_named_columns_and_a_row_for_the_final_observation(saved):
    path = saved("run,x,y,push\na,0,1,1\na,2,3,\n")
    with pytest.raises(ValueError, match=r"\['run', 'x', 'y', 'push'\].*observation=..."):
        Demonstrations.load(path)
    (episode,) = Demonstrations.from_table(path, observation={"at": ["y", "x"]}, action="push", episode="run")
    assert episode.observations["at"].tolist() == [[1, 0], [3, 2]] and episode.actions.tolist() == [1]
    assert episode.rewards is None and episode.terminated is None


def test_done_alone_does_not_tell_a_termination_from_a_time_out(saved):
    shown = Demonstrations.load(saved(TABLE.replace("terminated", "done")))
    assert [(episode.terminated, episode.ended) for episode in shown] == [(None, True), (False, False)]


def test_an_empty_column_says_nothing(saved):
    shown = Demonstrations.load(saved(TABLE.replace("true", "").replace("false", "")))
    assert [episode.terminated for episode in shown] == [None, None]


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
        ("My robot\n" + TABLE, "names of the columns in its first line"),
        (TABLE.encode("utf-16"), "UTF-8"),
        (HEADER + "\n", "empty"),
        (b"PAR1 and no more", "cut off"),
    ],
    ids=range(11),
)
def test_a_bad_table_is_refused_with_the_place_and_the_cause(content, words, saved):
    with pytest.raises(ValueError, match=f"log.csv.*{words}"):
        Demonstrations.load(saved(content))
