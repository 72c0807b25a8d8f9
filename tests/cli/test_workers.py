"""Several seeds in real processes."""

import os
import signal
import subprocess
import sys

import pytest

import rlphase
from tests.kit import ROOT


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs process groups")
def test_ctrl_c_saves_every_seed_that_has_begun(tmp_path):
    flags = "--seeds 0-2 --jobs 2 --steps 1e9 --log-every 50 --warmup-steps 1e9 --eval-episodes 0 --widths 2"
    command = [sys.executable, "-m", "rlphase", "train", "dqn", "CartPole-v1", "--run-dir", tmp_path, *flags.split()]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            silent = {"seed 0", "seed 1"}
            for line in process.stderr:
                silent.discard(line[:6])
                if not silent:
                    break
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
            rest = process.stderr.read()
            assert process.wait() == 130 and "Traceback" not in rest, rest
        finally:
            process.kill()
    agents = [rlphase.load(folder) for folder in sorted(tmp_path.iterdir())]
    assert [(agent.seed, agent.steps >= 50) for agent in agents] == [(0, True), (1, True)]
