"""The results of stable-baselines and tensorflow/kfac, through the public optimizer."""

import math

import numpy as np
import pytest
import tensorflow as tf
from kfac_helpers import estimated, with_output_gradients
from oracles import assert_matches, cases

from acktr import KfacOptimizer
from acktr.distributions import Categorical, Gaussian
from acktr.kfac_utils import Moment


def tensor(values):
    return tf.constant(values, tf.float32)


def block_order(optimizer):
    """The first variable of each block, in the order of the statistics."""
    return [line.split()[0] for line in optimizer.describe().splitlines()[1:-1]]


def precondition(case):
    settings, layout = case["settings"], case["layout"]
    variables = {
        name: tf.Variable(tf.zeros_like(tensor(g)), name=name) for name, g in case["gradients"].items()
    }
    factor_names = {name: entry["input_factors"] + entry["output_factors"] for name, entry in layout.items()}

    def loss_fn():
        """Each variable in a layer of its own, which only has to give it the right shape of block."""
        outputs = []
        for name, entry in layout.items():
            shape = variables[name].shape
            if entry["joined_kernel"]:
                continue
            if not entry["input_factors"]:
                output = tf.ones([2, shape.num_elements()]) + tf.reshape(variables[name], [-1])
            elif shape.rank == 4:
                output = tf.nn.conv2d(tf.ones([2, *shape[:3]]), variables[name], 1, "VALID")
            else:
                output = tf.ones([2, shape[0]]) @ variables[name]
            outputs.append(output + variables[entry["joined_bias"]] if entry["joined_bias"] else output)
        return 0.0, [Gaussian(tf.concat([tf.reshape(output, [2, -1]) for output in outputs], axis=1))]

    by_count = {0: "identity", 1: "full", 2: "kronecker", 3: "channel_factored"}
    optimizer = KfacOptimizer(
        loss_fn,
        variables.values(),
        learning_rate=settings["learning_rate"],
        max_kl=settings["clip_kl"] / 2,
        damping=settings["epsilon"],
        factored_damping=settings["factored_damping"],
        weight_decay=settings["weight_decay"],
        blocks={
            name: by_count[len(f)] for name, f in factor_names.items() if not layout[name]["joined_kernel"]
        },
    )
    optimizer.build()
    optimizer.apply_statistics(
        [
            [Moment(tensor(case["factors"][f]), tensor(1)) for f in factor_names[v]]
            for v in block_order(optimizer)
        ]
    )
    gradients, ordered = [tensor(case["gradients"][name]) for name in variables], list(variables.values())
    updates = optimizer.getKfacPrecondUpdates(gradients, ordered)
    vFv = optimizer.propose_step(zip(gradients, ordered, strict=True)).vFv
    return {"updates": dict(zip(variables, updates, strict=True)), "vFv": vFv}


@cases("precondition")
def test_precondition(case):
    result = precondition(case)
    assert_matches(result, case["expected"], "precondition")
    assert bool(result["vFv"] > case["settings"]["clip_kl"]) == case["clip_binds"]


def network(case):
    """The loss function and the variables of a case's network."""
    variables = {
        f"{layer['name']}/{part}": tf.Variable(tensor(layer[part]), name=f"{layer['name']}/{part}")
        for layer in case["layers"]
        for part in ("kernel", "bias")
        if part in layer
    }
    activations = {"none": tf.identity, "tanh": tf.tanh, "relu": tf.nn.relu}

    def loss_fn(inputs):
        outputs = {"inputs": inputs}
        for layer in case["layers"]:
            x, kernel = outputs[layer["input"]], variables[f"{layer['name']}/kernel"]
            if layer["type"] == "conv":
                y = tf.nn.conv2d(x, kernel, layer["strides"], layer["padding"])
            else:
                y = tf.reshape(x, [x.shape[0], -1]) @ kernel
            y = y + variables[f"{layer['name']}/bias"] if "bias" in layer else y
            outputs[layer["name"]] = activations[layer["activation"]](y)
        heads = [Categorical(outputs["policy"], targets=case["actions"])]
        if "value" in outputs:
            std = math.sqrt(case["value_variance"])
            heads.append(Gaussian(outputs["value"], std, targets=case["value_targets"]))
        return -sum(tf.reduce_mean(head.log_prob(head.targets)) for head in heads), heads

    return loss_fn, variables


def factors_by_variable(optimizer, inputs):
    statistics = optimizer.compute_statistics(inputs)
    means = [[moment.total / moment.count for moment in moments] for moments in statistics]
    return dict(zip(block_order(optimizer), means, strict=True))


def statistics(case):
    loss_fn, variables = network(case)
    reduced = case["settings"]["approx_t2"]
    optimizer = KfacOptimizer(
        loss_fn,
        variables.values(),
        estimation_mode="empirical",
        join_biases=any(entry["joined_bias"] for entry in case["layout"].values()),
        default_blocks={"conv": "reduced_kronecker" if reduced else "kronecker"},
    )
    locations = {layer["name"]: 1 if reduced else layer["locations"] for layer in case["layers"]}
    factors = []
    for name, found in factors_by_variable(optimizer, tensor(case["inputs"])).items():
        entry, T = case["layout"][name], locations[name.split("/")[0]]
        rescaled = [found[0] / T, found[1] * T] if entry["input_factors"] else found
        factors += zip(entry["input_factors"] + entry["output_factors"], rescaled, strict=True)
    return factors


