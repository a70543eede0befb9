"""The file of a saved agent: a zip of `agent.json` and `.npy` arrays. It holds no pickle."""

import contextlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from acktr.config.files import FORMAT_VERSION
from acktr.errors import InputError
from acktr.runtime.files import replacing

MAX_ARCHIVE_BYTES = 2**31
HEADER = "agent.json"


class DamagedFile(InputError):
    """An older checkpoint may stand in for it."""


def require_room(size: int) -> None:
    """For that many bytes of arrays."""
    if size > MAX_ARCHIVE_BYTES:
        raise InputError(
            "A checkpoint would be past the limit of 2 GiB. Use a smaller network or max_factor_size."
        )


def write_archive(path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    require_room(sum(array.nbytes for array in arrays.values()))
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        described = {"acktr_format": FORMAT_VERSION, **header, "arrays": list(arrays)}
        archive.writestr(HEADER, json.dumps(described, indent=1))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array, allow_pickle=False)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[zipfile.ZipFile]:
    """Whatever goes wrong in reading the zip, or in making sense of it, becomes a message that names it."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        with file:
            if os.fstat(file.fileno()).st_size > MAX_ARCHIVE_BYTES + 2**24:
                raise InputError(f"{path} is larger than the limit of 2 GiB.")
            if (start := file.read(2)) != b"PK":
                kind = "a pickle, which acktr never opens" if start[:1] == b"\x80" else "no zip file"
                raise DamagedFile(f"{path} is not a saved agent: it is {kind if start else 'empty'}.")
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_ARCHIVE_BYTES + 2**24:
                    raise DamagedFile(f"{path} unpacks to more than the limit of 2 GiB.")
                yield archive
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, MemoryError) as error:
        raise DamagedFile(f"{path} is damaged or cut short: {error}.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedFile(f"{path} is damaged: {type(error).__name__}: {error}.") from None


def fingerprint(path: Path) -> tuple[int, ...]:
    """Its members' checksums, which tell it from any other agent's file."""
    with opened(path) as archive:
        return tuple(member.CRC for member in archive.infolist())


def read_archive(archive: zipfile.ZipFile, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if HEADER not in archive.namelist():
        raise DamagedFile(f"{path} was not saved by acktr: it has no {HEADER}.")
    header = json.loads(archive.read(HEADER))
    if header["acktr_format"] > FORMAT_VERSION:
        raise InputError(f"{path} has format {header['acktr_format']}, of a newer acktr. Upgrade to open it.")
    # Reading a member whole checks its checksum.
    members = ((name, io.BytesIO(archive.read(f"{name}.npy"))) for name in header.pop("arrays"))
    return header, {name: np.load(member, allow_pickle=False) for name, member in members}
