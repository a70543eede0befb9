"""Imports point down the layers, never up."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["commands"],
    ["compat", "bench"],
    ["agent"],
    ["cluster"],
    ["train", "trainer", "evaluation", "play", "export", "fitting"],
    ["relevance", "budget"],
    ["acting"],
    ["runs"],
    ["learner"],
    ["trainable"],
    ["losses", "paper_block", "updates"],
    ["runner"],
    ["policies"],
    ["recurrent", "context", "behaviour"],
    ["networks"],
    ["images", "schedules"],
    ["config", "runtime", "calls", "wrappers"],
    ["presets"],
    ["kfac"],
    ["curvature"],
    ["distributions"],
    ["kfac_utils"],
    ["common"],
    ["files", "output"],
    ["errors", "threads", "team"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
OPTIMIZER = {"kfac", "curvature", "distributions", "kfac_utils"}
SOURCES = sorted({path.resolve() for folder in ("acktr", "common") for path in (ROOT / folder).rglob("*.py")})


def imports(path):
    """Every imported name, but for those under a main guard."""
    statements = [
        s for s in ast.parse(path.read_text()).body if "__name__ == '__main__'" not in ast.unparse(s)
    ]
    for node in ast.walk(ast.Module(statements, [])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_down(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    own, names = parts[1] if parts[0] == "acktr" else "common", [name.split(".") for name in imports(path)]
    inside, outside = {n[1] for n in names if n[0] == "acktr"} - {own}, {n[0] for n in names}
    assert all(DEPTH[other] > DEPTH[own] for other in inside), inside
    if own in OPTIMIZER:
        assert not ({"gymnasium", "envpool", "ale_py"} & outside or "common" in inside)
    if own == "common":
        assert not {"tensorflow", "keras"} & outside


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    lists = [re.search(r"^__all__ = (\[.*?\])", path.read_text(), re.M | re.S) for path in SOURCES]
    names = {name for found in lists if found for name in ast.literal_eval(found[1])}
    assert "ACKTR" in names and not {name for name in names if not re.search(f"`{name}[`(]", page)}
