"""Reads the `.zip` of stable-baselines 2's ACKTR from its JSON and arrays. Its pickles are never opened.

The file does not record VecNormalize, nor the activation of a policy subclass. The user states those in a
TOML file beside it, which works alike for every command and for Python.
"""

import dataclasses
import io
import itertools
import json
import math
import re
import tomllib
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from acktr.common.actions import Actions
from acktr.common.normalizers import LIMIT
from acktr.common.observations import Observations, Part
from acktr.common.task import Task
from acktr.config.presets import default_preset, resolve_preset
from acktr.config.settings import ARCHITECTURE, FIELDS
from acktr.errors import InputError, RunWarning, suggestion
from acktr.runs import archive, vec_normalize
from acktr.runs.snapshot import Snapshot
from acktr.runtime.files import user_path

_POLICY_OPTIONS = {":type:", ":serialized:", "net_arch", "layers", "act_fun", "feature_extraction"}
_KNOWN_LAYERS = re.compile(r"model/(c[123]|fc1|(shared|pi|vf)_fc\d+|pi|vf|q)/(w|b|logstd):0")
_OWN_POLICIES = "stable_baselines.common.policies"
_FACTS = ("activation", "vec_normalize")
_WIDEST_CLIP = 1000  # standard deviations; it stands in for an infinite clip_obs


def recognises(path: Path) -> bool:
    return zipfile.is_zipfile(path) and "parameter_list" in _members(path)


def read_model(path: Path, task: Task | None) -> Snapshot:
    """With a `task`, its exact bounds and its layout of images stand in for the file's."""
    with archive.opened(path) as file:
        data = json.loads(file.read("data"))
        stored = dict(np.load(io.BytesIO(file.read("parameters")), allow_pickle=False))
        try:
            return _convert(data, stored, task, path)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _members(path: Path) -> list[str]:
    with archive.opened(path) as file:
        return file.namelist()


def _facts_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.toml")


def _facts(model: Path) -> dict[str, Any]:
    """What the user has stated about a model."""
    path = _facts_path(model)
    try:
        facts = tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as TOML ({error}).") from None
    for key in facts.keys() - _FACTS:
        raise InputError(f"{path} takes {' and '.join(_FACTS)}, not {key}.{suggestion(key, _FACTS)}")
    return facts


def _convert(data: dict[str, Any], stored: dict[str, np.ndarray], task: Task | None, path: Path) -> Snapshot:
    options = data.get("policy_kwargs") or {}
    strange = [name for name in stored if not _KNOWN_LAYERS.fullmatch(name)] + sorted(
        set(options) - _POLICY_OPTIONS
    )
    if strange:
        raise InputError(
            f"only stable-baselines' own MLP and CNN policies import, and this has {strange[0]}."
        )
    is_cnn = "model/c1/w:0" in stored
    observations = Observations.of(_space(data["observation_space"], is_cnn))
    if task and is_cnn and _canonical(task.observations) == _canonical(observations):
        observations = task.observations
    actions = task.actions if task else Actions.of(_space(data["action_space"], exact=True))
    [part], facts = observations.parts, _facts(path)
    activation = _activation(data, is_cnn, facts.get("activation"), path)
    statistics = _statistics(part, facts.get("vec_normalize"), path)
    arrays, input_scale = _input_scaling(part, is_cnn, statistics)

    def add(name: str, layer: str, is_first: bool = False) -> int:
        kernel = stored[f"model/{layer}/w:0"]
        arrays[f"{name}/kernel"] = kernel * input_scale if is_first else kernel
        arrays[f"{name}/bias"] = stored[f"model/{layer}/b:0"].ravel()
        return len(arrays[f"{name}/bias"])

    def numbered(stem: str) -> list[str]:
        names = (f"{stem}_fc{index}" for index in itertools.count())
        return list(itertools.takewhile(lambda name: f"model/{name}/w:0" in stored, names))

    # Layers that are shared and then followed by separate ones are copied into both trunks.
    shared = not (numbered("pi") or numbered("vf"))
    sizes: dict[str, list[int]] = {"critic": []}
    for role, stem in [("actor", "pi"), ("critic", "vf")][: 1 if shared else 2]:
        layers = ["fc1"] if is_cnn else numbered("shared") + numbered(stem)
        sizes[role] = [add(f"{role}/dense{i}", name, is_first=i == 0) for i, name in enumerate(layers)]
    if is_cnn:
        for index in range(3):
            add(f"actor/{part.name}/conv{index}", f"c{index + 1}")
        arrays[f"actor/{part.name}/conv0/kernel"] = _in_cells(stored["model/c1/w:0"], part)
    add("value", "vf", is_first=not sizes["actor" if shared else "critic"])
    add("policy", "pi", is_first=not sizes["actor"])
    arrays |= _policy_head(arrays, stored.get("model/pi/logstd:0"), actions, data["action_space"])

    chosen = {name: FIELDS[name].default for name in ARCHITECTURE}  # none of a preset's
    chosen |= {"network": "cnn" if is_cnn else "mlp", "shared_trunk": shared, "gamma": data["gamma"]}
    chosen |= {"hidden_sizes": sizes["actor"], "critic_hidden_sizes": sizes["critic"]}
    chosen |= {"activation": activation, "critic_activation": activation}
    chosen |= {"normalize_observations": statistics is not None, "normalize_rewards": False}
    chosen |= {"clip_observations": statistics is not None}
    preset = default_preset(images=is_cnn, atari=bool(task and task.is_atari), discrete=bool(actions.classes))
    return Snapshot(resolve_preset(preset, chosen), observations, actions, arrays)


