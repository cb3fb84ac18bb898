"""The convolutions of a whole model."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from miopy import arguments
from miopy.errors import BadParameterError
from miopy.onnx import nodes, shapes
from miopy.problem import ConvProblem

# Protobuf's own limit. Larger models keep their weights in other files, which are never read.
_MOST_BYTES = 2**31

Model = onnx.ModelProto | str | os.PathLike[str]


def problems(model: Model, dims: Mapping[str, int] | None = None) -> list[ConvProblem]:
    """One problem for each Conv, ConvTranspose and ConvInteger node, in the model's order.

    `model` is a loaded model or a file's path. `dims` gives the inputs' symbolic dimensions their sizes, by name.
    """
    if not isinstance(dims, Mapping | None):
        raise BadParameterError(f"dims is {dims!r}; it must map names to sizes, as in {{'batch': 8}}")
    return problems_at(outline_of(model), dims or {})


def outline_of(model: Model) -> onnx.ModelProto:
    """A copy to work on: without its weights' values, with functions inlined and every open dimension named."""
    if isinstance(model, onnx.ModelProto):
        outline = onnx.ModelProto()
        outline.CopyFrom(model)
    elif isinstance(model, str | os.PathLike):
        outline = _load(Path(model))
    else:
        raise BadParameterError(f"model is a {type(model).__name__}; it must be an onnx.ModelProto or a file's path")
    for tensor in outline.graph.initializer:
        if math.prod(tensor.dims) > shapes.MOST_CONSTANT_ELEMENTS:
            for field in ("raw_data", "float_data", "double_data", "int32_data"):
                tensor.ClearField(field)
    for value in outline.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param in ("", "?") and dim.dim_value < 1:
                dim.dim_param = f"{value.name}:{axis}"
    return onnx.inliner.inline_local_functions(outline) if outline.functions else outline


def batch_dims(outline: onnx.ModelProto) -> list[str]:
    """The symbolic dimensions that stand first in an input."""
    firsts = (dim for value in outline.graph.input for dim in value.type.tensor_type.shape.dim[:1])
    return [dim.dim_param for dim in firsts if dim.dim_param]


def problems_at(outline: onnx.ModelProto, dims: Mapping[str, int]) -> list[ConvProblem]:
    known = _symbols([*shapes.dims_in(outline.graph)])
    for name, size in dims.items():
        if name not in known:
            raise BadParameterError(f"the model has no symbolic dimension {name!r}; it has {_listed(known)}")
        arguments.integer(f"the dimension {name}", size, 1)
    for dim in shapes.dims_in(outline.graph):
        if dim.dim_param in dims:
            dim.dim_value = int(dims[dim.dim_param])
    unset = _symbols([dim for value in outline.graph.input for dim in value.type.tensor_type.shape.dim])
    return [*_problems_in(shapes.inferred(outline).graph, {}, unset)]


def _problems_in(graph: onnx.GraphProto, outer: shapes.Specs, unset: list[str]) -> Iterator[ConvProblem]:
    specs = outer | shapes.specs_of(graph)
    for node in graph.node:
        for inner in shapes.subgraphs_of(node):
            yield from _problems_in(inner, specs, unset)
        if not nodes.is_convolution(node):
            continue
        with nodes.naming(node):
            x, w = [*node.input, "", ""][:2]
            for name in (x, w):
                if name not in specs:
                    raise BadParameterError(_why_unknown(name, unset))
            yield nodes.problem_of(node, specs[x], specs[w])


def _why_unknown(tensor: str, unset: list[str]) -> str:
    if not unset:
        return f"the shape of its input {tensor!r} cannot be inferred; state it in the model's value_info"
    flags = " ".join(f"--dim {name}=SIZE" for name in unset)
    return (
        f"the shape of its input {tensor!r} is open, since the model has the symbolic dimensions {_listed(unset)}. "
        f"Set them with {flags}, or in Python with dims="
    )


def _symbols(dims: list[onnx.TensorShapeProto.Dimension]) -> list[str]:
    return list(dict.fromkeys(dim.dim_param for dim in dims if dim.dim_param))


def _listed(names: list[str]) -> str:
    return (", ".join(map(repr, names[:12])) or "none") + " and more" * (len(names) > 12)


def _load(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size >= _MOST_BYTES:
            raise BadParameterError(f"{path} is larger than the limit of an ONNX file, {_MOST_BYTES} bytes")
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise BadParameterError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise BadParameterError(f"{path} is not an ONNX model, or is cut short: {error}") from error
    if not model.HasField("graph"):
        raise BadParameterError(f"{path} is not an ONNX model: it holds no graph")
    return model
