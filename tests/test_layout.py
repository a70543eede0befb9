"""The layout's rules: imports point down, the maths needs no framework, and a name means one thing."""

import ast
import collections
import graphlib
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["compat", "bench", "tuning"],
    ["agent"],
    ["learning"],
    ["cluster"],
    ["train"],
    ["acting", "plotting"],
    ["runs"],
    ["algorithm"],
    ["runner"],
    ["policies"],
    ["nets"],
    ["config"],
    ["wrappers"],
    ["common"],
    ["keras"],
    ["kfac", "torch"],
    ["curvature"],
    ["distributions"],
    ["kfac_utils"],
    ["arrays"],
    ["runtime"],
    ["errors"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("acktr."): path
    for path in sorted({p.resolve() for folder in ("acktr", "common") for p in (ROOT / folder).rglob("*.py")})
}


def imports(module):
    """Every imported name, wherever the import stands."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    """The modules of ours that it imports."""
    for name in imports(module):
        if name.startswith("acktr."):
            name = name.removeprefix("acktr.")
            parent = name.rpartition(".")[0]
            places = (name, f"{name}.__init__", parent, f"{parent}.__init__", "__init__")
            yield next(place for place in places if place in SOURCES)


def libraries(module):
    return {name.partition(".")[0] for name in imports(module)}


def top(module):
    return module.partition(".")[0]


@pytest.mark.parametrize("module", SOURCES)
def test_imports_point_down(module):
    assert not [other for other in own_imports(module) if DEPTH[top(other)] < DEPTH[top(module)]]
    if DEPTH[top(module)] >= DEPTH["keras"]:
        assert not {"gymnasium", "envpool", "ale_py"} & libraries(module)
    if top(module) == "torch":
        assert not {"tensorflow", "keras"} & libraries(module)
    if top(module) == "common":
        assert not {"tensorflow", "keras"} & libraries(module)
        assert {*map(top, own_imports(module))} <= {"common", "runtime", "errors"}


def is_maths(module):
    return top(module) in ("kfac_utils", "curvature") and not module.startswith("curvature.capture.")


@pytest.mark.parametrize("module", [*filter(is_maths, SOURCES), "arrays"])
def test_the_maths_imports_no_framework(module):
    on_first_use = {"arrays": "runtime.tensorflow_arrays", "curvature.__init__": "curvature.capture.tags"}
    plain = {"arrays", "errors", "runtime.team", "runtime.threads", on_first_use.get(module)}
    assert libraries(module) <= {"acktr", "numpy", *sys.stdlib_module_names}
    assert not [other for other in own_imports(module) if not is_maths(other) and other not in plain]


def test_no_modules_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(own_imports(module)) for module in SOURCES})
    assert len(list(order.static_order())) == len(SOURCES)


def test_the_top_level_is_small():
    assert len([module for module in SOURCES if "." not in module]) <= 15


def test_no_two_public_things_share_a_name():
    homes = collections.defaultdict(list)
    for module, path in SOURCES.items():
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                homes[node.name].append(module)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and "TypeVar(" not in ast.unparse(node):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for name in re.findall(r"\w+", " ".join(map(ast.unparse, targets))):
                    homes[name].append(module)
    shared = {name: places for name, places in homes.items() if len(set(places)) > 1 and name[0] != "_"}
    assert shared == {
        "KfacOptimizer": ["compat.kfac", "kfac"],  # OpenAI baselines' name for its own
        "KFAC": ["keras.optimizer", "torch.optimizer"],  # as each framework has an Adam
    }


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    lists = [re.search(r"^__all__ = (\[.*?\])", path.read_text(), re.M | re.S) for path in SOURCES.values()]
    names = {name for found in lists if found for name in ast.literal_eval(found[1])}
    assert "ACKTR" in names and not {name for name in names if not re.search(f"`{name}[`(]", page)}
