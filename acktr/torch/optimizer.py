"""K-FAC as a `torch.optim.Optimizer`."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from acktr.curvature.blocks import BlockOptions
from acktr.curvature.choice import DEFAULT_MAX_FACTOR_SIZE, BlockChoice, BlockChooser
from acktr.curvature.damping import ADAPTATION_PERIOD, adapted_damping
from acktr.curvature.descent import ColdStart, Descent, StepInfo
from acktr.curvature.fisher import NO_STATISTICS, Upkeep, require_estimation_mode
from acktr.curvature.layers import Layer
from acktr.curvature.parameters import Parameters
from acktr.curvature.queue import Period
from acktr.curvature.skips import DEFAULT_MAX_SKIPS, SkipWatch
from acktr.errors import CurvatureWarning, InputError, require_range, suggestion
from acktr.kfac_utils import Vectors, scale_all, scaled
from acktr.torch.arrays import computing_on
from acktr.torch.collector import Collector
from acktr.torch.engine import Engine, curvature_dtype
from acktr.torch.lookahead import Lookahead
from acktr.torch.passes import as_predictions, own_randomness, plan_estimate
from acktr.torch.replicas import Replicas
from acktr.torch.structure import Findings, Structure

_STATE_FORMAT = 1
_SHARED = ("max_kl", "damping", "momentum")  # one trust region holds all groups


class KFAC(torch.optim.Optimizer):
    """Natural-gradient steps, with momentum, inside a KL trust region. The layers need no registration.

        prediction = torch.distributions.Categorical(logits=model(x))
        optimizer.update_statistics(prediction)
        (-prediction.log_prob(y).mean()).backward()
        optimizer.step()

    Args:
        model: the module to train. Its hooks see the forward passes that follow.
        lr: the longest step, in natural gradients.
        max_kl: the bound on a step's KL. None turns the trust region off.
        params: the parameters or parameter groups, if not all the model's. A group may have its own `lr`
            and `weight_decay`.
        weight_decay: c adds c·W to the gradient, and c to that block's damping.
        measure_kl: measure each step's real KL with the closure, and rescale the step to hold the bound.
        adapt_damping: every fifth step, adapt the damping to the change of the closure's loss.
        blocks: the block for some parameters, by their names in the model.
        process_group: of `torch.distributed`, over which the statistics are summed. By default it is that of
            a `DistributedDataParallel` model, and otherwise the default group.

    The other arguments are those of `acktr.KfacOptimizer`.
    """

    param_groups: list[dict[str, Any]]

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.25,
        max_kl: float | None = 1e-3,
        damping: float = 1e-2,
        factored_damping: bool = True,
        momentum: float = 0.9,
        estimation_mode: str = "gradients",
        measure_kl: bool = False,
        *,
        params: Iterable[Any] | None = None,
        weight_decay: float = 0.0,
        adapt_damping: bool = False,
        stats_decay: float = 0.95,
        balance_damping: bool = True,
        join_biases: bool = True,
        blocks: Mapping[str, BlockChoice] | None = None,
        default_blocks: Mapping[str, BlockChoice] | None = None,
        max_factor_size: int = DEFAULT_MAX_FACTOR_SIZE,
        subsample: int | None = None,
        decompose_every: Period | None = None,
        decomposition_lag: int | None = None,
        check: bool = True,
        seed: int = 0,
        max_skips: int | None = DEFAULT_MAX_SKIPS,
        process_group: Any = None,
    ) -> None:
        self._arguments = {k: v for k, v in locals().items() if k not in ("self", "params", "__class__")}
        if not isinstance(model, nn.Module):
            raise InputError("KFAC needs the model itself, to find its layers: KFAC(model, params=groups).")
        require_estimation_mode(estimation_mode)
        require_range("subsample", subsample, 1)
        require_range("seed", seed, 0)
        if measure_kl and max_kl is None:
            raise InputError("measure_kl needs a max_kl to hold.")
        names = dict(model.named_parameters(remove_duplicate=False))
        for name in set(blocks or ()) - set(names):
            raise InputError(
                f"blocks names {name}, which is no parameter of the model.{suggestion(name, names)}"
            )

        self._model, self._mode, self._seed, self._subsample = model, estimation_mode, seed, subsample
        self._measures_kl, self._adapts_damping, self._needs_check = measure_kl, adapt_damping, check
        self._blocks = {id(names[name]): choice for name, choice in (blocks or {}).items()}
        self._new_options = functools.partial(
            BlockOptions,
            factored=factored_damping,
            balanced=balance_damping,
            max_factor_size=max_factor_size,
            max_rows=subsample and 100 * subsample,
        )
        self._new_chooser = functools.partial(
            BlockChooser, by_kind=default_blocks or {}, join_biases=join_biases
        )
        self._upkeep = Upkeep(stats_decay, decompose_every, decomposition_lag)
        self._skips = SkipWatch(max_skips)
        self._replicas = Replicas(process_group or getattr(model, "process_group", None))

        self.last_step: StepInfo | None = None
        self._engine: Engine | None = None  # until the first batch
        self._findings, self._batches = Findings(), 0
        self._reached: set[Layer] = set()  # by any prediction so far
        self._warned: set[str] = set()
        defaults = {"lr": lr, "max_kl": max_kl, "damping": damping, "momentum": momentum}
        super().__init__(
            model.parameters() if params is None else params, defaults | {"weight_decay": weight_decay}
        )
        self._chooser(lambda: None)  # refuses an unknown block now
        self._collector = Collector(model)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._shared_settings()
        except InputError:
            self.param_groups.pop()
            raise
        self._parameters = [p for group in self.param_groups for p in group["params"]]
        if hasattr(self, "_collector"):  # the model may have gained modules too
            self._collector = Collector(self._model)

    def update_statistics(
        self, *predictions: Distribution | Sequence[Distribution], targets: Any = None
    ) -> None:
        """Estimates the curvature from the predictions of the latest forward pass. Call it before `backward`.

        Each distribution counts as the mean over its `batch_shape`. The calls between two steps make one
        batch together. The `empirical` mode needs `targets`: a tensor, or a list with one per prediction.
        """
        heads = as_predictions(predictions)
        targets = [targets] if isinstance(targets, Tensor) else list(targets or ())
        if len(targets) != (len(heads) if self._mode == "empirical" else 0):
            raise InputError(
                "The empirical mode needs targets= with one tensor per prediction, and no other takes any."
            )
        device, entropy = self._device(), [self._seed, self._batches, self._replicas.rank]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        with computing_on(device), own_randomness(device, seed):
            with torch.enable_grad():
                estimate = plan_estimate(heads, self._mode, targets)
            reach = self._collector.reach(estimate)
            findings = self._collector.findings(self._findings, self._parameters, reach, estimate)
            if self._engine is None or findings != self._findings or self._has_moved():
                self._rebuild(findings)
            assert self._engine
            structure, dtype = self._engine.structure, self._engine.parameters.dtype
            if self._needs_check:
                with torch.enable_grad():  # a single pass must reach every head
                    trial = plan_estimate(heads, "curvature_prop", ()) if self._mode == "exact" else estimate
                self._needs_check = not self._collector.check(structure, trial, dtype)
            activities, _ = self._collector.collect(structure, reach, estimate, dtype, self._subsample)
            self._engine.add(activities)
        self._batches += 1
        for layer in activities.keys() - self._reached:
            self._reached.add(layer)
            self._warn_if_unknown(structure, layer)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step on the parameters' gradients. `last_step` then tells what it did.

        The closure is PyTorch's usual one, unless `measure_kl` or `adapt_damping` is on. Then it is run
        several times without gradients, and returns the predictions, the loss, or (loss, predictions).
        """
        looks_ahead, loss = self._measures_kl or self._adapts_damping, None
        if looks_ahead and closure is None:
            raise InputError(
                "With measure_kl or adapt_damping, step needs a closure that runs the batch again."
            )
        if closure and not looks_ahead:
            with torch.enable_grad():
                loss = closure()
            if isinstance(loss, Distribution):
                raise InputError(
                    "The closure's predictions are of use only with KFAC(model, measure_kl=True)."
                )
        engine = self._ready()
        lookahead = None
        if looks_ahead and closure:
            like = self._parameters[0].new_zeros((), dtype=engine.parameters.dtype)
            lookahead = Lookahead(closure, self._model, like, self._replicas)
        # Inference mode makes each small op cheaper, but the user's closure might keep a tensor of it.
        with torch.inference_mode(lookahead is None), computing_on(self._device()):
            self._descend(engine, lookahead)
        self._collector.release()
        return loss

    def multiply(self, vectors: Iterable[Tensor | None], power: float = -1) -> list[Tensor | None]:
        """The damped curvature to any power, times one vector for each of `model.parameters()`.

        There is no clip. The result is None where a vector is None, and for a parameter that is not trained.
        """
        vectors, order = list(vectors), [*dict.fromkeys([*self._model.parameters(), *self._parameters])]
        if len(vectors) != len(order):
            raise InputError(f"Expected {len(order)} vectors, one for each parameter; got {len(vectors)}.")
        for name, parameter, vector in zip(self._names(order), order, vectors, strict=True):
            if vector is not None and vector.shape != parameter.shape:
                raise InputError(
                    f"The vector for {name} has shape {list(vector.shape)}, not {list(parameter.shape)}."
                )
        engine, given = self._ready(), dict(zip(order, vectors, strict=True))
        with computing_on(self._device()):
            own = [
                v if (v := given[p]) is None else scaled(v, 1, engine.parameters.dtype)
                for p in self._parameters
            ]
            products = engine.structure.gathered(engine.fisher.multiply(engine.structure.viewed(own), power))
        found = dict(zip(self._parameters, products, strict=True))
        return [found.get(parameter) for parameter in order]

    def describe(self) -> str:
        """A table of each parameter's block, factor sizes and memory."""
        if self._engine is None:
            return "No batch has been seen yet, so the layers are unknown. Call update_statistics first."
        return self._engine.fisher.describe()

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's usual entries, and under `curvature` the factors, the momentum and the counters."""
        stored = super().state_dict()
        if self._engine:
            stored["curvature"] = {
                "format": _STATE_FORMAT,
                "findings": [sorted(positions) for positions in self._findings],
                "batches": self._batches,
                "tensors": self._engine.tensors(),
            }
        return stored

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """If the state does not fit, nothing changes."""
        if any(name not in group for group in state_dict["param_groups"] for name in _SHARED):
            raise InputError("This state is another kind of optimizer's.")
        stored, groups = state_dict.get("curvature"), self.param_groups
        if stored and stored["format"] > _STATE_FORMAT:
            raise InputError("This state was saved by a newer acktr. Upgrade it.")
        super().load_state_dict(state_dict)
        findings, engine = Findings(*map(frozenset, stored["findings"] if stored else ())), None
        if stored:
            try:
                with computing_on(self._device()):
                    engine = self._new_engine(findings)
                    if "descent/velocities/0" in stored["tensors"]:  # a scheduler may since have set it to 0
                        engine.descent.set_momentum(0.5)
                    engine.restore(stored["tensors"])
            except InputError:
                self.param_groups = groups
                raise
        self._engine, self._findings, self._batches = engine, findings, stored["batches"] if stored else 0
        self._reached = set(engine.structure.layers if engine else ())

    def __getstate__(self) -> dict[str, Any]:
        return {"arguments": self._arguments | {"params": self.param_groups}, "stored": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "arguments" not in state:  # `load_state_dict` comes this way too
            super().__setstate__(state)
            return
        KFAC.__init__(self, **state["arguments"])
        self.load_state_dict(state["stored"])

    def _descend(self, engine: Engine, lookahead: Lookahead | None) -> None:
        fisher, descent = engine.fisher, engine.descent
        # A view is taken anew, since `parameter.data = …` gives a parameter other memory.
        engine.parameters.values = engine.structure.viewed([p.detach() for p in self._parameters])
        gradients = self._gradients(engine)
        proposal = descent.propose(fisher, gradients)
        adapts = self._adapts_damping and (int(descent.iterations) + 1) % ADAPTATION_PERIOD == 0
        before = lookahead.loss() if lookahead and adapts else None

        kl_from_now = lookahead.kl_from_now if lookahead and self._measures_kl else None
        self.last_step = info = descent.apply(fisher, proposal, kl_from_now)
        self._skips.step(info.skipped, lambda: descent.explain_skip(fisher, info.vFv))

        if lookahead and before is not None and not info.skipped:
            steps = scale_all(proposal.steps, info.scale / proposal.scale)
            change = lookahead.loss(has_moved=True) - before
            raw = [g if g is None else scaled(g, 1, engine.parameters.dtype) for g in self._grads()]
            damping = adapted_damping(descent.damping(), fisher, engine.structure.viewed(raw), steps, change)
            for group in self.param_groups:
                group["damping"] = float(damping)

    def _grads(self) -> list[Tensor | None]:
        return [p.grad if p.requires_grad else None for p in self._parameters]

    def _gradients(self, engine: Engine) -> Vectors:
        """A group's share r of the largest rate multiplies its gradient, and so its step."""
        largest, given = max(float(group["lr"]) for group in self.param_groups), iter(self._grads())
        gradients: list[Tensor | None] = []
        for group in self.param_groups:
            share, decay = float(group["lr"]) / largest if largest else 1, group["weight_decay"]
            for parameter, gradient in zip(group["params"], given, strict=False):
                if gradient is not None:
                    gradient = (decay * parameter).add_(gradient) if decay else gradient
                    gradient = scaled(gradient, 1 if share == 1 else share, engine.parameters.dtype)
                gradients.append(gradient)
        viewed = engine.structure.viewed(gradients)
        if all(gradient is None for gradient in viewed):
            raise InputError("No parameter has a gradient. Call backward on the loss before step.")
        if len(self._reached) < len(engine.structure.layers):
            for layer in set(engine.structure.layers) - self._reached:
                if viewed[layer.pieces[0].variable] is not None:
                    self._warn(
                        f"{layer.name} has a gradient, but no prediction depends on it, so its curvature is "
                        "only the damping. Pass the distribution that it feeds to update_statistics."
                    )
        return viewed

    def _ready(self) -> Engine:
        """The engine, with the groups' present settings and the statistics so far."""
        if self._engine is None:
            raise RuntimeError(f"{NO_STATISTICS}, with update_statistics(prediction) before backward.")
        with computing_on(self._device()):
            if self._has_moved():
                self._rebuild(self._findings)
            engine = self._engine
            engine.configure(*self._shared_settings())
            if engine.settle(self._replicas):
                self._skips.statistics(engine.fisher.last_update_finite)
        return engine

    def _shared_settings(self) -> tuple[float, float, float, float]:
        """The largest learning rate, the KL bound, the damping and the momentum."""
        first = self.param_groups[0]
        for group in self.param_groups:
            for name in ("lr", "weight_decay", "max_kl", "damping"):
                require_range(name, group[name], 0)
            require_range("momentum", group["momentum"], 0, below=1)
            for name in _SHARED:
                if group[name] != first[name]:
                    raise InputError(f"All groups must have one {name}. Only lr and weight_decay may differ.")
        rate = max(float(group["lr"]) for group in self.param_groups)
        return (
            rate,
            math.inf if first["max_kl"] is None else first["max_kl"],
            first["damping"],
            first["momentum"],
        )

    def _device(self) -> torch.device:
        return self._parameters[0].device

    def _has_moved(self) -> bool:
        """Whether the model has gone to another device or precision."""
        assert self._engine
        kept = self._engine.descent.iterations.device, self._engine.parameters.dtype
        return kept != (self._device(), curvature_dtype(self._parameters))

    def _rebuild(self, findings: Findings) -> None:
        """With other layers, the curvature and the momentum start anew."""
        old, self._engine = self._engine, self._new_engine(findings)
        if old and findings == self._findings:
            self._engine.restore(old.tensors())
        elif old:
            self._engine.descent.iterations.copy_(old.descent.iterations)
            self._engine.descent.skipped_steps.copy_(old.descent.skipped_steps)
            self._reached = set()
        self._findings = findings

    def _new_engine(self, findings: Findings) -> Engine:
        if len(devices := {parameter.device for parameter in self._parameters}) > 1:
            raise InputError(f"The parameters must be on one device, not on {sorted(map(str, devices))}.")
        groups = [index for index, group in enumerate(self.param_groups) for _ in group["params"]]
        chooser = self._chooser(lambda: descent.damping())
        names = self._names(self._parameters)
        structure = Structure(self._parameters, names, groups, self._collector.sites, findings, chooser)
        values = structure.viewed([parameter.detach() for parameter in self._parameters])
        parameters = Parameters(values, curvature_dtype(self._parameters), constraints={})
        descent: Descent = Descent(parameters, *self._shared_settings(), ColdStart(0, None, None))
        return Engine(structure, parameters, descent, self._upkeep)

    def _chooser(self, damping: Callable[[], Any]) -> BlockChooser:
        chosen = {i: self._blocks[id(p)] for i, p in enumerate(self._parameters) if id(p) in self._blocks}
        decays = [group["weight_decay"] for group in self.param_groups for _ in group["params"]]
        options = self._new_options(damping, curvature_dtype(self._parameters))
        return self._new_chooser(options, by_variable=chosen, weight_decay=dict(enumerate(decays)))

    def _names(self, parameters: Sequence[Tensor]) -> list[str]:
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        return [names.get(id(p), f"parameter {position}") for position, p in enumerate(parameters)]

    def _warn_if_unknown(self, structure: Structure, layer: Layer) -> None:
        """A parameter whose block the user chose needs no warning."""
        chooser, variable = structure.chooser(), layer.pieces[0].variable
        if layer.kind == "opaque" and variable not in chooser.by_variable and "opaque" not in chooser.by_kind:
            self._warn(
                f"{layer.name} gets a diagonal block: K-FAC knows no layer that uses it in this way. "
                f"To accept that, pass blocks={{{layer.name!r}: 'naive_diagonal'}}."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, CurvatureWarning, stacklevel=3)
