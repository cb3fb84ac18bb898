"""Code whose trace could differ from its run: it looks at a stand-in itself, or at what an untraced call has set."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402, N812

import miopy.torch  # noqa: E402
from tests.helpers.torch_support import assert_close, conv, image, norm, pair  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")

LATEST = None
FEATURES = []


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", None)
        self.register_buffer("history", torch.zeros(0))

    def forward(self, x):
        self.kept, self.history = x.mean(), torch.zeros(len(self.history) + 1)
        return x if x.abs().sum() < 0 else None


class Gate(nn.Module):
    skip = None

    def forward(self, x, mask=None):
        return -x if mask is None and self.skip is None else x


def doubled(x):
    return 2 * x


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.optional, self.gate, self.tap = conv(), norm(), Optional(), Gate(), nn.Identity()
        self.function, self.sizes = doubled, [1, 2, 3]
        self.gate4, self.factor = nn.Tanh(), torch.tensor(2.0)

    def forward(self, x):
        return self.finish(self.norm(self.conv(x)))


def blocks_of(finish):
    ours, theirs = pair(type("Written", (Parts,), {"finish": lambda self, y: y})())
    type(theirs).finish = finish
    return ours, theirs


def assert_calls_alike(ours, theirs, x, before=lambda: None):
    with torch.no_grad():
        for _ in range(3):
            results = [(before(), model(x))[1] for model in (ours, theirs)]
            assert_close(*results)
            assert results[0].stride() == results[1].stride()


def by_a_missing_result(self, y):
    mask = self.optional(y)
    return -y if mask is None else y


def by_identity(self, y):
    cast = y.float()
    return -y if cast is y else y


WAYS = {
    "same tensor": by_identity,
    "missing result": by_a_missing_result,
    "missing result, unnamed": lambda self, y: -y if self.optional(y) is None else y,
    "missing result, passed on": lambda self, y: self.gate(y, self.optional(y)),
    "buffer that is set": lambda self, y: (self.optional(y), -y if self.optional.kept is None else y)[1],
    "buffer that grows": lambda self, y: (self.optional(y), -y if self.optional.history.shape[0] > 1 else y)[1],
    "name of a class": lambda self, y: -y if self.gate.__class__.__name__ == "Gate" else y,
    "own dictionary": lambda self, y: -y if "sizes" in self.__dict__ else y,
    "name of a function": lambda self, y: -y if self.function.__name__ == "doubled" else y,
    "formatted size": lambda self, y: -y if f"{y.shape[1]}" == "4" else y,
    "name with a size": lambda self, y: getattr(self, "gate%s" % y.dim(), self.gate)(y),  # noqa: UP031
    "slice of a list": lambda self, y: -y if self.sizes[1:] == [2, 3] else y,
    "sum of lists": lambda self, y: -y if self.sizes + self.sizes == [1, 2, 3] * 2 else y,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_branch_is_taken_as_by_the_stock_model(way):
    assert_calls_alike(*blocks_of(WAYS[way]), image())


def test_an_untraced_child_alone_does_not_prevent_fusion():
    ours, _ = blocks_of(lambda self, y, mask=None: y if mask is not None or self.gate is None else self.optional(y))
    assert miopy.torch.report(ours, image()).fused == 1


@pytest.mark.parametrize(
    "finish",
    [
        lambda self, y: self.gate(self.tap(y) + 1),
        lambda self, y: self.tap(y) * (LATEST or -1),
        lambda self, y: self.tap(y) + sum(FEATURES),
    ],
    ids=["sibling", "global", "global list"],
)
def test_what_a_hook_sets_elsewhere_is_read_afterwards(finish):
    models = blocks_of(finish)

    def keep(value):
        globals()["LATEST"], FEATURES[:] = value, [value] if value else []
        for model in models:
            model.gate.skip = value

    for model in models:
        model.tap.register_forward_hook(lambda *_: keep(3.0))
    assert_calls_alike(*models, image(), lambda: keep(None))


def test_a_number_in_the_place_of_a_tensor_is_noticed():
    ours, theirs = blocks_of(lambda self, y: y if isinstance(self.factor, torch.Tensor) else y * self.factor)
    for factor in (torch.tensor(2.0), 3.0):
        ours.factor = theirs.factor = factor
        assert_calls_alike(ours, theirs, image())


def test_code_that_is_reloaded_in_place_is_what_runs():
    ours, theirs = blocks_of(lambda self, y: y)
    assert_calls_alike(ours, theirs, image())
    type(theirs).finish.__code__ = (lambda self, y: -y).__code__
    assert_calls_alike(ours, theirs, image())


def negated_weight(self, name):
    value = nn.Module.__getattr__(self, name)
    return -value if name == "weight" else value


@pytest.mark.parametrize("owner", [nn.Module, nn.BatchNorm2d])
def test_a_replaced_call_is_what_runs(owner, monkeypatch):
    (ours, theirs), call = blocks_of(lambda self, y: y), nn.Module.__call__
    assert_calls_alike(ours, theirs, image())
    monkeypatch.setattr(owner, "__call__", lambda self, x: call(self, x) + 1)
    assert_calls_alike(ours, theirs, image())


def test_a_class_gives_its_own_attributes():
    layer = type("Negated", (nn.Conv2d,), {"__getattr__": negated_weight})(4, 4, 3, padding=1)
    layer.load_state_dict(nn.Conv2d(4, 4, 3).state_dict())  # Its constructor initialised only a negated copy.
    assert_calls_alike(*pair(nn.Sequential(layer, nn.ReLU())), image())


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func in (F.conv2d, F.relu) else result


def test_a_function_mode_sees_layers_and_functions():
    finish = {"finish": lambda self, y: F.conv2d(F.relu(y), self.conv.weight, padding=1)}
    ours, theirs = pair(type("Written", (Parts,), finish)())
    assert_calls_alike(ours, theirs, image())
    with Doubling():
        assert_calls_alike(ours, theirs, image())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = conv()

    def forward(self, x):
        return F.relu(x + self.conv(x))


def test_a_sum_lies_as_its_first_term_does():
    ours, theirs = pair(Residual().to(memory_format=torch.channels_last))
    assert_calls_alike(ours, theirs, image())
    x = image().contiguous(memory_format=torch.channels_last)
    assert_calls_alike(ours, theirs, x)
    assert miopy.torch.report(ours, x).rows[0].fused == ("residual", "relu")


def test_a_circular_padding_puts_the_channels_first():
    x = image().contiguous(memory_format=torch.channels_last)
    assert_calls_alike(*pair(nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular")), x)


def test_every_other_channel_is_still_channels_last():
    assert_calls_alike(*pair(conv()), torch.randn(2, 6, 6, 8).permute(0, 3, 1, 2)[:, ::2])


def test_children_run_in_their_new_order():
    ours, theirs = pair(nn.Sequential(conv(), norm(), nn.ReLU()))
    assert_calls_alike(ours, theirs, image())
    for model in (ours, theirs):
        model._modules["1"] = model._modules.pop("1")
    assert_calls_alike(ours, theirs, image())


def test_an_instance_attribute_hides_a_parameter():
    ours, theirs = pair(nn.Sequential(conv(), norm(), nn.ReLU()))
    assert_calls_alike(ours, theirs, image())
    for model in (ours, theirs):
        vars(model[0])["weight"] = -model[0].weight.detach()
    assert_calls_alike(ours, theirs, image())
