import dataclasses

import pytest
import tensorflow as tf

from rlphase import EVAL, EXPLORE, TRAIN, PhaseContext, Phases
from rlphase.schedules import Linear

pytestmark = pytest.mark.keras2


def test_the_named_phases_and_their_probes():
    assert dataclasses.astuple(TRAIN) == (True, True, True, True)
    assert dataclasses.astuple(EVAL) == (False, False, False, True)
    assert dataclasses.astuple(EXPLORE) == (False, True, False, True)
    assert dataclasses.astuple(TRAIN.probe()) == (True, True, False, False)
    assert {PhaseContext(True), PhaseContext(True, stochastic=True)} == {TRAIN}
    assert repr(EXPLORE.probe()) == "EXPLORE.probe()"


def test_a_flag_is_no_phase():
    with pytest.raises(TypeError, match="rlphase.TRAIN"):
        Phases(act=True)
    with pytest.raises(TypeError, match="training must be a bool"):
        PhaseContext("train")


def test_a_linear_schedule_agrees_on_numbers_and_tensors():
    schedule = Linear(1.0, 0.2, 100)
    assert [schedule(step) for step in (0, 50, 100, 1000)] == pytest.approx([1.0, 0.6, 0.2, 0.2])
    assert float(schedule(tf.constant(25, tf.int64))) == pytest.approx(0.8)
    with pytest.raises(ValueError, match="steps must be at least 1"):
        Linear(1.0, 0.0, 0)
