"""Readers for modules that PyTorch runs as one fused op, within which no hook sees a layer.

The user's own pass stays fused. For the statistics, the call is computed again in plain ops, without
dropout, and the vectors that reached its outputs are back-propagated through those.
"""

import abc
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from acktr.torch.arrays import map_nested
from acktr.torch.hooks import Call
from acktr.torch.readers import Gradients, ModuleSite, Reader, Tap, dense_site, stacked, view_of


class _Product(NamedTuple):
    """The rows of a dense layer in a replay. Both tensors are [T, B, ...]."""

    site: ModuleSite
    inputs: Tensor
    outputs: Tensor  # or whatever gets the same gradient
    valid: Tensor | None = None  # [T, B]


class _Replay(Reader):
    def taps(self, call: Call, gradients: Gradients, batch_size: int) -> list[Tap]:
        dtype, passes = next((g.dtype, len(g)) for g in gradients.values())
        args, kwargs = call.args_and_kwargs()
        given = inspect.signature(self.module.forward).bind(*args, **kwargs)
        given.apply_defaults()

        def widened(value: Any) -> Any:
            return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

        self._dtype = dtype
        products: list[_Product] = []
        outputs: list[Any] = []
        with torch.enable_grad():
            map_nested(outputs.append, self._replay(products, *map_nested(widened, given.args)))
        ends, places = [outputs[position] for position in gradients], [each.outputs for each in products]
        by_pass = [
            torch.autograd.grad(
                ends, places, [g[index] for g in gradients.values()], retain_graph=True, allow_unused=True
            )
            for index in range(passes)
        ]
        is_exact, taps = not (call.was_training and getattr(self.module, "dropout", None)), []
        for product, own in zip(products, zip(*by_pass, strict=True), strict=True):
            if (g := stacked(own, dtype)) is not None:
                a = product.inputs.detach().transpose(0, 1)
                weights = None if product.valid is None else product.valid.t().to(dtype)
                taps.append(Tap(product.site, a, g.transpose(1, 2), weights=weights, is_exact=is_exact))
        return taps

    @abc.abstractmethod
    def _replay(self, products: list[_Product], *arguments: Any) -> Any:
        """What the module's `forward` returns. It adds each dense layer's rows to `products`."""

    def _constant(self, parameter: Tensor | None) -> Any:
        return None if parameter is None else parameter.detach().to(self._dtype)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, self._constant(weight), self._constant(bias)).requires_grad_()


class AttentionReader(_Replay):
    """Four dense layers: for the queries, the keys, the values and the output."""

    def sites(self) -> list[ModuleSite]:
        module, bias = self.module, self.module.in_proj_bias
        if module.in_proj_weight is not None:
            inward = [dense_site(module.in_proj_weight, bias, part, 3) for part in range(3)]
        else:
            inward = [
                dense_site(w, None)._replace(bias=view_of(bias, i, 3)) for i, w in enumerate(self._kernels())
            ]
        return [*inward, dense_site(module.out_proj.weight, module.out_proj.bias)]

    def _kernels(self) -> Sequence[Tensor]:
        module = self.module
        if module.in_proj_weight is not None:
            return module.in_proj_weight.chunk(3)
        return module.q_proj_weight, module.k_proj_weight, module.v_proj_weight

    def _replay(self, products: list[_Product], *arguments: Any) -> Any:
        query, key, value, key_padding_mask, need_weights, attn_mask, averages, is_causal = arguments
        module, is_batched = self.module, query.ndim == 3
        *sites, last_site = self.sites()
        if not is_batched:
            query, key, value = (x[:, None] for x in (query, key, value))
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        elif module.batch_first:
            query, key, value = (x.transpose(0, 1) for x in (query, key, value))
        biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
        for site, x, kernel, bias in zip(sites, (query, key, value), self._kernels(), biases, strict=True):
            products.append(_Product(site, x, self._linear(x, kernel, bias)))

        # With identities for its own four layers, PyTorch's function does only the attention between them.
        identity = torch.eye(module.embed_dim, dtype=self._dtype, device=query.device)
        attended, attention = functional.multi_head_attention_forward(
            *(product.outputs for product in products),
            embed_dim_to_check=module.embed_dim,
            num_heads=module.num_heads,
            in_proj_weight=identity.repeat(3, 1),
            in_proj_bias=None,
            bias_k=self._constant(module.bias_k),
            bias_v=self._constant(module.bias_v),
            add_zero_attn=module.add_zero_attn,
            dropout_p=0.0,
            out_proj_weight=identity,
            out_proj_bias=None,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            average_attn_weights=averages,
            is_causal=is_causal,
        )
        output = self._linear(attended, module.out_proj.weight, module.out_proj.bias)
        products.append(_Product(last_site, attended, output))
        if not is_batched:
            return output[:, 0], attention[0] if need_weights else None
        return output.transpose(0, 1) if module.batch_first else output, attention


