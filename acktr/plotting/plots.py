"""Draws learning curves and the diagnostics sheet."""

import contextlib
import io
import math
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from acktr.errors import InputError, require_range
from acktr.plotting.curves import Curve, Group, read_groups
from acktr.plotting.records import OWN
from acktr.runs.metrics import EVALUATED, SUCCESS_RATE
from acktr.runtime.files import PathLike, replacing, user_path

_DIAGNOSTICS = {
    "kl": "KL per update",
    "entropy": "Policy entropy",
    "explained": "Explained variance",
    "scale": "The step's scale",
}
_AXES = {"steps": "Environment steps", "time": "Training time (s)", "updates": "Logged updates"}
PALETTE = [*colormaps["tab10"](range(10)), *colormaps["tab20b"](range(20))]
_MAX_LINE_POINTS, _MAX_DIAGNOSTIC_POINTS, _MAX_EVALUATIONS = 1000, 200, 25


def plot(
    paths: Sequence[Path], out: Path, x: Literal["steps", "time"] = "steps", window: int = 100
) -> list[Path]:
    """Writes the learning curves to `out` and any diagnostics beside it. Returns the files written."""
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{out} has no known image suffix: end it in .png, .svg or .pdf.")
    out, groups = user_path(out), _groups_in(paths, x, window)
    figures = {out: learning_figure(groups, x, window)}
    if sheet := diagnostics_figure(groups):
        figures[out.with_stem(f"{out.stem}-diagnostics")] = sheet
    try:
        with contextlib.ExitStack() as stack:  # neither image is replaced unless both are drawn
            for path, figure in figures.items():
                figure.savefig(stack.enter_context(replacing(path)), format=out.suffix[1:].lower(), dpi=150)
    except PermissionError as error:
        raise InputError(f"Cannot write {error.filename} ({error.strerror}): choose another place.") from None
    return list(figures)


def plot_runs(
    *paths: PathLike, x: Literal["steps", "time"] = "steps", window: int = 100, diagnostics: bool = False
) -> Figure:
    """The learning curves of run folders or logs, or their diagnostics, as `acktr plot` draws them.

    A notebook shows the figure, and `figure.savefig` writes it.
    """
    groups = _groups_in(paths, x, window)
    figure = diagnostics_figure(groups) if diagnostics else learning_figure(groups, x, window)
    if figure is None:
        raise InputError("These logs hold no diagnostics.")
    return figure


def _groups_in(paths: Sequence[PathLike], x: Literal["steps", "time"], window: int) -> list[Group]:
    if not paths:
        raise InputError("There is nothing to plot: give a run folder.")
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("Give each run as the path of its folder, which learn(out=…) has written.")
    if x not in ("steps", "time"):
        raise InputError(f"x must be steps or time, not {x!r}.")
    require_range("window", window, least=1)
    return read_groups([user_path(path) for path in paths], x, window)


