"""The `acktr` command. It imports the rest only when a command runs, so that `--help` is quick."""

import argparse
import contextlib
import json
import shlex
import signal
import statistics
import sys
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from acktr import config
from acktr.errors import InputError, TrainingError, require_range, suggestion

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 failed, 2 wrong input, 128 + n after signal n."""
    try:
        parsed = vars(_parser().parse_args(arguments))
        return int(parsed.pop("command")(**parsed))
    except (InputError, TrainingError, OSError) as error:
        print(f"acktr: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _train(env: str | None, out: Path | None, config_file: Path | None, **flags: Any) -> int:
    settings = (config.read_config(config_file) if config_file else {}) | flags
    env = env or settings.get("env")
    settings.pop("env", None)
    if not isinstance(env, str):
        raise InputError("Name an environment, as in: acktr train HalfCheetah-v5")

    from acktr.agent import ACKTR
    from acktr.runs import folder

    if out:
        folder.require_unused(out)
    with contextlib.closing(ACKTR(env, **settings)) as agent, _noting_signals() as signals:
        out = out or folder.fresh_path(env)
        agent.learn(out=out, verbose=True, should_stop=lambda: bool(signals))
    outcome = "Stopped" if signals else "Done"
    print(f"{outcome} at step {agent.steps:,}. To score it: acktr eval {shlex.quote(str(out))}")
    return 128 + signals[0] if signals else 0


def _evaluate(path: Path, env: str | None, as_json: bool, sample: bool, **options: Any) -> int:
    from acktr.agent import ACKTR

    require_range("episodes", options["episodes"], 1)
    returns = ACKTR.load(path, env).evaluate(deterministic=not sample, **options)
    mean, std = statistics.fmean(returns), statistics.pstdev(returns)
    if as_json:
        print(json.dumps({"mean": mean, "std": std, "episodes": len(returns), "returns": returns}))
    else:
        print(f"Mean return {mean:,.1f} over {len(returns)} episodes (std {std:,.1f}).")
    return 0


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Lets the update in progress finish and be saved. A second signal acts as usual."""
    received: list[int] = []
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a new flag must not break a shortened one

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].replace("=", " ").split()
        hint = (
            suggestion(unknown[0], map(_flag, [*config.FIELDS, "out", "preset", "config"])) if unknown else ""
        )
        raise InputError(f"{message}.{hint or f' See {self.prog} --help.'}")


def _parser() -> _Parser:
    parser = _Parser(
        prog="acktr", description="Reinforcement learning with K-FAC steps in a KL trust region."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="train an agent", usage="acktr train ENV [options]")
    train.set_defaults(command=_train)
    train.add_argument("env", metavar="ENV", nargs="?", help="a Gymnasium id, or module:id")
    train.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)"
    )
    train.add_argument(
        "--config", type=Path, metavar="FILE", dest="config_file", help="settings in TOML; flags win"
    )
    train.add_argument(
        "--preset",
        choices=config.PRESETS,
        default=argparse.SUPPRESS,
        help="default: by the kind of environment",
    )
    group = train.add_argument_group(
        "settings", "In brackets: the default, then the presets that differ from it."
    )
    for name, field in config.FIELDS.items():
        description = f"{field.metadata['help']} [{_defaults(name)}]"
        group.add_argument(_flag(name), default=argparse.SUPPRESS, help=description, **_syntax(field.type))

    evaluate = commands.add_parser("eval", help="score a trained agent on fresh episodes")
    evaluate.set_defaults(command=_evaluate)
    evaluate.add_argument("path", metavar="DIR", type=Path, help="a run folder or a saved agent")
    evaluate.add_argument("--episodes", type=int, default=10, metavar="N", help="default: 10")
    evaluate.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    evaluate.add_argument(
        "--sample", action="store_true", help="sample actions instead of taking the likeliest"
    )
    evaluate.add_argument("--env", help="another environment than the stored one")
    evaluate.add_argument("--backend", default="auto", **_syntax(config.FIELDS["backend"].type))
    evaluate.add_argument(
        "--json", action="store_true", dest="as_json", help="print mean, std, episodes, returns"
    )
    return parser


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _syntax(kind: Any) -> dict[str, Any]:
    if typing.get_origin(kind) is typing.Literal:
        return {"choices": typing.get_args(kind)}
    if typing.get_origin(kind) is tuple:
        return {"type": number, "nargs": "*", "metavar": "N"}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": number, "metavar": "N" if kind is int else "X"}


def number(text: str) -> float:
    """An integer stays exact, and 1e6 is accepted. argparse shows this function's name in its errors."""
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _defaults(name: str) -> str:
    def show(value: Any) -> str:
        return " ".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()

    presets: dict[str, list[str]] = {}
    for preset, values in config.PRESETS.items():
        if name in values:
            presets.setdefault(show(values[name]), []).append(preset)
    others = [f"{', '.join(names)}: {value}" for value, names in presets.items()]
    return "; ".join([show(config.FIELDS[name].default), *others])
