"""What a convolution takes over beyond a batch norm, a residual and an activation."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

import miopy.torch  # noqa: E402
from miopy.torch.fusion import norms  # noqa: E402
from tests.helpers.torch_support import assert_close, assert_keeps_inferring_alike, conv, image, norm, pair  # noqa: E402

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("device")]


class Written(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.a, self.b, self.norm, self.linear = body, conv(), conv(), norm(), nn.Linear(4, 4)
        self.gamma, self.planes = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4, 1, 1))
        self.rows = nn.Parameter(torch.randn(6, 1))

    def forward(self, x):
        return self.body(self, x)


def vocoder(self, x):
    total = self.a(functional.leaky_relu(x, 0.1)) + x
    total += self.b(functional.leaky_relu(x, 0.1)) + x
    return functional.leaky_relu(total / 3, 0.1)


def seen_sum(self, x):
    first = self.a(x)
    view = first.flatten(2)
    first += self.b(x)
    return view


def overwritten(self, x):
    y = x.relu()
    x.add_(1)
    return self.a(y)


def mixed(self, x):
    return functional.gelu(self.linear(self.a(x).permute(0, 2, 3, 1)))


CASES = {
    vocoder: [("leaky_relu before", "residual"), ("leaky_relu before", "residual", "second residual", "factor")],
    seen_sum: [(), ()],
    overwritten: [()],
    lambda self, x: self.a(x.relu_()) + x: [("residual",)],
    lambda self, x: x + self.planes * self.a(x): [("scale", "residual")],
    lambda self, x: x + self.a(x).mul(self.gamma.reshape(1, -1, 1, 1)): [("scale", "residual")],
    lambda self, x: self.a(x) * self.rows + x: [()],
    lambda self, x: self.a(x).relu() * 2: [("relu",)],
    lambda self, x: functional.silu((self.a(x) + x + x).relu()): [("residual", "second residual", "relu")],
}


@pytest.mark.parametrize("body", CASES, ids=range(len(CASES)))
def test_what_is_taken_over(body):
    ours, stock = pair(Written(body))
    for _ in range(3):
        x = image()
        given = [x.clone(), x.clone()]
        with torch.no_grad():
            result, expected = ours(given[0]), stock(given[1])
            assert_close([result, given[0], result.stride()], [expected, given[1], expected.stride()])
            for model in (ours, stock):
                model.gamma.mul_(2), model.planes.add_(1)
    assert [row.fused[:4] for row in miopy.torch.report(ours, image()).rows] == CASES[body]


@pytest.mark.parametrize(
    "body",
    [
        lambda self, x: self.linear(mixed(self, x)).permute(0, 3, 1, 2).mul(self.gamma.reshape(1, -1, 1, 1)) + x,
        lambda self, x: x + (self.gamma * self.linear(mixed(self, x))).permute(0, 3, 1, 2),
        lambda self, x: self.linear(mixed(self, x)) * self.gamma + x.movedim(1, -1),
    ],
    ids=range(3),
)
@pytest.mark.parametrize("freeze", [False, True])
def test_linear_layers_between_convolutions(device, body, freeze):
    dtype, tolerance = (torch.float16, 2e-2) if device == "cuda" else (torch.float32, 1e-4)
    ours, stock = pair(Written(body).to(dtype), freeze=freeze)
    for _ in range(3):
        x = image().to(dtype, memory_format=torch.channels_last)
        with torch.no_grad():
            assert_close(ours(x), stock(x), tolerance)
            assert ours(x).stride() == stock(x).stride()
    assert [row.fused for row in miopy.torch.report(ours, x).rows] == [(), ("gelu",), ("scale", "residual")]


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.nothing, self.norm = conv(), conv(), norm()
        self.again, self.nothing = self.a, None

    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x


def test_children_run_once_each_in_their_order():
    ours, stock = pair(Stage())
    assert_keeps_inferring_alike(ours, stock)
    assert [row.fused for row in miopy.torch.report(ours, image()).rows] == [("batch norm",)]
    for model in (ours, stock):
        model.nothing = nn.Tanh()
    assert_keeps_inferring_alike(ours, stock)


class Caching(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.conv = norm, conv()

    def forward(self, x, cache):
        cache["frame"] = self.norm(x)
        return self.conv(cache["frame"])


@pytest.mark.parametrize("make", [lambda: nn.GroupNorm(2, 4), lambda: nn.InstanceNorm2d(4)], ids=["group", "instance"])
def test_a_norm_runs_on_miopy_where_its_block_cannot_be_traced(monkeypatch, make):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    (ours, stock), x = pair(Caching(make())), image()
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with torch.no_grad():
            assert_close(model(x, {}), stock(x, {}))
        assert [row.operation for row in miopy.torch.report(model, x, {}).rows] == ["group norm", "convolution"]
        assert {type(stock.norm): "found"}[type(model.norm)] == "found"
        assert_close(model.norm(x[:1]), stock.norm(x[:1]))
    assert type(miopy.torch.revert(ours).norm) is type(stock.norm)


@pytest.mark.parametrize("kind", [nn.InstanceNorm2d, nn.LazyInstanceNorm2d])
def test_an_instance_norm_keeps_its_running_statistics_and_takes_one_image(monkeypatch, kind):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    channels = [4] * (kind is nn.InstanceNorm2d)
    ours, stock = (Caching(kind(*channels, affine=True, track_running_stats=True)) for _ in range(2))
    ours.conv = copy.deepcopy(stock.conv)  # PyTorch cannot copy a lazy norm's buffers.
    miopy.torch.convert(ours)
    for training, x in [(True, image()), (True, image()[0]), (False, image()), (False, image()[0])]:
        assert_close(*([model.train(training)(x, {}), *model.buffers()] for model in (ours, stock)))


def test_instance_norms_are_traced_beyond_a_prelu(monkeypatch):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    ours, stock = pair(nn.Sequential(conv(), nn.PReLU(), conv(), nn.InstanceNorm2d(4), nn.ReLU()))
    assert_keeps_inferring_alike(ours, stock)
    assert miopy.torch.report(ours, image()).rows[-1].fused == ("relu",)


@pytest.mark.parametrize("setting", [{"momentum": None}, {"momentum": 0}, {"track_running_stats": False}], ids=str)
def test_a_batch_norms_settings_hold_in_training(setting):
    ours, stock = (model.train() for model in pair(nn.Sequential(conv(), norm(), nn.ReLU())))
    for _ in range(3):
        x = image()
        assert_close(*([model(x), *model.buffers()] for model in (ours, stock)))
        vars(ours[1]).update(setting), vars(stock[1]).update(setting)


def test_a_shared_batch_norm_sees_its_batches_in_order():
    ours, stock = pair(Written(lambda self, x: self.norm(self.a(x)).add_(self.norm(self.b(x)))))
    x = image()
    assert_close(*([model.train()(x), *model.buffers()] for model in (ours, stock)))
