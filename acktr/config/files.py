"""Reads a config file, of the present format or of an earlier one."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from acktr.config.settings import FIELDS
from acktr.config.values import checked_settings, convert
from acktr.errors import InputError

FORMAT_VERSION, FORMAT_KEY = 5, "acktr_format"  # of a run's checkpoints and its config.toml
MAX_CONFIG_BYTES = 2**20
# The settings that each format brought, with the values that runs had in effect before it.
ADDED_BY_FORMAT: Mapping[int, Mapping[str, Any]] = {
    2: {"clip_observations": True, "max_image_features": 0},
    3: {
        **{"horizon_to_outcome": False, "outcome_lambda": 0.0, "outcome_damping": 0.0},
        **{"barrier_coef": 0.0, "curiosity": 0.0, "sparse_noise": 0.0, "short_run_kl_share": 0.0},
        **{"info_keys": (), "eval_env": "", "eval_env_kwargs": {}},
    },
    4: {
        "replay": False,
        "replay_size": 1_000_000,
        "replay_start": 4096,
        "replay_batch_size": 512,
        "return_steps": 3,
    },
    5: {"bfloat16_gradients": False},
}


def upgraded(stored: Mapping[str, Any], version: int) -> dict[str, Any]:
    """A run's settings, with those that were added since its format."""
    if version > FORMAT_VERSION:
        raise InputError(f"it has format {version}, of a newer acktr. Upgrade to open it.")
    added = (settings for number, settings in ADDED_BY_FORMAT.items() if number > version)
    return {name: value for settings in added for name, value in settings.items()} | dict(stored)


def is_complete(values: Mapping[str, Any]) -> bool:
    """Whether they list every setting, as a run's own do, and not only those that someone chose."""
    return values.keys() >= FIELDS.keys()


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file of settings, which may also name the `env` and the `preset`."""
    values = read_toml(path)
    try:
        names = {key: convert(key, str, values.pop(key)) for key in ("env", "preset") if key in values}
        # Format 1 has no such key, but lists exactly the settings that it had.
        version = values.pop(FORMAT_KEY, 1 if is_complete(upgraded(values, 1)) else FORMAT_VERSION)
        if not isinstance(version, int):
            raise InputError(f"{FORMAT_KEY} must be a whole number, not {version!r}.")
        return names | checked_settings(upgraded(values, version))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"{path}: a config file is at most 1 MiB.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
