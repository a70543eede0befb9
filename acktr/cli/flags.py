"""The `acktr` command's arguments. The rest is imported when a command runs, so `--help` is quick."""

import argparse
import math
import signal
import sys
import typing
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from acktr.bench.suites import DEFAULT, SUITES
from acktr.cli.bench import run_bench
from acktr.cli.evaluate import run_eval
from acktr.cli.export import run_export
from acktr.cli.play import run_play
from acktr.cli.plot import run_plot
from acktr.cli.train import run_train, train_as_baselines
from acktr.config.presets import PRESETS, resolve_preset
from acktr.config.settings import FIELDS
from acktr.config.values import parse_value
from acktr.errors import EXPECTED, CurvatureWarning, InputError, RunWarning, suggestion
from acktr.runtime.files import user_path
from acktr.runtime.output import say

_SOURCE = ("path", "env", "network", "env_kwargs")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 failed, 2 wrong input, 130 after SIGINT. SIGTERM exits with 143."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _one_line(warnings.showwarning)
            if arguments[:1] == ["train"] and any(word.partition("=")[0] == "--alg" for word in arguments):
                train_as_baselines(arguments[1:])
            else:
                _run(vars(_parser().parse_args(arguments)))
    except EXPECTED as error:
        say(f"acktr: {error}", sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except MemoryError:
        say("acktr: Out of memory. Lower num_envs, rollout_steps or the network's size.", sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _run(parsed: dict[str, Any]) -> None:
    if "env_kwargs" in parsed:
        if "suite" in parsed and len(dict(parsed["env_kwargs"])) < len(parsed["env_kwargs"]):
            raise InputError("--env-kwargs takes one value for each key. Repeat the command for each value.")
        parsed["env_kwargs"] = dict(parsed["env_kwargs"])
    if "path" in parsed:
        parsed["source"] = {name: parsed.pop(name) for name in _SOURCE if name in parsed}
    parsed.pop("command")(**parsed)


def _one_line(usual: Callable[..., None]) -> Callable[..., None]:
    def show(message: Any, category: type[Warning], *place: Any) -> None:
        if issubclass(category, RunWarning | CurvatureWarning):
            say(f"acktr: {message}", sys.stderr)
        else:
            usual(message, category, *place)

    return show


class _Parser(argparse.ArgumentParser):
    flags: typing.ClassVar[set[str]] = set()

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a new flag must not break a shortened one

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self.flags.update(name for name in names if name.startswith("--"))
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].replace("=", " ").split()
        known = self.flags | set(map(_flag, FIELDS))
        hint = suggestion(unknown[0], known) if unknown and unknown[0] not in known else ""
        raise InputError(f"{message}.{hint or f' See {self.prog} --help.'}")


def _parser() -> _Parser:
    parser = _Parser(
        prog="acktr", description="Reinforcement learning with K-FAC steps in a KL trust region."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: Callable[..., None], summary: str, **options: Any) -> Any:
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary.capitalize()}.", **options
        )
        subparser.set_defaults(command=function)
        return subparser

    _add_training(command("train", run_train, "train an agent", usage="acktr train ENV [options]"))

    evaluate = command("eval", run_eval, "score a trained agent on fresh episodes")
    _add_episodes(evaluate, 10, "the environment's time limit, or else 30,000")
    evaluate.add_argument(
        "--backend",
        default="auto",
        help="what steps the environments",
        **_syntax(FIELDS["backend"].type),
    )
    evaluate.add_argument(
        "--json", action="store_true", dest="as_json", help="print mean, std, episodes, returns, ci95"
    )

    play = command("play", run_play, "watch a trained agent, or record it")
    _add_episodes(play, 1, "3,000 in a video")
    play.add_argument("--video", type=user_path, metavar="FILE", help="an .mp4 or a .gif; needs no display")

    plot = command("plot", run_plot, "draw learning curves and diagnostics")
    plot.add_argument(
        "paths", metavar="DIR", type=user_path, nargs="+", help="run folders, their parents, or CSV logs"
    )
    plot.add_argument(
        "--out", type=user_path, default=Path("curves.png"), metavar="FILE", help="default: curves.png"
    )
    plot.add_argument("--x", choices=("steps", "time"), default="steps", help="default: steps")
    plot.add_argument(
        "--window", type=count, default=100, metavar="N", help="episodes averaged (default: 100)"
    )

    export = command("export", run_export, "write a policy that runs without acktr")
    _add_source(export)
    export.add_argument(
        "--out", type=user_path, metavar="PATH", help="FILE.onnx, or a folder (default: DIR/policy.onnx)"
    )
    export.add_argument("--format", choices=("onnx", "savedmodel"), dest="kind", help="default: by --out")

    _add_bench(
        command(
            "bench",
            run_bench,
            "run a suite of tasks, and report it beside the published scores",
            usage="acktr bench SUITE [options]",
        )
    )
    return parser


