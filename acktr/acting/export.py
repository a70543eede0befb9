"""A policy as one graph, from the environment's observation to its action: a SavedModel, or ONNX.

It repeats `ActorCritic.prepare`, `Behaviour.choose` and `Actions.decode`, which work in NumPy.
"""

import importlib.util
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from acktr.common.normalizers import LIMIT
from acktr.common.observations import Part
from acktr.errors import InputError, TrainingError, describe, missing_extra, one_line
from acktr.nets.layers import TENSORFLOW
from acktr.policies import ActorCritic
from acktr.runtime import loading
from acktr.runtime.files import destination, replacing, replacing_within

_OPSET = 17
_LARGEST = float(np.finfo(np.float32).max)


def export(policy: ActorCritic, path: Path) -> None:
    names = [re.sub(r"\W", "_", part.name, flags=re.ASCII).lower() for part in policy.observations.parts]
    if len(set(names)) < len(names):
        raise InputError(f"The observation's keys must differ in letters or digits: {', '.join(names)}.")
    parts = dict(zip(names, policy.observations.parts, strict=True))
    signature = [tf.TensorSpec([None, *part.shape], part.dtype, name) for name, part in parts.items()]
    if policy.masked:
        signature.append(tf.TensorSpec([None, policy.actions.size], tf.bool, "action_mask"))
    if policy.state_size:
        signature.append(tf.TensorSpec([None, policy.state_size], tf.float32, "state"))

    @tf.function(input_signature=signature, autograph=False)
    def act(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        given = {spec.name: tensor for spec, tensor in zip(signature, tensors, strict=True)}
        inputs = [_prepare(policy, part, given[name]) for name, part in parts.items()]
        state = given["state"] if policy.state_size else tf.zeros([1, 0])
        outputs, _, state, *_ = policy.networks.stepper(TENSORFLOW)(inputs, state, policy.recurrent)
        action = _decode(policy, outputs, given.get("action_mask"))
        return {"action": action} | ({"next_state": state} if policy.state_size else {})

    if path.suffix.lower() == ".onnx":
        _write_onnx(act, signature, path)
        return
    if path.exists() and not (
        path.is_dir() and ((path / "saved_model.pb").exists() or not any(path.iterdir()))
    ):
        raise InputError(
            f"{path} exists, and is no SavedModel. Choose a new folder, or a name that ends in .onnx."
        )
    module = tf.Module()
    module.weights = [v if isinstance(v, tf.Variable) else v.value for v in policy.variables.values()]
    module.backgrounds = [centred.variables for centred in policy.preprocessor.centred.values()]
    module.__call__ = act
    with replacing_within(path) as folder:
        try:
            tf.saved_model.save(module, str(folder), signatures=act)
        except tf.errors.OpError as error:
            raise TrainingError(f"Cannot write {path}: {one_line(error)}") from error


def _write_onnx(act: Any, signature: list[tf.TensorSpec], path: Path) -> None:
    if not importlib.util.find_spec("tf2onnx"):
        raise missing_extra("ONNX", "onnx")
    destination(path)  # refuses a wrong path before the conversion
    import onnx
    import tf2onnx

    try:
        with loading.silenced():
            model = tf2onnx.convert.from_function(act, signature, opset=_OPSET)[0]
        onnx.checker.check_model(model)  # the converter only logs an op that it lacks
    except Exception as error:
        raise InputError(
            f"This network does not convert to ONNX; export a SavedModel. {describe(error)}"
        ) from error
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _prepare(policy: ActorCritic, part: Part, batch: tf.Tensor) -> tf.Tensor:
    if policy.preprocessor.is_image(part):
        return tf.cast(batch, tf.float32)  # what the networks do with bytes does not convert to ONNX
    rows = tf.cast(tf.reshape(batch, [-1, math.prod(part.shape)]), tf.int64 if part.classes else tf.float64)
    if part.classes:
        elements, values = part.categories
        return tf.cast(tf.equal(tf.gather(rows, elements, axis=1), values), tf.float32)
    if moments := policy.preprocessor.moments.get(part.name):
        scores = (rows - moments.mean) * moments.inverse_std
        inside = _clip(scores, -LIMIT, LIMIT)
        excess = tf.cast(_clip(scores - inside, -_LARGEST, _LARGEST), tf.float32)
        tail = 0 if policy.preprocessor.clips else tf.sign(excess) * tf.math.log(1 + tf.abs(excess))
        return tf.cast(inside, tf.float32) + tail
    return tf.cast((rows - part.black) / (part.white or 1), tf.float32)


def _decode(policy: ActorCritic, outputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    actions = policy.actions
    if actions.classes:
        scores = outputs if mask is None else tf.where(mask, outputs, np.finfo(np.float32).min)
        inside = tf.argmax(tf.gather(scores, actions.slots, axis=1), axis=-1) + np.array(actions.starts)
    else:
        centre, radius, low, high = actions.geometry
        outputs = outputs if policy.units is None else outputs * policy.units
        inside = _clip(tf.cast(outputs, tf.float64) * radius + centre, low, high)
        inside = inside if actions.dtype.startswith("float") else tf.round(inside)
    return tf.reshape(tf.cast(inside, actions.dtype), [-1, *actions.shape])


def _clip(values: tf.Tensor, low: Any, high: Any) -> tf.Tensor:
    """The converter would take `tf.minimum` and `tf.maximum` through single precision."""
    low, high = tf.constant(low, tf.float64), tf.constant(high, tf.float64)
    return tf.where(values < low, low, tf.where(values > high, high, values))
