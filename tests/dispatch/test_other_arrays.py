"""Arrays of CuPy and JAX, and those that offer nothing but DLPack."""

import numpy as np
import pytest

import miopy
import miopy.ndimage
from miopy.api.operands import as_array
from tests.helpers.support import assert_within_bound, call, make_problem, python, random_tensors

PROBLEM = make_problem((2, 4, 9, 10), (6, 4, 3, 3), True, bias=True, residual=True)


class OnlyDLPack:
    def __init__(self, array, device=None):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device or self._array.__dlpack_device__()


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    if not module.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return module


def test_dlpack_on_the_host_is_read_in_place(handle):
    tensors = random_tensors(PROBLEM)
    assert np.shares_memory(as_array("x", OnlyDLPack(tensors["x"][:, ::2])), tensors["x"])
    result = call(PROBLEM, {name: OnlyDLPack(array) for name, array in tensors.items()}, handle)
    assert type(result) is np.ndarray
    assert_within_bound(PROBLEM, tensors, result)


def test_dlpack_carries_bfloat16():
    tensor = pytest.importorskip("torch").arange(6.0).bfloat16()
    array = as_array("x", OnlyDLPack(tensor))
    assert (array.dtype.name, array.ctypes.data, array.tolist()) == ("bfloat16", tensor.data_ptr(), tensor.tolist())


def test_dlpack_on_another_device_is_named(handle):
    with pytest.raises(miopy.BadParameterError, match="w is on DLPack's device type 10"):
        miopy.convolution_forward(np.ones(4), OnlyDLPack(np.ones(2), (10, 0)), handle=handle)


def test_jax_arrays_come_back_as_their_own_kind(handle):
    jax, tensors = pytest.importorskip("jax"), random_tensors(PROBLEM)
    given = {name: jax.numpy.asarray(array) for name, array in tensors.items()}
    result = call(PROBLEM, given, handle)
    assert isinstance(result, jax.Array) and result.devices() == given["x"].devices()
    assert_within_bound(PROBLEM, tensors, np.asarray(result))
    assert miopy.cast(given["x"], "float64", handle=handle).dtype == np.float64
    with pytest.raises(miopy.BadParameterError, match="cannot be written to"):
        call(PROBLEM, given, handle, out=result)
    with pytest.raises(miopy.BadParameterError, match="outside jit"):
        jax.jit(lambda x: call(PROBLEM, given | {"x": x}, handle))(given["x"])


@pytest.fixture
def jax():
    module = pytest.importorskip("jax")
    if module.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
    return module


@pytest.mark.parametrize("how", ["function", "scratch", "layer", "filter"])
def test_jax_keeps_its_streams_order_and_the_host_does_not_wait(handle, jax, how):
    w = np.ones((1, 1, 3, 3), np.float32)
    settings = {"padding": 1, "padding_mode": "reflect", "handle": handle}
    on_device, layer = jax.numpy.asarray(w), miopy.Convolution(w, **settings)
    run = {
        "function": lambda x: miopy.convolution_forward(x, w, **settings),
        "scratch": lambda x: miopy.convolution_forward(x, on_device, solver="Im2ColGemm", **settings),
        "layer": layer,
        "filter": lambda x: miopy.ndimage.correlate(x, w, handle=handle),
    }[how]
    # One kernel that takes tens of milliseconds, and gives its input back.
    identity = jax.numpy.eye(2**14, dtype="float32")
    slowly = jax.jit(
        lambda x, identity: jax.numpy.matmul(x.reshape(-1, 2**14), identity, precision="highest").reshape(x.shape)
    )
    ones = jax.numpy.ones((1, 1, 2**12, 2**14), "float32")
    for attempt in (1, 2, 3):  # The first compiles.
        produced = slowly(ones * attempt, identity)
        result = run(produced)
        was_pending = not produced.is_ready()
        del produced  # Its memory, and the scratch, may be handed out again at once.
        clutter = [ones * -1 for _ in range(3)]
        consumed = slowly(result, identity)
        assert (np.asarray(result) == 9 * attempt).all() and (consumed == 9 * attempt).all()
        assert all((each == -1).all() for each in clutter)
    assert was_pending


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float64", "int8"])
def test_jax_on_a_gpu_takes_every_type(handle, jax, dtype):
    problem = make_problem((2, 16, 9, 10), (16, 16, 3, 3), True, bias=True, dtype=dtype)
    tensors = random_tensors(problem)
    with jax.enable_x64(True):
        given = {name: jax.numpy.asarray(array) for name, array in tensors.items()}
    assert_within_bound(problem, tensors, np.asarray(call(problem, given | {"w": tensors["w"]}, handle)))
    assert miopy.convolution_forward(given["x"][:0], given["w"], layout="NHWC", handle=handle).shape == (0, 7, 8, 16)


def test_jax_beside_cupy(handle, jax, cupy):
    tensors = random_tensors(PROBLEM)
    given = {name: cupy.asfortranarray(cupy.asarray(array)) for name, array in tensors.items()}
    result = call(PROBLEM, given | {"x": jax.numpy.asarray(tensors["x"])}, handle)
    assert_within_bound(PROBLEM, tensors, np.asarray(result))
    given |= {"w": jax.numpy.asarray(tensors["w"])}
    assert_within_bound(PROBLEM, tensors, call(PROBLEM, given, handle).get())


def test_cupy_views_out_and_dlpack(handle, cupy):
    tensors = random_tensors(PROBLEM)
    given = {name: cupy.asarray(array) for name, array in tensors.items()}
    given |= {"x": cupy.asfortranarray(given["x"]), "w": tensors["w"], "bias": given["bias"].astype("float64")}
    assert_within_bound(PROBLEM, tensors, call(PROBLEM, given | {"x": OnlyDLPack(given["x"])}, handle).get())
    assert call(PROBLEM, given, handle, out=given["residual"]) is given["residual"]
    assert_within_bound(PROBLEM, tensors, given["residual"].get())
    with pytest.raises(miopy.BadParameterError, match="out overlaps residual"):
        call(PROBLEM, given, handle, out=given["residual"][::-1])


def test_cupy_keeps_its_streams_order_and_is_captured(handle, cupy):
    x, w, out = cupy.zeros((4000, 4000), "float32"), cupy.ones((3, 3), "float32"), cupy.empty((3998, 3998), "float32")
    for _ in range(3):
        miopy.convolution_forward(x, w, out=out, handle=handle)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(200):
            x += 1
        assert (miopy.convolution_forward(x, w, handle=handle) == 1800).all()
        stream.begin_capture()
        miopy.convolution_forward(x, w, out=out, handle=handle)
        graph = stream.end_capture()
        x.fill(2)
        graph.launch()
        assert (out == 18).all()


def test_cupy_needs_no_pytorch(cupy):
    finished = python("""
import sys
sys.modules["torch"] = None
import cupy, miopy
assert miopy.convolution_forward(cupy.ones(9, "f"), cupy.ones(3, "f")).get().tolist() == [3] * 7
assert miopy.find(miopy.ConvProblem(x_shape=(1, 1, 9), w_shape=(1, 1, 3)), launcher="cuda")
""")
    assert finished.returncode == 0, finished.stderr