class _Figure(Figure):
    """A notebook would show a plain one only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


class _Quantity(NamedTuple):
    label: str
    trained: str  # the names of its curves
    evaluated: str


_RETURN = _Quantity("Episode return", "return", "eval_return")


def _quantities(groups: Sequence[Group]) -> list[_Quantity]:
    """The return, and whatever else any run has logged of its episodes."""
    names = {name for group in groups for run in group.runs for name in run.curves}
    own = sorted({name.removeprefix(OWN).removeprefix(EVALUATED) for name in names if name.startswith(OWN)})
    success = _Quantity("Success rate", SUCCESS_RATE, EVALUATED + SUCCESS_RATE)
    return [_RETURN, success, *(_Quantity(name, OWN + name, OWN + EVALUATED + name) for name in own)]


def learning_figure(groups: Sequence[Group], x: str, window: int) -> Figure:
    panels = [(*place, kind) for kind in _quantities(groups) for place in _panels(groups, kind[1:])]
    drawn = {env for env, _, kind in panels if kind is _RETURN}
    panels += [(env, x, _RETURN) for env in {group.env for group in groups} - drawn]
    panels.sort(key=lambda panel: (panel[0], _quantities(groups).index(panel[2]), panel[1]))
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    height = 4.1 + 0.2 * max(sum(len(_wrap(g.label)) for g in groups if g.env == env) for env, *_ in panels)
    figure = _Figure((max(7, 5 * columns), height * rows), layout="constrained")
    for index, (env, axis, kind) in enumerate(panels):
        _draw_panel(figure.add_subplot(rows, columns, index + 1), groups, env, axis, kind)
    sources = {run.has_episodes for group in groups for run in group.runs if "return" in run.curves}
    notes = {
        f"Returns are means of the last {window:,} episodes.": True in sources,
        "Runs without a monitor file show the mean that they logged.": False in sources,
        "Circles are evaluations.": bool(_panels(groups, ["eval_return"])),
        "Dotted lines are resumes.": any(len(r.resumes.get(x, ())) for group in groups for r in group.runs),
    }
    for group in groups:
        for frames in sorted({run.frames_per_step for run in group.runs} - {1}):
            notes[f"The episode lengths of {group.label} are taken as frames, {frames} to a step."] = True
    _add_caption(figure, groups, [note for note, applies in notes.items() if applies])
    return figure


def _draw_panel(axes: Axes, groups: Sequence[Group], env: str, axis: str, kind: _Quantity) -> None:
    entries = []
    for group, color in _colored(groups, env):
        seeds = _curves(group, kind.trained, axis)
        _draw_seeds(axes, seeds, color)
        for curve in _curves(group, kind.evaluated, axis):
            shown = _spread(len(curve.x), _MAX_EVALUATIONS)
            axes.plot(curve.x[shown], curve.y[shown], "o", color=color, ms=3, mfc="none", mew=0.7)
        if seeds:
            _mark_resumes(axes, group, axis, color)
        if seeds or (kind is _RETURN and not _panels([group], ["return"])):
            entries.append((group.label, len(seeds), color))
    axes.set_ylabel(kind.label, parse_math=False)
    if kind.trained == SUCCESS_RATE:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _finish(axes, env, axis, "No finished episode yet")
    _add_legend(axes, entries, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.2)


def _mark_resumes(axes: Axes, group: Group, axis: str, color: Any) -> None:
    for run in group.runs:
        for place in run.resumes.get(axis, ()):
            axes.axvline(place, color=color, linestyle=":", linewidth=0.8)


def diagnostics_figure(groups: Sequence[Group]) -> Figure | None:
    """Four panels for each environment, or None if no run logged any of them."""
    panels = sorted(_panels(groups, list(_DIAGNOSTICS)))
    if not panels:
        return None
    shape, size = ((2, 2), (10, 7.0)) if len(panels) == 1 else ((1, 4), (15, 3.8 * len(panels)))
    figure = _Figure(size, layout="constrained")
    sections = figure.subfigures(len(panels), squeeze=False)
    for (env, axis), section in zip(panels, sections.flat, strict=True):
        section.suptitle(env, parse_math=False, fontweight="bold")
        members = _colored(groups, env)
        for (name, title), axes in zip(_DIAGNOSTICS.items(), section.subplots(*shape).flat, strict=True):
            for group, color in members:
                _draw_seeds(axes, [_coarsen(curve) for curve in _curves(group, name, axis)], color)
                if name == "kl" and (bounds := [_coarsen(c) for c in _curves(group, "max_kl", axis)]):
                    _draw_seeds(axes, bounds, color, "--")
                    title = f"{_DIAGNOSTICS[name]} (dashed: its bound)"
            if name == "explained" and axes.dataLim.y0 < -1 < axes.dataLim.y1:
                axes.set_ylim(-1, 1.05)  # early values far below would flatten the rest
            _finish(axes, title, axis, "Not logged")
        counts = [max(len(_curves(group, name, axis)) for name in _DIAGNOSTICS) for group, _ in members]
        entries = [(group.label, n, color) for (group, color), n in zip(members, counts, strict=True) if n]
        _add_legend(section, entries, loc="outside lower center", ncols=shape[1])
    lengths = [len(c.x) for g in groups for run in g.runs for n, c in run.curves.items() if n in _DIAGNOSTICS]
    note = f"Long logs are averaged down to {_MAX_DIAGNOSTIC_POINTS} points."
    _add_caption(figure, groups, [note] if max(lengths) > _MAX_DIAGNOSTIC_POINTS else [])
    return figure


def _draw_seeds(axes: Axes, seeds: Sequence[Curve], color: Any, style: str = "-") -> None:
    """The mean and range where every seed has data, since a mean over fewer would jump. Thin lines beyond."""
    if not seeds:
        return
    start, end = max(seed.x[0] for seed in seeds), min(seed.x[-1] for seed in seeds)
    x = np.unique(np.concatenate([seed.x for seed in seeds]))
    if len(shared := x[(start <= x) & (x <= end)]):
        shared = shared[_spread(len(shared), _MAX_LINE_POINTS)]
        y = np.array([np.interp(shared, seed.x, seed.y) for seed in seeds])
        axes.plot(shared, y.mean(axis=0), style if len(shared) > 1 else ".", color=color, linewidth=1.4)
        if len(seeds) > 1:
            axes.fill_between(shared, y.min(axis=0), y.max(axis=0), color=color, alpha=0.18, linewidth=0)
    for seed in seeds:
        for rest in (seed.x[seed.x < start], seed.x[seed.x > end]):
            if len(rest):
                rest = rest[_spread(len(rest), _MAX_LINE_POINTS)]
                y = np.interp(rest, seed.x, seed.y)
                axes.plot(rest, y, style if len(seed.x) > 1 else ".", color=color, linewidth=0.6)


def _spread(count: int, most: int) -> np.ndarray:
    """Evenly spaced indices, the first and last among them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _coarsen(curve: Curve) -> Curve:
    """Averages neighbours: sampling would keep the noise of single updates."""
    starts = _spread(len(curve.x) + 1, _MAX_DIAGNOSTIC_POINTS + 1)
    x, y = (np.add.reduceat(values, starts[:-1]) / np.diff(starts) for values in (curve.x, curve.y))
    return Curve(x, y, curve.axis)


