"""What `acktr bench` does."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from acktr.bench import plan, report, results
from acktr.bench.board import Board
from acktr.bench.ledger import Ledger
from acktr.bench.local import Processes
from acktr.bench.pool import Host, Pool
from acktr.bench.suites import FIRST_SEED, SEEDS, SUITES
from acktr.cluster import require_ray
from acktr.config.settings import Settings
from acktr.errors import InputError, TrainingError, require_range
from acktr.runtime.files import destination, user_path
from acktr.runtime.output import say


def bench(
    suite: str,
    out: Path | None,
    seeds: int,
    first_seed: int,
    tasks: Sequence[str] | None,
    presets: Sequence[str] | None,
    jobs: int | None,
    ray_address: str | None,
    thresholds: Mapping[str, float],
    report_only: bool,
    values: Mapping[str, Sequence[Any]],
) -> None:
    require_range("seeds", seeds, 1, plan.MAX_RUNS)
    require_range("jobs", jobs, 1)
    if report_only:
        _refuse_flags_of_runs(
            {"seeds": seeds != SEEDS, "first_seed": first_seed != FIRST_SEED}
            | {"tasks": tasks, "preset": presets, "jobs": jobs, "ray_address": ray_address, **values}
        )
    out = user_path(out or Path("runs", f"bench-{suite}"))
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, not a folder.")
    finished = results.read_all(out)
    if report_only and not finished:
        raise InputError(f"{out / 'results'} holds no result.")
    Ledger(out, has_results=bool(finished)).require_room()
    runs = (
        []
        if report_only
        else plan.plan(SUITES[suite], tasks, presets, range(first_seed, first_seed + seeds), values)
    )
    known = {run.task for run in runs} | {result.run.task for result in finished.values()}
    for task in set(thresholds) - known:
        raise InputError(
            f"--threshold names {task}, which is not among the tasks: {', '.join(sorted(known))}."
        )
    resolved = plan.settings_by_run(runs)
    for name, settings in resolved.items():
        if name in finished:
            plan.require_same_settings(
                results.result_path(finished[name].run, out), finished[name].settings, settings
            )

    pending, pool = [run for run in runs if run.name not in finished], Pool()
    for run in pending:
        _require_room(run, out)
    host = _host(out, jobs, pending, resolved, ray_address) if pending else None
    if runs:
        say(f"{len(runs)} runs in {out}, of which {len(runs) - len(pending)} are finished.")
    try:
        if host:
            with Board(pending) as board:
                pool.run(pending, host, board)
    except (KeyboardInterrupt, SystemExit):
        say("Stopped. The same command continues from here.")
        raise
    finally:
        say(f"Wrote {report.write_report(out, results.read_all(out).values(), thresholds, pool.failures)}.")
    if pool.failures:
        raise TrainingError(
            f"{len(pool.failures)} of {len(runs)} runs failed. The same command tries them again."
        )


def _refuse_flags_of_runs(given: Mapping[str, Any]) -> None:
    if flags := [f"--{name.replace('_', '-')}" for name, value in given.items() if value]:
        raise InputError(
            f"--report-only runs nothing, and covers every result in --out. Leave out {', '.join(flags)}."
        )


def _require_room(run: plan.Run, out: Path) -> None:
    """For the files of a run that has no result yet."""
    destination(run.log_in(out))
    if destination(result := results.result_path(run, out)).exists():
        raise InputError(f"{result} is not the result of the run of that name. Move it away.")


def _host(
    out: Path,
    jobs: int | None,
    runs: Sequence[plan.Run],
    settings: Mapping[str, Settings],
    address: str | None,
) -> Host:
    if not address:
        return Processes(out, jobs, len(runs))
    require_ray()
    from acktr.bench.remote import Cluster

    return Cluster(out, jobs, runs, settings, address)
