"""A run's folder loses nothing."""

import errno
import os
import shutil

import numpy as np
import pytest

from rlphase.runs._folder import opened
from rlphase.runs._logs import read_metrics
from tests.envs.kit import QUIET, Edited, idle
from tests.kit import Counting, Wander, small

pytestmark = pytest.mark.filterwarnings("ignore:Training ended without", "ignore:The agent is restored")


def steps_of(history):
    return [row["steps"] for row in history]


def saved_steps(folder):
    (agent := idle()).restore(folder / "latest.ckpt")
    return agent.steps


def fail(*_):
    raise KeyError("broken")


@pytest.mark.parametrize(
    ("env", "options", "steps", "logged"),
    [
        (Edited(Counting(9), lambda x, *rest: fail() if x[2] == 4 else (x, *rest)), {}, 3, [2]),
        (Wander(), {"eval_env": Edited(Wander(), fail), "eval_every": 4}, 4, [2, 4]),
        (Wander(), {"callbacks": [fail]}, 2, [2]),
    ],
)
def test_an_error_writes_a_checkpoint_on_its_way_out(tmp_path, env, options, steps, logged):
    with pytest.raises(KeyError, match="broken"):
        idle().train(env, 8, log_every=2, run_dir=tmp_path, **options, **QUIET)
    history = (agent := idle()).train(Wander(), 0, run_dir=tmp_path, resume=True, **QUIET)
    assert (agent.steps, steps_of(history)) == (steps, logged)


def poison(agent, monkeypatch):
    network = agent.networks["online"]
    network.set_weights([weight * np.nan for weight in network.get_weights()])
    fail()


def fill_the_disk(agent, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", full)
    fail()


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (poison, "not finite"),
        (lambda agent, monkeypatch: monkeypatch.setattr(agent.actor.preprocessor, "add", fail), "half changed"),
        (fill_the_disk, "No space left"),
    ],
)
def test_else_the_last_checkpoint_stays_and_the_error_says_why(tmp_path, monkeypatch, harm, words):
    callbacks = [lambda agent, _: agent.steps == 3 and harm(agent, monkeypatch)]
    with pytest.raises(KeyError) as caught:
        idle().train(Wander(), 8, log_every=1, checkpoint_every=2, run_dir=tmp_path, callbacks=callbacks, **QUIET)
    assert words in caught.value.__notes__[0] and saved_steps(tmp_path) == 2


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_live_agent_that_is_ahead_goes_on_and_keeps_the_metrics(tmp_path, has_checkpoint):
    agent, env, options = idle(), Wander(), {"log_every": 2, "run_dir": tmp_path, "resume": True, **QUIET}
    agent.train(env, 2, **options)
    earlier = (tmp_path / "latest.ckpt").read_bytes()
    agent.train(env, 6, **options)
    (tmp_path / "latest.ckpt").write_bytes(earlier)
    if not has_checkpoint:
        (tmp_path / "latest.ckpt").unlink()
    assert steps_of(agent.train(env, 8, **options)) == steps_of(read_metrics(tmp_path / "metrics.csv")) == [2, 4, 6, 8]
    assert len(agent.seen) == saved_steps(tmp_path) == 8


def test_another_agent_that_is_ahead_is_refused(tmp_path):
    idle().train(Wander(), 2, run_dir=tmp_path, **QUIET)
    files = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    other = small("DQN", torso=list, seed=1)
    other.train(Wander(), 3, **QUIET)
    with pytest.raises(ValueError, match="at 3 steps, is ahead.*at 2.*seed"):
        other.train(Wander(), 8, run_dir=tmp_path, resume=True, **QUIET)
    assert other.steps == 3 and all(path.read_bytes() == content for path, content in files.items())


def test_a_run_goes_on_from_a_copy_of_its_best_checkpoint(tmp_path):
    options = {"log_every": 2, "eval_env": Counting(1), "eval_every": 4, "run_dir": tmp_path, "resume": True, **QUIET}
    first = idle().train(Wander(), 8, **options)
    shutil.copy(tmp_path / "best.ckpt", tmp_path / "latest.ckpt")
    history = (agent := idle()).train(Wander(), 6, **options)
    assert (steps_of(history), len(agent.seen)) == ([2, 4, 6], 2)
    assert history[1]["steps_per_second"] == first[1]["steps_per_second"]


def test_the_files_of_other_programs_are_left_alone(tmp_path):
    theirs = {"config.json": '{"seed": 1}', "metrics.csv": "epoch,loss\n", ".download.partial": "half"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    idle().train(Wander(), 2, run_dir=tmp_path, **QUIET)
    idle().train(Wander(), 4, run_dir=tmp_path, resume=True, **QUIET)
    assert {name: (tmp_path / name).read_text() for name in theirs} == theirs
    assert steps_of(read_metrics(tmp_path / "rlphase_metrics.csv")) == [2, 4]
    assert '"agent": "DQN"' in (tmp_path / "rlphase_config.json").read_text()


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EIO])
@pytest.mark.lowest
def test_a_failure_to_lock_is_not_blamed_on_another_process(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    expect, kind = (pytest.raises, OSError) if number == errno.EIO else (pytest.warns, UserWarning)
    with expect(kind, match=f"run_dir.*{os.strerror(number)}"), opened(tmp_path, resume=False) as folder:
        assert not folder.holds_a_run()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_does_not_keep_the_lock_of_its_dead_parent(tmp_path):
    (wait_for_end, end), (wait_for_start, start) = os.pipe(), os.pipe()
    if (parent := os.fork()) == 0:
        try:
            with opened(tmp_path, resume=False):
                if os.fork() == 0:
                    os.close(end)
                    os.write(start, b"!")
                    os.read(wait_for_end, 1)
                os._exit(0)
        finally:
            os._exit(1)
    os.close(start)
    try:
        assert os.waitpid(parent, 0)[1] == 0 and os.read(wait_for_start, 1) == b"!"
        with opened(tmp_path, resume=False) as folder:
            assert not folder.holds_a_run()
    finally:
        for descriptor in (end, wait_for_end, wait_for_start):
            os.close(descriptor)