@cases("statistics")
def test_statistics(case):
    factors = statistics(case)
    assert {name for name, _ in factors} == set(case["expected"]["factors"])
    for name, factor in factors:
        assert_matches(factor, case["expected"]["factors"][name], "statistics")


def products(optimizer, vector):
    """F v and F⁻¹ v, under the files' names."""
    return {
        key: dict(zip(vector, optimizer.multiply([tensor(v) for v in vector.values()], power), strict=True))
        for key, power in (("multiply", 1), ("multiply_inverse", -1))
    }


def apply_layer(case, variables, x):
    family = case["block"].split("_")[0]
    if family == "embedding":
        return tf.gather(variables["kernel"], tf.cast(x, tf.int32))
    if family == "scale":
        return x * variables.get("scale", 1) + variables.get("shift", 0)
    if family == "dense":
        y = x @ variables["kernel"]
    else:
        convolve = tf.nn.convolution if family == "conv" else tf.nn.depthwise_conv2d
        y = convolve(
            x, variables["kernel"], [1, *case["strides"], 1], case["padding"], None, case.get("dilations")
        )
    return y + variables["bias"] if "bias" in variables else y


def block(case):
    name, vector = case["block"], case["vector"]
    variables = {part: tf.Variable(tf.zeros_like(tensor(v)), name=part) for part, v in vector.items()}
    if name.startswith("naive"):
        return naive_block(case)
    choices = {
        "embedding_kronecker": "embedding",
        "dense_series_1": "series_symmetric",
        "dense_series_2": "series_long",
    }
    choice = choices.get(name, name.split("_")[-1])

    def loss_fn():
        outputs = tf.concat(
            [apply_layer(case, variables, tensor(t["inputs"])) for t in case["towers"]], axis=0
        )
        return 0.0, [
            with_output_gradients(outputs, tf.concat([t["output_grads"] for t in case["towers"]], 0))
        ]

    options = {
        "estimation_mode": "empirical",
        "damping": case["damping"],
        "blocks": dict.fromkeys(vector, choice),
    }
    optimizer = estimated(loss_fn, variables.values(), (), **options)
    result = products(optimizer, vector)
    if choice in ("kronecker", "embedding"):
        (a, g), shape = optimizer.compute_statistics()[0], np.shape(case["towers"][0]["output_grads"])
        total = np.diag(a.total) if choice == "embedding" else a.total
        result["factors"] = {"A": total / a.count, "G": g.total / g.count / math.prod(shape[1:-1])}
    return result


def naive_block(case):
    """One opaque variable whose gradient, from the only example that has one, is the case's batch sum."""
    parts = {part: np.asarray(values) for part, values in case["vector"].items()}
    summed = np.concatenate([np.ravel(case["summed_gradient"][part]) for part in parts])
    weights = tf.Variable(tf.zeros(summed.size), name="weights")
    seeds = np.eye(case["batch_size"], 1) * summed

    def loss_fn():
        return 0.0, [with_output_gradients(tf.ones([case["batch_size"], 1]) * tf.sinh(weights), seeds)]

    options = {"damping": case["damping"], "blocks": {"weights": case["block"].removeprefix("naive_")}}
    optimizer = estimated(loss_fn, [weights], (), estimation_mode="empirical", **options)
    whole = products(optimizer, {"all": np.concatenate([values.ravel() for values in parts.values()])})
    ends = np.cumsum([values.size for values in parts.values()])[:-1]
    return {
        key: dict(zip(parts, np.split(product["all"], ends), strict=True)) for key, product in whole.items()
    }


@cases("blocks")
def test_block(case):
    assert_matches(block(case), case["expected"], "blocks")


@cases("estimator")
def test_estimator(case):
    loss_fn, variables = network(case)
    inputs = tensor(case["inputs"])
    options = {"estimation_mode": case["estimation_mode"], "damping": case["damping"]}
    optimizer = estimated(loss_fn, variables.values(), (inputs,), **options)
    vector = {name: case["vector"][name.split("/")[0]][name.split("/")[1]] for name in variables}
    results, factors = products(optimizer, vector), factors_by_variable(optimizer, inputs)
    for layer in case["layers"]:
        name = layer["name"]
        got = {
            key: {part: r[f"{name}/{part}"] for part in case["vector"][name]} for key, r in results.items()
        }
        a, g = factors[f"{name}/kernel"]
        assert_matches(
            {**got, "factors": {"A": a, "G": g / layer["locations"]}}, case["expected"][name], "estimator"
        )


@cases("quirks")
def test_peers_faults_are_not_inherited(case):
    run = {
        "precondition": precondition,
        "blocks": block,
        "statistics": lambda c: {"factors": dict(statistics(c))},
    }
    result = run[case["kind"]](case)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_matches(result, case["peer_result"], "quirks")
