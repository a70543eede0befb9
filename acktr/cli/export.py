"""`acktr export`: writes a policy that runs without acktr."""

from pathlib import Path
from typing import Any

from acktr.cli.flags import Subcommands, add_command
from acktr.cli.trained_agent import add_agent_flags, load_agent
from acktr.errors import InputError
from acktr.runtime.files import user_path
from acktr.runtime.output import say


def add_export_command(commands: Subcommands) -> None:
    summary = "Write a trained policy in a form that runs without acktr."
    example = "Example: acktr export runs/pole --out pole.onnx"
    parser = add_command(commands, "export", _export, summary, "AGENT", example)
    add_agent_flags(parser)
    flags = parser.add_argument_group("The policy")
    flags.add_argument(
        "--out",
        type=user_path,
        metavar="PATH",
        help="Write it to this .onnx file, or as a TensorFlow SavedModel to this folder. "
        "[policy.onnx in the run folder, or NAME-policy.onnx beside NAME.zip]",
    )
    flags.add_argument(
        "--format",
        choices=("onnx", "savedmodel"),
        dest="kind",
        help="Write it in this format. [what the name of --out implies, or else onnx]",
    )


def _export(path: Path, out: Path | None, kind: str | None, **source: Any) -> None:
    stem = path / "policy" if path.is_dir() else path.with_name(f"{path.stem}-policy")
    out = out or (stem if kind == "savedmodel" else stem.with_name(f"{stem.name}.onnx"))
    if kind and (kind == "onnx") != (out.suffix.lower() == ".onnx"):
        raise InputError(f"--format {kind} does not go with {out}: only an ONNX file's name ends in .onnx.")
    load_agent(path, **source).export(out)
    say(f"Wrote {out}.")
