"""ONNX's Conv, ConvTranspose and ConvInteger. It needs the `onnx` extra."""

from miopy.onnx.models import problems
from miopy.onnx.running import run_node

__all__ = ["problems", "run_node"]
