"""`acktr bench`: runs a suite of tasks."""

from collections.abc import Sequence
from typing import Any

from acktr.config.settings import FIELDS


def run_bench(thresholds: Sequence[tuple[str, float]], **options: Any) -> None:
    from acktr.bench.command import bench

    values = {name: options.pop(name) for name in FIELDS if name in options}
    for name in {"env_kwargs", "wrappers"} & set(values):  # these add up, and make no ablation
        values[name] = [values[name]]
    bench(thresholds=dict(thresholds), values=values, **options)
