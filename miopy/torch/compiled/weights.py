"""Under autocast, casts the convolutions' weights all at once, and their gradients too. Most are so small that a launch
for each would take longer than its work."""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from miopy.torch import compat, routing
from miopy.torch.compiled.layouts import example_of
from miopy.torch.geometry import as_laid_out

# In elements. Larger ones gain nothing, and their gradients should not wait in both types.
_LARGEST = 1 << 22


def cast_together(graph: fx.Graph, ranks: Container[int]) -> None:
    """Convolutions of these ranks have their channels last. Inductor casts a weight that it reorders in that pass."""
    types = {node: dtype for node in graph.nodes if (dtype := _type_read(node, ranks))}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for dtype in dict.fromkeys(types.values()):
        weights = [node for node in types if types[node] == dtype and node < first]
        if len(weights) < 2:
            continue
        with graph.inserting_before(first):
            together = graph.call_function(_cast, (dtype, *weights))
            for place, weight in enumerate(weights):
                cast = graph.call_function(operator.getitem, (together, place))
                for reader in [each for each in weight.users if each is not together]:
                    reader.replace_input_with(weight, cast)


def _type_read(node: fx.Node, ranks: Container[int]) -> torch.dtype | None:
    """If it is a small float32 weight that only convolutions read, and all in one narrower type."""
    w = example_of(node)
    if node.op != "placeholder" or not isinstance(w, Tensor) or not w.requires_grad or w.dtype != torch.float32:
        return None
    if not node.users or any(each.target not in routing.FUNCTIONS or each.args[1:2] != (node,) for each in node.users):
        return None
    if any(type(size) is not int for size in w.shape) or w.numel() > _LARGEST:
        return None
    types = {example_of(each).dtype for each in node.users}
    is_in_order = as_laid_out(w, w.dim() - 2 in ranks).is_contiguous()
    return types.pop() if is_in_order and types in ({torch.bfloat16}, {torch.float16}) else None


def _cast(dtype: torch.dtype, *weights: Tensor) -> Any:
    if compat.is_transformed() or not all(map(compat.is_plain_when_traced, weights)):
        return weights
    return _Cast.apply(dtype, *weights)  # type: ignore[no-untyped-call]


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple(torch.ops.miopy.cast_all.default(weights, dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        present = [each for each in gradients if each is not None]
        wide = iter(torch.ops.miopy.cast_all.default(present, torch.float32) if present else ())
        return None, *(None if each is None else next(wide) for each in gradients)


def _like(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty_like(each, dtype=dtype) for each in tensors]


def _cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    compat.copy_all(results := _like(tensors, dtype), tensors)
    return results


_library = torch.library.Library("miopy", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("cast_all(Tensor[] tensors, ScalarType dtype) -> Tensor[]")  # type: ignore[no-untyped-call]
_library.impl("cast_all", _cast_all, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("miopy::cast_all", _like, lib=_library)
