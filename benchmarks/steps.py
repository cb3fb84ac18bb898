"""What the benchmarks of whole models share: a model's step, and how it is timed and checked."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

WARM_UP_CALLS = 4
TURN_SECONDS = 0.05
# Long enough for the other side's idle threads to stop spinning.
PAUSE_SECONDS = 0.03

Step = Callable[[], Tensor]


def network(make: Callable[[], nn.Module], x: Tensor) -> nn.Module:
    """With random weights, and batch norms that fit them, so that values keep a real network's size."""
    with torch.device(x.device):
        model = make()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            # Without a shift, a deep random network would amplify every rounding beyond what a check can allow.
            nn.init.uniform_(module.bias, 1, 2)
        elif isinstance(module, nn.Dropout):
            module.p = 0.0  # Its mask differs between types, so results could not be compared.
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True):
            model(x[:8])
    return model


def inference(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Step:
    model, x = model.eval().to(dtype), x.to(dtype)
    return torch.no_grad()(lambda: model(x))


def gradients(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Step:
    """Forward and backward, under autocast for a 16-bit type. It gives the first layer's gradient."""
    first = next(model.parameters())

    def step() -> Tensor:
        model.zero_grad()
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            loss = model(x).float().square().mean()
        loss.backward()
        return first.grad

    return step


def graphed(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    result.fill_(torch.nan)
    return lambda: (graph.replay(), result)[1]


def turn(step: Step, wait: Callable[[], None]) -> float:
    """Seconds per call, over calls that follow each other with no wait between them."""
    time.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    step()
    wait()
    first = time.perf_counter() - started
    if first > 2 * TURN_SECONDS:
        return first
    calls, started = int(TURN_SECONDS / first) + 1, time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - started) / calls


def errors(results: list[Tensor], exact: Tensor) -> list[float]:
    return [float((result.float() - exact).norm() / exact.norm()) for result in results]
