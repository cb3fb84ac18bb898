"""The solvers that exist."""

import functools
import re
import warnings
from importlib.metadata import entry_points

from miopy.device import Device
from miopy.errors import BadParameterError, MiopyWarning
from miopy.problem import ConvProblem
from miopy.solvers import extending
from miopy.solvers.base import Solver
from miopy.solvers.cpu.depthwise_gradient import DepthwiseGradient
from miopy.solvers.cpu.depthwise_planes import DepthwisePlanes
from miopy.solvers.cpu.depthwise_planes_gradient import DepthwisePlanesGradient
from miopy.solvers.cpu.depthwise_rows import DepthwiseRows
from miopy.solvers.cpu.direct_channels_first import DirectChannelsFirst
from miopy.solvers.cpu.direct_channels_last import DirectChannelsLast
from miopy.solvers.cpu.direct_gradient import DirectGradient
from miopy.solvers.cpu.image_filter import ImageFilter
from miopy.solvers.cpu.winograd_fused import WinogradFused
from miopy.solvers.cpu.winograd_gradient import WinogradGradient
from miopy.solvers.cpu.winograd_rows import WinogradRows
from miopy.solvers.generic.conv1x1_atomic import Conv1x1Atomic
from miopy.solvers.generic.depthwise import Depthwise
from miopy.solvers.generic.depthwise_reduction import DepthwiseReduction
from miopy.solvers.generic.depthwise_sequence import DepthwiseSequence
from miopy.solvers.generic.direct_general import DirectGeneral
from miopy.solvers.generic.direct_tiled import DirectTiled
from miopy.solvers.generic.fft import Fft
from miopy.solvers.generic.im2col_gemm import Im2ColGemm
from miopy.solvers.generic.implicit_gemm import ImplicitGemm
from miopy.solvers.generic.sub_up_sample import SubUpSample
from miopy.solvers.generic.winograd import Winograd
from miopy.solvers.nvidia.depthwise_rolling import DepthwiseRolling
from miopy.solvers.nvidia.depthwise_toeplitz import DepthwiseToeplitz
from miopy.solvers.nvidia.few_channels import FewChannels
from miopy.solvers.nvidia.gemm_tma import ImplicitGemmHalo, ImplicitGemmTma
from miopy.solvers.nvidia.implicit_gemm import ImplicitGemmMma, ImplicitGemmWgmma, MergedPhases
from miopy.solvers.nvidia.small_groups import SmallGroups
from miopy.solvers.nvidia.weight_gradient_tma import WeightGradientTma

_BUILT_IN: tuple[Solver, ...] = (
    ImplicitGemmWgmma(),
    ImplicitGemmMma(),
    ImplicitGemmTma(),
    ImplicitGemmHalo(),
    WeightGradientTma(),
    FewChannels(),
    MergedPhases(),
    SmallGroups(),
    DepthwiseToeplitz(),
    DepthwiseRolling(),
    DirectChannelsLast(),
    DirectChannelsFirst(),
    DirectGradient(),
    WinogradFused(),
    WinogradRows(),
    WinogradGradient(),
    DepthwiseRows(),
    DepthwisePlanes(),
    DepthwiseGradient(),
    DepthwisePlanesGradient(),
    ImageFilter(),
    ImplicitGemm(),
    Winograd(),
    Fft(),
    Im2ColGemm(),
    SubUpSample(),
    Conv1x1Atomic(),
    Depthwise(),
    DepthwiseSequence(),
    DepthwiseReduction(),
    DirectTiled(),
    DirectGeneral(),
)


@functools.cache
def solvers() -> dict[str, Solver]:
    """Every solver by name: the built-in ones, those of installed plug-ins, and those registered since."""
    known = {solver.name: solver for solver in _BUILT_IN}
    for entry in entry_points(group="miopy.solvers"):
        try:
            loaded = entry.load()
            _add(known, loaded() if isinstance(loaded, type) else loaded)
        except Exception as error:  # Another package's fault must not take convolutions down with it.
            warnings.warn(f"the solver plug-in {entry.name} was left out: {error}", MiopyWarning, stacklevel=2)
    return known


def register_solver(solver: Solver) -> None:
    """Adds a solver, which every later find considers."""
    _add(solvers(), solver)


def _add(known: dict[str, Solver], solver: Solver) -> None:
    if not isinstance(solver, Solver):
        raise BadParameterError(f"solver is {solver!r}; it must be an instance of a miopy.Solver subclass")
    name = getattr(solver, "name", None)
    # The name becomes part of a file's name.
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise BadParameterError(f"the solver's name is {name!r}; it takes letters, digits and underscores")
    if name in known and type(known[name]) is not type(solver):
        raise BadParameterError(f"a solver named {name} exists already; choose another name")
    known[name] = solver


def solver_named(name: object) -> Solver:
    for solver in solvers().values():
        if isinstance(name, str) and name.lower() == solver.name.lower():
            return solver
    raise BadParameterError(f"solver is {name!r}; it must be one of {', '.join(solvers())}, or a result of find")


def refusal(solver: Solver, problem: ConvProblem, device: Device) -> str | None:
    """Why the solver may not run the problem: its own reason, or a trait that the problem rules out."""
    if reason := extending.why_not(solver, problem):
        return reason
    problem = extending.as_seen_by(solver, problem)
    reason = solver.why_not(problem, device) or solver.traits(problem).why_not(problem)
    if reason is None and problem.scale and solver not in _BUILT_IN:
        # A plug-in that knows nothing of scales would accept the problem, and leave the scale out.
        plan = solver.plan(problem, device, solver.default_config(problem, device))
        return None if any("scale" in launch.buffers for launch in plan.launches) else "it does not read the scale"
    return reason


def applicable(problem: ConvProblem, device: Device) -> list[Solver]:
    return [solver for solver in solvers().values() if refusal(solver, problem, device) is None]
