import numpy as np
import pytest

from rlphase.inputs._moments import RobustMoments


def test_wide_observations_do_not_pile_up():
    moments = RobustMoments((100_000,))
    for value in range(30):
        moments.add(np.full((1, 100_000), value, np.uint8))
    assert moments.snapshot()["waiting"].nbytes <= 8 * 2**20
    assert moments.current().mean[0] == pytest.approx(14.5)


@pytest.mark.parametrize("row", [0, 3, 410, 1990])
def test_an_outlier_does_not_hide_a_rare_flag(row):
    flags = np.zeros((2000, 1))
    flags[300::50] = 1
    moments = RobustMoments((1,))
    moments.add(np.where(np.arange(2000)[:, None] == row, 1e6, flags))
    assert moments.current().deviation == pytest.approx(flags.std())
