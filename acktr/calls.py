"""Calls traced graphs without `tf.function`'s dispatch, which costs as much as a small network's pass."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from acktr.curvature.tracing import GraphFunction

__all__: list[str] = []


class QuickFunction:
    """A function of nested tensors, where a leaf may also be None.

    Without `optimize`, the graph optimizer is left out. On a small network it does not win back its time.
    """

    def __init__(
        self, function: Callable[..., Any], jit_compile: bool = False, optimize: bool = True
    ) -> None:
        self._function = GraphFunction(function, jit_compile)
        self._traces: dict[tuple[Any, ...], Any] = {}
        config = tf.compat.v1.ConfigProto.FromString(
            context.context().function_call_options.config_proto_serialized
        )
        config.graph_options.rewrite_options.disable_meta_optimizer |= not optimize
        self._options = context.FunctionCallOptions(config_proto=config)

    def __call__(self, *arguments: Any) -> Any:
        return self.bind(*arguments)()

    def bind(self, *arguments: Any) -> Callable[[], Any]:
        """Traces, if these shapes are new. Only the result may be handed to another thread.

        It runs on the device that is in scope here.
        """
        leaves = tf.nest.flatten(arguments)
        shapes = tuple(None if leaf is None else leaf.shape for leaf in leaves)
        if (trace := self._traces.get(shapes)) is None:
            trace = self._traces[shapes] = self._function.trace(*arguments)
        device = context.context().device_name
        return lambda: self._run(trace, [leaf for leaf in leaves if leaf is not None], device)

    def _run(self, trace: Any, tensors: list[tf.Tensor], device: str) -> Any:
        thread = context.context()  # its options and its device are per thread
        thread.function_call_options = self._options
        try:
            with thread.device(device):
                return trace._call_flat(tensors, trace.captured_inputs)
        finally:
            thread.function_call_options = None  # made anew when they are next needed
