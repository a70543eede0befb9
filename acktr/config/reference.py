"""Prints docs/settings.md. `make docs` writes it."""

import sys

from acktr.config.descriptions import default_of, meaning_of, preset_values_of, range_of
from acktr.config.metadata import Scope, SettingGroup
from acktr.config.settings import ABOUT

_INTRODUCTION = """\
<!-- Written by `make docs` from acktr/config/settings.py and presets.py. Edit those, not this page. -->
# Settings

Each setting is a flag, a key of a `--config` file and a keyword of `ACKTR`:

| Setting | Flag | Config file | Python |
|---|---|---|---|
| A number | `--max-kl 0.01` | `max_kl = 0.01` | `max_kl=0.01` |
| A switch | `--measure-kl`, `--no-measure-kl` | `measure_kl = false` | `measure_kl=False` |
| A list | `--hidden-sizes 64 64` | `hidden_sizes = [64, 64]` | `hidden_sizes=(64, 64)` |
| Keys with values | `--env-kwargs g=9.8` | `env_kwargs = {g = 9.8}` | `env_kwargs={"g": 9.8}` |

A flag overrides the config file, which overrides the preset, which overrides the default.
Unless you name a preset, the environment decides it: `atari` for Atari games, `images` for other images,
and otherwise `continuous` or `discrete`, by its actions. The preset `plain` is the defaults themselves.

Most runs need only the settings in **bold**, which `acktr train --help` shows.
`acktr train --help-all` shows them all. Some have an effect only together with something else, as their
"It needs" says. Changing one that would have no effect is refused.

The *actor* is the network of the policy, and the *critic* is the one that estimates returns.
A *rollout* is the steps that the environments take between two updates.
A *joint update* trains the actor and the critic with one optimizer.

A setting's scope says how long it has to keep its value:

| Scope | Meaning |
|---|---|"""
_TABLE_HEAD = """\
| Setting | Meaning | Range | Scope | Default | Presets that differ |
|---|---|---|---|---|---|"""


def reference_page() -> str:
    lines = [_INTRODUCTION, *(_row(scope.name.lower(), scope.value) for scope in Scope)]
    for group in SettingGroup:
        lines += ["", f"## {group.value}", "", _TABLE_HEAD]
        lines += [_row_of(name) for name, about in ABOUT.items() if about.group is group]
    return "\n".join(lines) + "\n"


def _row_of(name: str) -> str:
    about = ABOUT[name]
    return _row(
        f"**`{name}`**" if about.is_common else f"`{name}`",
        meaning_of(name),
        range_of(name),
        about.scope.name.lower(),
        default_of(name),
        "<br>".join(preset_values_of(name)),
    )


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    sys.stdout.write(reference_page())
