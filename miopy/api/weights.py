"""What stays on a device from call to call: a Convolution's weights, and an activation's parameters."""

import itertools
import weakref
from collections.abc import Hashable

import numpy as np

from miopy.activation import Activation, parameter_array
from miopy.dispatch.arrays import host
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import Spec, remember
from miopy.problem import ConvProblem
from miopy.runtime.executable import Executable
from miopy.runtime.interface import Buffers, Stream
from miopy.solvers.common.epilogue import PARAMETERS

_MOST_PACKINGS = 16
_numbers = itertools.count()


def activation_buffers(backend: ArrayBackend, problem: ConvProblem, activation: Activation) -> Buffers:
    if not activation.parameters:
        return {}
    parameters = parameter_array(activation, problem.result_channels, problem.activation_dtype)
    return {PARAMETERS: backend.stream.upload(parameters)}


def scale_buffers(backend: ArrayBackend, problem: ConvProblem, scale: Spec | None) -> Buffers:
    """For a scale that was given as a plain number."""
    if scale is None or scale[0] is not None:
        return {}
    return {"scale": backend.stream.upload(np.full(problem.result_channels, scale[1], problem.dtype_of("scale")))}


class Weights:
    """One Convolution's. Its methods are called with the engine's `choosing` held."""

    def __init__(self, arrays: dict[str, np.ndarray], activation: Activation) -> None:
        self.arrays, self._activation = arrays, activation
        # The `layer` in the keys of its calls.
        self.number = next(_numbers)
        # What `prepare` has promised, which is never evicted.
        self.promised: dict[tuple[Engine, ConvProblem], tuple[Executable, Buffers]] = {}
        self._first_shape: tuple[int, ...] | None = None
        self._plain: dict[Hashable, Buffers] = {}
        self._packed: dict[Hashable, Buffers] = {}

    def is_first_shape(self, problem: ConvProblem) -> bool:
        self._first_shape = self._first_shape or problem.x_shape
        return problem.x_shape == self._first_shape

    def resident(
        self, backend: ArrayBackend, problem: ConvProblem, executable: Executable, stream: Stream | None = None
    ) -> Buffers:
        """The weights and the epilogue's values on the device. Shapes whose plans pack alike share one packed copy."""
        engine, stream = backend.engine, stream or backend.stream
        plain_key, packed_key = (engine, problem.accumulator, problem.activation_dtype), (engine, executable.packing)
        if plain_key not in self._plain:
            self._plain[plain_key] = activation_buffers(backend, problem, self._activation) | {
                name: stream.upload(host.dense(array, None if name == "w" else problem.dtype_of(name)))
                for name, array in self.arrays.items()
            }
            # The engine's cache must not keep the weights of a layer that is gone.
            weakref.finalize(self, _forget, engine, self.number).atexit = False
        if packed_key not in self._packed:
            remember(self._packed, packed_key, executable.pack(stream, self._plain[plain_key]), _MOST_PACKINGS)
        return self._plain[plain_key] | self._packed[packed_key]


def _forget(engine: Engine, layer: int) -> None:
    engine.calls.forget(lambda key, _: key.layer == layer)
