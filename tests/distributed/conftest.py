import contextlib

import pytest
import tensorflow as tf

from rlphase.distributed import _processes, _workers
from tests.distributed.kit import InProcessRay


@pytest.fixture
def ray(monkeypatch):
    """Puts `InProcessRay` in the place of Ray, of which only the pickler is left."""
    pytest.importorskip("ray")
    stand_in = InProcessRay()
    for module in (_processes, _workers):
        monkeypatch.setattr(module, "connected", lambda: contextlib.nullcontext(stand_in))
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *_: None)
    return stand_in
