"""miopy behind PyTorch's own signatures, for CPU and CUDA tensors, with autograd."""

from miopy.torch.functional import (
    conv1d,
    conv2d,
    conv2d_input,
    conv2d_weight,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)

__all__ = [
    "conv1d",
    "conv2d",
    "conv2d_input",
    "conv2d_weight",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]
