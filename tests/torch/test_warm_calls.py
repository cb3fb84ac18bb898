"""Warm calls run generated functions. Each is compared with PyTorch after its first call too."""

import copy
import random
import threading

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import miopy.torch  # noqa: E402
from miopy.dispatch.arrays.backend import ArrayBackend  # noqa: E402
from miopy.runtime.compiler import Compiler  # noqa: E402
from miopy.solvers.generic.pooling import Mean  # noqa: E402
from miopy.torch import kernel_calls, settings  # noqa: E402
from miopy.torch.arena import Arena  # noqa: E402
from miopy.torch.fusion.chains import Chain, Link  # noqa: E402
from miopy.torch.fusion.pooling import PoolStep  # noqa: E402
from miopy.torch.sites import Site  # noqa: E402


def test_buffers_in_use_never_meet_and_memory_serves_again():
    generator, arena, in_use, most = random.Random(0), Arena(), {}, 0
    for _ in range(500):
        nbytes = generator.choice([1, 512, 513, 4000, 100_000])
        start = arena.take(nbytes)
        assert start % 512 == 0 and start + nbytes <= arena.nbytes
        assert all(start >= end or start + nbytes <= other for other, end in in_use.items())
        in_use[start] = start + nbytes
        most = max(most, sum(end - other + 511 for other, end in in_use.items()))
        while len(in_use) > generator.randrange(1, 6):
            arena.give_back(start := generator.choice([*in_use]))
            del in_use[start]
    assert arena.nbytes <= 2 * most


class Counted(Site):
    def __init__(self, function):
        super().__init__()
        self.function, self.refuses, self.long_ways = function, False, 0

    def _checked(self, tensors):
        self.long_ways, self.refuses = self.long_ways + 1, False
        return self.function(*tensors), lambda *tensors: None if self.refuses else self.function(*tensors)


def test_a_chain_resumes_after_a_refusal_and_writes_once():
    steps = [Counted(torch.neg), Counted(lambda count: count.add_(1)), Counted(torch.mul), Counted(torch.add)]
    reads, drops = [(0,), (1,), (2, 3), (4, 2)], [(), (), (3,), (4, 2)]
    chain, count = Chain([*map(Link, steps, reads, drops)], [5]), torch.zeros(3)
    for call in range(1, 12):
        if call % 3 == 0:
            steps[call // 3].refuses = True
        x = torch.randn(3)
        assert_close(chain.run(x, count)[0], -x * call - x)
        assert count.tolist() == [call] * 3
    assert [step.long_ways for step in steps] == [1, 2, 2, 2]


def test_a_tensor_that_comes_twice_gets_a_shortcut_of_its_own():
    site, x, y = Counted(torch.add), torch.ones(2), torch.ones(2)
    for tensors in [(x, x), (y, y), (x, y), (y, x), (x, x)]:
        site.run(*tensors)
    assert site.long_ways == 2


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_training_under_autocast(device, kind):
    theirs = kind(4, 4, 1)
    ours, x = miopy.torch.convert(copy.deepcopy(theirs)), torch.randn(2, 4, 3, 3, requires_grad=True)

    def derivatives(layer):
        with torch.autocast(device, torch.bfloat16):
            y = layer(x)
        tensors = (x, *layer.parameters())
        first = torch.autograd.grad(y, tensors, torch.ones_like(y), retain_graph=True)
        (dx,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        return y, *first, *torch.autograd.grad(dx.square().sum(), layer.weight)

    for _ in range(4):
        assert_close(derivatives(ours), derivatives(theirs), atol=0.05, rtol=0.03)
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            assert_close(ours.eval()(x), theirs(x), atol=0.05, rtol=0.03)
            for layer in (ours.train(), theirs):
                layer.weight.mul_(-1.25)


@pytest.mark.parametrize("ending", ["compiled", "captured"])
def test_pooling_does_not_wait_for_its_kernel(ending, tmp_path, monkeypatch):
    handle, may_compile, program = miopy.Handle(find_mode="fast", home=tmp_path), threading.Event(), Compiler.program
    monkeypatch.setattr(Compiler, "program", lambda *given: may_compile.wait(60) and program(*given))
    monkeypatch.setattr(kernel_calls, "_may_defer", lambda _: True)
    monkeypatch.setattr(settings, "_handle", handle)
    monkeypatch.setattr(type(handle.device), "is_untried", False)
    if not handle.device.is_cpu:
        pytest.skip("CPU tensors are pooled only on a CPU device")
    step = PoolStep(Mean(), lambda x: x.mean((2, 3)))
    chain, x = Chain([Link(step, (0,), ())], [1]), torch.randn(2, 8, 5, 5).to(memory_format=torch.channels_last)
    for _ in range(3):
        assert_close(chain.run(x)[0], x.mean((2, 3)))
    assert handle.stats.compiles == 0
    may_compile.set()
    if ending == "captured":
        monkeypatch.setattr(ArrayBackend, "is_capturing", lambda _: True)
    else:
        next(iter(kernel_calls._coming[handle._engine].values())).join()
    assert_close(chain.run(x)[0], x.mean((2, 3)))
    assert handle.stats.compiles == 1 and step.shortcut_for(x) is not None
    monkeypatch.setattr(step, "_as_written", None)
    for _ in range(2):
        assert_close(chain.run(x)[0], x.mean((2, 3)))
