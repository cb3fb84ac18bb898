"""A norm in training: its forward pass, which keeps terms for the gradients, and one autograd node for those."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from miopy.activation import activation_name
from miopy.solvers.generic import norms
from miopy.torch import compat, settings
from miopy.torch.fusion.norm_launches import Launches, dense, dense_form, launches
from miopy.torch.fusion.normed import DIFFERENTIABLE, RUNNING, WHOLE, Normed
from miopy.torch.live import getter
from miopy.torch.settings import backend_of
from miopy.torch.sites import Shortcut, Site


def forward_launches(normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool) -> Launches:
    """For such tensors, if they are dense. They give y and the terms."""
    problem, backend = replace(normed.problem(given, dtype, last), keeps_terms=True), backend_of(given["x"])
    results = forward_forms(normed, given["x"], dtype, last)
    return launches(backend, norms.plan(problem, backend.engine.device), [*given], results, RUNNING)


def forward_forms(normed: Normed, x: Tensor, dtype: torch.dtype, last: bool) -> dict[str, Any]:
    terms_shape = normed.problem({"x": x}, dtype, last).terms_shape
    return {"y": dense_form(x.shape, dtype, last), "terms": dense_form(terms_shape, torch.float32)}


class Gradients(Site):
    """Those of a norm whose tensors had these `roles`. It takes the tensors that `reads` names, and gives `gives`.

    With `has_more_dy`, the result's gradient comes in two parts, the second after all else.
    """

    def __init__(self, normed: Normed, roles: Sequence[str], last: bool, has_more_dy: bool = False) -> None:
        super().__init__()
        self._normed, self._last, self._has_residual, self._has_more_dy = normed, last, "residual" in roles, has_more_dy
        kept = norms.kept_for_gradients(self._has_residual, activation_name(normed.activation))
        vectors = [role for role in ("bias", "gain", "shift") if role in roles]
        self.reads = ["dy", "x", "terms", *vectors, *filter(None, [kept]), *["more_dy"] * has_more_dy]
        # A residual's gradient may be dy itself, and is then left out.
        self.gives = ["x", *vectors, *["residual"] * bool(kept or has_more_dy)]

    def forms(self, given: Mapping[Any, Tensor]) -> dict[str, Any]:
        like = {**given, "residual": given["dy"]}
        return {
            f"d{role}": dense_form(like[role].shape, like[role].dtype, self._last and role in WHOLE)
            for role in self.gives
        }

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        given: dict[Any, Tensor] = dict(zip(self.reads, tensors, strict=True))
        if settings.wants_gradient(tensors) or not settings.is_unobserved(tensors):
            return by_operators(self._normed, given, self.gives), None
        problem = self._normed.problem(given, given["dy"].dtype, self._last)
        problem, backend = replace(problem, has_residual=self._has_residual), backend_of(given["x"])
        plan = norms.gradient_plan(problem, backend.engine.device, self._has_more_dy)
        shortcut = adapted(launches(backend, plan, [*given], self.forms(given)), given, self._last)
        return shortcut(*tensors), shortcut


def by_operators(normed: Normed, given: Mapping[str, Tensor], roles: Sequence[str]) -> list[Tensor]:
    """The same gradients in a way that PyTorch can differentiate, transform and watch."""
    dy = given["dy"] + given["more_dy"] if "more_dy" in given else given["dy"]
    if "y" in given:
        dy, normed = torch.where(given["y"] <= 0, 0, dy), replace(normed, activation=None)
    is_differentiated = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Views, since one of them may have been made from another.
        inputs = {
            role: each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
            for role in roles
            if (each := given.get(role)) is not None
        }
        y = normed.by_operators(inputs).to(dy.dtype)
        found = torch.autograd.grad(y, [*inputs.values()], dy, create_graph=is_differentiated)
    return [*found, *[dy] * (len(roles) - len(found))]


def adapted(run: Callable[..., Any], given: Mapping[str, Tensor], last: bool) -> Callable[..., Any]:
    """It takes tensors that lie as these do, where `run` needs dense ones."""
    orders = [last and role in WHOLE for role in given]
    if all(dense(each, order) is each for each, order in zip(given.values(), orders, strict=True)):
        return run
    return lambda *tensors: run(*map(dense, tensors, orders))


class Node:
    """Runs a norm whose tensors have `roles` as one node of autograd's graph."""

    def __init__(self, normed: Normed, roles: Sequence[str], last: bool) -> None:
        self.gradients = gradients = Gradients(normed, roles, last)
        self.saved = getter([[*roles, "y", "terms"].index(name) for name in gradients.reads[1:]])
        # From the gradients, dy and None.
        places = {"residual": -2} | {role: place for place, role in enumerate(gradients.gives)}
        self.in_order = getter([-1, *(places[role] if role in DIFFERENTIABLE else -1 for role in roles)])

    def around(self, forward: Launches) -> Callable[..., Tensor]:
        return partial(_apply, (self, forward))


def way_of(shortcut: Any) -> tuple[Node, Launches] | None:
    """If the shortcut is nothing but a node around its launches."""
    return shortcut.args[0] if isinstance(shortcut, partial) and shortcut.func is _apply else None


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way: tuple[Node, Launches], *tensors: Tensor) -> Any:
        ctx.node = node = way[0]
        y, terms = way[1](*tensors)
        ctx.save_for_backward(*node.saved((*tensors, y, terms)))
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> Any:
        node = ctx.node
        return node.in_order((*node.gradients.run(*dy, *ctx.saved_tensors), *dy, None))


_apply = compat.bare_apply(_Function)
