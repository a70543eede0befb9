"""A video is whole, or it is reported as failed and the old file stays."""

import sys
import warnings
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import toy_envs

from acktr import ACKTR
from acktr.acting import videos
from acktr.errors import InputError, RunWarning

pytestmark = pytest.mark.usefixtures("elsewhere")
GREY = np.full((9, 15, 3), 128, np.uint8)


class Drawn(toy_envs.Counter):
    def __init__(self, render_mode=None):
        super().__init__()

    def render(self):
        return GREY


def record(name, frames):
    with videos.writing(Path(name), 10) as add:
        for frame in frames:
            add(frame)


def brightness(name):
    _, *frames = imageio_ffmpeg.read_frames(str(name))
    return [np.frombuffer(frame, np.uint8).mean() for frame in frames]


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_bytes_floats_and_rgba_give_the_same_picture(name):
    rgba = np.full((9, 15, 4), 128, np.uint8)
    for frame in (GREY, GREY / 255, GREY.astype(float), rgba):
        record(name, [frame] * 3)
        assert brightness(name) == pytest.approx([128] * 3, abs=3)


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for ffmpeg is a shell script")
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("cat >/dev/null; echo '[out @ 0x1] Error closing file: No space left' >&2", "Error closing file"),
        ("cat >/dev/null; exit 3", "exit status 3"),
        ("echo 'Unknown encoder' >&2; exit 1", "Unknown encoder"),
        ("kill -KILL $$", "Killed"),
    ],
    ids=["only logs it", "takes the frames", "takes none", "killed"],
)
def test_a_failure_of_ffmpeg_is_raised_and_leaves_the_old_video(script, cause, monkeypatch):
    Path("ffmpeg").write_text(f"#!/bin/sh\n{script}\n")
    Path("ffmpeg").chmod(0o700)
    monkeypatch.setattr(imageio_ffmpeg, "get_ffmpeg_exe", lambda: "./ffmpeg")
    Path("a.gif").write_text("old")
    with pytest.raises(OSError, match=f"a.gif was not written, because ffmpeg failed: {cause}"):
        record("a.gif", [GREY] * 500)
    assert Path("a.gif").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["a.gif", "ffmpeg"]


def test_frames_that_change_size_are_refused_and_leave_the_old_video():
    Path("a.mp4").write_text("old")
    with pytest.raises(InputError, match=r"from shape \(9, 15, 3\) to \(8, 15, 3\)"):
        record("a.mp4", [GREY, GREY[1:]])
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_play_writes_to_the_home_folder_and_tells_of_episodes_that_it_cut_off(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    agent = ACKTR(Drawn)
    with pytest.warns(RunWarning, match="2 of 2 episodes were cut off at 2 steps"):
        assert agent.play(2, video="~/a.mp4", max_steps=2) == [6, 6]
    assert len(brightness("home/a.mp4")) == 4
    with warnings.catch_warnings(action="error", category=RunWarning):
        assert agent.play(video="b.mp4", max_steps=3) == [9]
    Path("folder.gif").mkdir()
    with pytest.raises(InputError, match="is a folder"):
        agent.play(video="folder.gif")
