"""A resumed run keeps every row of its logs up to its checkpoint, however they have been saved since."""

import csv
import json
import warnings
from pathlib import Path

import pytest
from spreadsheet import resaved

from acktr.common.episodes import Episode
from acktr.errors import InputError, RunWarning
from acktr.runs.logs import Logs
from acktr.runs.metrics import Metrics, Progress

pytestmark = [pytest.mark.usefixtures("elsewhere"), pytest.mark.filterwarnings("ignore:.*own form")]
PROGRESS, MONITOR = Path("progress.csv"), Path("monitor.csv")


def seconds(update):
    return 10.104856 * update


def train(first, last):
    """Logs updates of 100 steps each, from a checkpoint before the `first`."""
    with Logs(Path(), "Toy-v0", Progress(100 * (first - 1), seconds=seconds(first - 1)), 1) as logs:
        for update in range(first, last + 1):
            metrics = Metrics(*[update + 0.25] * len(Metrics._fields))
            metrics = metrics._replace(nupdates=update, total_timesteps=100 * update, time=seconds(update))
            logs.report(metrics, [Episode(update + 0.5, 7, 0)])


def edit(change, paths=(PROGRESS, MONITOR)):
    for path in paths:
        path.write_bytes(change(path.read_text()).encode())


def by_line(change):
    return lambda text: "".join(f"{s if s[0] == '#' else change(s)}\n" for s in text.splitlines())


def rows_reversed(text):
    lines = text.splitlines(keepends=True)
    return "".join(
        [line for line in lines if not line[0].isdigit()] + [s for s in lines if s[0].isdigit()][::-1]
    )


def column(path, name):
    return [row[name] for row in csv.DictReader(s for s in path.read_text().splitlines() if s[0] != "#")]


@pytest.mark.parametrize("checkpoint", [2, 3], ids=["after lost updates", "at the end"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.rstrip(),
        lambda text: text + "4.5,7",
        lambda text: text + "4.5,7,4",
        lambda text: text + "\0" * 99,
        lambda text: resaved(text, ";", ",").rstrip(),
        lambda text: "sep=;\n" + resaved(text, ";", "."),
        lambda text: resaved(text, "\t", ","),
        lambda text: resaved(text, ",", ","),
        by_line(lambda line: '"' + line.replace(",", '","') + '"'),
        by_line(lambda line: ",".join(line.split(",")[::-1])),
        rows_reversed,
    ],
    ids=[
        "CR",
        "BOM",
        "unended",
        "torn",
        "torn_time",
        "zeros",
        "semicolons",
        "sep",
        "tabs",
        "commas",
        "quotes",
        "columns",
        "sorted",
    ],
)
def test_a_resumed_log_equals_one_that_was_never_touched(change, checkpoint):
    train(1, 5)
    whole = PROGRESS.read_text(), MONITOR.read_text()
    train(4, 3)
    edit(change)
    train(checkpoint + 1, 5)
    assert (PROGRESS.read_text(), MONITOR.read_text()) == whole


def test_the_users_columns_and_notes_stay_and_so_does_their_version():
    train(1, 2)
    MONITOR.write_bytes(theirs := b"Note;R;T\ncaf\xe9, 1.5;1,5;10,10\n# a remark\n;2,5;20,21\n")
    with pytest.warns(RunWarning, match="kept as it was in monitor-edited-1.csv"):
        train(3, 3)
    about, *lines = MONITOR.read_bytes().splitlines()
    assert json.loads(about[1:])["env_id"] == "Toy-v0"
    assert lines == [
        b"r,l,t,Note",
        b'1.5,nan,10.10,"caf\xe9, 1.5"',
        b"# a remark",
        b"2.5,nan,20.21,",  # its time was rounded up, past the checkpoint's
        b"3.5,7,30.314568,",
    ]
    with warnings.catch_warnings(action="error"):
        train(4, 4)
    assert [path.read_bytes() for path in Path().glob("*edited*")] == [theirs]


def test_a_log_without_its_counter_keeps_its_rows():
    train(1, 2)
    edit(by_line(lambda line: ",".join(line.split(",")[:7])), [PROGRESS])
    train(3, 3)
    assert column(PROGRESS, "nupdates") == ["1", "2", "3"]
    assert column(PROGRESS, "total_timesteps") == ["nan", "nan", "300"]


def test_a_log_that_cannot_be_read_is_left_as_it_is():
    train(1, 2)
    PROGRESS.write_bytes(saved := PROGRESS.read_text().encode("utf-16"))
    with pytest.raises(InputError, match=r"progress\.csv .*Save it as UTF-8"):
        train(3, 3)
    assert PROGRESS.read_bytes() == saved


@pytest.mark.parametrize("length", [0, 5])
def test_a_log_that_was_cut_off_in_its_first_line_starts_anew(length):
    train(1, 0)
    edit(lambda text: text[:length])
    train(1, 1)
    assert (column(PROGRESS, "total_timesteps"), column(MONITOR, "r")) == (["100"], ["1.5"])
