import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
gc.set_threshold(100_000)  # tracing makes many objects, and little garbage

import pytest  # noqa: E402
import tensorflow as tf  # noqa: E402
from hypothesis import settings  # noqa: E402

# Two logical devices for the replica tests. This must come before any op runs.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=10, database=None)
settings.load_profile("seeded")


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_collection_modifyitems(items):
    """Each of two workers starts with half of the list. Slow tests go first, so that neither waits long."""

    def within(*names):
        return [item for name in names for item in items if item.path.stem == f"test_{name}"]

    first = within("cluster", "custom_tasks")
    second = within(
        "examples", "agent", "compat", "baselines", "checkpoints", "bench", "recipes", "packaging"
    )
    slow = {*first, *second}
    quick = [item for item in items if item not in slow]
    split = max(len(items) // 2 - len(first), 0)
    items[:] = first + quick[:split] + second + quick[split:]
