"""TensorBoard's event file, written so that Weights & Biases' `sync_tensorboard` follows it too."""

import math
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer import event_file_writer
from tensorboard.summary.writer.record_writer import RecordWriter

_announced: set[tuple[Path, type]] = set()


class EventLog:
    """Unlike TensorBoard's own writer, it needs no thread, and a full disk raises a plain OSError."""

    def __init__(self, folder: Path) -> None:
        if "wandb" in sys.modules:
            _announce(folder.resolve())
        # Weights & Biases reads only files with this host's name and a recent time. Names decide the order.
        now = time.time_ns()
        name = f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.acktr.{now}"
        self._records = RecordWriter((folder / name).open("wb"))

    def begin(self, steps: int) -> None:
        """TensorBoard drops the earlier files' events after that step."""
        self._write(file_version="brain.Event:2")
        self._write(step=steps + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": x} for name, x in figures.items() if not math.isnan(x)]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _announce(folder: Path) -> None:
    """Each run of Weights & Biases puts a class of its own in the place of TensorBoard's writer.

    It follows the folder of each instance. A second instance would make it record every row twice.
    """
    writer = event_file_writer.EventFileWriter
    if (folder, writer) not in _announced:
        _announced.add((folder, writer))
        writer(str(folder)).close()
