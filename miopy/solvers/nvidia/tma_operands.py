"""The ways in which a sliding window's source and weights can reach the TMA kernel."""

import functools
import math
from dataclasses import dataclass, replace
from enum import IntEnum

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import tensor_bytes
from miopy.solvers.common.gather import Panels, bytes_of, gather_launch
from miopy.solvers.common.gemm_view import gemm_view, patch_matrix
from miopy.solvers.common.geometry import Strides, geometry_of
from miopy.solvers.common.grid import round_up
from miopy.solvers.common.matrix import Axis
from miopy.solvers.common.packing import PACKED
from miopy.solvers.common.sliding_window import Phase, Slide, SlidingWindow, sliding_window_of
from miopy.solvers.nvidia.merged_phases import shared_window
from miopy.solvers.nvidia.tma_boxes import SECTOR_HALVES
from miopy.solvers.nvidia.transposing import Run, channels_last, transpose_launch

MOST_STEP = 8
_PATCHES = "patches"
_POINT = Slide((Phase(0, 0, 1, 0),), 1, 1, 1, 1, 1, 1, 1, 1)


class Reading(IntEnum):
    """The values of a config's `reading`."""

    # By TMA, where it lies.
    IN_PLACE = 0
    # By TMA, from a copy with the channels last, or from one of whole patches.
    TRANSPOSED = 1
    UNFOLDED = 2
    # Through the registers of three warps, or of seven.
    GATHERED = 3
    GATHERED_BY_MORE = 4
    # By TMA from channels first, and then transposed in local memory.
    TRANSPOSED_LOCALLY = 5


@dataclass(frozen=True, eq=False)
class Source:
    """The window as the kernel sees it, after the launches of `plan`."""

    plan: Plan
    buffer: str
    window: SlidingWindow
    # The filter's extents, and the weights' stride from one tap to the next.
    kernel: tuple[int, ...]
    w_tap: int
    # The bytes of one element of the result.
    result_size: int
    # The stride phases along W that lie side by side among the columns.
    column_phases: int = 1
    # Whether a line of local memory is 64 pixels of one channel.
    in_planes: bool = False
    gathering_warps: int = 0
    is_transposed_locally: bool = False
    # The taps along D that are multiplied side by side. The window then has only the first.
    rolled_taps: int = 1

    @property
    def columns(self) -> int:
        """Of one group."""
        return self.window.filters * self.column_phases

    @property
    def preparing_tiles(self) -> int:
        """Those that only add to rolling sums, before the first that stores."""
        return self.rolled_taps - 1

    @property
    def reads_rows(self) -> bool:
        """Whether the kernel itself makes lines of channels from rows of pixels."""
        return self.gathering_warps > 0 or self.is_transposed_locally

    @property
    def skipped_lines(self) -> int:
        """Those of a box's row before its first tap. TMA is fastest from the start of a sector."""
        return self.window.slides[2].phases[0].origin % SECTOR_HALVES * self.is_transposed_locally

    @property
    def results(self) -> int:
        return self.window.pixels * self.window.phases * self.window.groups * self.columns


@dataclass(frozen=True, eq=False)
class Weights:
    plan: Plan
    buffer: str
    # Strides. Channels are contiguous, or filters if it is `transposed`.
    filter: int
    tap: int
    channel: int
    transposed: bool = False


@functools.lru_cache(maxsize=64)
def sources_of(problem: ConvProblem, device: Device) -> dict[int, Source]:
    """By `Reading`, those that can serve this problem."""
    geometry, window, size = geometry_of(problem), sliding_window_of(problem), dtypes.size_of(problem.dtype)
    name, phases = problem.operands[0], column_phases(problem)
    if phases > 1:
        along_w = shared_window(window.slides[2])
        first_tap = geometry.axes[2].before - phases * along_w.phases[0].origin
        shared = replace(along_w.phases[0], first_tap=first_tap)
        along_w = replace(along_w, phases=(shared,), filter_step=-phases, result_stride=phases)
        window = replace(window, slides=(*window.slides[:2], along_w))
    kernel = tuple(axis.taps for axis in geometry.axes)
    plain = Source(
        Plan(), name, _flat(window), kernel, geometry.w.spatial[2], dtypes.size_of(problem.out_dtype), phases
    )
    sources = {}
    takes_boxes = window.padding_mode == "zeros" and all(slide.step <= MOST_STEP for slide in window.slides)
    if takes_boxes and (aligned := with_tma_strides(plain.window, size)):
        sources[Reading.IN_PLACE] = replace(plain, window=aligned)
    elif takes_boxes:
        row = plain.window.slides[2]
        if size == 2 and window.is_pointwise and row.source_stride == 1 and row.source_size % 8 == 0:
            sources[Reading.IN_PLACE] = replace(plain, in_planes=True)
        elif size == 2 and not device.shapes_vary and (in_rows := _with_aligned_rows(plain.window)):
            sources[Reading.TRANSPOSED_LOCALLY] = replace(plain, window=in_rows, is_transposed_locally=True)
        shape = (window.batch, window.groups * window.channels, *(slide.source_size for slide in window.slides))
        plan, buffer, strides = channels_last(name, problem.dtype, shape, window.source, device)
        aligned = with_tma_strides(_flat(with_source(window, strides)), size)
        assert aligned is not None
        sources[Reading.TRANSPOSED] = replace(plain, plan=plan, buffer=buffer, window=aligned)
    can_unfold = problem.direction == "forward" and geometry.taps > 1 and window.groups == 1
    if can_unfold and (unfolded := _unfolded(problem, device)):
        sources[Reading.UNFOLDED] = unfolded
    if size > 1 and (Reading.IN_PLACE not in sources or sources[Reading.IN_PLACE].in_planes):
        sources[Reading.GATHERED] = replace(plain, gathering_warps=3)
        sources[Reading.GATHERED_BY_MORE] = replace(plain, gathering_warps=7)
    return {int(reading): source for reading, source in sources.items()}


