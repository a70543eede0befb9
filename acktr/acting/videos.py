"""Encodes frames as an .mp4 or a .gif, with ffmpeg."""

import contextlib
import importlib.util
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

import numpy as np

from acktr.errors import InputError, missing_extra
from acktr.runtime.files import destination, replacing


class Format(NamedTuple):
    max_rate: int  # frames per second
    options: str  # ffmpeg's


_FORMATS = {
    # Players expect yuv420p, which needs an even width and height.
    ".mp4": Format(60, "-f mp4 -pix_fmt yuv420p -vf scale=ceil(iw/2)*2:ceil(ih/2)*2"),
    ".gif": Format(
        25, "-f gif -vf scale='min(320,iw)':-1,split[a][b];[a]palettegen=64[p];[b][p]paletteuse=none"
    ),
}


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path} must end in .mp4 or .gif.")
    return _FORMATS[path.suffix.lower()]


def require_writable(path: Path) -> None:
    format_of(path)
    destination(path)
    if not importlib.util.find_spec("imageio_ffmpeg"):
        raise missing_extra("A video", "video")


@contextlib.contextmanager
def writing(path: Path, rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Gives a function that adds a frame. The video takes the place of `path` only once it is whole."""
    with replacing(path) as file, _ffmpeg(path, file.name, rate) as send:
        first_shape = None

        def add(frame: np.ndarray) -> None:
            nonlocal first_shape
            first_shape = first_shape or frame.shape
            if frame.shape != first_shape:
                raise InputError(
                    f"The environment's frames change from shape {first_shape} to {frame.shape}. "
                    "A video needs one size."
                )
            send(_as_ppm(frame))

        yield add


def _as_ppm(frame: np.ndarray) -> bytes:
    """Raw pixels behind a line that gives their size, so that ffmpeg can start before that is known."""
    if frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise InputError("The environment draws no RGB frames. It needs the render mode rgb_array.")
    pixels = frame[..., :3]
    if pixels.dtype.kind == "f" and pixels.max() <= 1:  # floats may run from 0 to 1, or to 255
        pixels = np.round(pixels * 255)
    height, width, _ = pixels.shape
    return f"P6 {width} {height} 255\n".encode() + pixels.clip(0, 255).astype(np.uint8).tobytes()


@contextlib.contextmanager
def _ffmpeg(path: Path, partial: str, rate: float) -> Iterator[Callable[[bytes], object]]:
    """imageio-ffmpeg's own writer is of no use here, since it never looks at how ffmpeg ended."""
    from imageio_ffmpeg import get_ffmpeg_exe

    source = f"-y -v error -f image2pipe -c:v ppm -framerate {rate} -i -"
    command = [get_ffmpeg_exe(), *source.split(), *format_of(path).options.split(), f"file:{partial}"]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log)
        pipe = cast(IO[bytes], process.stdin)

        def finish() -> None:
            process.communicate()
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
            # After a failed write of the file's end, some versions only log it, and still exit with 0.
            errors = [line.rpartition("] ")[2] for line in lines if "error" in line.lower()]
            if process.returncode or errors:
                killer = signal.strsignal(-process.returncode) if process.returncode < 0 else None
                cause = killer or [*errors, *lines, f"exit status {process.returncode}"][0]
                raise OSError(f"{path} was not written, because ffmpeg failed: {cause}")

        def send(data: bytes) -> None:
            try:
                pipe.write(data)
            except OSError:
                finish()  # it knows the cause
                raise

        try:
            yield send
            finish()
        finally:
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                pipe.close()
