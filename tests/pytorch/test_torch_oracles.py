"""The results of stable-baselines and tensorflow/kfac, which are stored in TensorFlow's layouts."""

import math

import numpy as np
import torch
from oracles import assert_matches, cases
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional
from torch_helpers import Net, blocks_of, estimated, unit_normal

from acktr.kfac_utils import Moment
from acktr.torch import KFAC


def tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def to_torch(values, module):
    """A kernel goes from [*window, in, out] to [out, in, *window]."""
    values = tensor(values)
    if isinstance(module, nn.Conv2d) and values.ndim == 4:
        kernel = values.flatten(2)[:, :, None] if module.groups > 1 else values
        return kernel.permute(3, 2, 0, 1).contiguous()
    return values.t().contiguous() if isinstance(module, nn.Linear) else values


def from_torch(values, module):
    if values.ndim == 4:
        return values.permute(2, 3, 1, 0)
    return values.t() if isinstance(module, nn.Linear) else values


def module_for(kernel, has_bias, strides=1, dilations=1, is_depthwise=False):
    *window, fan_in, fan_out = np.shape(kernel)
    if not window:
        return nn.Linear(fan_in, fan_out, has_bias)
    groups = fan_in if is_depthwise else 1
    return nn.Conv2d(fan_in, groups * fan_out, window, strides, 0, dilations, groups, has_bias)


