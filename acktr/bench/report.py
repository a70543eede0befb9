"""Writes a suite's report: report.md, three CSV files and two plots."""

import csv
import io
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from acktr.bench import figures
from acktr.bench.ledger import Ledger
from acktr.bench.plan import readable
from acktr.bench.published import Published
from acktr.bench.results import Result, curve_steps
from acktr.bench.summary import Estimate, TaskSummary, mean_of, overall, summarise

_SCORES = """\
Training is the mean of a run's last 100 episodes. Evaluation is the final policy's mean over fresh episodes,
with the likeliest actions, or on Atari sampled ones. Both are means over seeds, with 95% bootstrap intervals
in brackets; with few seeds those are too narrow. Unless one was given, the threshold is 75% of the paper's
score (for a negative one, 4/3), or else the environment's own. Its steps are the median over seeds, to a
hundredth of the budget, with the number of seeds that got there."""
_OVERALL = """\
The mean of the middle half of all runs' training scores, where 0 is a random policy and 1 is the paper's
ACKTR at its own budget, or without one the best mean here. Seeds are resampled within each task.
Tasks: {}."""
_PUBLISHED = """\
These are for the same number of steps. Compare each with the column of ours that it names. Some are of a
statistic that we do not have, such as the best evaluation over a whole run, which is higher than a final
score. Where the environment's version is not ours, the simulator differs too, so even like statistics compare
only roughly. `published.csv` has the links."""
_LIKE = {"training": "Training", "evaluation": "Evaluation", "none": "not comparable"}


def write_report(
    out: Path, results: Iterable[Result], thresholds: Mapping[str, float], failures: Mapping[str, str]
) -> Path:
    tasks = summarise(results, thresholds)
    sections = ["# Benchmark report"]
    files: dict[str, bytes] = {}
    if failures:
        sections += ["## Failed runs", _table(("Run", "Cause"), sorted(failures.items()))]
    if tasks:
        sections += _sections(tasks)
        files |= _csv_files(tasks)
        for name, draw in {"curves.png": figures.curves, "scores.png": figures.score_figure}.items():
            draw(tasks).savefig(image := io.BytesIO(), format="png", dpi=110)
            files[name] = image.getvalue()
    files["report.md"] = readable("\n\n".join(sections) + "\n").encode()
    Ledger(out, has_results=bool(tasks)).write(files)
    return out / "report.md"


def _sections(tasks: Sequence[TaskSummary]) -> Iterator[str]:
    header = (
        "Task",
        "Recipe",
        "Steps",
        "Seeds",
        "Training",
        "Evaluation",
        "Paper",
        "Threshold",
        "Steps to it",
        "Minutes",
    )
    rows = (_score_row(task, recipe) for task in tasks for recipe in task.recipes)
    yield from ("![Learning curves](curves.png)", "## Scores", _table(header, rows), _SCORES)

    shared, means = overall(tasks)
    yield from ("## Interquartile mean", "![Normalised scores](scores.png)")
    if shared:
        yield _table(
            ("Recipe", "Interquartile mean"),
            ((r, _estimate(mean, "{:.2f}".format)) for r, mean in means.items()),
        )
        yield _OVERALL.format(", ".join(map(_text, shared)))
    else:
        yield "There is no task on which every recipe has a score and one beats a random policy."

    yield "## Published scores"
    if known := _same_budget(tasks):
        columns = (
            "Task",
            "Algorithm",
            "Score",
            "Compare with",
            "Source",
            "Version",
            "Seeds",
            "Statistic",
            "Read",
        )
        cells = (
            (
                p.env,
                p.algorithm,
                _number(p.score),
                _LIKE[p.like],
                p.source,
                p.env_version,
                p.seeds,
                p.statistic,
                p.how_read,
            )
            for p in known
        )
        yield from (_PUBLISHED, _table(columns, cells))
    else:
        yield "None is known for these tasks at this number of steps."

    versions = sorted({pair for task in tasks for result in task.results for pair in result.versions.items()})
    yield from ("## Packages", _text(", ".join(f"{name} {version}" for name, version in versions)) + ".")


def _score_row(task: TaskSummary, recipe: str) -> Sequence[Any]:
    seeds, reached = task.recipes[recipe], "-"
    if task.threshold is not None:
        steps = [result.steps_to(task.threshold) for result in seeds]
        median, arrivals = statistics.median(steps), sum(map(math.isfinite, steps))
        reached = f"{'never' if math.isinf(median) else _number(median)} ({arrivals} of {len(steps)})"
    budget = seeds[0].run.steps
    return (
        task.name,
        recipe,
        f"{budget:,}",
        len(seeds),
        _estimate(mean_of([result.training_score for result in seeds])),
        _estimate(mean_of([result.evaluation_score for result in seeds])),
        _number(task.paper.score) if task.paper and task.paper.timesteps == budget else "-",
        "-" if task.threshold is None else _number(task.threshold),
        reached,
        f"{statistics.fmean(result.seconds for result in seeds) / 60:.1f}",
    )


def _same_budget(tasks: Sequence[TaskSummary]) -> list[Published]:
    return [
        p for task in tasks for p in task.published if any(r.run.steps == p.timesteps for r in task.results)
    ]


def _csv_files(tasks: Sequence[TaskSummary]) -> dict[str, bytes]:
    scores: list[Sequence[Any]] = [
        (
            "task",
            "recipe",
            "steps",
            "seed",
            "training",
            "evaluation",
            "threshold",
            "steps_to_threshold",
            "seconds",
            "cores",
        )
    ]
    curves: list[Sequence[Any]] = [("task", "recipe", "steps", "mean", "low", "high")]
    for task in tasks:
        for recipe, seeds in task.recipes.items():
            for r in seeds:
                reached = None if task.threshold is None else r.steps_to(task.threshold)
                figures = (r.training_score, r.evaluation_score, task.threshold, reached, r.seconds, r.cores)
                scores.append((task.name, recipe, r.run.steps, r.run.seed, *figures))
            points = zip(curve_steps(seeds[0].run.steps), *mean_of([r.curve for r in seeds]), strict=True)
            curves += [(task.name, recipe, *point) for point in points]
    known: list[Sequence[Any]] = [Published._fields, *_same_budget(tasks)]
    return {"scores.csv": _csv(scores), "curves.csv": _csv(curves), "published.csv": _csv(known)}


def _csv(rows: Iterable[Sequence[Any]]) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.8g}" if math.isfinite(value) else ""
    # A spreadsheet would take these for the start of a formula.
    return (
        f"'{value}"
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        else value
    )


def _number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _estimate(estimate: Estimate, show: Any = _number) -> str:
    return show(estimate.value) + (
        "" if math.isnan(estimate.low) else f" ({show(estimate.low)} to {show(estimate.high)})"
    )


def _text(value: Any) -> str:
    """As Markdown that shows it unchanged. An underscore inside a word needs no escape."""
    return re.sub(r"([\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(str(value).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(_text, line))} |" for line in lines)
