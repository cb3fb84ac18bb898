"""Channels last inside a converted model, where nothing outside can tell."""

import copy
import random

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

import miopy.torch  # noqa: E402
from miopy.torch.fusion import layout, norms, reordering  # noqa: E402
from tests.helpers.torch_support import Block, assert_close, assert_keeps_inferring_alike, conv, image, norm, pair  # noqa: E402

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("device")]

# Each takes two images. Those that write, or give a view, must still do so to the very tensor that stock does.
CALLS = {
    "add": lambda a, b: a + b,
    "gate": lambda a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
    "cat": lambda a, b: torch.cat([a, b], 1).view(2, 2, 4, 6, 6).sum(1),
    "pool": lambda a, b: functional.max_pool2d(a, 3, 1, 1),
    "tanh": lambda a, b: a.tanh(),
    "relu_": lambda a, b: a.relu_(),
    "mul_": lambda a, b: a.mul_(b.sigmoid()),
    "view": lambda a, b: a.flatten(2).view(2, 4, 6, 6),
    "transpose": lambda a, b: a.transpose(2, 3),
    "last": lambda a, b: a.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
}
WRITERS = ("relu_", "mul_")


class Drawn(nn.Module):
    def __init__(self, seed, names):
        super().__init__()
        draw = random.Random(seed)
        self.layers, self.wiring = nn.ModuleList(), ()
        for count in range(1, 13):
            name = draw.choice(names) if count > 3 and draw.random() < 0.6 else "conv"
            self.layers.append(conv() if name == "conv" else Named(name))
            self.wiring += ((max(count - draw.choice((1, 1, 2, 3)), 0), draw.randrange(count)),)
        self.results = (12, *draw.sample(range(1, 12), 2))

    def forward(self, x):
        values = [x]
        for layer, (a, b) in zip(self.layers, self.wiring, strict=True):
            values.append(layer(values[a], values[b]) if isinstance(layer, Named) else layer(values[a]))
        return [values[place] for place in self.results]


