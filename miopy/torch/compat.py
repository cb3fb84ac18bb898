"""All that miopy takes from PyTorch's private interface."""

import functools
import operator
import re
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from miopy.errors import MiopyWarning

if torch.__version__ < "2.11.0a0":  # It compares as a version.
    warnings.warn(f"miopy.torch needs PyTorch 2.11 or later; this is {torch.__version__}", MiopyWarning, stacklevel=2)

_C: Any = torch._C
_GUARDS = _C._dynamo.guards
_FOLDER = str(Path(torch.__file__).parent)

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
# What PyTorch's own tracers put in a tensor's place.
STAND_INS = (FakeTensor, FunctionalTensor, torch.fx.Proxy)

# The two methods between a module's caller and its `forward`, innermost first.
MODULE_CALLS = (torch.nn.Module._call_impl, torch.nn.Module._wrapped_call_impl)
WEIGHT_NORM = torch.nn.utils.parametrizations._WeightNorm

forward_mode = vars(forward_ad)
is_any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
is_any_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled
wants_determinism: Callable[[], bool] = _C._get_deterministic_algorithms
cudnn_wants_determinism: Callable[[], bool] = _C._get_cudnn_deterministic
profiler_event: Callable[[str, Sequence[Any]], Any] = _C._profiler._RecordFunctionFast
# On the current device. It takes the shape, the strides and the type, and goes round the dispatcher.
empty_on_cuda: Callable[..., Tensor] = _GUARDS._empty_strided_cuda
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
# Copies each tensor of one list into its place in another, on CUDA in a few launches.
copy_all: Callable[..., Any] = torch._foreach_copy_
# What Dynamo records for torch.nn.functional.pad.
pad: Any = _C._nn.pad
# These exist only in a build for CUDA.
cuda_device: Any = getattr(_C, "_cuda_getDevice", None)
cuda_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)

# PyTorch 2.9 gave each kind of operator its own precision. Once one is set, reading the older switch is an error.
cudnn_precision: Callable[[], str] = (
    functools.partial(_C._get_fp32_precision_getter, "cuda", "conv")
    if hasattr(torch.backends.cudnn, "conv")
    else lambda: "tf32" if torch.backends.cudnn.allow_tf32 else "ieee"
)


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether as many others have the same class, type, device, shape, strides and need of a gradient.

    It also fails under another dispatch mode, transform or tracer than is at work now.
    """
    places: dict[int, int] = {}
    firsts = [places.setdefault(id(each), place) for place, each in enumerate(tensors)]
    distinct = [*places.values()]
    check: Callable[..., bool] = _GUARDS.TensorGuards(
        *map(tensors.__getitem__, distinct), dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    if len(distinct) == len(tensors):
        return check
    # PyTorch's guard refuses a tensor that comes twice, as an input that is also the residual does.
    repeated = operator.itemgetter(*firsts)
    return lambda *others: all(map(operator.is_, others, repeated(others))) and check(*[others[at] for at in distinct])


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the preparations for torch.func. Autograd then calls its `backward` with nothing between."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    apply: Callable[..., Any] = vars(_C._FunctionBase)["apply"].__get__(None, function)
    return apply


def intercept(overload: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the function by which a call from Python of one of our own operators enters the dispatcher."""
    overload._op = wrap(overload._op)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_eager() -> bool:
    """False while PyTorch records, transforms or watches calls. It must then see operators."""
    return not (
        torch.compiler.is_compiling() or _C._get_tracing_state() or is_transformed() or _C._len_torch_dispatch_stack()
    )


def has_function_modes(ignored: type | None = None) -> bool:
    """Apart from the one that sets the default device."""
    if not is_any_function_mode():
        return False
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return any(type(mode).__name__ != "DeviceContext" and type(mode) is not ignored for mode in modes)


def checkpoint_frame() -> Any:
    """Of the innermost non-reentrant checkpoint that is recording, if any. Backward will call its `recompute_fn`."""
    pack = (_C._autograd._top_saved_tensors_default_hooks(False) or (None,))[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = getattr(pack, "__closure__", None) or ()
    return next((each for cell in cells if hasattr(each := cell.cell_contents, "recompute_fn")), None)


def is_ordinary(tensor: Any) -> bool:
    """Whether its values lie in memory that a kernel can read. Autograd's batched gradients and zeros have none."""
    return bool(
        type(tensor) in PLAIN_TENSORS
        and (tensor.is_cuda or tensor.is_cpu)
        and _C._has_storage(tensor)
        and not (tensor._is_zerotensor() or tensor.is_neg() or tensor.is_nested)
    )


def is_pytorchs_own(function: Any) -> bool:
    """By where its code lies, since a replacement may copy its name."""
    return isinstance(function, types.FunctionType) and function.__code__.co_filename.startswith(_FOLDER)


def is_plain_when_traced(tensor: Tensor) -> bool:
    """Whether it is, or stands for, a tensor of no subclass."""
    return type(tensor) in PLAIN_TENSORS or isinstance(tensor, STAND_INS)


def is_model_tensor(node: torch.fx.Node) -> bool:
    """Whether, in a graph of Dynamo's, it is a parameter or a buffer."""
    if node.op != "placeholder":
        return node.op == "get_attr"
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") is not None
    return is_static or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


def likely_shape(example: Tensor) -> list[int]:
    """With each symbol as it was in the first call, or else zero. Unlike comparing it, this adds no guard."""
    sizes: Any = example.shape
    return [each if isinstance(each, int) else each.node.hint or 0 for each in sizes]


def inductor_options(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    from torch._inductor import list_mode_options

    given = {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return {**list_mode_options(mode or "default"), **given}


def is_freezing() -> bool:
    """Whether Dynamo takes the weights for constants, which is the user's promise that they stay."""
    from torch._inductor import config

    return bool(config.freezing) and not torch.is_grad_enabled()


def module_path(node: torch.fx.Node) -> str:
    """In a graph of Dynamo's: the name of the module that made the call."""
    path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
    return ".".join(each for each in re.findall(r"\w+", path)[2:] if each != "_modules")


def compile_with_inductor(module: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    from torch._inductor import exc
    from torch._inductor.compile_fx import compile_fx

    if torch.__version__ < "2.13":
        # At an operator that it has not seen before, Inductor spells out all that led to the arguments, for a log. With
        # nothing but operators in between, each residual block doubles that text, and a deep network never compiles.
        issue: Any = exc.OperatorIssue
        issue.operator_str = staticmethod(lambda target, args, kwargs: f"  target: {target}")
    return compile_fx(module, inputs, config_patches=options)


def reset_inductor() -> None:
    """What `torch.compiler.reset` does for Inductor's own backend."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    inner: torch.nn.Module = getattr(module, "_orig_mod", module)
    return inner


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None
