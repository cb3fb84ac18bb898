"""What all kinds of array share: the interface that runs a prepared call on them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from miopy.arguments import Shape
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import PreparedCall
from miopy.errors import BadParameterError, DeviceError
from miopy.runtime.executable import Executable
from miopy.runtime.interface import Buffer, Stream
from miopy.solvers.common.copying import StridedView, copy_launch

# An array of NumPy, pyopencl, PyTorch, CuPy or JAX.
Array = Any
Arrays = dict[str, Array]


class Memory(NamedTuple):
    """An array of CuPy's or JAX's as the CUDA launcher's buffer."""

    owner: Array
    address: int

    def data_ptr(self) -> int:
        return self.address


class ArrayBackend(ABC):
    engine: Engine
    stream: Stream

    @abstractmethod
    def run(self, call: PreparedCall, arrays: Arrays, out: Array | None, workspace: Array | None) -> Array:
        """Runs the call on inputs of any kind, by their names in the plan, and gives a result of this kind."""

    @abstractmethod
    def cast(self, array: Array, dtype: str) -> Array:
        """A dense copy of an array of this kind, in another type."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """An array of this kind as NumPy's, which may share its memory."""

    def refuse_if_capturing(self) -> None:  # noqa: B027  (Only CUDA streams capture.)
        """Called before any work that a graph could not record."""

    def is_capturing(self) -> bool:
        try:
            self.refuse_if_capturing()
        except DeviceError:
            return True
        return False

    def copy(self, shape: Shape, source: Buffer, reading: StridedView, target: Buffer, writing: StridedView) -> None:
        """Queues a converting copy between views of the buffers "source" and "target"."""
        executable = self.copier(shape, reading, writing)
        with self.stream.lock:
            executable.run(self.stream, {"source": source, "target": target})

    def copier(self, shape: Shape, reading: StridedView, writing: StridedView) -> Executable:
        key: Hashable = (shape, reading, writing)
        return self.engine.utility(key, lambda: copy_launch(shape, reading, writing, self.engine.device))


class OverlapError(BadParameterError):
    """An array that is to be written shares memory with another."""


def overlap_error(argument: str, other: str) -> BadParameterError:
    allowed = "; it may be the residual itself, but must be apart from every other array" if argument == "out" else ""
    return OverlapError(
        f"{argument} overlaps {'dy' if other == 'y' else other} in memory{allowed or '; it must be apart from it'}"
    )


def kind_error(argument: str, given: Array, wanted: str) -> BadParameterError:
    return BadParameterError(f"{argument} is {type(given).__name__}; with this first array it must be {wanted}")


def byte_range(shape: Shape, strides: Shape, offset: int, itemsize: int) -> tuple[int, int]:
    """The first byte that a view touches, and the one after its last."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return offset + sum(min(reach, 0) for reach in reaches), offset + sum(max(reach, 0) for reach in reaches) + itemsize


def ranges_meet(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


def refuse_repeats(out: Array, strides: Shape) -> None:
    if 0 not in out.shape and any(
        stride == 0 and extent > 1 for extent, stride in zip(out.shape, strides, strict=True)
    ):
        raise BadParameterError(f"out has strides {strides}, so its elements share memory; it must not be broadcast")
