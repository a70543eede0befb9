"""Brings a checkpoint of an earlier format up to the present one. `config.upgraded` does so for settings."""

from typing import Any

import numpy as np

from acktr.common.actions import Actions
from acktr.config.files import upgraded
from acktr.config.values import files_in


def upgrade(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    if header["acktr_format"] < 2:
        _from_format_1(header, arrays)
    header["settings"] = upgraded(header["settings"], header["acktr_format"])


def _from_format_1(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    # It names the folder that its run began in. That is only asked which of the arguments were files.
    folder = header.pop("folder")
    header["files"] = files_in(header["settings"]["env_kwargs"], folder) if folder else []
    header["allows_normalizers"] = True
    # Its critic learned from rewards with their offset, as where lifetimes vary. Its actions had units of 1.
    arrays |= {
        "returns/offset": np.zeros(()),
        "returns/progress": np.zeros(()),
        "returns/lifetimes": np.ones(2),
    }
    if (actions := Actions.from_json(header["actions"])).has_units:
        arrays["actions/units"] = np.ones(actions.size, np.float32)
