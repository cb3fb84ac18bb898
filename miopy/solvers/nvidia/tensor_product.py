"""A matrix product as tensor cores see it: how each operand is loaded, and what a config takes of the device."""

import functools
import math
from dataclasses import dataclass

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Plan, values_of
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import least_bytes
from miopy.solvers.common.gather import Panels
from miopy.solvers.common.gemm_view import GemmView, Operand
from miopy.solvers.common.grid import ceil_div, round_up, widest
from miopy.solvers.common.matrix import Side, largest
from miopy.solvers.common.packing import PACKED, packed_weights
from miopy.solvers.nvidia import tensor_cores
from miopy.solvers.space import Config

LINE_BYTES = 128


@dataclass(frozen=True)
class LoadMode:
    """How one operand reaches local memory (kernels/nvidia/tensor_operand.cl)."""

    # Its type there.
    dtype: str
    # The bytes of one background copy; 0 if it is gathered through registers, as type `held`.
    piece: int = 0
    transposed: bool = False
    held: str = ""
    steady_chunk: bool = False
    gathers_along_outer: bool = False
    items_along_outer: int = 0


@dataclass(frozen=True, eq=False)
class Variant:
    """The product after packing and swapping."""

    packing: Plan
    view: GemmView
    a: LoadMode
    b: LoadMode
    # The widest store, in elements, along the result's contiguous side.
    store_width: int


@dataclass(frozen=True, eq=False)
class Product:
    problem: ConvProblem
    device: Device
    wgmma: bool
    tile_k: int
    # By the config's (pack, swap).
    variants: dict[tuple[int, int], Variant]

    def variant(self, config: Config) -> Variant:
        return self.variants[config.pack, config.swap]

    @functools.cached_property
    def least_bytes(self) -> float:
        return least_bytes(self.problem)

    @property
    def view(self) -> GemmView:
        return self.variants[0, 0].view

    def warps(self, config: Config) -> tuple[int, int]:
        return (config.warps_m, 1 if self.wgmma else config.warps_n)

    def group_size(self, config: Config) -> int:
        return self.device.architecture.lanes * math.prod(self.warps(config))

    def accumulators(self, config: Config) -> int:
        return config.tile_m * config.tile_n // self.group_size(config)

    def steps(self, config: Config) -> int:
        return ceil_div(ceil_div(self.view.most_k, self.tile_k), config.splits)

    def result_size(self, config: Config) -> int:
        return 4 if config.splits > 1 else dtypes.size_of(self.problem.out_dtype)

    def direct_width(self, config: Config) -> int:
        """How many neighbours a lane stores straight from its registers; 0 if that would write partial sectors."""
        variant, size = self.variant(config), self.result_size(config)
        most = 2 if variant.b.transposed else min(8, 16 // size)
        width = widest(min(variant.store_width, most), config.tile_n // self.warps(config)[1] // 4)
        return width if not config.swap and width >= 2 and width * size >= 8 else 0

    def local_bytes(self, config: Config) -> int:
        variant = self.variant(config)
        operands = ((variant.a, config.tile_m), (variant.b, config.tile_n))
        tiles = sum(
            tile * LINE_BYTES * (config.stages if mode.piece else min(config.stages, 2)) for mode, tile in operands
        )
        staged = (config.tile_m + 4) * config.tile_n if config.swap else config.tile_m * (config.tile_n + 8)
        return max(tiles, 0 if self.direct_width(config) else 4 * staged)

    def registers(self, config: Config) -> int:
        """About how many registers a work-item needs."""
        variant, size = self.variant(config), self.group_size(config)
        count = self.accumulators(config) + (30 if self.wgmma else 54)
        for mode, matrix, tile in (
            (variant.a, variant.view.a, config.tile_m),
            (variant.b, variant.view.b, config.tile_n),
        ):
            loads = ceil_div(tile * LINE_BYTES, (mode.piece or 16) * size)
            elements = tile // 64 if mode.transposed else 1 if mode.gathers_along_outer else loads
            count += elements * (1 + len(matrix.windows)) + (0 if mode.piece else loads * self.tile_k // 8)
        return count

    def resident(self, config: Config) -> int:
        """How many work-groups share a compute unit."""
        size, needed = self.group_size(config), self.registers(config)
        by_memory = self.device.unit_local_bytes // (self.local_bytes(config) + 1024)
        fitting = (
            count
            for count in range(min(by_memory, self.device.architecture.unit_items // size, 8), 1, -1)
            if tensor_cores.most_registers(size, count) >= needed
        )
        return next(fitting, 1)


@functools.lru_cache(maxsize=64)
def product_of(problem: ConvProblem, view: GemmView, device: Device, wgmma: bool) -> Product:
    types = tensor_cores.operand_types(problem)
    assert types is not None
    a_type, b_type = types[view.a.buffer], types[view.b.buffer]
    views = [(Plan(), view)]
    if view.weights:
        dtype = a_type if view.weights == "a" else b_type
        layout = Panels(largest(view.outer_extent(view.weights)), round_up(max(view.most_k, 1), 16))
        views.append(packed_weights(view, device, layout, dtype))
    variants = {}
    for pack, (packing, packed) in enumerate(views):
        a, b = _load_mode(packed, "a", a_type), _load_mode(packed, "b", b_type)
        width = widest(packed.out.vector_width("inner", 8), packed.most_n, packed.result_elements)
        variants[pack, 0] = Variant(packing, packed, a, b, width)
        variants[pack, 1] = Variant(packing, packed.swapped(), b, a, width)
    return Product(problem, device, wgmma, LINE_BYTES // dtypes.size_of(a_type), variants)


def _load_mode(view: GemmView, name: Operand, dtype: str) -> LoadMode:
    matrix, size = view.operand(name), dtypes.size_of(dtype)

    def piece(side: Side) -> int:
        # Packed weights are padded with zeros, so a piece may run past GEMM K.
        padded = side == "inner" and matrix.buffer == PACKED
        extent = view.gemm_k if side == "inner" else view.outer_extent(name)
        return widest(matrix.vector_width(side, 16 // size), *(() if padded else values_of(extent))) * size

    if matrix.dtype == dtype:
        # Only 16-bit tiles can be read transposed.
        along_k, along_outer = piece("inner"), piece("outer") if size == 2 else 0
        if max(along_k, along_outer) >= (4 if matrix.nearest_side == "inner" or size == 2 else 8):
            return LoadMode(dtype, max(along_k, along_outer), transposed=along_outer > along_k)
    return LoadMode(
        dtype,
        held=dtype if matrix.dtype == dtype else "float32",
        steady_chunk=matrix.inner.is_steady(16 // size),
        gathers_along_outer=matrix.nearest_side == "outer",
    )
