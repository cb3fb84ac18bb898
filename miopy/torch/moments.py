"""What a convolution can do for a norm: leave it the moments of its result, or apply it as it loads its input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from miopy.errors import BadParameterError
from miopy.torch import compat

# A smaller result is still in the cache when the norm reads it, and merging the moments takes a launch too.
_LEAST_BYTES = 12 << 20
# A smaller result is still in the cache when the convolution reads it.
_LEAST_DEFERRED_BYTES = 30 << 20


def pay(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, channels_last: bool, groups: int, images: int
) -> bool:
    """Whether the kernel for such a result is likely to gather them for less than the norm's own first pass costs.

    `images` is the batch, or 1 for moments over all of it.
    """
    is_dense = channels_last and groups == 1 and shape[1] % 32 == 0 and dtype in (torch.float16, torch.bfloat16)
    if not is_dense or device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return False
    return bool(math.prod(shape) * dtype.itemsize >= _LEAST_BYTES * images)


def deferring_pays(x: Tensor, w: Tensor) -> bool:
    is_hopper = x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0)
    is_large = math.prod(compat.likely_shape(x)) * x.itemsize >= _LEAST_DEFERRED_BYTES
    (filters, channels, *taps) = compat.likely_shape(w)
    is_wide = len(taps) > 1 and math.prod(taps) >= 9 and channels % 64 == filters % 64 == 0
    return is_hopper and x.itemsize == 2 and is_large and is_wide


def check(moments: Tensor, shape: Sequence[int], device: torch.device, is_in_place: bool) -> None:
    """A kernel writes them where they lie, so no copy can make up for another form."""
    form = (tuple(moments.shape), moments.dtype, moments.device, moments.is_contiguous(), moments.data_ptr() % 16)
    if form != (tuple(shape), torch.float32, device, True, 0) or not is_in_place:
        raise BadParameterError(f"moments must be a new float32 tensor of shape {tuple(shape)} on the kernels' device")