class Named(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.call = CALLS[name]

    def forward(self, a, b):
        return self.call(a, b)


@pytest.fixture(autouse=True)
def turns(monkeypatch):
    """As on tensor cores. It lists the results of the changes of layout, by whether their channels are last."""
    seen, checked = [], reordering.Reorder._checked
    monkeypatch.setattr(layout, "pays", lambda x: True)
    monkeypatch.setattr(
        reordering.Reorder, "_checked", lambda self, given: (seen.append(self._last), checked(self, given))[1]
    )
    return seen


@pytest.fixture
def everywhere(monkeypatch):
    def worth_turning(parts, outputs, inputs):
        return {place for place, part in enumerate(parts, inputs) if part.kind != "other"}

    monkeypatch.setattr(layout, "_worth_turning", worth_turning)


def is_flat(tensor):
    return tensor is not None and tensor.is_contiguous()


def sharing(tensors):
    addresses = [each.untyped_storage().data_ptr() for each in tensors]
    return [addresses.index(each) for each in addresses]


def test_a_network_is_turned_once_and_turned_back_once(turns):
    ours, stock = pair(nn.Sequential(Block(), nn.MaxPool2d(3, 1, 1), Block()))
    with torch.no_grad():
        for x in (image(), image(), image()):
            result, expected = ours(x), stock(x)
            assert_close(result, expected)
            assert (result.stride(), result._base) == (expected.stride(), None)
        assert turns == [True, False]
        x = image().contiguous(memory_format=torch.channels_last)
        assert ours(x).stride() == stock(x).stride()
        assert turns == [True, False]


def test_two_convolutions_do_not_repay_two_changes_of_layout(turns):
    ours, stock = pair(Block())
    with torch.no_grad():
        assert_close(ours(x := image()), stock(x))
    assert not turns


def test_drawn_networks_give_stocks_values_strides_and_views(turns, everywhere):
    for seed in range(30):
        ours, stock = pair(Drawn(seed, [*CALLS]))
        for _ in range(2):
            x = image()
            given = [x.clone(), x.clone()]
            with torch.no_grad():
                got, expected = ([*model(each), each] for model, each in zip((ours, stock), given, strict=True))
            assert_close(got, expected)
            assert [each.stride() for each in got] == [each.stride() for each in expected], seed
            assert sharing(got) == sharing(expected), seed
    assert len(turns) > 100


def test_training_gives_stocks_gradients_and_running_statistics(turns, everywhere):
    drawn = [Drawn(seed, [name for name in CALLS if name not in WRITERS]) for seed in range(3)]
    for model in (nn.Sequential(Block(), Block(), conv(), norm()), *drawn):
        stock, ours = copy.deepcopy(model), miopy.torch.convert(model)
        for _ in range(3):
            x, seen = image().requires_grad_(), []
            for each in (ours, stock):
                results = each(x)
                loss = sum(result.sin().sum() for result in results)
                gradients = torch.autograd.grad(loss, [x, *each.parameters()], allow_unused=True)
                seen.append([results, gradients, [*each.buffers()], [result.stride() for result in results]])
            assert_close(*seen, 1e-3)
            assert all(own.is_contiguous() for own, its in zip(seen[0][1], gradients, strict=True) if is_flat(its))
    assert turns


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_group_norm_takes_its_moments_from_the_convolution(monkeypatch, overwrites):
    class Between(nn.Module):
        writes = overwrites

        def forward(self, x):
            x.tanh_() if self.writes else x.tanh()
            return x

    asked = []
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    monkeypatch.setattr(layout.moments, "pay", lambda *given: not asked.append(given))
    ours, stock = pair(nn.Sequential(conv(), conv(), Between(), nn.GroupNorm(2, 4), nn.SiLU(), conv()))
    assert_keeps_inferring_alike(ours, stock)
    assert len(asked) == 1


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_a_convolution_applies_the_group_norm_before_it(monkeypatch, format):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    monkeypatch.setattr(layout.moments, "pay", lambda *given: True)
    monkeypatch.setattr(layout.moments, "deferring_pays", lambda x, w: True)
    normed = [layer for _ in range(2) for layer in (nn.GroupNorm(2, 4), nn.SiLU(), conv())]
    ours, stock = pair(nn.Sequential(conv(), *normed).to(memory_format=format))
    assert_keeps_inferring_alike(ours, stock)
    assert [row.fused for row in miopy.torch.report(ours, image()).rows[2::2]] == [("swish before",)] * 2


@pytest.mark.parametrize("autocast", [False, True])
def test_a_gradient_penalty_can_view_its_gradients(device, turns, autocast):
    critic = nn.Sequential(conv(), nn.LeakyReLU(), conv(), norm(), nn.LeakyReLU(), conv())
    stock, ours, x = copy.deepcopy(critic), miopy.torch.convert(critic), image().requires_grad_()

    def penalised(model):
        with torch.autocast(device, torch.bfloat16, autocast):
            (gradient,) = torch.autograd.grad(model(x).float().sin().sum(), x, create_graph=True)
        weights = [each for each in model.parameters() if each.dim() > 1]
        penalty = gradient.view(2, -1).norm(dim=1).square().sum()
        return torch.cat([each.flatten() for each in torch.autograd.grad(penalty, weights)])

    for _ in range(3):
        found, expected = penalised(ours), penalised(stock)
        assert (found - expected).norm() < (0.2 if autocast else 1e-3) * expected.norm()
    assert turns


def test_records_for_channels_first_serve_the_frozen_mode(monkeypatch, tmp_path):
    stock = nn.Sequential(conv(), conv(), conv()).eval()
    for mode, pays in (("hybrid", False), ("frozen", True)):
        monkeypatch.setattr(layout, "pays", lambda x, pays=pays: pays)
        miopy.torch.set_handle(miopy.Handle(find_mode=mode, home=tmp_path))
        assert_keeps_inferring_alike(*pair(copy.deepcopy(stock)))


def test_signals_are_turned_too(turns):
    layers = [layer for _ in range(3) for layer in (nn.Conv1d(4, 4, 3, padding=1), nn.LeakyReLU())]
    ours, stock = pair(nn.Sequential(*layers))
    with torch.no_grad():
        for x in (torch.randn(2, 4, 9), torch.randn(2, 4, 9), torch.randn(2, 9, 4).transpose(1, 2)):
            assert_close(ours(x), stock(x))
            assert ours(x).is_contiguous()
    assert turns[:2] == [True, False]


@pytest.mark.parametrize(("shape", "dtype"), [((2, 72, 3, 8, 5), torch.bfloat16), ((3, 19, 2, 5, 17), torch.float32)])
def test_the_kernel_transposes_any_sizes(monkeypatch, shape, dtype):
    monkeypatch.setattr(reordering, "is_for_kernel", lambda x: True)
    x, to_last = torch.randn(shape).to(dtype), reordering.Reorder(True)
    frames_first = x.transpose(1, 2).contiguous().transpose(1, 2)
    for given in (x, x + 1, frames_first):
        turned = to_last.run(given)
        assert isinstance(to_last.shortcut_for(given), reordering.Bound)
        assert turned.is_contiguous(memory_format=torch.channels_last_3d)
        assert torch.equal(turned, given)
        assert torch.equal(to_last.back.run(turned).view(-1), given.reshape(-1))
    (gradient,) = torch.autograd.grad(to_last.run(x.requires_grad_()), x, turned)
    assert gradient.is_contiguous()
    assert torch.equal(gradient, turned)