def _add_training(train: _Parser) -> None:
    train.add_argument("env", metavar="ENV", nargs="?", help="an id, module:id or module:factory")
    train.add_argument(
        "--out", type=user_path, metavar="DIR", help="the run folder (default: a new one under runs/)"
    )
    train.add_argument(
        "--resume",
        type=user_path,
        nargs="?",
        const=True,
        default=False,
        metavar="DIR",
        help="continue the run in DIR or --out; with ENV, start it if there is none",
    )
    train.add_argument(
        "--env", dest="other_env", metavar="ENV", help="on resuming, replaces the stored environment"
    )
    train.add_argument(
        "--init-from", type=user_path, metavar="PATH", help="start a new run with this agent's weights"
    )
    train.add_argument("--max-hours", type=number, metavar="X", help="save and stop after this long")
    train.add_argument("--ray-address", metavar="HOST:PORT", help="the Ray cluster that the workers run on")
    train.add_argument("--profile", action="store_true", help="at the end, show where the time went")
    train.add_argument(
        "--config", type=user_path, metavar="FILE", dest="config_file", help="settings in TOML; flags win"
    )
    train.add_argument(
        "--preset",
        choices=PRESETS,
        default=argparse.SUPPRESS,
        help="default: by the kind of environment",
    )
    group = train.add_argument_group(
        "settings", "In brackets: the default for continuous actions, then for other kinds of environment."
    )
    for name, field in FIELDS.items():
        description = f"{field.metadata['about'].sentence} {_defaults(name)}"
        group.add_argument(_flag(name), default=argparse.SUPPRESS, help=description, **_syntax(field.type))


def _add_bench(bench: _Parser) -> None:
    bench.add_argument("suite", metavar="SUITE", choices=SUITES, help=", ".join(SUITES))
    bench.add_argument("--out", type=user_path, metavar="DIR", help="default: runs/bench-SUITE")
    bench.add_argument("--seeds", type=count, default=3, metavar="N", help="how many (default: 3)")
    bench.add_argument("--first-seed", type=count, default=1, metavar="S", help="default: 1")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    bench.add_argument("--tasks", metavar="ENV", help="in place of the suite's", **several)
    bench.add_argument(
        "--preset",
        "--presets",
        dest="presets",
        choices=(DEFAULT, *PRESETS),
        metavar="NAME",
        help=f"{DEFAULT} (by the kind of task), {', '.join(PRESETS)}",
        **several,
    )
    bench.add_argument("--jobs", type=count, metavar="N", help="runs at a time (default: one for each core)")
    bench.add_argument("--ray-address", metavar="HOST:PORT", help="spread the runs over this Ray cluster")
    bench.add_argument(
        "--threshold",
        dest="thresholds",
        type=threshold,
        default=[],
        metavar="ENV=SCORE",
        help="for the steps to a score",
        **several,
    )
    bench.add_argument("--report-only", action="store_true", help="rebuild the report from DIR/results")
    group = bench.add_argument_group(
        "settings",
        "Those of acktr train. Several values make an ablation: --gamma 0.99 0.995. "
        "For layer sizes or a switch, repeat the flag: --measure-kl --no-measure-kl.",
    )
    for name, field in FIELDS.items():
        if name != "seed":
            syntax, flags = _syntax(field.type), [_flag(name)]
            if field.type is bool:
                syntax, flags = {"action": _Switches, "nargs": 0}, [*flags, _flag(f"no_{name}")]
            elif "nargs" not in syntax:
                syntax |= several
            syntax.setdefault("action", "append")
            group.add_argument(
                *flags, default=argparse.SUPPRESS, help=field.metadata["about"].sentence, **syntax
            )


class _Switches(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, []), option_string == _flag(self.dest)])


def _add_source(parser: _Parser) -> None:
    parser.add_argument("path", metavar="DIR", type=user_path, help="a run folder or a saved agent")
    parser.add_argument("--env", help="replaces the stored environment")
    parser.add_argument("--network", metavar="MODULE:FUNCTION", help="replaces the stored network function")


def _add_episodes(parser: _Parser, episodes: int, limit: str) -> None:
    _add_source(parser)
    syntax = _syntax(FIELDS["env_kwargs"].type)
    parser.add_argument("--env-kwargs", default=argparse.SUPPRESS, help="override the stored ones", **syntax)
    parser.add_argument("--episodes", type=count, default=episodes, metavar="N", help=f"default: {episodes}")
    parser.add_argument("--seed", type=count, default=0, metavar="S", help="default: 0")
    parser.add_argument("--max-steps", type=count, metavar="N", help=f"per episode (default: {limit})")
    parser.add_argument(
        "--sample", action="store_true", help="sample actions instead of taking the likeliest"
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _syntax(kind: Any) -> dict[str, Any]:
    if typing.get_origin(kind) is typing.Literal:
        return {"choices": typing.get_args(kind)}
    if typing.get_origin(kind) is dict:
        return {"type": assignment, "nargs": "*", "action": "extend", "metavar": "KEY=VALUE"}
    if kind == tuple[str, ...]:
        return {"nargs": "*", "action": "extend", "metavar": "NAME"}
    if typing.get_origin(kind) is tuple:
        return {"type": number, "nargs": "*", "metavar": "N"}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"metavar": "NAME"} if kind is str else {"type": number, "metavar": "N" if kind is int else "X"}


# argparse shows the names of these functions in its errors.
def number(text: str) -> float:
    """An integer stays exact, and 1e6 is accepted."""
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def count(text: str) -> int:
    if (value := number(text)) % 1:
        raise ValueError
    return int(value)


def assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip().isidentifier()):
        raise argparse.ArgumentTypeError(f"write KEY=VALUE, not {text}")
    return key.strip(), parse_value(value)


def threshold(text: str) -> tuple[str, float]:
    task, _, score = text.rpartition("=")
    if not (task and math.isfinite(float(score))):
        raise ValueError
    return task, float(score)


def _defaults(name: str) -> str:
    def show(value: Any) -> str:
        return " ".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()

    default = getattr(resolve_preset("continuous", {}), name)
    presets: dict[str, list[str]] = {}
    for preset in ("discrete", "images", "atari"):
        if (value := getattr(resolve_preset(preset, {}), name)) != default:
            presets.setdefault(show(value), []).append(preset)
    others = [f"{', '.join(names)}: {value}" for value, names in presets.items()]
    return "" if default in ((), {}) else f"[{'; '.join([show(default), *others])}]"
