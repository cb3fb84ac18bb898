"""On a CPU a chain's launches are queued together, and its inner values share memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from miopy.runtime.opencl import OpenCLStream  # noqa: E402
from tests.helpers.torch_support import Block, assert_close, conv, image, pair  # noqa: E402

pytestmark = pytest.mark.parametrize("device", ["cpu"], indirect=True)


class Branches(nn.Module):
    """Its residuals are the input, a step's own input, a value that is read again, and one that is not."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(conv() for _ in range(7))

    def forward(self, x):
        layers = self.layers
        first = layers[0](x) + x
        second = layers[1](first) + first
        kept = layers[2](second)
        third = layers[3](kept) + second
        fourth = layers[4](third) + second
        return kept, layers[6](layers[5](fourth) + third)


class MadeWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.maker = conv(), nn.Conv2d(4, 4, 3, stride=2, padding=1)

    def forward(self, x):
        return nn.functional.conv2d(self.before(x), self.maker(x), padding=1)


@pytest.mark.parametrize("make", [Branches, MadeWeights])
def test_no_call_disturbs_an_input_or_an_earlier_result(device, make):
    (ours, theirs), inputs = pair(make()), [image()] * 3 + [image() for _ in range(3)]
    with torch.no_grad():
        expected = [theirs(x) for x in inputs]
        assert_close([ours(x) for x in inputs], expected)


def test_the_host_waits_once(device, handle, monkeypatch):
    if not handle.device.is_cpu:
        pytest.skip("another device copies each result back")
    (ours, theirs), x, waits, download = pair(nn.Sequential(Block(), Block())), image(), [], OpenCLStream.download
    with torch.no_grad():
        for _ in range(2):
            ours(x)
        monkeypatch.setattr(OpenCLStream, "download", lambda *given: waits.append(download(*given)))
        assert_close(ours(x), theirs(x))
    assert len(waits) == 1


def test_threads_share_a_chain(device):
    (ours, theirs), inputs = pair(Branches()), [image() for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(torch.no_grad()(ours), inputs)], [*map(torch.no_grad()(theirs), inputs)])