@functools.lru_cache(maxsize=64)
def rolled(source: Source) -> Source | None:
    """With its taps along D side by side. Where the filter has one there, H and D change places."""
    window, (depth, height, width) = source.window, source.kernel
    along_d, along_h, along_w = window.slides
    if depth == 1:
        along_d, along_h, depth, height = along_h, along_d, height, depth
    is_strided = window.phases > 1 or any(slide.step > 1 for slide in window.slides)
    if is_strided or window.groups > 1 or along_d.tap_step > 1 or not 1 < depth == along_d.most_taps:
        return None
    first = replace(along_d, phases=(replace(along_d.phases[0], taps=1),))
    window = replace(window, slides=(first, along_h, along_w))
    return replace(source, window=window, kernel=(depth, height, width), rolled_taps=depth)


def column_phases(problem: ConvProblem) -> int:
    """With channels first the phases along W are merged, since one alone would store every other element."""
    window, axis = sliding_window_of(problem), geometry_of(problem).axes[2]
    along_w = window.slides[2]
    can_merge = len(along_w.phases) == axis.stride <= 32 and axis.dilation == 1 and axis.size % axis.stride == 0
    is_allowed = problem.math != "strict" or not merging_pads(along_w)
    return axis.stride if can_merge and is_allowed and window.result.channel > 1 == along_w.result_stride else 1


def merging_pads(slide: Slide) -> bool:
    return len({(phase.origin, phase.taps) for phase in slide.phases}) > 1


def with_source(window: SlidingWindow, strides: Strides) -> SlidingWindow:
    pairs = zip(window.slides, strides.spatial, strict=True)
    return replace(window, source=strides, slides=tuple(replace(slide, source_stride=step) for slide, step in pairs))


def tma_strides(extents: tuple[int, ...], strides: Strides, size: int) -> Strides | None:
    """Those that a tensor map takes for a tensor of (N, D, H, W), if it can read whole pixels from it."""
    pairs = zip(extents, (strides.outer, *strides.spatial), strict=True)
    outer, *spatial = steps = [stride if extent > 1 else 16 for extent, stride in pairs]
    is_aligned = strides.channel == 1 and not any(step * size % 16 for step in steps)
    return Strides(outer, 1, tuple(spatial)) if is_aligned else None


def with_tma_strides(window: SlidingWindow, size: int) -> SlidingWindow | None:
    strides = tma_strides((window.batch, *(slide.source_size for slide in window.slides)), window.source, size)
    return with_source(window, strides) if strides else None


def _with_aligned_rows(window: SlidingWindow) -> SlidingWindow | None:
    """With the strides that a tensor map takes, if it can read the rows of a 16-bit source with channels first."""
    *outer, row = window.slides
    if (row.source_stride, row.step, len(row.phases)) != (1, 1, 1) or window.source.channel % 8:
        return None
    by_rows = Strides(window.source.outer, 1, (*(slide.source_stride for slide in outer), 1))
    strides = tma_strides((window.batch, *(slide.source_size for slide in outer), 1), by_rows, 2)
    if strides is None:
        return None
    return with_source(window, Strides(strides.outer, window.source.channel, (*strides.spatial[:2], 1)))


