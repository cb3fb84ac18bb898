"""ONNX Runtime's channels-last operators, beside the standard models that they stand for."""

import numpy as np
import pytest

from tests.helpers.support import random_array

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
front_end = pytest.importorskip("miopy.onnx")
model_of = pytest.importorskip("tests.helpers.onnx_models").model_of
node = onnx.helper.make_node

LAST, INTERNAL = (0, 2, 3, 1), "com.ms.internal.nhwc"
X, W, B = random_array((2, 4, 9, 12)), random_array((4, 2, 3, 2), seed=1), random_array(4, seed=2)
GEOMETRY = {"group": 2, "strides": [2, 1], "pads": [1, 0, 2, 1]}


def net(nodes, x, **constants):
    model = model_of(nodes, {"x": x.shape}, constants, ir_version=9)
    model.opset_import.append(onnx.helper.make_opsetid(INTERNAL, 18))
    return model


def run(model, x):
    return runtime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("domain", "name", "standard", "order", "more"),
    [
        ("com.microsoft", "NhwcConv", "Conv", LAST, {}),
        ("com.microsoft", "NhwcFusedConv", "Conv", None, {"activation": "Relu"}),
        (INTERNAL, "Conv", "Conv", None, {"activation": "Relu"}),
        (INTERNAL, "ConvTranspose", "ConvTranspose", None, {}),
    ],
)
def test_each_is_run_and_so_is_known_what_follows_it(handle, domain, name, standard, order, more):
    plain = run(net([node(standard, ["x", "w", "b"], ["y"], **GEOMETRY)], X, w=W, b=B), X).transpose(LAST)
    x, w = X.transpose(LAST), W.transpose(order) if order else W
    first, second = (
        node(name, [source, "w", "b"], [target], domain=domain, **GEOMETRY, **more) for source, target in ("xa", "ay")
    )
    (result,) = front_end.run_node(first, [x, w, B], handle=handle)
    np.testing.assert_allclose(result, plain.clip(0) if more else plain, atol=1e-5)
    one, other = front_end.problems(net([first, second], x, w=w, b=B))
    assert (one.layout, one.activation) == ("NHWC", "relu" if more else None)
    assert one.shape_of(one.result) == other.shape_of(other.operands[0]) == plain.shape


def test_a_model_as_the_runtimes_own_tool_rewrites_it():
    tools = pytest.importorskip("onnxruntime.transformers.onnx_model")
    fusion = pytest.importorskip("onnxruntime.transformers.fusion_nhwc_conv")
    nodes = [
        node("Conv", ["x", "w", "b"], ["a"], **GEOMETRY),
        node("MaxPool", ["a"], ["p"], kernel_shape=[2, 2]),
        node("Conv", ["p", "w"], ["y"], group=2, auto_pad="SAME_LOWER"),
    ]
    model = net(nodes, X, w=W, b=B)
    before, wrapped = front_end.problems(model), tools.OnnxModel(model)
    fusion.FusionNhwcConv(wrapped, update_weight=True).apply()
    wrapped.topological_sort()
    after = front_end.problems(wrapped.model)
    assert [each.layout for each in after] == ["NHWC"] * 2
    assert [(each.x_extents, each.w_extents, each.padding) for each in after] == [
        (each.x_extents, each.w_extents, each.padding) for each in before
    ]


def test_shapes_pass_the_operators_that_only_a_gpu_runs():
    own, x = {"domain": "com.microsoft"}, X.transpose(LAST)
    nodes = [
        node("GroupNorm", ["x", "b", "b"], ["g"], groups=2, activation=1, **own),
        node("SkipGroupNorm", ["g", "b", "b", "x"], ["s", "sum"], groups=2, activation=0, **own),
        node("Reshape", ["sum", "rows"], ["r"]),
        node("BiasAdd", ["r", "b", "r"], ["added"], **own),
        node("BiasSplitGelu", ["added", "b"], ["half"], **own),
        node("Reshape", ["half", "picture"], ["p"]),
        node("NhwcConv", ["p", "w"], ["y"], **own),
    ]
    model = net(nodes, x, w=W.transpose(LAST), b=B, rows=[2, -1, 4], picture=[2, 9, 12, -1])
    assert [each.x_shape for each in front_end.problems(model)] == [(2, 9, 12, 2)]