def _policy_head(
    arrays: dict[str, np.ndarray], log_std: np.ndarray | None, actions: Actions, space: dict[str, Any]
) -> dict[str, np.ndarray]:
    kernel, bias = arrays["policy/kernel"], arrays["policy/bias"]
    if log_std is not None and log_std.size == len(actions.low):  # its means are in the environment's units
        [centre], [radius], *_ = actions.geometry
        radius = np.maximum(radius, 1e-30)
        scaled = {
            "kernel": kernel / radius,
            "bias": (bias - centre) / radius,
            "log_std": log_std[0] - np.log(radius),
        }
        units = {"actions/units": np.ones(actions.size)} if actions.has_units else {}
        return units | {f"policy/{name}": array for name, array in scaled.items()}
    if "MultiBinary" in space[":type:"]:  # a Bernoulli logit x is the pair (0, x)
        pairs = {"policy/kernel": kernel, "policy/bias": bias}.items()
        return {name: np.stack([0 * a, a], axis=-1).reshape(*a.shape[:-1], -1) for name, a in pairs}
    return {}


def _in_cells(kernel: np.ndarray, part: Part) -> np.ndarray:
    """[8, 8, channels, filters] → the order of `images.cells`."""
    before, _, _, after = part.picture
    cells = kernel.reshape(2, 4, 2, 4, before, after, -1).transpose(0, 2, 4, 1, 3, 5, 6)
    return cells.reshape(2, 2, 16 * before * after, -1)


def _canonical(observations: Observations) -> list[Any]:
    """Equal for two layouts of the same image."""
    return [
        dataclasses.replace(p, shape=(*p.picture[1:3], p.picture[0] * p.picture[3])) if p.white else p
        for p in observations.parts
    ]


def _activation(data: dict[str, Any], is_cnn: bool, stated: Any, path: Path) -> str:
    policy, printed = data["policy"], (data.get("policy_kwargs") or {}).get("act_fun")
    recorded = None
    if printed and not is_cnn:  # its CNN takes no notice of act_fun
        recorded = printed.removeprefix("<function ").split()[0]
    elif policy.get("__module__") == _OWN_POLICIES:
        recorded = "relu" if is_cnn else "tanh"
    name, possible = recorded or stated, ["relu"] if is_cnn else ["tanh", "relu", "elu"]
    if name is None:
        choice = 'If its network is the stock CNN, write activation = "relu"'
        if not is_cnn:
            choice = 'Write its act_fun as activation = "tanh" (the default), "relu" or "elu"'
        raise InputError(
            "its policy is a class of your own, whose activation the file does not record. "
            f"{choice} in {_facts_path(path)}."
        )
    if stated not in (None, name):
        raise InputError(f"its activation is {name}, not {stated}. Take that out of {_facts_path(path)}.")
    if name not in possible:
        raise InputError(
            f"its activation is {name}, and this network imports only with {', '.join(possible)}."
        )
    return name