class _Recurrence(_Replay):
    """A state is (h,), or in an LSTM (h, c). Each part is [B, size]."""

    @abc.abstractmethod
    def _suffixes(self) -> list[str]:
        """Of the parameters' names, one for each layer and direction."""

    def sites(self) -> list[ModuleSite]:
        return [dense_site(*pair) for suffix in self._suffixes() for pair in self._layers(suffix)]

    def _layers(self, suffix: str) -> list[tuple[Tensor, Tensor | None]]:
        """The weight and the bias for the input, for the state, and for any projection of the state."""
        names = ("ih", "hh", "hr") if getattr(self.module, "proj_size", 0) else ("ih", "hh")
        module = self.module
        return [
            (getattr(module, f"weight_{n}{suffix}"), getattr(module, f"bias_{n}{suffix}", None))
            for n in names
        ]

    def _blank_state(self, x: Tensor) -> Sequence[Tensor]:
        module = self.module
        sizes = [getattr(module, "proj_size", 0) or module.hidden_size]
        sizes += [module.hidden_size] if isinstance(module, nn.LSTM | nn.LSTMCell) else []
        return [x.new_zeros(x.shape[1], size) for size in sizes]

    def _run(
        self,
        products: list[_Product],
        suffix: str,
        x: Tensor,
        state: Sequence[Tensor],
        valid: Tensor | None = None,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """One layer in one direction: inputs [T, B, in] → outputs [T, B, size], and the last state."""
        layers = self._layers(suffix)
        from_input = self._linear(x, *layers[0])
        products.append(_Product(dense_site(*layers[0]), x, from_input, valid))
        # Zeros that are added to a layer's output at every step collect its gradients in one tensor.
        probes = [x.new_zeros(*x.shape[:2], len(weight), requires_grad=True) for weight, _ in layers[1:]]
        probe_steps, constants = [p.unbind() for p in probes], map_nested(self._constant, layers[1:])
        seen: list[dict[int, Tensor]] = [{} for _ in probes]

        def dense(layer: int, t: int, h: Tensor) -> Tensor:
            seen[layer][t] = h.detach()
            return functional.linear(h, *constants[layer]) + probe_steps[layer][t]

        outputs, steps = {}, list(enumerate(from_input.unbind()))
        for t, now in reversed(steps) if suffix.endswith("reverse") else steps:
            following = self._advance(now, dense(0, t, state[0]), state)
            if len(probes) > 1:
                following[0] = dense(1, t, following[0])
            if valid is not None:
                following = [
                    new.where(valid[t, :, None], old) for new, old in zip(following, state, strict=True)
                ]
            state, outputs[t] = following, following[0]
        for layer, inputs, probe in zip(layers[1:], seen, probes, strict=True):
            products.append(_Product(dense_site(*layer), _in_order(inputs), probe, valid))
        return _in_order(outputs), state

    def _advance(self, from_input: Tensor, from_state: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        module = self.module
        if isinstance(module, nn.LSTM | nn.LSTMCell):
            admit, keep, candidate, show = (from_input + from_state).chunk(4, 1)
            c = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
            return [show.sigmoid() * c.tanh(), c]
        if isinstance(module, nn.GRU | nn.GRUCell):
            gates = 2 * module.hidden_size
            reset, keep = (from_input[:, :gates] + from_state[:, :gates]).sigmoid().chunk(2, 1)
            candidate = (from_input[:, gates:] + reset * from_state[:, gates:]).tanh()
            return [keep * state[0] + (1 - keep) * candidate]
        return [getattr(torch, module.nonlinearity)(from_input + from_state)]


class CellReader(_Recurrence):
    def _suffixes(self) -> list[str]:
        return [""]

    def _replay(self, products: list[_Product], *arguments: Any) -> Any:
        x, given = arguments
        steps = x.reshape(1, -1, x.shape[-1])
        state = self._blank_state(steps)
        if given is not None:
            state = [part.reshape(-1, part.shape[-1]) for part in _parts(given)]
        _, state = self._run(products, "", steps, state)
        return [part if x.ndim == 2 else part[0] for part in state]


class SequenceReader(_Recurrence):
    """`RNN`, `LSTM` and `GRU`, with any number of layers and directions, on padded or packed sequences."""

    def _suffixes(self) -> list[str]:
        directions = ("", "_reverse") if self.module.bidirectional else ("",)
        return [
            f"_l{layer}{direction}" for layer in range(self.module.num_layers) for direction in directions
        ]

    def _replay(self, products: list[_Product], *arguments: Any) -> Any:
        sequences, given = arguments
        is_packed, valid = isinstance(sequences, PackedSequence), None
        is_batched = is_packed or sequences.ndim == 3
        if is_packed:
            x, lengths = pad_packed_sequence(sequences)
            valid = (torch.arange(len(x), device=lengths.device)[:, None] < lengths).to(x.device)
        elif is_batched:
            x = sequences.transpose(0, 1) if self.module.batch_first else sequences
        else:
            x = sequences[:, None]

        last_states, outputs = [], []
        for index, suffix in enumerate(self._suffixes()):
            state = self._blank_state(x)
            if given is not None:
                state = [part[index].reshape(x.shape[1], -1) for part in _parts(given)]
            output, state = self._run(products, suffix, x, state, valid)
            last_states.append(state)
            outputs.append(output)
            if len(outputs) == 1 + self.module.bidirectional:
                x, outputs = torch.cat(outputs, 2), []

        last = [torch.stack(parts) for parts in zip(*last_states, strict=True)]
        if valid is not None:
            order = slice(None) if sequences.sorted_indices is None else sequences.sorted_indices
            return sequences._replace(data=x[:, order][valid[:, order]]), last
        if not is_batched:
            return x[:, 0], [part[:, 0] for part in last]
        return x.transpose(0, 1) if self.module.batch_first else x, last


def _parts(state: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [state] if isinstance(state, Tensor) else state


def _in_order(by_step: dict[int, Tensor]) -> Tensor:
    return torch.stack([by_step[t] for t in range(len(by_step))])