def _panels(groups: Sequence[Group], names: Sequence[str]) -> set[tuple[str, str]]:
    return {(g.env, run.curves[n].axis) for g in groups for run in g.runs for n in names if n in run.curves}


def _curves(group: Group, name: str, axis: str) -> list[Curve]:
    return [run.curves[name] for run in group.runs if name in run.curves and run.curves[name].axis == axis]


def _colored(groups: Sequence[Group], env: str) -> list[tuple[Group, Any]]:
    """An environment's groups. A label has one colour throughout."""
    labels = sorted({group.label for group in groups})
    return [(g, PALETTE[labels.index(g.label) % len(PALETTE)]) for g in groups if g.env == env]


def _finish(axes: Axes, title: str, axis: str, if_empty: str) -> None:
    axes.set_title(title, parse_math=False, fontsize=11)
    axes.set_xlabel(_AXES[axis])
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
        if axis == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    else:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, if_empty, ha="center", color="0.4", transform=axes.transAxes)


def _wrap(label: str) -> list[str]:
    return textwrap.wrap(label, 42, break_on_hyphens=False)


def _add_legend(owner: Axes | SubFigure, entries: Sequence[tuple[str, int, Any]], **place: Any) -> None:
    handles = [Line2D([], [], color=color) for *_, color in entries]
    legend = owner.legend(handles, ["label"] * len(entries), frameon=False, fontsize=9, **place)
    # Set afterwards, because older versions of matplotlib drop a label that starts with an underscore.
    for text, (label, seeds, _) in zip(legend.get_texts(), entries, strict=True):
        count = {0: "no finished episode", 1: "1 seed"}.get(seeds, f"{seeds} seeds")
        text.set(text="\n".join(_wrap(label)) + f" ({count})", parse_math=False)


def _add_caption(figure: Figure, groups: Sequence[Group], notes: list[str]) -> None:
    if any(len(group.runs) > 1 for group in groups):
        notes = ["Line: mean of seeds. Band: lowest to highest. Thin: where some seeds have no data.", *notes]
    caption = textwrap.fill(" ".join(notes), int(15 * figure.get_figwidth()))
    figure.supxlabel(caption, fontsize=8, color="0.4", parse_math=False)
