"""What convert fuses, and above all what it must leave alone."""

import types

import pytest

import miopy

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402, N812

import miopy.torch  # noqa: E402
from tests.helpers.torch_support import (  # noqa: E402
    Block,
    assert_close,
    assert_infers_alike,
    assert_keeps_inferring_alike,
    conv,
    image,
    norm,
    operators_of,
    pair,
)

pytestmark = pytest.mark.usefixtures("device")

SCALE = 2.0
SEEN = []


def passes_of(model):
    """Which of the operators that can be fused still run by themselves, once the weights are packed."""
    x = image()
    with torch.no_grad():
        model(x.clone())
        names = {name.removeprefix("aten::").removesuffix("_") for name in operators_of(lambda: model(x))}
    activations = {"relu", "hardtanh", "leaky_relu", "elu", "hardswish", "hardsigmoid", "silu", "mish", "gelu", "prelu"}
    return names & {"batch_norm", "add", *activations}


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.other, self.norm, self.other_norm = conv(), conv(), norm(), norm()
        self.relu, self.flag, self.calls = nn.ReLU(inplace=True), True, 0
        self.shift = nn.Parameter(torch.randn(4, 1, 1))


def block_of(forward):
    return pair(type("Written", (Parts,), {"forward": forward})())


def test_everything_in_a_residual_block_is_fused_unless_declined():
    ours, theirs = pair(Block())
    assert passes_of(ours) == set()
    assert_infers_alike(ours, theirs)
    assert passes_of(miopy.torch.convert(ours, fuse=False)) == passes_of(theirs) == {"batch_norm", "add", "relu"}
    assert type(ours) is Block
    assert_infers_alike(ours, theirs)


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (nn.ReLU6, set()),
        (lambda: nn.Hardtanh(-0.5, 2), set()),
        (lambda: nn.LeakyReLU(0.3, inplace=True), set()),
        (lambda: nn.ELU(0.7), set()),
        (nn.Hardswish, set()),
        (nn.Hardsigmoid, set()),
        (nn.SiLU, set()),
        (nn.Mish, set()),
        (nn.GELU, set()),
        (lambda: nn.PReLU(4), set()),
        (lambda: nn.Sequential(nn.Dropout(), nn.Identity(), nn.ReLU()), set()),
        (lambda: nn.GELU("tanh"), {"gelu"}),
    ],
)
def test_activations(make, left):
    ours, theirs = pair(nn.Sequential(conv(), norm(), make()))
    assert_keeps_inferring_alike(ours, theirs, 4 * image())
    assert passes_of(ours) == left


def projected(self, x):
    y = self.norm(self.conv(x))
    y += self.other_norm(self.other(x))
    return self.relu(y)


def one_layer_two_norms(self, x):
    return self.norm(self.conv(x)), self.other_norm(self.conv(x))


def read_twice(self, x):
    y = self.conv(x)
    return self.norm(y), y


def changed_in_place_and_read_again(self, x):
    y = self.norm(self.conv(x))
    self.relu(y)
    return y


def input_changed_before_the_addition(self, x):
    y = self.norm(self.conv(x))
    return y + self.relu(x)


def added_into_the_input(self, x):
    y = x
    y += self.norm(self.conv(x))
    return x


def residual_changed_before_the_activation(self, x):
    y = self.conv(x) + x
    x *= 2
    return y.relu(), x


def added_after_the_activation(self, x):
    return self.relu(self.conv(x)) + x


def broadcast_residual(self, x):
    return self.relu(self.norm(self.conv(x)) + self.shift)


def scaled_residual(self, x):
    return torch.add(self.norm(self.conv(x)), x, alpha=2)


def added_to_itself(self, x):
    y = self.norm(self.conv(x))
    return y + y


def functional_norm(self, x):
    y = self.conv(x)
    torch._assert(y.ndim == 4, "needs images")
    return F.batch_norm(y, self.norm.running_mean, self.norm.running_var, None, self.norm.bias, eps=0.1).relu()


def batch_statistics(self, x):
    return F.batch_norm(self.conv(x), self.norm.running_mean, self.norm.running_var, training=True)


def counting_in_place(self, x):
    first = second = x.size(0)
    second += 1
    return self.norm(self.conv(x)) * first - second


def branching_on_values(self, x):
    y = self.norm(self.conv(x))
    return y if y.sum() > 0 else -y


def branching_on_types(self, x):
    y = self.norm(self.conv(x))
    return y if isinstance(x, torch.Tensor) and x.dtype is torch.float32 else -y


