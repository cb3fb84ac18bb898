"""The tensor-core main loops: their configs, their cost and their launch (kernels/gemm_tensor.cl)."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, Plan, values_of
from miopy.problem import ConvProblem
from miopy.solvers.space import Config, Space, combinations, covering
from miopy.solvers.steps import gemm, partials, tensor_cores
from miopy.solvers.steps.epilogue import Epilogue, epilogue_of
from miopy.solvers.steps.gathering import Panels
from miopy.solvers.steps.grid import ceil_div, least_bytes, memory_bytes, round_up, smooth_max, widest
from miopy.solvers.steps.matrix import Side, divides, largest
from miopy.solvers.steps.view import GemmView, Operand

_LINE_BYTES = 128
_TILES_M = (16, 32, 64, 128, 192, 256)
_TILES_N = (16, 32, 48, 64, 96, 112, 128, 144, 160, 192, 256)


@dataclass(frozen=True)
class LoadMode:
    """How one operand reaches local memory (kernels/tensor_operand.cl)."""

    # Its type there.
    dtype: str
    # The bytes of one background copy; 0 if it is gathered through registers, as type `held`.
    piece: int = 0
    transposed: bool = False
    held: str = ""
    steady_chunk: bool = False
    gathers_along_outer: bool = False
    items_along_outer: int = 0


@dataclass(frozen=True)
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


@functools.lru_cache(maxsize=64)
def product(problem: ConvProblem, view: GemmView, device: Device, wgmma: bool) -> Product:
    types = tensor_cores.operand_types(problem)
    assert types is not None
    a_type, b_type = types[view.a.buffer], types[view.b.buffer]
    views = [(Plan(), view)]
    if view.weights:
        dtype = a_type if view.weights == "a" else b_type
        layout = Panels(largest(view.outer_extent(view.weights)), round_up(max(view.most_depth, 1), 16))
        views.append(gemm.packed(view, device, layout, dtype))
    variants = {}
    for pack, (packing, packed) in enumerate(views):
        a, b = _load_mode(packed, "a", a_type), _load_mode(packed, "b", b_type)
        width = widest(packed.out.vector_width("inner", 8), packed.most_columns, packed.result_elements)
        variants[pack, 0] = Variant(packing, packed, a, b, width)
        variants[pack, 1] = Variant(packing, packed.swapped(), b, a, width)
    return Product(problem, device, wgmma, _LINE_BYTES // dtypes.size_of(a_type), variants)


def _load_mode(view: GemmView, name: Operand, dtype: str) -> LoadMode:
    matrix, size = view.operand(name), dtypes.size_of(dtype)

    def piece(side: Side) -> int:
        # Packed weights are padded with zeros, so a piece may run past the depth.
        padded = side == "inner" and matrix.buffer == gemm.PACKED
        extent = view.depth if side == "inner" else view.outer_extent(name)
        return widest(matrix.vector_width(side, 16 // size), *(() if padded else values_of(extent))) * size

    if matrix.dtype == dtype:
        # Only 16-bit tiles can be read transposed.
        along_depth, along_outer = piece("inner"), piece("outer") if size == 2 else 0
        if max(along_depth, along_outer) >= (4 if matrix.nearest_side == "inner" or size == 2 else 8):
            return LoadMode(dtype, max(along_depth, along_outer), transposed=along_outer > along_depth)
    return LoadMode(
        dtype,
        held=dtype if matrix.dtype == dtype else "float32",
        steady_chunk=matrix.inner.is_steady(16 // size),
        gathers_along_outer=matrix.nearest_side == "outer",
    )


def _warps(product: Product, config: Config) -> tuple[int, int]:
    return (config.warps_m, 1 if product.wgmma else config.warps_n)


def _group_size(product: Product, config: Config) -> int:
    return 32 * math.prod(_warps(product, config))


def _sums(product: Product, config: Config) -> int:
    return config.tile_m * config.tile_n // _group_size(product, config)


def _steps(product: Product, config: Config) -> int:
    return ceil_div(ceil_div(product.view.most_depth, product.tile_k), config.splits)


def _result_size(product: Product, config: Config) -> int:
    return 4 if config.splits > 1 else dtypes.size_of(product.problem.out_dtype)


def _direct_width(product: Product, config: Config) -> int:
    """How many neighbours a lane stores straight from its registers; 0 if that would write partial sectors."""
    variant, size = product.variant(config), _result_size(product, config)
    most = 2 if variant.b.transposed else min(8, 16 // size)
    width = widest(min(variant.store_width, most), config.tile_n // _warps(product, config)[1] // 4)
    return width if not config.swap and width >= 2 and width * size >= 8 else 0


def _local_bytes(product: Product, config: Config) -> int:
    variant = product.variant(config)
    operands = ((variant.a, config.tile_m), (variant.b, config.tile_n))
    tiles = sum(
        tile * _LINE_BYTES * (config.stages if mode.piece else min(config.stages, 2)) for mode, tile in operands
    )
    staged = (config.tile_m + 4) * config.tile_n if config.swap else config.tile_m * (config.tile_n + 8)
    return max(tiles, 0 if _direct_width(product, config) else 4 * staged)


def _registers(product: Product, config: Config) -> int:
    """About how many registers a work-item needs."""
    variant, size = product.variant(config), _group_size(product, config)
    count = _sums(product, config) + (30 if product.wgmma else 54)
    for mode, matrix, tile in (
        (variant.a, variant.view.a, config.tile_m),
        (variant.b, variant.view.b, config.tile_n),
    ):
        loads = ceil_div(tile * _LINE_BYTES, (mode.piece or 16) * size)
        cells = tile // 64 if mode.transposed else 1 if mode.gathers_along_outer else loads
        count += cells * (1 + len(matrix.windows)) + (0 if mode.piece else loads * product.tile_k // 8)
    return count


def _resident(product: Product, config: Config) -> int:
    """How many work-groups share a compute unit."""
    size, needed = _group_size(product, config), _registers(product, config)
    by_memory = (product.device.static_local_bytes + 4096) // (_local_bytes(product, config) + 1024)
    fitting = (
        count
        for count in range(min(by_memory, 2048 // size, 8), 1, -1)
        if tensor_cores.most_registers(size, count) >= needed
    )
    return next(fitting, 1)


def space(product: Product) -> Space:
    view = product.view
    extent = max(view.most_rows, view.most_columns)

    def allows(config: Config) -> bool:
        variant, (warps_m, warps_n) = product.variant(config), _warps(product, config)
        size, steps = 32 * warps_m * warps_n, _steps(product, config)
        if config.tile_m % (16 * warps_m) or config.tile_n % (16 * warps_n) or size > product.device.max_group_size:
            return False
        for mode, tile, extent in (
            (variant.a, config.tile_m, variant.view.most_rows),
            (variant.b, config.tile_n, variant.view.most_columns),
        ):
            if (
                (mode.transposed and tile % 64)
                or tile >= max(2 * extent, 65)
                or (mode.gathers_along_outer and size % 256 and 256 % size)
            ):
                return False
        return (
            (1 if steps <= 1 else 2) <= config.stages <= (1 if steps <= 1 else steps + 1)
            and 64 <= size <= 512
            and _local_bytes(product, config) <= product.device.static_local_bytes
            and _registers(product, config) <= tensor_cores.most_registers(size, 1)
        )

    choices = {
        "tile_m": covering(_TILES_M[2:] if product.wgmma else _TILES_M, max(extent, 64)),
        "tile_n": covering(_TILES_N, max(extent, 64)),
        **({"warps_m": (4, 8, 12, 16)} if product.wgmma else {"warps_m": (1, 2, 4), "warps_n": (1, 2, 4)}),
        "stages": (1, 2, 3, 4, 5, 6, 8),
        "splits": gemm.split_choices(view, product.tile_k),
        "swap": (0, 1),
        "pack": (0, 1) if view.weights else (0,),
    }
    return Space(choices, allows)


def shortlist(product: Product) -> list[Config]:
    """The legal configs, less those that the cost model could never favour."""
    legal, units = space(product), product.device.compute_units
    choices = dict(legal.choices)
    splits, stages = choices.pop("splits"), choices.pop("stages")
    if product.view.weights:
        plain = product.variants[0, 0]
        is_ready = (plain.a if product.view.weights == "a" else plain.b).piece == 16
        choices["pack"] = (1,) if product.problem.packed_weights else (0,) if is_ready else (0, 1)
    configs = []
    for tiles in combinations(choices):
        warps_m, warps_n = _warps(product, tiles)
        if tiles.tile_m % (16 * warps_m) or not 8 <= _sums(product, tiles) <= 192 or warps_m * warps_n < 4:
            continue
        blocks = product.variant(tiles).view.blocks(tiles.tile_m, tiles.tile_n)
        # Worth a look: no split, and the splits that just fill one, two or three groups per compute unit.
        filling = {
            max(count for count in splits if count == 1 or count * blocks <= waves * units)
            for waves in (0, 0.5, 1, 2, 3)
        }
        configs += [Config(tiles, splits=count, stages=depth) for count in sorted(filling) for depth in stages]
    return [config for config in configs if legal.allows(config) and not _is_cramped(product, config)]


def _is_cramped(product: Product, config: Config) -> bool:
    """Many small work-groups at the very limit of their registers spill, and run at half the speed."""
    resident = _resident(product, config)
    most = tensor_cores.most_registers(_group_size(product, config), resident)
    return resident > 4 and _registers(product, config) > 0.95 * most


@functools.lru_cache(maxsize=64)
def default_config(product: Product) -> Config:
    return min(shortlist(product), key=lambda config: total_seconds(product, config), default=None) or next(
        iter(space(product))
    )


def total_seconds(product: Product, config: Config) -> float:
    packing = () if product.problem.packed_weights else product.variant(config).packing.packing
    summing = partials.seconds(product.device, product.view.result_elements, config.splits) if config.splits > 1 else 0
    return seconds(product, config) + summing + sum(launch.seconds for launch in packing)


class _Cycles(NamedTuple):
    """The cost model's coefficients, fitted to timings on an H100."""

    # Per 32 results and step.
    wgmma: float = 1.0
    mma: float = 1.58
    # Per line of a tile: read from local memory; copied in pieces of 16, 8 or 4 bytes; or gathered.
    local_read: float = 1.23
    copy16: float = 2.09
    copy8: float = 5.32
    copy4: float = 6.0
    steady_gather: float = 6.78
    other_gather: float = 11.4
    # Of one step in one work-group: a copy's wait, a gather's wait, the barriers, and issuing one load.
    copy_latency: float = 1510.0
    gather_latency: float = 410.0
    step: float = 200.0
    issue: float = 0.0735
    # Per result: for each of its bytes, and for staging it, at a store width of 1 and of any.
    stored_byte: float = 0.0346
    narrow_store: float = 0.16
    staged_store: float = 0.001
    # Per work-group: what it keeps a compute unit busy for, and how long it takes to start and end.
    group: float = 231.0
    ramp: float = 20.0
    spill: float = 0.041
    launch: float = 1860.0
    # Per byte and compute unit, from memory.
    byte: float = 0.0705


