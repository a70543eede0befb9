"""The modules and paths that a piece of code or a model's file mentions. Nothing is run to find them."""

import ast
import contextlib
import dis
import html
import io
import os
import re
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

HOLE = "\ufffc"  # stands for a part of a text that is known only at run time, as in f"level{number}.txt"

_FILE_NAME = re.compile(r".*[^./]\.[A-Za-z]\w*")
_TOKENS = (r'"([^"\n]*)"', r"'([^'\n]*)'", r"""[^\s"'<>=,\[\]{}]+""")
_JOINERS = {"Path", "PurePath", "join", "joinpath", "glob", "rglob"}
_TAKE_NO_PATH = {"print", "get", "pop", "setdefault", "getattr", "hasattr", "setattr", "warn"}


@dataclass
class Mentions:
    """Most of these are no module and no path. Only a look at the disk can tell."""

    modules: set[str] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)  # of files, or of folders with all that they hold
    assets: set[str] = field(default_factory=set)  # the files that a model names
    asset_folders: set[str] = field(default_factory=set)  # where it looks for them, such as MuJoCo's meshdir

    def add_text(self, text: str) -> None:
        if call := re.match(rf"(?:gym:)?([\w.{HOLE}]+):", text):  # an entry point, or module:id
            self.modules.add(call[1])
        if "<" in text:
            self.add_model(text)
        elif not {"\n", "\0"} & set(text):
            self.paths.add(re.sub(r"\{[^{}]*\}|%\d*[sd]", HOLE, text))

    def add_model(self, text: str) -> None:
        """XML, JSON, YAML or the like. A name counts whether it is quoted or not."""
        text = re.sub(r"<!--.*?-->|^\s*#[^\n]*", "", text, flags=re.DOTALL | re.MULTILINE)
        tokens = {token for pattern in _TOKENS for token in re.findall(pattern, text)}
        self.assets |= {html.unescape(token) for token in tokens if _FILE_NAME.fullmatch(token)}
        self.asset_folders |= set(re.findall(r"""dir\s*=\s*["']([^"']+)""", text))


def in_source(source: bytes, package: str) -> Mentions:
    """`package` is the one that its relative imports start from."""
    reader = _SourceReader(package)
    reader.visit(ast.parse(source))
    return reader.found


def in_objects(*objects: Any) -> Mentions:
    """Settings, factories and whatever those hold, as far as cloudpickle would follow them."""
    reader = _ObjectReader()
    reader.pending.extend(objects)
    while reader.pending:
        with contextlib.suppress(Exception):  # a suite's node makes it anew, and a crew reports it itself
            reader.dump(reader.pending.pop())
    return reader.found


class _SourceReader(ast.NodeVisitor):
    """It passes over the texts that cannot be paths, so that `info["data"]` does not send `data/`."""

    def __init__(self, package: str) -> None:
        self.found, self._package = Mentions(), package.split(".") if package else []

    def visit(self, node: ast.AST) -> None:
        if (text := _text_of(node)).strip(f"{HOLE}/"):
            self.found.add_text(text)
            for part in _unknown_parts(node):
                self.visit(part)
        elif not isinstance(node, ast.Raise | ast.Assert):
            super().visit(node)

    def visit_Import(self, node: ast.Import) -> None:
        self.found.modules |= {alias.name for alias in node.names}

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        above = self._package[: len(self._package) + 1 - node.level] if node.level else []
        module = [*above, node.module] if node.module else above
        self.found.modules |= {".".join([*module, alias.name]) for alias in node.names}

    def visit_Call(self, node: ast.Call) -> None:
        if _name_of(node) in ("import_module", "__import__") and node.args:
            name = _text_of(node.args[0])
            self.found.modules.add(".".join(self._package) + name if name.startswith(".") else name)
        elif _name_of(node) in _TAKE_NO_PATH:  # but what it gives by default may be one
            self._visit_all(node.func, *_computed(node.args[:1]), *node.args[1:], *node.keywords)
        else:
            self.generic_visit(node)

    def visit_If(self, node: ast.If) -> None:
        is_main_guard = ast.unparse(node.test) == "__name__ == '__main__'"
        self._visit_all(*node.orelse, *([] if is_main_guard else [node.test, *node.body]))

    def visit_Expr(self, node: ast.Expr) -> None:
        self._visit_all(*_computed([node.value]))  # no docstring

    def visit_Dict(self, node: ast.Dict) -> None:
        self._visit_all(*node.values)

    def visit_Subscript(self, node: ast.Subscript) -> None:
        self._visit_all(node.value, *_computed([node.slice]))

    def visit_Compare(self, node: ast.Compare) -> None:
        self._visit_all(*_computed([node.left, *node.comparators]))

    def _visit_all(self, *nodes: ast.AST) -> None:
        for node in nodes:
            self.visit(node)


def _computed(nodes: list[ast.expr]) -> list[ast.expr]:
    return [node for node in nodes if not isinstance(node, ast.Constant)]


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _pieces(node: ast.AST) -> tuple[str, list[ast.expr]]:
    """For an expression that puts a text or a path together: what goes between its pieces, and those."""
    if isinstance(node, ast.JoinedStr):
        return "", node.values
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Div):
        return "/" if isinstance(node.op, ast.Div) else "", [node.left, node.right]
    if isinstance(node, ast.Call) and _name_of(node) in _JOINERS:
        owner = getattr(node.func, "value", None)
        is_method = owner and _name_of(node) != "join" and ast.unparse(owner) not in ("pathlib", "glob")
        below = [ast.Constant("**")] if _name_of(node) == "rglob" else []
        return "/", [*([owner] if owner and is_method else []), *below, *node.args]
    return "", []


def _text_of(node: ast.AST) -> str:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    separator, pieces = _pieces(node)
    return separator.join(map(_text_of, pieces)) if pieces else HOLE


def _unknown_parts(node: ast.AST) -> Iterator[ast.AST]:
    if pieces := _pieces(node)[1]:
        for piece in pieces:
            yield from _unknown_parts(piece)
    elif not isinstance(node, ast.Constant):
        yield node


class _ObjectReader(cloudpickle.Pickler):
    """A pickler asks `persistent_id` about each object, and does not look into those that get an id."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found = Mentions()
        self.pending: list[Any] = []
        self._seen: dict[int, Any] = {}  # it keeps them alive, so that no id is used again

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, str | os.PathLike):
            self.found.add_text(os.fsdecode(value))
        elif isinstance(value, dict | types.CodeType):
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self.pending += self._contents(value)
        elif isinstance(value, types.ModuleType):
            self.found.modules.add(value.__name__)
        elif isinstance(value, type | types.FunctionType):
            self.found.modules.add(value.__module__ or "")
            # Pickle would only spell out the name of one that can be imported.
            is_importable = getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value
            return 0 if is_importable and value.__module__ != "__main__" else None
        else:
            return None
        return 0

    def _contents(self, holder: dict[Any, Any] | types.CodeType) -> list[Any]:
        """Without keys, the names of variables, and the likes of `__file__` and `__doc__`."""
        if isinstance(holder, dict):
            described = ("__name__", "__qualname__", "__module__", "__package__", "__file__", "__doc__")
            return [value for key, value in holder.items() if key not in described]
        constants, module = [], ""
        for instruction in dis.get_instructions(holder):
            if instruction.opname == "IMPORT_NAME":
                self.found.modules.add(module := instruction.argval)
            elif instruction.opname == "IMPORT_FROM":
                self.found.modules.add(f"{module}.{instruction.argval}")
            elif instruction.opname in ("LOAD_CONST", "RETURN_CONST"):
                constants.append(instruction.argval)
        return constants