def _flat(window: SlidingWindow) -> SlidingWindow:
    """A dense 1x1 as one long row, which any box fits: of each image, or with channels last of the whole batch."""
    if not window.is_pointwise or window.pixels >= 2**30:
        return window
    batch, row = window.batch, window.slides[2]
    if window.source.channel == window.result.channel == 1:
        pixels = window.pixels // batch
        batch, strides = 1, (window.source.outer // pixels, window.result.outer // pixels)
        row = replace(row, source_stride=strides[0], result_stride=strides[1])
    row = replace(row, source_size=window.pixels // batch, result_size=window.pixels // batch)
    source = replace(window.source, spatial=(1, 1, row.source_stride))
    return replace(window, batch=batch, source=source, slides=(_POINT, _POINT, row))


def _unfolded(problem: ConvProblem, device: Device) -> Source | None:
    """A 1x1 on the patches, in the order of the weights. Only where they take no more memory than the tensors."""
    window, size = sliding_window_of(problem), dtypes.size_of(problem.dtype)
    patch, plane = window.patch, window.pixels // window.batch
    pitch = round_up(patch, 16 // size)
    if window.pixels * pitch * size > tensor_bytes(problem):
        return None
    is_oihw = window.channels > 1 and window.w_channel > window.slides[2].w_stride
    patches = patch_matrix(problem, window, not is_oihw, 1, device.shapes_vary)
    plan, buffer = Plan(), "x"
    is_dense = patches.inner.axes == (Axis(patch, 1),) and patches.outer.axes == (Axis(window.pixels, pitch),)
    if not is_dense or patches.windows or patches.offset:
        view = replace(gemm_view(problem, device), a=patches, gemm_m=window.pixels, gemm_k=patch)
        target = (layout := Panels(window.pixels, pitch)).matrix(view, buffer := _PATCHES, problem.dtype)
        # With short steps, neighbouring pixels share more sectors of the source than a patch's channels do.
        most_run = 32 if is_oihw and window.slides[2].step <= 4 else None
        launch = gather_launch(view, "a", target, layout, device, most_width=8, most_run=most_run)
        plan = Plan((launch,), {buffer: bytes_of(target)})
    row = replace(_POINT, source_size=plane, result_size=plane, source_stride=pitch)
    dense = replace(
        window,
        channels=patch,
        slides=(_POINT, _POINT, replace(row, result_stride=window.slides[2].result_stride)),
        source=Strides(plane * pitch, 1, (1, 1, pitch)),
        w_channel=min(window.w_channel, window.slides[2].w_stride),
        padding_mode="zeros",
    )
    aligned = with_tma_strides(_flat(dense), size)
    return Source(plan, buffer, aligned, (1, 1, 1), 1, dtypes.size_of(problem.out_dtype)) if aligned else None


def weights_in_place(source: Source, dtype: str) -> Weights | None:
    """The weights as they lie, if TMA can read them so."""
    window, size = source.window, dtypes.size_of(dtype)
    extents = (window.filters, math.prod(source.kernel), window.channels)
    strides = (window.w_filter, source.w_tap, window.w_channel)
    for contiguous in (2, 0) if size == 2 and source.column_phases == 1 else (2,):
        steps = [1 if axis == contiguous else strides[axis] if extents[axis] > 1 else 16 for axis in range(3)]
        is_aligned = all(axis == contiguous or steps[axis] * size % 16 == 0 for axis in range(3))
        # The groups must continue the axis that is not contiguous.
        follows = window.w_group == extents[2 - contiguous] * strides[2 - contiguous]
        if is_aligned and strides[contiguous] == 1 and (window.groups == 1 or follows):
            return Weights(Plan(), "w", steps[0], steps[1], steps[2], transposed=contiguous == 0)
    return None


@functools.lru_cache(maxsize=64)
def packed_weights(source: Source, dtype: str, line_bytes: int, device: Device) -> Weights | None:
    """As [filter][tap][channel], with zeros up to a whole line of channels. None if one transposition will not do."""
    window, size, taps = source.window, dtypes.size_of(dtype), math.prod(source.kernel)
    pitch = round_up(window.channels, line_bytes // size)
    in_order = window.groups == 1 or window.w_group == window.filters * window.w_filter
    filters = window.result_channels if in_order else window.filters
    by_filter: Run = (filters, window.w_filter, taps * pitch)
    by_tap: Run = (taps, source.w_tap, pitch)
    if taps == 1:
        batch, columns = by_tap, by_filter
    elif window.w_filter == taps * source.w_tap:
        batch, columns = (1, 0, 0), (filters * taps, source.w_tap, pitch)
    else:
        columns, batch = sorted((by_filter, by_tap), key=lambda run: run[1])
    if not in_order:
        if batch[0] > 1:
            return None
        batch = (window.groups, window.w_group, filters * taps * pitch)
    launch = transpose_launch(
        ("w", PACKED), dtype, batch, columns, Axis(window.channels, window.w_channel), pitch, device
    )
    plan = Plan(packing=(launch,), packed={PACKED: window.result_channels * taps * pitch * size})
    return Weights(plan, PACKED, taps * pitch, pitch, 1)
