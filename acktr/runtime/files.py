"""Writes the user's files, so that a failure leaves what was there whole."""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from acktr.errors import InputError

PathLike = str | os.PathLike[str]
_PARTIAL = re.compile(r"\.(?P<name>.+)\.\d+\.partial")


def user_path(path: PathLike) -> Path:
    """A path as the user typed it, where `~` is their home."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path raises for a name such as ~draft)


def destination(path: Path) -> Path:
    """The file that writing to `path` replaces, behind any links. It refuses what cannot be replaced."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        kind = "a folder" if target.is_dir() else "a device or a pipe"
        raise InputError(f"{path} is {kind}. Name a file to write to.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir():
        raise InputError(f"Cannot write into {path.parent}: {folder} is a file, not a folder.")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    return target


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` in one step. A link stays a link, and permissions are kept.

    Another program may write to the file's `name`.
    """
    target = destination(path)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            if target.exists():
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def replacing_within(folder: Path) -> Iterator[Path]:
    """An empty folder. Once it is filled, its files replace those of the same names in `folder`."""
    destination(folder / "any file")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as partial:
        yield Path(partial)
        for path in sorted(Path(partial).rglob("*")):
            target = folder / path.relative_to(partial)
            if path.is_dir():
                target.mkdir(exist_ok=True)
                continue
            if target.exists():
                shutil.copymode(target, path)
            shutil.move(path, destination(target))


def abandoned(folder: Path) -> dict[Path, str]:
    """What killed writers have left in a folder, each with the name that it was to get."""
    matches = ((path, _PARTIAL.fullmatch(path.name)) for path in folder.glob(".*.partial"))
    return {path: match["name"] for path, match in matches if match}
