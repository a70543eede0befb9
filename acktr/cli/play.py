"""`acktr play`: shows or records a trained agent."""

from pathlib import Path
from typing import Any

from acktr.cli.flags import Subcommands, add_command
from acktr.cli.trained_agent import add_episode_flags, load_agent
from acktr.runtime.files import user_path
from acktr.runtime.output import say, show_number


def add_play_command(commands: Subcommands) -> None:
    summary = "Watch a trained agent in a window, or record it."
    example = "Example: acktr play runs/pole --video pole.mp4"
    parser = add_command(commands, "play", _play, summary, "AGENT", example)
    flags = add_episode_flags(parser, episodes=1, step_limit="3000 in a video, and no limit in a window")
    flags.add_argument(
        "--video", type=user_path, metavar="FILE", help="Record to this .mp4 or .gif, which needs no display."
    )


def _play(
    episodes: int, seed: int, max_steps: int | None, sample: bool, video: Path | None, **source: Any
) -> None:
    from acktr.acting.play import require_screen_or_encoder

    require_screen_or_encoder(video)
    returns = load_agent(**source).play(
        episodes, video=video, seed=seed, deterministic=not sample, max_steps=max_steps
    )
    say(f"Returns: {'; '.join(map(show_number, returns))}." + (f" Wrote {video}." if video else ""))
