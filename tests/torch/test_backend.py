"""torch.compile(model, backend="miopy")."""

import copy
import pkgutil
import tomllib
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import miopy.torch  # noqa: E402
from miopy.torch import compat, moments  # noqa: E402
from miopy.torch.compiled import links, pools  # noqa: E402
from miopy.torch.fusion import norms, upsampling  # noqa: E402
from tests.helpers.torch_support import (  # noqa: E402
    Block,
    Residual,
    assert_close,
    conv,
    image,
    operators_of,
    pytorchs_convolutions,
)

pytestmark = pytest.mark.usefixtures("device")

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
BACKEND = pkgutil.resolve_name(PROJECT["entry-points"]["torch_dynamo_backends"]["miopy"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.fixture
def without_code_generation(monkeypatch):
    """The graph is traced as for Inductor, and then interpreted, which takes a tenth of the time."""
    traced = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(compat, "compile_with_inductor", lambda module, inputs, options: traced(module, inputs))


def assert_alike(compiled, stock, x, calls=3):
    with torch.no_grad():
        for _ in range(calls):
            ours, theirs = compiled(x), stock(x)
            assert_close(ours, theirs)
            assert ours.stride() == theirs.stride()


def test_inference_is_fused_and_reads_its_weights_live(device):
    model, x = Block().eval(), image()
    compiled = torch.compile(model, backend=BACKEND, fullgraph=True)
    assert_alike(compiled, model, x)
    model.conv.weight.data.neg_()
    model.norm.running_mean.data.add_(1)
    assert_alike(compiled, model, x)
    other = Block().eval()
    assert_alike(torch.compile(other, backend=BACKEND, fullgraph=True), other, x)
    with torch.no_grad():
        names = operators_of(lambda: compiled(x))
    assert "miopy::convolution_forward" in names
    assert not names & {"aten::convolution", "aten::relu", "aten::batch_norm"}


@pytest.mark.usefixtures("without_code_generation")
def test_training_gives_stocks_gradients_and_statistics():
    ours = Block()
    theirs, x = copy.deepcopy(ours), image()
    compiled = torch.compile(ours, backend=BACKEND, fullgraph=True)
    for model in (compiled, theirs):
        model(x).square().sum().backward()
    assert_close([each.grad for each in ours.parameters()], [each.grad for each in theirs.parameters()], 1e-3)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert not pytorchs_convolutions(lambda: compiled(x).sum().backward())


@pytest.mark.usefixtures("without_code_generation")
def test_norms_train_on_our_kernels_with_dynamic_shapes(monkeypatch):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    monkeypatch.setattr(moments, "pay", lambda *form: True)
    ours = nn.Sequential(*map(Residual, (nn.BatchNorm2d(16), nn.GroupNorm(2, 16))))
    theirs, compiled = copy.deepcopy(ours), torch.compile(ours, backend=BACKEND, fullgraph=True)
    for stance, x in (("default", torch.randn(2, 16, 5, 6)), ("fail_on_recompile", torch.randn(3, 16, 5, 6))):
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance(stance):
            results = [compiled(x), theirs(x)]
        assert_close(*results)
        assert results[0].stride() == results[1].stride()
        sum(each.square().sum() for each in results).backward()
    assert_close([each.grad for each in ours.parameters()], [each.grad for each in theirs.parameters()], 1e-3)
    assert_close(ours.state_dict(), theirs.state_dict())
    names = operators_of(lambda: compiled(x).backward(x))
    assert not {name for name in names if name.startswith("aten::") and ("norm" in name or "sum" in name)}


@pytest.mark.usefixtures("without_code_generation")
def test_a_norm_between_convolutions_takes_no_pass_of_its_own(monkeypatch):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    monkeypatch.setattr(moments, "pay", lambda *form: True)
    monkeypatch.setattr(links.moments, "deferring_pays", lambda x, w: True)
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.GroupNorm(2, 16), nn.SiLU(), nn.Conv2d(16, 16, 1, padding=1))
    compiled, x = torch.compile(model, backend=BACKEND, fullgraph=True), torch.randn(2, 16, 5, 6)
    assert_alike(compiled, model, x)
    with torch.no_grad():
        assert [row.fused for row in miopy.torch.report(compiled, x).rows][-1] == ("swish before",)


@pytest.mark.usefixtures("without_code_generation")
def test_autocast_casts_small_weights_together(device):
    ours, x = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 1)), torch.randn(2, 16, 5, 6)
    theirs, compiled = copy.deepcopy(ours), torch.compile(ours, backend=BACKEND, fullgraph=True)
    with torch.autocast(device, torch.bfloat16):
        assert "miopy::cast_all" in operators_of(lambda: compiled(x).backward(x))
        theirs(x).backward(x)
    for found, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() < 0.02 * expected.grad.norm()


@pytest.mark.usefixtures("without_code_generation")
def test_max_pooling_trains_on_our_kernels(monkeypatch):
    monkeypatch.setattr(pools, "pays", lambda device: True)
    model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.Conv2d(16, 16, 1))
    compiled, x = torch.compile(model, backend=BACKEND, fullgraph=True), torch.randn(2, 16, 5, 6)
    torch._dynamo.mark_dynamic(x, 0)
    for _ in range(2):
        assert_close(
            *(torch.autograd.grad(each(x).square().sum(), [*model.parameters()]) for each in (compiled, model))
        )
    assert "miopy::max_pool_gradient" in operators_of(lambda: compiled(x).sum().backward())


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.norm, self.up = Block(), nn.GroupNorm(2, 4), nn.Sequential(nn.Upsample(scale_factor=2), conv())

    def forward(self, x):
        y = self.block(x)
        flat = y.view(len(y), -1)
        y.mul_(2)
        return self.up(nn.functional.silu(self.norm(y))) + flat[:, :1, None, None]


@pytest.mark.usefixtures("without_code_generation")
def test_dynamic_shapes_and_views_that_need_stocks_strides(monkeypatch):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    monkeypatch.setattr(upsampling, "pays", lambda x, w: True)
    model, x = Decoder().eval(), image()
    torch._dynamo.mark_dynamic(x, (0, 2))
    compiled = torch.compile(model, backend=BACKEND, fullgraph=True)
    assert_alike(compiled, model, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_alike(compiled, model, y := torch.randn(3, 4, 5, 6), calls=1)
    with torch.no_grad():
        assert {"miopy::group_norm", "miopy::convolution_transpose"} <= operators_of(lambda: compiled(y))


@pytest.mark.usefixtures("without_code_generation")
def test_frozen_weights_are_taken_anew_by_each_compilation():
    model, x = Block().eval(), image()
    for _ in range(2):
        with torch._inductor.config.patch(freezing=True):
            assert_alike(torch.compile(model, backend=BACKEND), model, x)
        torch.compiler.reset()
        model.conv.weight.data.neg_()


def test_cuda_graphs(device):
    if device != "cuda":
        pytest.skip("needs CUDA")
    model = nn.Sequential(Block(), conv(), nn.LeakyReLU(0.37)).eval()
    compiled = torch.compile(model, backend=BACKEND, mode="reduce-overhead")
    for _ in range(5):
        assert_alike(compiled, model, image(), calls=1)
        model[1].weight.data.neg_()
    x = image()
    with torch.no_grad():
        assert "miopy::convolution_forward" not in operators_of(lambda: compiled(x))
