"""Every direction of a convolution as one matrix product, which all GEMM main loops consume.

                    patches                     other operand            result
forward             pixels x (taps, channels)   filters x the same       pixels x filters
backward-data       the same, on the backward sliding window, once per stride phase
backward-weights    (taps, channels) x pixels   filters x pixels (dy)    filters x (taps, channels)

The result's columns are whichever of its two indices is contiguous, so stores are always in vectors.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal

from miopy import dtypes
from miopy.device import Device
from miopy.plan import RunTime, Size, values_of
from miopy.problem import ConvProblem
from miopy.solvers.common.geometry import WIDE_ELEMENTS, geometry_of
from miopy.solvers.common.grid import ceil_div
from miopy.solvers.common.matrix import Axis, Index, Matrix, Window, largest, quartered
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of, why_no_window

Operand = Literal["a", "b"]


@dataclass(frozen=True)
class GemmView:
    """out[row, column] = sum over k of a[row, k] * b[column, k], per group and phase."""

    gemm_m: Size
    gemm_n: Size
    gemm_k: Size
    groups: int
    phases: int
    a: Matrix
    b: Matrix
    out: Matrix
    accumulator: str
    # The result's channels in one group. Their index may run over them several times.
    channels: int
    # Whether the result's channels are its columns; `a` then holds the patches, and otherwise `b` does.
    channels_are_n: bool
    pixels_are_k: bool
    channels_last: bool
    # Whether a patch is ordered (taps, channels), and not (channels, taps).
    taps_first: bool
    padding_mode: str
    wide_tensors: bool

    @property
    def patches(self) -> Operand:
        return "a" if self.channels_are_n else "b"

    @property
    def weights(self) -> Operand | None:
        return None if self.pixels_are_k else "b" if self.channels_are_n else "a"

    def operand(self, name: Operand) -> Matrix:
        return self.a if name == "a" else self.b

    def outer_extent(self, name: Operand) -> Size:
        return self.gemm_m if name == "a" else self.gemm_n

    def with_operand(self, name: Operand, matrix: Matrix) -> "GemmView":
        return replace(self, a=matrix) if name == "a" else replace(self, b=matrix)

    @property
    def most_m(self) -> int:
        return largest(self.gemm_m)

    @property
    def most_n(self) -> int:
        return largest(self.gemm_n)

    @property
    def most_k(self) -> int:
        return largest(self.gemm_k)

    @property
    def mean_k(self) -> float:
        return sum(values_of(self.gemm_k)) / len(values_of(self.gemm_k))

    @property
    def pixels(self) -> int:
        return largest(self.gemm_k if self.pixels_are_k else self.outer_extent(self.patches))

    @property
    def result_elements(self) -> int:
        return self.out.elements

    @property
    def interleaves_phases(self) -> bool:
        """Whether neighbours in the result belong to different stride phases."""
        return self.phases > 1 and not self.channels_last

    @property
    def wide(self) -> bool:
        return self.wide_tensors or max(self.a.elements, self.b.elements) >= WIDE_ELEMENTS

    @property
    def quads(self) -> tuple[str, str] | None:
        """The operands' types, if each element is a word of four bytes."""
        return (self.a.dtype, self.b.dtype) if self.a.dtype.endswith("x4") else None

    @property
    def is_bytes(self) -> bool:
        return self.a.dtype in dtypes.BYTES and self.b.dtype in dtypes.BYTES

    def in_quads_if_possible(self) -> "GemmView":
        if not self.is_bytes or min(matrix.vector_width("inner", 4) for matrix in (self.a, self.b)) < 4:
            return self
        return replace(self, a=self.a.in_quads(), b=self.b.in_quads(), gemm_k=quartered(self.gemm_k))

    def swapped(self) -> "GemmView":
        """The transposed product, whose result is contiguous along its rows."""
        view = replace(self, a=self.b, b=self.a, out=_transposed(self.out), gemm_m=self.gemm_n, gemm_n=self.gemm_m)
        return replace(view, channels_are_n=not self.channels_are_n)

    def blocks(self, block_m: int, block_n: int) -> int:
        """How many blocks of this size cover the results of all groups and phases."""
        return ceil_div(self.most_m, block_m) * ceil_div(self.most_n, block_n) * self.groups * self.phases

    def of_pixels(self, first: int, count: int) -> "GemmView":
        """The part of the product that one range of pixels takes part in."""
        start, extent = RunTime(first), RunTime(count)
        if self.pixels_are_k:
            return replace(
                self, gemm_k=extent, a=self.a.starting_at("inner", start), b=self.b.starting_at("inner", start)
            )
        if self.channels_are_n:
            return replace(
                self,
                gemm_m=extent,
                a=self.a.starting_at("outer", start),
                out=self.out.starting_at("outer", start),
            )
        return replace(
            self,
            gemm_n=extent,
            b=self.b.starting_at("outer", start),
            out=self.out.starting_at("inner", start),
        )

    def sizes(self) -> dict[str, Size]:
        """The macros that kernels/common/gemm_view.cl expects."""
        extents = {"GEMM_M": self.gemm_m, "GEMM_N": self.gemm_n, "GEMM_K": self.gemm_k}
        counts = {
            "GROUPS": self.groups,
            "PHASES": self.phases,
            "CHANNELS": self.channels,
            "SPLIT_STRIDE": self.result_elements,
        }
        return extents | counts | self.a.sizes("A") | self.b.sizes("B") | self.out.sizes("C")


