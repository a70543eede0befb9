"""Logs become the right curves, and curves the right figures."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from spreadsheet import resaved

from acktr.common.episodes import Episode
from acktr.config.files import upgraded
from acktr.errors import InputError
from acktr.plotting.curves import MAX_FILE_MIB, read_groups
from acktr.plotting.plots import diagnostics_figure, learning_figure, plot
from acktr.runs.logs import Logs
from acktr.runs.metrics import Metrics, Progress

PROGRESS = """eprewmean,total_timesteps,kl,max_kl,policy_entropy,explained_variance,time,scale,eval_return
nan,100,0.02,0.03,1.5,-9,10,0.5,nan
2,200,0.01,0.02,1.0,0.5,11,0.25,nan
4,400,0.005,0.01,0.5,0.75,13,0.125,9
"""


def monitor(*episodes, env="Hopper-v5", t_start=1000):
    rows = "".join(",".join(map(str, episode)) + "\n" for episode in episodes)
    return f"#{json.dumps({'t_start': t_start, 'env_id': env})}\nr,l,t\n{rows}"


MONITOR = monitor((1, 7, 11), (3, 7, 11), (5, 7, 12), (7, 7, 13))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def our_run(folder, progress=PROGRESS, episodes=MONITOR, **settings):
    config = {"env": "Hopper-v5", "seed": 1, "max_kl": 0.03} | settings
    write(folder / "config.toml", "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items()))
    write(folder / "progress.csv", progress)
    write(folder / "monitor.csv", episodes)
    return folder


def points(path, x="steps", window=2):
    ((_, _, (run,)),) = read_groups([path], x, window)
    return {name: list(zip(curve.x, curve.y, strict=True)) for name, curve in run.curves.items()}


def labels(*paths):
    return [(group.label, len(group.runs)) for group in read_groups(paths, "steps", 1)]


def texts(owner):
    return [text.get_text() for text in owner.texts]


def test_our_episodes_sit_at_the_true_steps_even_between_rows(tmp_path):
    curves = points(our_run(tmp_path))
    assert curves["return"] == [(200, 2), (300, 4), (400, 6)]
    assert curves["eval_return"] == [(400, 9)]
    assert points(tmp_path / "monitor.csv") == curves
    assert points(tmp_path, "time", window=100)["return"] == [(11, 2), (12, 3), (13, 4)]


def test_a_real_run_folder():
    curves = points(Path(__file__).parent / "data/formats/1/run", window=100)
    assert curves["return"] == [(1024, pytest.approx(-1187.22))]  # the eprewmean that it logged
    assert curves["scale"] == [(512, 0.6244385), (1024, 0.07264513)]


def test_monitors_merge_on_their_start_times(tmp_path):
    write(tmp_path / "0.0.monitor.csv", monitor((1, 10, 1), (5, 30, 6)))
    write(tmp_path / "0.1.monitor.csv", monitor((3, 20, 0.5), t_start=1002))
    write(tmp_path / "0.2.monitor.csv", "")
    assert points(tmp_path) == {"return": [(10, 1), (30, 2), (60, 4)]}
    assert points(tmp_path, "time") == {"return": [(1, 1), (2.5, 2), (6, 4)]}


@pytest.mark.parametrize(
    ("text", "x", "expected"),
    [
        ("eprewmean,fps,total_timesteps\nnan,50,100\n3,80,200\n", "time", {"return": [(2.5, 3)]}),
        ("ep_reward_mean,total_timesteps\n,100\n3,200\n", "steps", {"return": [(200, 3)]}),
        (
            "time/time_elapsed,rollout/ep_rew_mean,time/total_timesteps,train/approx_kl,train/entropy_loss,"
            "train/explained_variance\n1,5,64,,,\n1,6,128,0.01,-0.7,0.2\n",
            "time",
            {"return": [(1, 6)], "kl": [(1, 0.01)], "entropy": [(1, 0.7)], "explained": [(1, 0.2)]},
        ),
        ("EpRewMean,TimestepsSoFar,TimeElapsed\n3,1024,2.5\n", "steps", {"return": [(1024, 3)]}),
        ("EpRewMean,TimestepsSoFar,TimeElapsed\n3,1024,2.5\n", "time", {"return": [(2.5, 3)]}),
    ],
    ids=["baselines", "SB2", "SB3", "TRPO", "TRPO's time"],
)
def test_other_trainers_columns(tmp_path, text, x, expected):
    assert points(write(tmp_path / "log.csv", text), x) == expected


def test_an_appended_monitor_goes_on_where_it_left_off(tmp_path):
    first, second = monitor((1, 10, 1), (2, 10, 3)), monitor((3, 10, 0.5), (4, 10, 2), t_start=9000)
    rows = second.partition("r,l,t\n")[2]
    folders = {
        "appended": {"monitor.csv": first + rows},
        "joined": {"monitor.csv": first + second},
        "headless": {"monitor.csv": first.partition("r,l,t\n")[2] + rows},
        "two jobs": {"a.monitor.csv": first, "b.monitor.csv": second},
    }
    for folder, files in folders.items():
        for name, text in files.items():
            write(tmp_path / folder / name, text)
        assert points(tmp_path / folder, window=1)["return"] == [(10, 1), (20, 2), (30, 3), (40, 4)]
        assert points(tmp_path / folder, "time", 1)["return"] == [(1, 1), (3, 2), (3.5, 3), (5, 4)]


def test_a_monitor_in_another_order_is_not_taken_for_many_restarts(tmp_path):
    write(tmp_path / "monitor.csv", monitor(*[(0, 10, t) for t in (8, 4, 2, 1)]))
    with pytest.raises(InputError, match="sort its rows by t"):
        points(tmp_path)


PONG = "PongNoFrameskip-v4"
FRAMES, STEPS = [(-21, 4000, 10), (-20, 4400, 21)], [(-21, 1000, 10), (-20, 1100, 21)]
SB3_PROGRESS = "time/total_timesteps,time/time_elapsed\n2200,22\n"


@pytest.mark.parametrize(
    "files",
    [
        {"0.monitor.csv": monitor(*FRAMES, env=PONG)},
        {"0.monitor.csv": monitor(*FRAMES, env=PONG), "progress.csv": SB3_PROGRESS},
        {"0.monitor.csv": monitor(*FRAMES, env="ALE/Pong-v5"), "progress.csv": SB3_PROGRESS},
        {"0.monitor.csv": monitor(*STEPS, env=PONG), "progress.csv": SB3_PROGRESS},
        {"0.monitor.csv": monitor(*STEPS, env=PONG), "progress.csv": "total_timesteps,fps\n9000,400\n"},
        {"0.0.monitor.csv": monitor(*STEPS, env=PONG)},
        {"monitor.csv": monitor(*STEPS, env=PONG), "config.toml": "max_kl = 0.001"},
        {"0.monitor.csv": monitor(*STEPS), "progress.csv": "total_timesteps,fps\n100,100\n"},
    ],
    ids=["SB3", "SB3 with log", "v5", "outside the skip", "SB2", "baselines", "ours", "a log that lags"],
)
def test_frames_become_steps_and_steps_stay(tmp_path, files):
    for name, text in files.items():
        write(tmp_path / name, text)
    assert points(tmp_path, window=1)["return"] == [(1000, -21), (2100, -20)]


def test_our_atari_monitor_counts_steps_even_on_its_own(tmp_path):
    with Logs(tmp_path, PONG, Progress(), 1) as logs:
        logs.report(Metrics(*[1] * len(Metrics._fields)), [Episode(-21, 1000, 0)])
    (tmp_path / "progress.csv").unlink()
    assert points(tmp_path)["return"] == [(1000, -21)]


def test_sb3s_repeated_calls_of_learn_and_its_evaluations_have_their_places(tmp_path):
    headings = "time/total_timesteps,time/time_elapsed,rollout/ep_rew_mean,eval/mean_reward\n"
    for name, steps in {"continued": (300, 400), "reset": (100, 200)}.items():
        rows = f"100,2,1,\n150,,,9\n200,6,2,\n{steps[0]},1,3,\n{steps[1]},4,4,\n"
        log = write(tmp_path / f"{name}.csv", headings + rows)
        assert points(log) == {"return": [(100, 1), (200, 2), (300, 3), (400, 4)], "eval_return": [(150, 9)]}
        assert points(log, "time") == {"return": [(2, 1), (6, 2), (7, 3), (10, 4)], "eval_return": [(4, 9)]}


def test_an_evaluations_monitor_gives_circles_and_adds_no_steps(tmp_path):
    write(tmp_path / "0.monitor.csv", monitor((1, 10, 1), (3, 10, 5)))
    write(tmp_path / "eval.monitor.csv", monitor((50, 500, 2), (70, 500, 3)))
    assert points(tmp_path) == {"return": [(10, 1), (20, 2)], "eval_return": [(10, 60)]}


def test_a_log_without_steps_gets_its_own_axis(tmp_path):
    write(tmp_path / "progress.csv", "EVAfter,EVBefore,EpRewMean,KL\n0.9,0.1,5,0.002\n0.9,0.2,6,0.001\n")
    assert points(tmp_path)["explained"] == [(1, 0.1), (2, 0.2)]
    (axes,) = learning_figure(read_groups([tmp_path], "steps", 1), "steps", 1).axes
    assert axes.get_xlabel() == "Logged updates"
    assert axes.lines[0].get_xydata().tolist() == [[1, 5], [2, 6]]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n,,\n"),
        lambda text: text.replace(",", " , "),
        lambda text: text.rstrip(),
        lambda text: text + "9,7",
        lambda text: text + "9,7,1",  # a monitor row whose time was cut short
        lambda text: text.replace("\n", "\r"),
        lambda text: text + "\0" * 99,
        lambda text: f"My run\n\n{text}# restarted here\nTotal,1,2\n",
        lambda text: resaved(text, ";", ","),
        lambda text: resaved(text, "\t", "."),
        lambda text: resaved(text, ",", ","),
    ],
)
def test_resaved_and_half_written_files_read_the_same(tmp_path, resave):
    run = our_run(tmp_path / "resaved", resave(PROGRESS), resave(MONITOR))
    assert points(run) == points(our_run(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("monitor.csv", "r;l;t\n1,250;7;11\n", "1,250 on line 2, which could be decimals or thousands"),
        ("monitor.csv", MONITOR.replace("3,7", '"3,7'), "line 4 .a quotation mark is never closed"),
        ("progress.csv", PROGRESS.replace("0.5,11", "0,5,11"), "bad line 3"),
        ("progress.csv", PROGRESS.replace("0.25", '"0,25"'), "bad line 3"),
        ("progress.csv", PROGRESS.replace(",400,", ",150,"), "back in steps on line 4"),
        ("progress.csv", PROGRESS.encode("utf-16"), "not UTF-8"),
        ("monitor.csv", MONITOR.replace("}", ""), "damaged # line"),
        ("monitor.csv", MONITOR.replace("5,7", "#N/A,7"), "bad line 5"),
        ("config.toml", "max_kl =", "not valid TOML"),
    ],
    ids=[
        "ambiguous",
        "open quote",
        "decimal comma",
        "quoted comma",
        "backwards",
        "UTF-16",
        "header",
        "#N/A",
        "config",
    ],
)
def test_bad_files_are_named(tmp_path, name, content, cause):
    write(our_run(tmp_path) / name, content)
    with pytest.raises(InputError, match=f"{name} .*{cause}"):
        plot([tmp_path], tmp_path / "out.png")


def test_bad_requests_write_nothing(tmp_path):
    run, out = our_run(tmp_path / "run"), tmp_path / "out.png"
    (tmp_path / "empty").mkdir()
    write(tmp_path / "mixed/0.monitor.csv", monitor(env="A-v0"))
    write(tmp_path / "mixed/1.monitor.csv", monitor(env="B-v0"))
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_FILE_MIB * 2**20 + 1)
    causes = {"absent": "not exist", "empty": "holds no", "mixed": "A-v0 and B-v0", "huge.csv": "64 MiB"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name} .*{cause}"):
            plot([run, tmp_path / name], out)
    with pytest.raises(InputError, match="window must be at least 1"):
        plot([run], out, window=0)
    with pytest.raises(InputError, match=r"out\.jpg .*\.png"):
        plot([run], out.with_suffix(".jpg"))
    with pytest.raises(InputError, match="Cannot write"):
        plot([run], run / "config.toml/out.png")
    assert not list(tmp_path.glob("out*"))


def test_our_runs_group_by_settings_and_are_labelled_by_their_differences(tmp_path):
    our_run(tmp_path / "a")
    our_run(tmp_path / "b", seed=2, backend="serial", log_interval=10)
    our_run(tmp_path / "deep/c", max_kl=0.01, novel=[1])
    our_run(tmp_path / "d", env="Walker2d-v5", max_kl=0.5)
    assert labels(tmp_path, tmp_path / "a") == [
        ("max_kl=0.01, novel=[1]", 1),
        ("max_kl=0.03", 2),
        ("acktr", 1),
    ]


def test_a_runs_format_does_not_set_it_apart(tmp_path):
    our_run(tmp_path / "old")
    our_run(tmp_path / "new", acktr_format=3, preset="continuous", **upgraded({}, 1))
    assert labels(tmp_path) == [("acktr", 2)]


def test_other_runs_group_by_folder_name(tmp_path):
    folders = "ppo-1 ppo_2 ppo-seed3 trpo/seed1 trpo/2 a/zoo_1 b/zoo_1 lr3e-3 lr3e-4 old/acktr-1"
    for folder in folders.split():
        write(tmp_path / folder / "monitor.csv", MONITOR)
    our_run(tmp_path / "ours")
    alone = dict.fromkeys(["a/zoo", "b/zoo", "lr3e-3", "lr3e-4", "old/acktr", "acktr"], 1)
    assert dict(labels(tmp_path)) == {"ppo": 3, "trpo": 2, **alone}


def test_the_mean_ends_with_the_shortest_seed(tmp_path):
    write(tmp_path / "a-1/monitor.csv", monitor(*[(0, 10, t) for t in range(2)]))
    write(tmp_path / "a-2/monitor.csv", monitor(*[(8, 10, t) for t in range(4)]))
    write(tmp_path / "a-3/monitor.csv", monitor())
    write(tmp_path / "b/monitor.csv", monitor(env="Walker2d-v5"))
    figure = learning_figure(read_groups([tmp_path], "steps", 1), "steps", 1)
    hopper, walker = figure.axes
    assert [line.get_xydata().tolist() for line in hopper.lines] == [[[10, 4], [20, 4]], [[30, 8], [40, 8]]]
    assert {*map(tuple, hopper.collections[0].get_paths()[0].vertices)} == {
        (10, 0),
        (10, 8),
        (20, 0),
        (20, 8),
    }
    assert texts(hopper.get_legend()) == ["a (2 seeds)"]
    assert "Band: lowest to highest" in figure.get_supxlabel()
    assert (walker.get_title(), texts(walker)) == ("Walker2d-v5", ["No finished episode yet"])


def test_the_sheet_draws_kl_against_its_bound(tmp_path):
    axes = diagnostics_figure(read_groups([our_run(tmp_path)], "steps", 1)).axes
    assert [[line.get_ydata().tolist() for line in panel.lines] for panel in axes] == [
        [[0.02, 0.01, 0.005], [0.03, 0.02, 0.01]],
        [[1.5, 1, 0.5]],
        [[-9, 0.5, 0.75]],
        [[0.5, 0.25, 0.125]],
    ]
    assert axes[2].get_ylim()[0] == -1


def test_long_diagnostics_are_averaged_and_absent_ones_say_so(tmp_path):
    write(tmp_path / "progress.csv", "total_timesteps,kl\n" + "".join(f"{i},{i % 2}\n" for i in range(800)))
    kl, *others = diagnostics_figure(read_groups([tmp_path], "steps", 1)).axes
    np.testing.assert_array_equal(kl.lines[0].get_xydata(), [(x + 1.5, 0.5) for x in range(0, 800, 4)])
    assert [texts(axes) for axes in others] == [["Not logged"]] * 3


def test_files_written(tmp_path):
    written = plot([our_run(tmp_path / "run")], tmp_path / "new/curves.png")
    assert written == [tmp_path / "new/curves.png", tmp_path / "new/curves-diagnostics.png"]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in written)


def test_a_plot_that_fails_leaves_the_old_images(tmp_path, monkeypatch):
    def save(figure, file, **options):
        file.write(b"new")
        if "diagnostics" in file.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", save)
    old = [write(tmp_path / "out" / name, "old") for name in ("a.png", "a-diagnostics.png")]
    with pytest.raises(OSError, match="No space"):
        plot([our_run(tmp_path / "run")], old[0])
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["old", "old"]


def test_labels_stay_text_and_monitors_alone_give_no_sheet(tmp_path):
    write(tmp_path / "_a$^$/monitor.csv", monitor((1, 1, 1), env="$_$"))  # as maths, neither would parse
    assert plot([tmp_path], tmp_path / "out.svg") == [tmp_path / "out.svg"]
    assert "_a$^$ (1 seed)" in (tmp_path / "out.svg").read_text()


def test_plotting_loads_neither_tensorflow_nor_pyplot():
    code = "import sys, acktr.plotting.plots; assert not {'tensorflow', 'matplotlib.pyplot'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