_CYCLES = _Cycles()


def seconds(product: Product, config: Config) -> float:
    """The slowest of three: the compute units' busy time, one work-group's chain of waits, and the memory."""
    variant, device, cost = product.variant(config), product.device, _CYCLES
    view, tile_m, tile_n = variant.view, config.tile_m, config.tile_n
    (warps_m, warps_n), size = _warps(product, config), _group_size(product, config)
    per_unit = ceil_div(view.blocks(tile_m, tile_n) * config.splits, device.compute_units)
    resident = _resident(product, config)
    steps = view.mean_depth / max(view.most_depth, 1) * _steps(product, config)

    loading = loads = 0.0
    for mode, tile in ((variant.a, tile_m), (variant.b, tile_n)):
        gathering = cost.steady_gather if mode.steady_chunk and mode.gathers_along_outer else cost.other_gather
        loading += tile * {16: cost.copy16, 8: cost.copy8, 4: cost.copy4, 0: gathering}[mode.piece]
        loads += tile / size * (_LINE_BYTES / mode.piece if mode.piece else product.tile_k * gathering / 16)
    multiplying = tile_m * tile_n / 32 * (cost.wgmma if product.wgmma else cost.mma)
    reading = tile_m / 64 * (64 + tile_n) if product.wgmma else tile_m * warps_n + tile_n * warps_m
    pressure = (_registers(product, config) + loads) / tensor_cores.most_registers(size, resident)
    busy = smooth_max(multiplying, reading * cost.local_read, loading) * (1 + cost.spill * max(pressure - 1, 0))
    waiting = (
        cost.copy_latency / max(config.stages - 1, 1) ** 2
        if variant.a.piece and variant.b.piece
        else cost.gather_latency
    )
    step = smooth_max(busy * (4 / min(warps_m * warps_n, 4)), waiting + cost.step + loads * cost.issue)

    staging = (
        0 if _direct_width(product, config) else cost.staged_store + cost.narrow_store / min(variant.store_width, 4)
    )
    storing = tile_m * tile_n * (_result_size(product, config) * cost.stored_byte + staging)
    throughput = per_unit * (steps * busy + storing + cost.group)
    chain = ceil_div(per_unit, resident) * (steps * step + storing * math.sqrt(256 / size) + cost.ramp)
    moved = product.least_bytes + view.result_elements * 4 * (config.splits - 1)
    cycles = cost.launch + smooth_max(throughput, chain, memory_bytes(moved) * cost.byte / device.compute_units)
    return cycles / tensor_cores.CYCLES_PER_SECOND


