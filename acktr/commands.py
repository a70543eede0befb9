"""What each command does. Each returns its exit status, and imports only what it needs."""

from __future__ import annotations

import contextlib
import json
import shlex
import signal
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acktr import config
from acktr.errors import InputError, require_range

if TYPE_CHECKING:
    from acktr.agent import ACKTR

__all__: list[str] = []


def train(
    env: str | None,
    other_env: str | None,
    out: Path | None,
    resume: Path | bool,
    config_file: Path | None,
    init_from: Path | None,
    max_hours: float | None,
    **flags: Any,
) -> int:
    require_range("max_hours", max_hours, above=0)
    deadline = None if max_hours is None else time.monotonic() + 3600 * max_hours
    given = (config.read_config(config_file) if config_file else {}) | flags
    named = given.pop("env", None)
    env = env or named
    if isinstance(resume, Path) and out and out.resolve() != resume.resolve():
        raise InputError(f"--resume {resume} and --out {out} differ. A run continues in its own folder.")
    out = resume if isinstance(resume, Path) else out
    if resume and not out:
        raise InputError("--resume needs the run's folder.")

    from acktr.agent import ACKTR
    from acktr.runs.folder import RunFolder, fresh_path

    if out and resume and RunFolder(out).checkpoints():
        agent = _resumed(out, env, other_env, given)
    elif env := other_env or env:
        if out:
            RunFolder(out).require_unused()
        agent = ACKTR(env, init_from=init_from, **given)
    elif resume:
        raise InputError(
            f"{out} holds no checkpoint. To start a run there if there is none, name its environment."
        )
    else:
        raise InputError("Name an environment, as in: acktr train HalfCheetah-v5")

    with contextlib.closing(agent), _noting_signals() as signals:
        out = out or fresh_path(str(env))
        agent.learn(
            max(agent.settings.steps - agent.steps, 0),
            out=out,
            verbose=True,
            should_stop=lambda: bool(signals),
            callback=lambda _: deadline is None or time.monotonic() < deadline,
        )
    if agent.steps < agent.settings.steps:
        print(f"Stopped at step {agent.steps:,}. To continue: acktr train --resume {shlex.quote(str(out))}")
    else:
        print(f"Done at step {agent.steps:,}. To score it: acktr eval {shlex.quote(str(out))}")
    return 128 + signals[0] if signals else 0


def train_as_baselines(arguments: Sequence[str]) -> int:
    from acktr.compat import run

    with _noting_signals() as signals:
        run.run(arguments, lambda: bool(signals))
    return 128 + signals[0] if signals else 0


def evaluate(as_json: bool, sample: bool, source: Mapping[str, Any], **options: Any) -> int:
    from acktr.evaluation import confidence_interval

    require_range("episodes", options["episodes"], 1)
    returns = _load(source).evaluate(deterministic=not sample, **options)
    mean, std, interval = statistics.fmean(returns), statistics.pstdev(returns), confidence_interval(returns)
    if as_json:
        print(
            json.dumps(
                {"mean": mean, "std": std, "episodes": len(returns), "returns": returns, "ci95": interval}
            )
        )
    elif interval:
        low, high = map(_score, interval)
        print(
            f"Mean return {_score(mean)} over {len(returns)} episodes "
            f"(95% interval {low} to {high}, std {_score(std)})."
        )
    else:
        print(f"Return {_score(mean)} in one episode.")
    return 0


def play(sample: bool, source: Mapping[str, Any], **options: Any) -> int:
    from acktr.play import prepare

    prepare(options["video"])
    returns = _load(source).play(deterministic=not sample, **options)
    print(
        f"Returns: {'; '.join(map(_score, returns))}."
        + (f" Wrote {options['video']}." if options["video"] else "")
    )
    return 0


def plot(paths: Sequence[Path], **options: Any) -> int:
    from acktr.runs import plots

    print(f"Wrote {' and '.join(map(str, plots.plot(paths, **options)))}.")
    return 0


def export(out: Path | None, kind: str | None, source: Mapping[str, Any]) -> int:
    path = source["path"]
    stem = path / "policy" if path.is_dir() else path.with_name(f"{path.stem}-policy")
    out = out or (stem if kind == "savedmodel" else stem.with_name(f"{stem.name}.onnx"))
    if kind and (kind == "onnx") != (out.suffix.lower() == ".onnx"):
        raise InputError(f"--format {kind} does not go with {out}: only an ONNX file's name ends in .onnx.")
    _load(source).export(out)
    print(f"Wrote {out}.")
    return 0


def _load(source: Mapping[str, Any]) -> ACKTR:
    from acktr.agent import ACKTR

    return ACKTR.load(**source)


def _score(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"


def _resumed(out: Path, env: str | None, other_env: str | None, flags: dict[str, Any]) -> ACKTR:
    """The run in `out`. Its first command line may be repeated, but may change only what is adjustable."""
    from acktr.agent import ACKTR
    from acktr.runs.folder import CONFIG, RunFolder

    RunFolder(out).require_idle()
    written = config.read_config(out / CONFIG) if (out / CONFIG).exists() else {}
    stored_env, preset, network = written.pop("env", None), flags.pop("preset", None), flags.get("network")
    if env and stored_env and env != stored_env:
        raise InputError(
            f"{out} holds a run on {stored_env}, not {env}. To go on with another environment, use --env."
        )
    written.pop("preset", None)
    implied = {k: v for k, v in config.PRESETS.get(preset, {}).items() if k not in config.ADJUSTABLE}
    asked = config.checked(written | implied | flags)
    adjusted = {name: value for name, value in asked.items() if name in config.ADJUSTABLE}
    agent = ACKTR.load(out, other_env or (None if stored_env else env), network, **adjusted)
    for name, value in asked.items():
        if (
            name not in config.ADJUSTABLE
            and name != "network"
            and value != (kept := getattr(agent.settings, name))
        ):
            raise InputError(
                f"The run in {out} has {name} {kept}, not {value}. "
                "To change that, start a new run with --init-from."
            )
    return agent


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Lets the update in progress finish and be saved. A second signal interrupts even a hung environment."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1 and time.monotonic() - first[0] > 1:  # one signal often comes by two routes
            raise SystemExit(128 + number)
        first[:] = first or [time.monotonic()]

    first: list[float] = []
    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
