import numpy as np
import pytest

from rlphase.inputs._moments import RobustMoments


def test_wide_observations_do_not_pile_up():
    moments = RobustMoments((100_000,))
    for value in range(30):
        moments.add(np.full((1, 100_000), value, np.uint8))
    assert moments.snapshot()["waiting"].nbytes <= 8 * 2**20
    assert moments.current().mean[0] == pytest.approx(14.5)
