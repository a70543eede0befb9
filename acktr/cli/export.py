"""`acktr export`: writes a policy that runs without acktr."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acktr.cli.trained import load_agent
from acktr.errors import InputError
from acktr.runtime.output import say


def run_export(out: Path | None, kind: str | None, source: Mapping[str, Any]) -> None:
    path = source["path"]
    stem = path / "policy" if path.is_dir() else path.with_name(f"{path.stem}-policy")
    out = out or (stem if kind == "savedmodel" else stem.with_name(f"{stem.name}.onnx"))
    if kind and (kind == "onnx") != (out.suffix.lower() == ".onnx"):
        raise InputError(f"--format {kind} does not go with {out}: only an ONNX file's name ends in .onnx.")
    load_agent(source).export(out)
    say(f"Wrote {out}.")
