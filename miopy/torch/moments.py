"""The moments that a convolution can leave for the norm after it, under the role "moments"."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from miopy.errors import BadParameterError

# A smaller result is still in the cache when the norm reads it, and merging the moments takes a launch too.
_LEAST_BYTES = 12 << 20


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


def check(moments: Tensor, shape: Sequence[int], device: torch.device, is_in_place: bool) -> None:
    """A kernel writes them where they lie, so no copy can make up for another form."""
    form = (tuple(moments.shape), moments.dtype, moments.device, moments.is_contiguous(), moments.data_ptr() % 16)
    if form != (tuple(shape), torch.float32, device, True, 0) or not is_in_place:
        raise BadParameterError(f"moments must be a new float32 tensor of shape {tuple(shape)} on the kernels' device")
