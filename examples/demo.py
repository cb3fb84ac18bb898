"""Convolves, shows how the solvers rank, and shows that a second process reuses all of it."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import miopy


def convolve(home: str) -> None:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((4, 128, 28, 28), np.float32)
    w = generator.standard_normal((256, 128, 1, 1), np.float32)
    handle = miopy.Handle(home=home, find_mode="normal")
    started = time.perf_counter()
    y = miopy.convolution_forward(x, w, stride=2, handle=handle)
    seconds = time.perf_counter() - started
    error = np.abs(y - np.einsum("nchw,kc->nkhw", x[..., ::2, ::2].astype(float), w[..., 0, 0])).max()
    print(f"{x.shape} * {w.shape} -> {y.shape} on {handle.device.name}, {error:.1e} from NumPy's result")
    print(f"The first call took {seconds:.2f} s: {handle.stats}\n")
    if error > 1e-3:
        sys.exit("The result is wrong.")


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        table = ["-m", "miopy", "find", "--x", "4,128,28,28", "--w", "256,128,1,1", "--stride", "2"]
        for title, command in (
            ("1. With empty databases, every solver is compiled, verified and timed.", [__file__, home]),
            ("2. The stored ranking.", table),
            ("3. A new process needs no benchmark and no compile.", [__file__, home]),
        ):
            print(title, flush=True)
            subprocess.run([sys.executable, *command], env=os.environ | {"MIOPY_HOME": home}, check=True)


if __name__ == "__main__":
    convolve(sys.argv[1]) if sys.argv[1:] else main()
