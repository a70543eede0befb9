"""Prints for the user, who may have stopped reading."""

import contextlib
import errno
import os
import sys
from typing import TextIO

# A closed pipe or socket, a terminal that has hung up, and a closed pipe on Windows.
_READER_LEFT = (errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.EINVAL)


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints a line at once, by default to standard output. It is no error if nobody reads it any more."""
    write(stream or sys.stdout, f"{text}\n")


def show_number(value: float) -> str:
    """With three digits or more, and with an exponent only if it is tiny."""
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def write(stream: TextIO, text: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"  # a console's may lack a letter of a name
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=stream, flush=True)
    except OSError as error:
        # Else every later print would fail too: an environment's own, and Python's flush at exit.
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        if error.errno not in _READER_LEFT:
            raise OSError(error.errno, error.strerror, "the printed output") from None