def why_no_view(problem: ConvProblem, in_phases: bool = True) -> str | None:
    geometry = geometry_of(problem)
    if problem.direction == "backward_bias":
        return "a bias's gradient is a plain sum, not a matrix product"
    if geometry.channels % geometry.x_channel_block:
        return "it reads NCHW4 only where each group's channels are a multiple of 4"
    return why_no_window(problem, in_phases)


@functools.lru_cache(maxsize=256)
def gemm_view(problem: ConvProblem, device: Device) -> GemmView:
    geometry, window = geometry_of(problem), sliding_window_of(problem)
    if problem.direction == "backward_weights":
        taps_first = window.w_channel < window.slides[2].w_stride
    else:
        # With the channels innermost, a GPU checks the padding once per tile of GEMM K.
        many_channels = not device.is_cpu and window.channels % 8 == 0
        taps_first = geometry.channels_last or geometry.x_channel_block > 1 or many_channels
    patches = patch_matrix(problem, window, taps_first, geometry.x_channel_block, device.shapes_vary)
    weights, results = weight_matrix(problem, window, taps_first), _results(problem, window, device.shapes_vary)
    pixels: Size = window.pixels
    patch = window.by_phase(lambda phases: window.channels * math.prod(phase.taps for phase in phases))

    # `out` is (the patches' outer index) x (filters) at first.
    if problem.direction == "backward_weights":
        patches, other, out = _transposed(patches), _transposed(results), _transposed(weights)
        patch_extent, gemm_k = patch, pixels
        channels_are_n = out.nearest_side == "inner"
    else:
        other, out, patch_extent, gemm_k = weights, results, pixels, patch
        channels_are_n = geometry.channels_last
    filters: Size = window.filters
    a, b, gemm_m, gemm_n = patches, other, patch_extent, filters
    if not channels_are_n:
        a, b, gemm_m, gemm_n, out = b, a, gemm_n, gemm_m, _transposed(out)
    return GemmView(
        gemm_m=gemm_m,
        gemm_n=gemm_n,
        gemm_k=gemm_k,
        groups=window.groups,
        phases=window.phases,
        a=a,
        b=b,
        out=out,
        accumulator=problem.accumulator,
        channels=window.filters,
        channels_are_n=channels_are_n,
        pixels_are_k=problem.direction == "backward_weights",
        channels_last=geometry.channels_last,
        taps_first=taps_first,
        padding_mode=window.padding_mode,
        wide_tensors=window.wide,
    )


