import gc
import os
import signal
from unittest import mock

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests compile much and run little. Leaving out LLVM's optimisations saves two fifths of the compiling.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import keras
import pytest
import tensorflow as tf

# A shell starts its background jobs with Ctrl-C ignored, and the tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)
tf.random.set_seed(0)


def pytest_collection_finish():
    """Spares the garbage collector its walks over TensorFlow's modules, which live to the end anyway."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    """Seeds all that Keras 3 draws from. A new seed for TensorFlow would also empty its cache of kernels."""
    with mock.patch.object(tf.random, "set_seed"):
        keras.utils.set_random_seed(0)


@pytest.fixture(params=["eager", "graph", "xla"])
def mode(request):
    return request.param