def plan(product: Product, config: Config) -> Plan:
    problem = product.problem
    if config.splits == 1:
        return product.variant(config).packing + Plan((_launch(product, config, epilogue_of(problem)),))
    splitting = Plan((_launch(product, config, Epilogue.raw(partials.BUFFER, problem.accumulator)),))
    return product.variant(config).packing + splitting + partials.summing_plan(problem, product.device, config.splits)


def _launch(product: Product, config: Config, epilogue: Epilogue) -> Launch:
    variant, size = product.variant(config), _group_size(product, config)
    view, (warps_m, warps_n) = variant.view, _warps(product, config)
    direct_width = _direct_width(product, config)

    def fitted(mode: LoadMode, tile: int) -> LoadMode:
        # The items cover whole chunks of a power of two of lines.
        lines = max(widest(size, tile), size // 8)
        return replace(mode, items_along_outer=lines) if mode.gathers_along_outer else mode

    return Launch(
        "gemm_tensor",
        (view.a.buffer, view.b.buffer, *epilogue.buffers),
        view.blocks(config.tile_m, config.tile_n) * config.splits,
        size,
        constants={
            "WGMMA": product.wgmma,
            "TILE_M": config.tile_m,
            "TILE_N": config.tile_n,
            "TILE_K": product.tile_k,
            "WARPS_M": warps_m,
            "WARPS_N": warps_n,
            "STAGES": config.stages,
            "SPLITS": config.splits,
            "WHOLE_TILES": divides(product.tile_k, view.depth),
            "WHOLE_CHUNKS": divides(product.tile_k // 8, view.depth),
            "A_STEADY": view.a.inner.is_steady(product.tile_k),
            "B_STEADY": view.b.inner.is_steady(product.tile_k),
            "DIRECT_STORE": direct_width > 0,
            "STORE_ALONG_ROWS": config.swap,
            "OWN_WAIT": variant.a.piece > 0 and variant.b.piece > 0,
            # Four sums are one conflict-free read of local memory.
            "STORE_WIDTH": direct_width or min(variant.store_width, 4),
        },
        sizes=view.sizes(),
        context={
            "view": view,
            "epilogue": epilogue,
            "modes": {"a": fitted(variant.a, config.tile_m), "b": fitted(variant.b, config.tile_n)},
            **tensor_cores.warp_context(variant.a.dtype, variant.b.dtype),
            "group_columns": config.tile_n if product.wgmma else 0,
            "group_transposed": (int(variant.a.transposed), int(variant.b.transposed)),
        },
        wide=view.wide,
        seconds=seconds(product, config),
        max_registers=tensor_cores.most_registers(size, _resident(product, config)),
    )