def _statistics(part: Part, stated: Any, path: Path) -> vec_normalize.NormalizerStatistics | None:
    """VecNormalize's, if the user names them. Any that only lie near may be another model's."""
    if isinstance(stated, str):
        return vec_normalize.read_statistics(path.parent / user_path(stated), part.size)
    if stated is not None and stated is not False:
        raise InputError(f"vec_normalize in {_facts_path(path)} must be a file's name in quotes, or false.")
    if stated is False or np.dtype(part.dtype).kind != "f":  # its inputs would round normalised values off
        return None
    found = vec_normalize.near(path, part.size)
    name = found[0].relative_to(path.parent).as_posix() if found else "vec_normalize.pkl"
    remedy = f'In {_facts_path(path)}, write vec_normalize = "{name}" if it was, or vec_normalize = false.'
    if found:
        raise InputError(
            f"it may have been trained under VecNormalize, whose statistics are in {found[0]}. {remedy}"
        )
    warnings.warn(
        f"{path} does not record whether it was trained under VecNormalize. No statistics lie beside it, "
        f"so it takes observations as they are. {remedy}",
        RunWarning,
        stacklevel=6,
    )
    return None


def _input_scaling(
    part: Part, is_cnn: bool, statistics: vec_normalize.NormalizerStatistics | None
) -> tuple[dict[str, np.ndarray], float]:
    """Our normaliser's arrays, and the factor from our network's inputs to those that the weights expect."""
    if statistics is None:  # its MLP takes an image's pixels as they are, and ours takes them in [0, 1]
        return {}, 1 if is_cnn else part.white or 1
    if is_cnn or part.classes:
        raise InputError("VecNormalize imports only for an MLP with a Box of observations.")
    scale = min(statistics.limit, _WIDEST_CLIP) / LIMIT  # makes our clipping fall where its own did
    moments = {
        "count": np.array(statistics.rows),
        "mean": statistics.mean,
        "variance": statistics.variance * scale**2,
    }
    return {f"normalizer/{part.name}/{name}": array for name, array in moments.items()}, scale


def _space(fields: dict[str, Any], is_image: bool = False, exact: bool = False) -> spaces.Space[Any]:
    """From the readable attributes, whose arrays are NumPy's printed form: abridged past 1,000 entries."""
    kind, shape = (
        fields[":type:"].split(".")[-1].strip("'>"),
        tuple(fields.get("shape") or fields.get("_shape") or ()),
    )

    def numbers(key: str) -> np.ndarray:
        values = np.array([float(n) for n in re.findall(r"-?(?:inf|\d+\.?\d*(?:e[-+]\d+)?)", fields[key])])
        if values.size == math.prod(shape):
            return values.reshape(shape)
        if exact and np.ptp(values):
            raise InputError(f"its action space's {key} is abridged. Pass the environment, as env= or --env.")
        return np.full(shape, values.max() if key == "high" else values.min())

    if kind == "Box":
        low, high = (numbers(key).astype(fields["dtype"]) for key in ("low", "high"))
        if is_image and not (np.all(low == 0) and np.all(high == high.max()) and high.max() in (1, 255)):
            raise InputError("a CNN imports only for images from 0 to 1 or to 255.")
        return spaces.Box(low, high, shape, fields["dtype"])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(numbers("nvec"))
    if kind in ("Discrete", "MultiBinary"):
        return getattr(spaces, kind)(fields["n"])
    raise InputError(f"its {kind} space does not import.")
