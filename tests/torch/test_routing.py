"""Convolutions that a model calls as functions, and the report."""

import copy
import io
import pickle

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402, N812
from torch.utils.checkpoint import checkpoint  # noqa: E402

import miopy  # noqa: E402
import miopy.torch  # noqa: E402
from tests.helpers.torch_support import (  # noqa: E402
    Block,
    assert_close,
    assert_keeps_inferring_alike,
    conv,
    image,
    pair,
    pytorchs_convolutions,
)

pytestmark = pytest.mark.usefixtures("device")

BY_RANK = {2: F.conv2d}


def helper(x, w):
    return torch.conv2d(input=x, weight=w, padding=[1])


class Standardised(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, padding=1)

    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, self.stride, self.padding)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.calls = nn.Parameter(torch.randn(4, 4, 3, 3)), 0


class ByHelper(Weighted):
    def forward(self, x):
        self.calls += 1
        return self.inner(x)

    @torch.enable_grad()
    def inner(self, x):
        return helper(x, self.w)


class ByAttribute(Weighted):
    def __init__(self):
        super().__init__()
        self.function = F.conv2d

    def forward(self, x):
        return self.function(x, self.w, padding=1).relu()


class ByTable(Weighted):
    def forward(self, x):
        return self.convolved(x, self.w)

    @staticmethod
    def convolved(x, w):
        return BY_RANK[x.dim() - 2](x, w, padding="same")


class ByName(Weighted):
    def forward(self, x):
        return getattr(F, f"conv{x.dim() - 2}d")(x, self.w, None, 1, 1)


class Registered(Weighted):
    def __init_subclass__(cls):
        raise AssertionError("nobody may derive from this")

    def forward(self, x):
        return torch.ops.aten.convolution(x, self.w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)


def exported():
    return torch.export.export(nn.Sequential(conv(), nn.ReLU()), (image(),)).module()


def unflattened():
    return torch.export.unflatten(torch.export.export(nn.Sequential(conv(), nn.ReLU()), (image(),)))


def trains(model, x):
    model.zero_grad()
    model(x).square().sum().backward()
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize(
    "make", [Standardised, ByHelper, ByAttribute, ByTable, ByName, Registered, exported, unflattened]
)
def test_every_way_to_call_a_convolution(make):
    model, x = make(), image()
    kind, attributes, expected, gradients = type(model), set(vars(model)), model(x), trains(model, x)
    miopy.torch.convert(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))] if make not in (exported, unflattened) else []
    for each in (model, *copies, *[copy.deepcopy(model) for _ in range(make is exported)]):
        assert not pytorchs_convolutions(lambda each=each: trains(each, x))
        assert_close([each(x), *trains(each, x)], [expected, *gradients], 1e-3)
    if copies:
        with torch.no_grad():
            assert not pytorchs_convolutions(lambda: assert_close(model.eval()(x), expected))
    miopy.torch.revert(model)
    assert (type(model), set(vars(model))) == (kind, attributes)
    assert pytorchs_convolutions(lambda: model(x))


@pytest.mark.parametrize("make", [ByAttribute, Registered])
def test_scripting_a_routed_module_names_revert(make):
    with pytest.raises(miopy.BadParameterError, match="revert"):
        torch.jit.script(miopy.torch.convert(make()))


def test_a_replica_for_data_parallel_uses_its_own_weights():
    (ours, theirs), x = pair(Registered()), image()
    replicas = [each._replicate_for_data_parallel() for each in (copy.deepcopy(ours), theirs)]
    for replica in replicas:
        replica.w = 2 * theirs.w
    expected = replicas[1](x)
    assert not pytorchs_convolutions(lambda: assert_close(replicas[0](x), expected))


def test_a_pickled_graph_stays_converted_and_can_be_reverted():
    ours, x, file = miopy.torch.convert(torch.fx.symbolic_trace(ByAttribute())), image(), io.BytesIO()
    torch.save(ours, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not pytorchs_convolutions(lambda: assert_close(loaded(x), ours(x)))
    assert pytorchs_convolutions(lambda: miopy.torch.revert(loaded)(x))


class Checkpointed(Weighted):
    def forward(self, x):
        def inner(x):
            return F.conv2d(x[0], self.w, padding="same").relu()[None]

        def outer(x):
            return F.conv2d(checkpoint(inner, x, use_reentrant=False), self.w, padding=1).sin()

        return checkpoint(outer, x, use_reentrant=False)


def test_a_checkpointed_closure_is_recomputed_as_it_first_ran():
    (ours, theirs), x = pair(Checkpointed()), image()
    assert not pytorchs_convolutions(lambda: trains(ours.train(), x))
    assert_close(trains(ours, x), trains(theirs, x), 1e-3)


def test_a_checkpoint_around_a_routed_module_leaves_other_calls_alone():
    def gradient(model):
        y = checkpoint(lambda x: F.conv2d(model(x)[0], model.w, padding="same"), x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), model.w)

    (ours, theirs), x = pair(ByHelper()), image()
    assert_close(gradient(ours), gradient(theirs), 1e-3)


def test_a_routed_model_compiles_without_a_break():
    ours, theirs = pair(nn.Sequential(Standardised(), ByAttribute()))
    compiled, x = torch.compile(ours, backend="aot_eager", fullgraph=True), image()
    assert_close(compiled(x), theirs(x))
    assert not pytorchs_convolutions(lambda: compiled(x))


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv2d, self.modes = conv(), []

    def forward(self, x):
        self.modes.append(torch.overrides.has_torch_function((x,)))
        return F.gelu(self.conv2d(x))


def test_other_code_runs_under_no_mode_and_an_untraced_activation_is_fused():
    ours, theirs = pair(Named())
    assert_keeps_inferring_alike(ours, theirs)
    assert ours.modes == theirs.modes
    assert miopy.torch.report(ours, image()).rows[0].fused == ("gelu",)
    seen = []
    ours.conv2d.register_forward_hook(lambda _, inputs, y: seen.append(y))
    with torch.no_grad():
        ours(x := image())
        assert_close([*seen, ours.conv2d(x)], [theirs.conv2d(x)] * 2)


def test_the_report_tells_who_ran_what_and_leaves_no_trace():
    model, x = nn.Sequential(Block(), conv(), nn.Tanh(), torch.jit.script(conv())).eval(), image()
    report = miopy.torch.report(model, x)
    assert (report.total, report.through_miopy, report.fused) == (4, 0, 0)
    with pytest.warns(miopy.MiopyWarning, match="scripted"):
        miopy.torch.convert(model)
    with torch.no_grad():
        model(x)
    report = miopy.torch.report(model, x)
    assert (report.total, report.through_miopy, report.fused) == (4, 3, 2)
    first, second, third, scripted = report.rows
    assert (first.name, second.name, second.fused) == ("0.first.0", "0.conv", ("batch norm", "residual", "relu"))
    assert first.solver in str(report)
    assert "tanh" in third.why_not
    assert scripted.ran_on == "PyTorch"
    before = copy.deepcopy(model.state_dict())
    rows = [row for row in miopy.torch.report(model.train(), x).rows if row.operation == "convolution"]
    assert {row.why_not for row in rows[:3]} == {"a gradient is wanted"}
    assert_close(model.state_dict(), before, 0)
