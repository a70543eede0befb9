"""A run's progress in Weights & Biases, in a notebook, and on a narrow terminal."""

import json
import math
import re
import textwrap

import nbclient
import nbformat
import pytest
from subprocesses import run_python

from acktr.runs.display import Display
from acktr.runs.metrics import Metrics

pytestmark = pytest.mark.usefixtures("elsewhere")
UPDATES = """
    import math
    from acktr.runs.metrics import Metrics
    updates = [Metrics(*[n] * len(Metrics._fields)).with_info({"a<b": n / 8}) for n in (1, 2, 3, 4)]
"""


def test_weights_and_biases_records_the_logs_offline(monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    script = """
    import pathlib, sys
    from acktr.runs.logs import Logs
    from acktr.runs.metrics import Progress
    import wandb

    sys.modules["tensorflow"] = None  # which neither needs here, and takes seconds to load
    pathlib.Path("run").mkdir()
    with wandb.init(sync_tensorboard=True):
        for done in (0, 2):  # two calls of learn
            with Logs(pathlib.Path("run"), "Toy-v0", Progress(done, seconds=done), 1) as logs:
                for metrics in updates[done : done + 2]:
                    logs.report(metrics, [])
    """
    run_python(UPDATES + script)

    from wandb.proto.wandb_internal_pb2 import Record

    [stored] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    content, rows = stored.read_bytes()[7:], []
    assert len(content) < 32_000  # one block of LevelDB's log, in which a record has a header of 7 bytes
    while content:
        end = 7 + int.from_bytes(content[4:6], "little")
        items, content = Record.FromString(content[7:end]).history.item, content[end:]
        rows.append({item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items})
    logged = [(row["global_step"], row["eprewmean"], row["a<b"]) for row in rows if "eprewmean" in row]
    assert logged == [(n, n, n / 8) for n in (1, 2, 3, 4)]


def test_a_notebook_gets_one_output_with_the_last_state(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    script = """
    from acktr.runs.display import Display
    with Display(4) as display:
        for metrics in updates:
            display.report(metrics, [])
    """
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(textwrap.dedent(UPDATES + script))])
    [output] = nbclient.execute(notebook, timeout=300).cells[0].outputs
    assert re.match(
        r'<progress value="1\.0+".*>step 4  return 4  a&lt;b 0\.5  eval 4  ', output.data["text/html"]
    )


def test_a_narrow_terminal_shows_every_figure_whole(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "40"}.items():
        monkeypatch.setenv(name, value)
    metrics = Metrics(*[1] * len(Metrics._fields))._replace(eprewmean=0.00412, eval_return=math.nan)
    with Display(10) as display:
        display.report(metrics._replace(policy_entropy=-0.0123).with_info({"success_rate": 0.25}), [])
    assert capsys.readouterr().out.replace("\N{NO-BREAK SPACE}", " ").splitlines()[-3:-1] == [
        "step 1  return 0.00412  success 25%",
        "- steps/s  KL 1  entropy -0.0123  left -",
    ]
