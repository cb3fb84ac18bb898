"""The outputs of one node, from what is known of its inputs.

ONNX's inference stops at a shape that the graph computes, as exporters write a split, a resize or a reshape. So small
results are evaluated too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from miopy.errors import BadParameterError
from miopy.onnx import nodes, rounding, runtime
from miopy.onnx.tensors import UNKNOWN, Tensor, is_small

# Stands for an open size in a list of sizes, through the operators that only move elements.
_OPEN = -(2**62)
_MOVING = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")
# Inference gives up on some forms of these.
_PROBED = ("Pad", "MaxUnpool")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# These take the size of their result from the data, so inference cannot bound it; their inputs do.
_SELECTING = ("NonZero", "Compress", "Unique", "Squeeze", "Slice", "Reshape")
# ONNX Runtime writes these into diffusion models, and has no CPU kernel to probe. Each divides its input's last axis.
_GPU_ONLY = {"GroupNorm": 1, "SkipGroupNorm": 1, "BiasAdd": 1, "BiasSplitGelu": 2}


class Inference:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._opsets = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import}
        self._imports = [helper.make_opsetid(*each) for each in self._opsets.items()]
        self._probe = runtime.Probe(self._imports)

    def outputs(self, node: onnx.NodeProto, inputs: Sequence[Tensor]) -> list[Tensor]:
        """One for each of the node's. BadParameterError if the inputs do not suit it."""
        schema = self._schema(node)
        if schema is None:
            return _of_gpu_operator(node, inputs) or self._probe.outputs(node, inputs) or [UNKNOWN] * len(node.output)
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            return [Tensor.stored(node.attribute[0].t)]
        if node.op_type == "Shape" and (dims := inputs[0].dims) is not None:
            given = nodes.attributes_of(node)
            sizes = [_OPEN if size is None else size for size in dims[given.get("start") : given.get("end")]]
            return [_holding_sizes(np.array(sizes, np.int64))]
        if node.op_type == "Size" and (shape := inputs[0].shape) is not None:
            return [Tensor.holding(np.array(np.prod(shape, dtype=np.int64)))]
        results = rounding.outputs(node, inputs) or self._inferred(schema, node, inputs)
        shapes = [each.shape for name, each in zip(node.output, results, strict=True) if name]
        is_bounded = all(shape is not None and is_small(shape) for shape in shapes)
        if node.op_type in _PROBED and None in shapes:
            return self._probe.outputs(node, inputs) or results
        if is_bounded or (node.op_type in _SELECTING and None in shapes):
            return self._evaluated(node, inputs, results) or results
        return results

    def _schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        domain = "" if nodes.is_standard(node) else node.domain
        try:
            return onnx.defs.get_schema(node.op_type, self._opsets.get(domain, 0), domain)
        except onnx.defs.SchemaError:
            return None

    def _inferred(self, schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Tensor]) -> list[Tensor]:
        named = {name: each for name, each in zip(node.input, inputs, strict=True) if name}
        types = {name: each.type for name, each in named.items() if each.type is not None}
        if len(types) < len(named):
            return [UNKNOWN] * len(node.output)
        values = [numpy_helper.from_array(each.value, name) for name, each in named.items() if each.value is not None]
        # As a model, since many operators are inferred only through the functions that define them.
        graph = helper.make_graph([node], "node", [*map(helper.make_value_info, types, types.values())], [], values)
        graph.node[0].domain = schema.domain
        try:
            model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=self._imports))
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            raise BadParameterError(str(error)) from error
        found = {value.name: Tensor(value.type) for value in model.graph.value_info}
        # Inference invents names for open sizes, which mean nothing beyond this one node.
        results = [found.get(name, UNKNOWN) for name in node.output]
        return [Tensor.of(each.element, each.dims) if each.element else each for each in results]

    def _evaluated(self, node: onnx.NodeProto, inputs: Sequence[Tensor], inferred: list[Tensor]) -> list[Tensor] | None:
        if node.op_type.startswith(_RANDOM):
            return None
        moves = node.op_type in _MOVING or (node.op_type == "Cast" and inferred[0].element == onnx.TensorProto.INT64)
        values: dict[str, Any] = {
            name: each.sizes if each.value is None and moves and (not place or node.op_type == "Concat") else each.value
            for place, (name, each) in enumerate(zip(node.input, inputs, strict=True))
            if name
        }
        if any(value is None for value in values.values()):
            return None
        # Given a bare node, the evaluator takes the newest version of its operator.
        ends = ([*map(helper.make_empty_tensor_value_info, each)] for each in (values, node.output))
        try:
            evaluator = ReferenceEvaluator(helper.make_graph([node], "node", next(ends), next(ends)), self._opsets)
            with np.errstate(all="ignore"):
                results = [np.asarray(value) for value in evaluator.run(None, values)]
                if node.op_type == "Div" and results[0].dtype.kind == "i":  # Some evaluators round down, not to 0.
                    above, below = (values[name] for name in node.input)
                    results = [np.asarray((above - np.fmod(above, below)) // below)]
            if any(each.shape not in (None, value.shape) for each, value in zip(inferred, results, strict=True)):
                return None
            return [*map(_holding_sizes if any(each.sizes is not None for each in inputs) else Tensor.holding, results)]
        except Exception:  # The evaluator raises every kind. What depends on the value is then reported.
            return None


def _of_gpu_operator(node: onnx.NodeProto, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    if node.domain != "com.microsoft" or node.op_type not in _GPU_ONLY or not (shape := inputs[0].shape):
        return None
    return [Tensor.of(inputs[0].element, (*shape[:-1], shape[-1] // _GPU_ONLY[node.op_type]))] * len(node.output)


def _holding_sizes(sizes: np.ndarray) -> Tensor:
    known = Tensor.holding(sizes)
    return Tensor(known.type, sizes=sizes) if (sizes == _OPEN).any() else known
