"""The kernel that turns live batch norms into scales and shifts. Only CUDA uses it, but any device can run it."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from miopy.dispatch.arrays.torch_cpu import as_numpy  # noqa: E402
from miopy.torch import channel_terms  # noqa: E402
from miopy.torch.channel_terms import ROLES, Terms  # noqa: E402


def test_layers_of_any_types_and_sizes_share_one_launch(handle):
    torch.manual_seed(0)
    kinds = [(ROLES, torch.float16, 300), (ROLES[1:3], torch.bfloat16, 3), (ROLES[::3], torch.float32, 64)] * 5
    layers = [{role: (torch.rand(channels) + 0.1).to(dtype) for role in roles} for roles, dtype, channels in kinds]
    terms = [
        Terms.of(each, kind[2], 0.01 * place) for place, (each, kind) in enumerate(zip(layers, kinds, strict=True))
    ]
    places, stream = channel_terms.places_of(terms), handle._host.stream
    result = np.empty(places[-1], np.float32)
    buffers = {f"{role}{at}": stream.upload(as_numpy(each[role])) for at, each in enumerate(layers) for role in each}
    buffers["terms"] = stream.allocate(result.nbytes)
    with stream.lock:
        handle._engine.utility(tuple(terms), lambda: channel_terms.launch_of(terms, 16)).run(stream, buffers)
    stream.download(buffers["terms"], result)
    for at, (tensors, each) in enumerate(zip(layers, terms, strict=True)):
        expected = channel_terms.by_operators(tensors, each.eps, torch.float64)
        for start, values in zip(places[2 * at :], expected, strict=False):
            np.testing.assert_allclose(result[start:][: each.channels], 1 if values is None else values, 1e-5, 1e-6)
