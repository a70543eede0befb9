"""Turns Python functions into TensorFlow graphs, and calls those cheaply."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

_is_flattening = ContextVar("acktr_is_flattening", default=False)


class QuickFunction:
    """A graph that is called without `tf.function`'s dispatch, which costs as much as a small network's pass.

    It takes nested tensors, where a leaf may also be None.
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
            with _flattening():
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


@contextlib.contextmanager
def _flattening() -> Iterator[None]:
    """A `GraphFunction` adds its ops to the caller's graph, which is quicker to trace and to set up."""
    token = _is_flattening.set(True)
    try:
        yield
    finally:
        _is_flattening.reset(token)


class TraceAgain(Exception):
    """Tells a `GraphFunction` to discard the graph that it is building, and to start over."""


@contextlib.contextmanager
def inlining(inline: bool) -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(inline)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


class GraphFunction:
    """A `tf.function` that stays a graph under `run_functions_eagerly`, as discovery needs one.

    One trace serves all batch sizes after the first. Code that needs a known size gets a trace for each.
    """

    def __init__(self, function: Callable[..., Any], jit_compile: bool = False) -> None:
        self._flat = None if jit_compile else function
        options = {"autograph": False, "jit_compile": jit_compile or None}
        # Through a partial, TensorFlow counts retraces per instance, and does not warn of a second optimizer.
        self._function = tf.function(functools.partial(function), reduce_retracing=True, **options)
        self._for_each_size = tf.function(functools.partial(function), **options)

    def __call__(self, *arguments: Any) -> Any:
        if self._flat and _is_flattening.get():
            return self._flat(*arguments)
        with inlining(False):
            return self._attempt(lambda function: function(*arguments))

    def trace(self, *arguments: Any) -> Callable[..., Any]:
        return self._attempt(lambda function: function.get_concrete_function(*arguments))

    def _attempt(self, call: Callable[[Any], Any]) -> Any:
        traced_before = self._function.experimental_get_tracing_count() > 0
        try:
            return _until_traced(call, self._function)
        except (TypeError, ValueError):  # from tracing; a running graph raises OpError
            if not traced_before or self._function is self._for_each_size:
                raise
        result = _until_traced(call, self._for_each_size)
        self._function = self._for_each_size  # only now, since the batch itself may have been at fault
        return result


def _until_traced(call: Callable[[Any], Any], function: Any) -> Any:
    while True:
        with contextlib.suppress(TraceAgain):
            return call(function)
