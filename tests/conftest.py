import atexit
import os
import shutil
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Many tests resume a run, and so compile the same graphs again.
os.environ["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={tempfile.mkdtemp()}"

import pytest
import tensorflow as tf
from hypothesis import settings

atexit.register(shutil.rmtree, os.environ["TF_XLA_FLAGS"].partition("=")[2])
# Two logical devices for the replica tests. This must come before any op runs.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=10, database=None)
settings.load_profile("seeded")


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
