"""Changes of type, as autocast wants them for the weights in each call."""

import torch
from torch import Tensor

from miopy import dtypes
from miopy.solvers.common.copying import StridedView, copy_launch
from miopy.torch import compat, settings
from miopy.torch.sites import Shortcut

BY_PYTORCH: dict[torch.dtype, Shortcut] = {
    torch.float32: Tensor.float,
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float64: Tensor.double,
}
# Beyond this, the GPU's time counts for more than the host's.
_MOST_ELEMENTS = 1 << 22


def shortcut(tensor: Tensor, dtype: torch.dtype) -> Shortcut:
    """It keeps the strides of a dense tensor, and autograd need not see it. Our own kernel costs the host half."""
    is_dense = tensor.is_contiguous() or tensor.movedim(1 % tensor.dim(), -1).is_contiguous()
    if not (tensor.is_cuda and is_dense and 1 < tensor.numel() <= _MOST_ELEMENTS) or compat.is_capturing():
        return BY_PYTORCH[dtype]
    from miopy.runtime.cuda_launcher import Operand
    from miopy.torch import cuda

    backend, shape = settings.backend_of(tensor), (tensor.numel(),)
    reading = StridedView.dense("source", dtypes.dtype_name("tensor", tensor.dtype), shape)
    writing = StridedView.dense("target", dtypes.dtype_name("dtype", dtype), shape)
    engine, key = backend.engine, (shape, reading, writing)
    executable = engine.utility(key, lambda: copy_launch(*key, engine.device))
    operands = [Operand("target"), Operand("source", alignment=tensor.itemsize)]
    return cuda.launching(backend, executable, executable, operands, {}, (tensor.shape, tensor.stride(), dtype))
