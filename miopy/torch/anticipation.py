"""Opens the GPU and compiles what a first call will need, while `convert` and the caller go on.

Nothing is opened for a model on the CPU: its process may still fork, or move it.
"""

import contextlib
import threading
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from miopy import dtypes
from miopy.api.handle import resolved
from miopy.errors import MiopyError
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.torch import channel_terms, settings


def anticipate(layers: Iterable[nn.Module]) -> None:
    weights = (layer._parameters.get("weight") for layer in layers)
    kinds = {(each.device, each.dtype): each for each in weights if type(each) is nn.Parameter and each.is_cuda}
    for weight in kinds.values():
        if weight.dtype in (torch.float32, torch.float16, torch.bfloat16):
            _anticipate(weight)


def _anticipate(weight: Tensor) -> None:
    dtype = settings.autocast_type(weight)
    current, name = settings.current(dtype, True), dtypes.dtype_name("weight", dtype)
    problem = ConvProblem(x_shape=(1, 1, 1), w_shape=(1, 1, 1), dtype=name, math=current.math)
    terms = channel_terms.launch_of([channel_terms.Terms(1, (None,) * len(channel_terms.ROLES), 0)])

    def work() -> None:
        with contextlib.suppress(MiopyError):  # The first call will raise it again.
            engine = resolved(current.handle)._backend_of(weight).engine
            with engine.runtime.beside_capture():
                # A first call needs the terms first, and so compiles those itself meanwhile.
                if not current.deterministic:
                    engine.deferral.expect(problem)
                engine.compiler.program(engine.compiler.kept_sources(Plan((terms,)))[0])

    # No daemon, since an exit under a compiling driver can crash.
    threading.Thread(target=work, name="miopy anticipation").start()
