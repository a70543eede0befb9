"""The file of a saved agent: a zip of `agent.json` and `.npy` arrays. It holds no pickle."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from acktr.errors import InputError

FORMAT_VERSION = 1
MAX_BYTES = 2**31
_HEADER = "agent.json"


def write(path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces the file in one step, so that a failed write leaves the old one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_HEADER, json.dumps({"acktr_format": FORMAT_VERSION, **header}, indent=1))
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w") as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if _HEADER not in archive.namelist():
                raise InputError(f"{path} was not saved by acktr: it has no {_HEADER}.")
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of 2 GiB.")
            header = json.loads(archive.read(_HEADER))
            if header["acktr_format"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {header['acktr_format']}, of a newer acktr. Upgrade to open it."
                )
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return header, {name[:-4]: np.load(archive.open(name), allow_pickle=False) for name in names}
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a saved agent: {error}.") from None