def _transposed(matrix: Matrix) -> Matrix:
    return replace(matrix, outer=matrix.inner, inner=matrix.outer)


def _tap_counts(window: SlidingWindow) -> list[Size]:
    # A phase without taps has a GEMM K of 0, so its count only has to be safe to divide by.
    return [window.on_axis(axis, lambda phase: max(phase.taps, 1)) for axis in range(3)]


def _tensor(
    problem: ConvProblem, window: SlidingWindow, name: str, outer: list[Axis], inner: list[Axis], group_stride: int
) -> Matrix:
    stride = group_stride if window.groups > 1 else 0
    return Matrix(name, problem.dtype_of(name), problem.elements_of(name), Index.over(outer), Index.over(inner), stride)


def _batch(window: SlidingWindow, stride: int, shapes_vary: bool) -> Axis:
    # The slowest axis's extent is never read. Kept above 1, the axis stays, and one kernel serves every batch.
    return Axis(max(window.batch, 2) if shapes_vary else window.batch, stride)


def patch_matrix(
    problem: ConvProblem, window: SlidingWindow, taps_first: bool, block: int, shapes_vary: bool = False
) -> Matrix:
    """The sliding window's source, as pixels x patch."""
    pixels, taps = [_batch(window, window.source.outer, shapes_vary)], []
    windows: list[Window] = []
    for axis, (slide, count) in enumerate(zip(window.slides, _tap_counts(window), strict=True)):
        bounded = None
        if slide.leaves_source or (shapes_vary and len(slide.phases) > 1):
            bounded = len(windows)
            windows.append(
                Window(window.on_axis(axis, lambda phase: phase.origin), slide.source_size, slide.source_stride)
            )
        pixels.append(Axis(slide.count, slide.step * slide.source_stride, bounded, slide.step))
        taps.append(Axis(count, slide.tap_step * slide.source_stride, bounded, slide.tap_step))
    channels = [Axis(window.channels // block, window.source.channel), Axis(block, 1)]
    name = "y" if problem.direction == "backward_data" else "x"
    patch = taps + channels if taps_first else channels + taps
    matrix = _tensor(problem, window, name, pixels, patch, window.channels // block * window.source.channel)
    offset = window.offset(lambda slide, phase: phase.origin * slide.source_stride)
    return replace(matrix, offset=offset, windows=tuple(windows), wraps=window.padding_mode != "zeros")


def weight_matrix(problem: ConvProblem, window: SlidingWindow, taps_first: bool) -> Matrix:
    """The weights, as filters x patch."""
    counts = zip(window.slides, _tap_counts(window), strict=True)
    taps = [Axis(count, slide.filter_step * slide.w_stride) for slide, count in counts]
    channels = [Axis(window.channels, window.w_channel)]
    patch = taps + channels if taps_first else channels + taps
    matrix = _tensor(problem, window, "w", [Axis(window.filters, window.w_filter)], patch, window.w_group)
    return replace(matrix, offset=window.w_offset)


def _results(problem: ConvProblem, window: SlidingWindow, shapes_vary: bool) -> Matrix:
    """The sliding window's result, as pixels x filters."""
    pixels = [_batch(window, window.result.outer, shapes_vary)]
    windows: list[Window] = []
    for axis, slide in enumerate(window.slides):
        bounded, period = None, len(slide.phases)
        if slide.result_size % period or (shapes_vary and period > 1):  # The later phases may have one element fewer.
            bounded = len(windows)
            windows.append(
                Window(window.on_axis(axis, lambda phase: phase.first), slide.result_size, slide.result_stride)
            )
        pixels.append(Axis(slide.count, period * slide.result_stride, bounded, period))
    name = "x" if problem.direction == "backward_data" else "y"
    filters = [Axis(window.filters, window.result.channel)]
    matrix = _tensor(problem, window, name, pixels, filters, window.filters * window.result.channel)
    offset = window.offset(lambda slide, phase: phase.first * slide.result_stride)
    return replace(matrix, offset=offset, windows=tuple(windows))
