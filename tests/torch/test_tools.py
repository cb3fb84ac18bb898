"""PyTorch's tools take a converted model as they take the stock one."""

import abc
import importlib.util
import inspect

import pytest

import miopy

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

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
    pytorchs_convolutions,
)

pytestmark = pytest.mark.usefixtures("device")


def small():
    return nn.Sequential(conv(), norm(), nn.ReLU(), nn.ConvTranspose2d(4, 4, 3, padding=1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(tmp_path, dynamo):
    onnx = pytest.importorskip("onnx")
    if dynamo and not importlib.util.find_spec("onnxscript"):
        pytest.skip("this exporter needs onnxscript")
    ours, theirs = pair(small())
    assert_keeps_inferring_alike(ours, theirs)
    graphs = []
    for model in (ours, theirs):
        torch.onnx.export(model, (image(),), tmp_path / "net.onnx", dynamo=dynamo)
        graphs.append([node.op_type for node in onnx.load(tmp_path / "net.onnx").graph.node])
    assert graphs[0] == graphs[1]
    assert {"Conv", "ConvTranspose"} <= set(graphs[0])
    assert not pytorchs_convolutions(lambda: ours(image()))


@pytest.mark.parametrize("training", [False, True])
def test_the_flop_counter(training):
    from torch.utils.flop_counter import FlopCounterMode

    counts = []
    for model in pair(nn.Sequential(*small(), conv(groups=2))):
        with torch.set_grad_enabled(training):
            model.train(training)(image())
            with FlopCounterMode(display=False) as counter:
                y = model(image())
                if training:
                    y.sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_the_profiler_shows_each_convolution_with_its_shapes():
    model = miopy.torch.convert(Block().eval())
    for _ in range(3):
        with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
            model(image())
        events = [each for each in profile.events() if each.name == "miopy::convolution_forward" and each.cpu_time]
        assert [each.input_shapes[0] for each in events] == [[2, 4, 6, 6]] * 2
    names = operators_of(lambda: model(image()).sum().backward())
    assert {"miopy::convolution_transpose", "miopy::convolution_backward_weights"} <= names


def test_per_sample_gradients():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    x, results = image(), []
    for model in pair(nn.Sequential(conv(), nn.ReLU(), conv(padding_mode="reflect"))):

        def loss(parameters, sample, model=model):
            return torch.func.functional_call(model, parameters, sample[None]).square().sum()

        mapped = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
        call_for_per_sample_grads(model)(x).square().sum().backward()
        results.append((mapped, [each.grad_sample for each in model.parameters()]))
    assert_close(*results, 1e-3)


@pytest.mark.filterwarnings("ignore")
def test_fuse_modules():
    from torch.ao.quantization import fuse_modules

    ours, theirs = (fuse_modules(model, [["0", "1", "2"]]) for model in pair(small()))
    assert repr(ours) == repr(theirs)
    assert_keeps_inferring_alike(ours, theirs)
    assert not pytorchs_convolutions(lambda: ours(image()))


def test_fx_gives_the_stock_graph():
    ours, theirs = map(torch.fx.symbolic_trace, pair(nn.Sequential(Block(), *small())))
    assert ours.code == theirs.code
    assert_infers_alike(ours, theirs)
    assert not pytorchs_convolutions(lambda: ours(image()))


class Abstract(nn.Conv2d, metaclass=abc.ABCMeta):
    pass


class AbstractBlock(Block, abc.ABC):
    pass


def test_converted_classes_pass_for_the_stock_ones():
    ours, theirs = pair(nn.Sequential(Block(), AbstractBlock(), Abstract(4, 4, 3), nn.GroupNorm(2, 4), nn.SiLU()))
    for name in ("", "0", "0.first", "1", "2", "3"):
        converted, stock = (type(model.get_submodule(name)) for model in (ours, theirs))
        assert converted is not stock
        assert converted == stock == converted and converted in {stock} and converted != nn.Module
        assert (str(converted), inspect.getfile(converted)) == (str(stock), inspect.getfile(stock))
    assert type(ours[0]) != type(ours[1])  # noqa: E721


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_revert_undoes_convert_and_lets_the_model_be_scripted():
    ours, theirs = pair(nn.Sequential(Block(), Abstract(4, 4, 3, padding=1), *small()), freeze=True)
    assert_keeps_inferring_alike(ours, theirs)
    for part in (ours, ours[0].conv):
        with pytest.raises(miopy.BadParameterError, match=r"miopy\.torch\.revert"):
            torch.jit.script(part)
    assert miopy.torch.revert(ours) is ours
    for now, before in zip(ours.modules(), theirs.modules(), strict=True):
        assert type(now) is type(before)
        assert vars(now).keys() == vars(before).keys()
    assert_infers_alike(torch.jit.script(ours), theirs)


def test_revert_keeps_a_parametrization():
    layer = nn.utils.parametrizations.weight_norm(miopy.torch.convert(conv()))
    x = image()
    expected = layer(x)
    assert pytorchs_convolutions(lambda: assert_close(miopy.torch.revert(layer)(x), expected))
    assert type(nn.utils.parametrize.remove_parametrizations(layer, "weight")) is nn.Conv2d


def test_what_miopy_cannot_take_runs_on_pytorch_with_a_warning():
    ours, theirs = pair(conv(dtype=torch.complex64))
    with pytest.warns(miopy.MiopyWarning, match="complex64"):
        assert_infers_alike(ours, theirs, image().cfloat())