def in_a_context(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.norm(self.conv(x))


@pytest.mark.parametrize(
    ("forward", "left"),
    [
        (projected, set()),
        (one_layer_two_norms, set()),
        (functional_norm, set()),
        (counting_in_place, set()),
        (read_twice, {"batch_norm"}),
        (changed_in_place_and_read_again, {"relu"}),
        (input_changed_before_the_addition, {"add", "relu"}),
        (added_into_the_input, {"add"}),
        (residual_changed_before_the_activation, set()),
        (added_after_the_activation, {"add"}),
        (broadcast_residual, {"add", "relu"}),
        (scaled_residual, {"add"}),
        (added_to_itself, {"add"}),
        (batch_statistics, {"batch_norm"}),
        (branching_on_values, {"batch_norm"}),
        (branching_on_types, set()),
        (in_a_context, {"batch_norm"}),
    ],
)
def test_ways_to_write_a_block(device, forward, left):
    ours, theirs = block_of(forward)
    assert_keeps_inferring_alike(ours, theirs)
    assert passes_of(ours) == (set() if forward is batch_statistics and device == "cuda" else left)


class Adaptive(Parts):
    def forward(self, x, other=None, *, gate=True):
        if x.shape[0] > 2 or x.dtype == torch.float64:
            return -self.conv(x)
        y = self.norm(self.conv(x))
        if y.dim() != 4 or y.size(1) != 4:
            raise ValueError("not images")
        y = y if other is None or other is x else y + other
        return y.relu() if gate else y


def test_keywords_none_and_branches_on_forms_are_asked_again_in_each_call():
    (ours, theirs), x, other = pair(Adaptive()), image(), image()
    calls = [((x,), {}), ((x, other), {}), ((x, x), {}), ((), {"x": x, "gate": False}), ((torch.cat([x, x]), None), {})]
    with torch.no_grad():
        for args, keywords in calls * 2:
            assert_close(ours(*args, **keywords), theirs(*args, **keywords))
    assert miopy.torch.report(ours, x, other=other).rows[0].fused == ("batch norm", "residual", "relu")
    assert miopy.torch.report(ours, x, None, gate=False).rows[0].fused == ("batch norm",)


def in_a_set(self, x):
    y = self.norm(self.conv(x))
    return y if x.dim() in {3, 4} else -y


def reshaped_in_place(self, x):
    y = self.norm(self.conv(x))
    x.unsqueeze_(0)
    return y if x.dim() == 5 else -y


def by_the_size_of_a_result(self, x):
    y = self.norm(self.conv(x))
    return y if y.shape[2] == 6 else -y


def by_class(self, x):
    y = self.norm(self.conv(x))
    return y if type(self.relu) is nn.ReLU else -y


@pytest.mark.parametrize("forward", [in_a_set, reshaped_in_place, by_the_size_of_a_result, by_class])
def test_what_a_trace_cannot_know_runs_as_written(forward):
    assert_keeps_inferring_alike(*block_of(forward))


class Causal(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 1, x.shape[2] % 4, 0)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_weight_normed_subclass_that_pads_reads_its_weights_live(normed):
    ours, theirs = (nn.Sequential(normed(Causal(4, 4, 3)), nn.ReLU()).eval() for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    miopy.torch.convert(ours)
    for _ in range(2):
        assert_keeps_inferring_alike(ours, theirs)
        for each in (*ours.parameters(), *theirs.parameters()):
            each.data.add_(0.1)
    assert miopy.torch.report(ours, image()).rows[0].fused == ("padding", "relu")
    assert_infers_alike(miopy.torch.revert(ours), theirs)


def test_flags_and_globals_are_not_frozen(monkeypatch):
    ours, theirs = block_of(lambda self, x: self.norm(self.conv(x)) * (SCALE if self.flag else -SCALE))
    assert passes_of(ours) == set()
    ours.flag = theirs.flag = False
    assert_infers_alike(ours, theirs)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    assert_infers_alike(ours, theirs)
    assert passes_of(ours) == set()


def test_an_attribute_that_was_absent_is_noticed_when_it_comes():
    ours, theirs = block_of(lambda self, x: getattr(self, "after", self.relu)(self.norm(self.conv(x))))
    assert passes_of(ours) == set()
    ours.after, theirs.after = nn.Tanh(), nn.Tanh()
    assert_infers_alike(ours, theirs)


def test_a_configuration_is_read_in_each_call():
    ours, theirs = block_of(lambda self, x: self.norm(self.conv(x)) * self.config.factor)
    ours.config = theirs.config = config = types.SimpleNamespace(factor=2.0)
    for config.factor in (2.0, -1.0):
        assert_infers_alike(miopy.torch.convert(ours) if config.factor > 0 else ours, theirs)
        assert passes_of(ours) == set()


def test_frozen_mode_runs_the_parts_where_only_they_have_records(tmp_path):
    (ours, theirs), x = pair(nn.Sequential(nn.ZeroPad2d((1, 0, 0, 0)), nn.Conv2d(4, 4, 1))), image()
    miopy.torch.set_handle(miopy.Handle(home=tmp_path, find_mode="frozen"))
    with pytest.raises(miopy.NotFoundError), torch.no_grad():
        ours(x)
    miopy.torch.set_handle(miopy.Handle(home=tmp_path, find_mode="hybrid"))
    miopy.torch.conv2d(ours[0](x), ours[1].weight.detach(), ours[1].bias.detach())
    miopy.torch.set_handle(miopy.Handle(home=tmp_path, find_mode="frozen"))
    assert_keeps_inferring_alike(ours, theirs, x)


def counting(self, x):
    self.calls += 1
    return self.norm(self.conv(x))


def collecting(self, x):
    SEEN.append(self.norm(self.conv(x)))
    return SEEN[-1]


def at_random(self, x):
    return self.norm(self.conv(x)) * (1 if torch.rand(1) < 0.5 else -1)


def test_side_effects_happen_once_a_call():
    SEEN.clear()
    (counter, _), (collector, _), (gambler, _) = map(block_of, (counting, collecting, at_random))
    x = image()
    with torch.no_grad():
        results = [(counter(x), collector(x), gambler(x)) for _ in range(12)]
    assert counter.calls == 12
    assert [id(each) for each in SEEN] == [id(each[1]) for each in results]
    assert len({bool(each[2][0, 0, 0, 0] > 0) for each in results}) == 2


@pytest.mark.parametrize("name", ["conv", "norm", "first", "first.1", "first.2", "every module"])
def test_a_hook_added_later_sees_true_values(name):
    ours, theirs = pair(Block())
    assert passes_of(ours) == set()
    x, seen = image(), []
    for model in (ours, theirs):
        seen.append([])
        register = (
            nn.modules.module.register_module_forward_hook
            if name == "every module"
            else model.get_submodule(name).register_forward_hook
        )
        with register(lambda _, inputs, y: seen[-1].append((inputs[0].clone(), y.clone()))), torch.no_grad():
            model(x)
    assert seen[0]
    assert_close(*seen)
    assert passes_of(ours) == set()


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = None

    def forward(self, x):
        self.mean = float(x.mean())
        return x


def test_attributes_that_are_set_during_the_call_are_read_afterwards():
    def from_a_child(self, x):
        return self.norm(self.conv(self.relu(x))), self.relu.mean

    def from_a_hook(self, x):
        return self.norm(self.conv(self.relu(x))), self.flag

    ours, theirs = block_of(from_a_child)
    ours.relu, theirs.relu = Remembering(), Remembering()
    assert_keeps_inferring_alike(ours, theirs)
    ours, theirs = block_of(from_a_hook)
    for model in (ours, theirs):
        model.relu.register_forward_hook(lambda _, inputs, y, model=model: setattr(model, "flag", float(y.sum())))
    assert_keeps_inferring_alike(ours, theirs)


def test_children_of_an_untraceable_model_are_fused():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x, mask=None):
            return self.block(x) if x.sum() > 0 else -self.block(x)

    ours, theirs = pair(Outer())
    assert_infers_alike(ours, theirs)
    assert passes_of(ours) == set()


class Mixer(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.conv, self.mix = conv(), nn.Sequential(nn.Linear(4, 6), activation, nn.Linear(6, 4, bias=False))

    def forward(self, x):
        y = self.conv(x).movedim(1, -1)
        return self.mix(y), self.mix[0](y.mean(1))


def test_linear_layers_on_images_run_as_convolutions_on_the_cpu(device):
    ours, theirs = pair(Mixer(nn.GELU()))
    assert_keeps_inferring_alike(ours, theirs)
    assert passes_of(ours) - {"add"} == (set() if device == "cpu" else {"gelu"})
    for model in (ours, theirs):
        model.mix[2].weight.data.neg_()
    assert_keeps_inferring_alike(ours, theirs)
    # These slopes lie along the images' height.
    model = Mixer(nn.PReLU(6))
    model.mix[1].weight.data.normal_()
    assert_keeps_inferring_alike(*pair(model))