def apply(module, x, padding=None):
    """On channels-last images, padded as TensorFlow does."""
    if not isinstance(module, nn.Conv2d | nn.BatchNorm2d):
        return module(x)
    x = x.movedim(-1, 1)
    if padding == "SAME":
        axes = zip(x.shape[2:], module.kernel_size, module.stride, module.dilation, strict=True)
        totals = [max((math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
        x = functional.pad(x, [side for total in totals[::-1] for side in (total // 2, total - total // 2)])
    return module(x).movedim(1, -1)


def parameters_of(modules):
    """By the files' names, each with its module."""
    parts = {"weight": "kernel", "bias": "bias"}
    return {f"{name}/{parts[n]}": (p, m) for name, m in modules.items() for n, p in m.named_parameters()}


def network(case):
    """The model, a function that gives its predictions, and their targets."""
    model = nn.ModuleDict()
    for layer in case["layers"]:
        model[layer["name"]] = module = module_for(layer["kernel"], "bias" in layer, layer.get("strides"))
        for parameter, part in zip(module.parameters(), ("kernel", "bias"), strict=False):
            parameter.data = to_torch(layer[part], module)
    activations = {"none": torch.clone, "tanh": torch.tanh, "relu": torch.relu}

    def predict():
        outputs = {"inputs": tensor(case["inputs"])}
        for layer in case["layers"]:
            x = outputs[layer["input"]]
            y = apply(
                model[layer["name"]], x if layer["type"] == "conv" else x.flatten(1), layer.get("padding")
            )
            outputs[layer["name"]] = activations[layer["activation"]](y)
        value = [Normal(outputs["value"], math.sqrt(case["value_variance"]))] if "value" in outputs else []
        return [Categorical(logits=outputs["policy"]), *value]

    return model, predict, [tensor(case[key]) for key in ("actions", "value_targets") if key in case]


def factors_by_parameter(optimizer):
    """Those of the first batch, under the files' name for each block's first parameter."""
    names = [n.split()[0].replace(".weight", ".kernel").replace(".", "/") for n in blocks_of(optimizer)]
    means = [[moment.total / moment.count for moment in moments] for moments in optimizer._engine._pending]
    return dict(zip(names, means, strict=True))


def products(optimizer, parameters, vector):
    """F v and F⁻¹ v, under the files' names."""
    given = [to_torch(vector[name], module) for name, (_, module) in parameters.items()]
    return {
        key: {
            name: from_torch(product, parameters[name][1])
            for name, product in zip(parameters, optimizer.multiply(given, power), strict=True)
        }
        for key, power in (("multiply", 1), ("multiply_inverse", -1))
    }


@cases("statistics")
def test_statistics(case):
    (model, predict, targets), reduced = network(case), case["settings"]["approx_t2"]
    optimizer = estimated(
        model,
        predict,
        targets,
        estimation_mode="empirical",
        join_biases=any(entry["joined_bias"] for entry in case["layout"].values()),
        default_blocks={"conv": "reduced_kronecker" if reduced else "kronecker"},
    )
    locations = {layer["name"]: 1 if reduced else layer["locations"] for layer in case["layers"]}
    factors = []
    for name, found in factors_by_parameter(optimizer).items():
        entry, T = case["layout"][name], locations[name.split("/")[0]]
        rescaled = [found[0] / T, found[1] * T] if entry["input_factors"] else found
        factors += zip(entry["input_factors"] + entry["output_factors"], rescaled, strict=True)
    assert {name for name, _ in factors} == set(case["expected"]["factors"])
    for name, factor in factors:
        assert_matches(factor.numpy(), case["expected"]["factors"][name], "statistics")


@cases("estimator")
def test_estimator(case):
    (model, predict, targets), mode = network(case), case["estimation_mode"]
    targets = targets if mode == "empirical" else None
    optimizer = estimated(model, predict, targets, estimation_mode=mode, damping=case["damping"])
    factors, parameters = factors_by_parameter(optimizer), parameters_of(model)
    vector = {f"{name}/{part}": v for name, parts in case["vector"].items() for part, v in parts.items()}
    results = products(optimizer, parameters, vector)
    for layer in case["layers"]:
        name = layer["name"]
        got = {
            k: {part: r[f"{name}/{part}"].numpy() for part in case["vector"][name]}
            for k, r in results.items()
        }
        a, g = factors[f"{name}/kernel"]
        got["factors"] = {"A": a.numpy(), "G": g.numpy() / layer["locations"]}
        assert_matches(got, case["expected"][name], "estimator")


def back_propagating(model, outputs, gradients, **options):
    """An optimizer that has seen exactly those gradients at the outputs."""
    targets = outputs(model).detach() - gradients
    optimizer = KFAC(model, estimation_mode="empirical", **options)
    optimizer.update_statistics(unit_normal(outputs(model)), targets=targets)
    return optimizer


def layer_for(case):
    family, vector = case["block"].split("_")[0], case["vector"]
    if family == "embedding":
        return nn.Embedding(*np.shape(vector["kernel"]))
    if family == "scale":  # with a mean of 0 and a variance of 1, it only scales and shifts
        is_image = np.ndim(case["towers"][0]["inputs"]) == 4
        norm = (nn.BatchNorm2d if is_image else nn.BatchNorm1d)(len(vector["scale"]), eps=1e-12).eval()
        norm.bias.requires_grad_("shift" in vector)
        return norm
    shape = case.get("strides"), case.get("dilations"), family == "depthwise"
    return module_for(vector["kernel"], "bias" in vector, *shape)


@cases("blocks")
def test_block(case):
    name, vector = case["block"], case["vector"]
    if name.startswith("naive"):
        check_naive_block(case)
        return
    model = layer_for(case)
    dtype = torch.int64 if isinstance(model, nn.Embedding) else torch.float32
    inputs = [tensor(tower["inputs"]).to(dtype) for tower in case["towers"]]
    choices = {
        "embedding_kronecker": "embedding",
        "dense_series_1": "series_symmetric",
        "dense_series_2": "series_long",
    }
    optimizer = back_propagating(
        model,
        lambda model: torch.cat([apply(model, x, case.get("padding")) for x in inputs]),
        torch.cat([tensor(tower["output_grads"]) for tower in case["towers"]]),
        damping=case["damping"],
        blocks={n: choices.get(name, name.split("_")[-1]) for n, _ in model.named_parameters()},
    )
    given = [to_torch(values, model) for values in vector.values()]
    given += [None] * (len([*model.parameters()]) - len(given))
    for key in case["expected"].keys() - {"factors"}:
        power = {"multiply": 1, "multiply_inverse": -1}[key]
        for part, product in zip(vector, optimizer.multiply(given, power), strict=False):
            assert_matches(from_torch(product, model).numpy(), case["expected"][key][part], "blocks")


def check_naive_block(case):
    """One opaque parameter whose gradient, from the only example that has one, is the case's batch sum."""

    def joined(parts):
        return torch.cat([tensor(parts[part]).flatten() for part in case["vector"]])

    summed, examples = joined(case["summed_gradient"]), case["batch_size"]
    optimizer = back_propagating(
        Net(
            lambda net: net.weights.sinh().expand(examples, -1),
            weights=nn.Parameter(torch.zeros_like(summed)),
        ),
        lambda model: model(),
        torch.eye(examples, 1) * summed,
        damping=case["damping"],
        blocks={"weights": case["block"].removeprefix("naive_")},
    )
    for key, power in (("multiply", 1), ("multiply_inverse", -1)):
        [product] = optimizer.multiply([joined(case["vector"])], power)
        assert_matches(product.numpy(), joined(case["expected"][key]).numpy(), "blocks")


@cases("precondition")
def test_precondition(case):
    settings, layout, gradients = case["settings"], case["layout"], case["gradients"]
    kernels = {name.split("/")[0]: g for name, g in gradients.items() if name.endswith("kernel")}
    model = nn.ModuleDict({name: module_for(g, f"{name}/bias" in gradients) for name, g in kernels.items()})
    parameters = parameters_of(model)
    assert set(parameters) == set(gradients)
    factor_names = {name: entry["input_factors"] + entry["output_factors"] for name, entry in layout.items()}
    by_count = {0: "identity", 1: "full", 2: "kronecker", 3: "channel_factored"}
    own = [name for name in parameters if not layout[name]["joined_kernel"]]
    groups = [  # a group for each block keeps a bias apart where the case does
        {
            "params": [parameters[n][0] for n in (name, layout[name]["joined_bias"]) if n],
            "weight_decay": settings["weight_decay"].get(name, 0),
        }
        for name in own
    ]
    optimizer = KFAC(
        model,
        lr=settings["learning_rate"],
        max_kl=settings["clip_kl"] / 2,
        damping=settings["epsilon"],
        factored_damping=settings["factored_damping"],
        momentum=0,
        params=groups,
        blocks={n.replace("kernel", "weight").replace("/", "."): by_count[len(factor_names[n])] for n in own},
    )
    optimizer.update_statistics([unit_normal(m(torch.ones(2, *m.weight.shape[1:]))) for m in model.values()])
    optimizer._engine._pending = [
        [Moment(tensor(case["factors"][factor]), tensor(1)) for factor in factor_names[name]]
        for name in factors_by_parameter(optimizer)
    ]
    for name, (parameter, module) in parameters.items():
        parameter.data.zero_()
        parameter.grad = to_torch(gradients[name], module)
    optimizer.step()
    updates = {
        n: from_torch(p.detach(), m).numpy() / -settings["learning_rate"] for n, (p, m) in parameters.items()
    }
    assert_matches(
        {"updates": updates, "vFv": optimizer.last_step.vFv.numpy()}, case["expected"], "precondition"
    )
    assert bool(optimizer.last_step.scale < 1) == case["clip_binds"]
