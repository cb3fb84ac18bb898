"""Time and memory at ten times the batch, and at ten times the image area, in each direction."""

import time
import tracemalloc

import numpy as np

import miopy

W = np.random.default_rng(0).standard_normal((64, 3, 3, 64), np.float32)
SHAPES = {"usual": (8, 56, 56, 64), "10 x batch": (80, 56, 56, 64), "10 x area": (8, 177, 177, 64)}
OPTIONS = {"padding": 1, "layout": "NHWC"}
CALLS = {
    "forward": lambda x: miopy.convolution_forward(x, W, **OPTIONS),
    "backward_data": lambda x: miopy.convolution_backward_data(x, W, x.shape, **OPTIONS),
    "backward_weights": lambda x: miopy.convolution_backward_weights(x, x, W.shape, **OPTIONS),
}


def measure(direction: str, shape: tuple[int, ...]) -> tuple[float, int]:
    """A warm call's best time, and the bytes that it allocates plus its scratch."""
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    times = []
    for _ in range(8):
        started = time.perf_counter()
        CALLS[direction](x)
        times.append(time.perf_counter() - started)
    tracemalloc.start()
    result = CALLS[direction](x)
    # A result from the pool is no new allocation, and counts all the same.
    allocated = max(tracemalloc.get_traced_memory()[1], result.nbytes)
    tracemalloc.stop()
    explanation = miopy.explain(miopy.ConvProblem(x_shape=shape, w_shape=W.shape, direction=direction, **OPTIONS))
    scratch = next(verdict.workspace_bytes for verdict in explanation.verdicts if verdict.solver == explanation.solver)
    return min(times), allocated + (scratch or 0)


def main() -> None:
    print(miopy.default_handle().device.name)
    for direction in CALLS:
        figures = {name: measure(direction, shape) for name, shape in SHAPES.items()}
        for name, (seconds, nbytes) in figures.items():
            slower, larger = seconds / figures["usual"][0], nbytes / figures["usual"][1]
            print(
                f"{direction:17} {name:11} {seconds * 1e3:7.1f} ms ({slower:4.1f} x)",
                f"{nbytes / 2**20:6.1f} MiB ({larger:4.1f} x)",
            )


if __name__ == "__main__":
    main()
