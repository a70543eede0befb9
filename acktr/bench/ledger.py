"""Tells the report's files from the user's own files of the same names, so that none is overwritten."""

import hashlib
import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from acktr.errors import InputError
from acktr.runtime.files import destination, replacing
from acktr.runtime.output import say

LEDGER = ".acktr-bench.sha256"
# A folder that was written with no ledger is known by the form of its files.
_PLOT = rb"\x89PNG.{0,200}Matplotlib.{0,100}pHYs\0\0\x10\xeb.*"  # at 110 dpi, unlike `acktr plot`'s
_FORMS = {
    "report.md": rb"# Benchmark report\s+"
    rb"(## Failed runs\s+(\|[^\n]*\n)+\s*)?(!\[Learning curves\].*\n## Packages\s+[^\n]*\n)?",
    "scores.csv": rb"task,recipe,steps,seed,training,evaluation,.*",
    "curves.csv": rb"task,recipe,steps,mean,low,high\b.*",
    "published.csv": rb"source,algorithm,env,env_version,.*",
    "curves.png": _PLOT,
    "scores.png": _PLOT,
}


class Ledger:
    """The checksum of each file that a report has had. It only grows, so several commands can share it."""

    def __init__(self, out: Path, has_results: bool) -> None:
        self._out, self._has_results = out, has_results

    def require_room(self) -> None:
        """Refuses a folder in which the report would replace a file that it did not leave just so."""
        if foreign := [str(self._out / name) for name in _FORMS if not self._may_replace(name)]:
            raise InputError(
                f"The report would overwrite what acktr bench did not write, or what has been edited since: "
                f"{', '.join(foreign)}. Move that away, or choose another --out."
            )

    def write(self, files: Mapping[str, bytes]) -> None:
        self.require_room()
        self._keep_copies(files)
        self._out.mkdir(parents=True, exist_ok=True)
        entries = {_entry(name, content) for name, content in files.items()} - self._entries()
        with (self._out / LEDGER).open("a", encoding="ascii") as ledger:  # first, in case we are killed
            ledger.writelines(f"{entry}\n" for entry in sorted(entries))
        for name, content in files.items():
            with replacing(self._out / name) as file:
                file.write(content)

    def _may_replace(self, name: str) -> bool:
        content, entries = self._read(name), self._entries()
        if content is None or _entry(name, content) in entries:
            return True
        if any(entry.endswith(f" {name}") for entry in entries):
            return False
        is_expected = self._has_results or name == "report.md"  # a suite that only failed has no others
        return is_expected and re.fullmatch(_FORMS[name], content, re.DOTALL) is not None

    def _keep_copies(self, files: Mapping[str, bytes]) -> None:
        """Of the files that are known only by their form, since an edit to one would not show."""
        entries = self._entries()
        folders = (self._out / f"earlier-report-{number}" for number in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        for name, new in files.items():
            old = self._read(name)
            if old is not None and old != new and _entry(name, old) not in entries:
                with replacing(folder / name) as file:
                    file.write(old)
        if folder.exists():
            say(f"Kept the earlier report's files in {folder}.")

    def _read(self, name: str) -> bytes | None:
        path = destination(self._out / name)
        return path.read_bytes() if path.exists() else None

    def _entries(self) -> set[str]:
        return set((self._read(LEDGER) or b"").decode(errors="replace").splitlines())


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"
