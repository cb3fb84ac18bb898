"""The tensor-core main loops: their configs and their launch (kernels/nvidia/gemm_tensor.cl)."""

import functools
from dataclasses import replace

from miopy.plan import Launch, Plan
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import tensor_bytes
from miopy.solvers.common.epilogue import Epilogue
from miopy.solvers.common.grid import ceil_div, widest
from miopy.solvers.common.matrix import divides
from miopy.solvers.nvidia import tensor_cores
from miopy.solvers.nvidia.tensor_cost import seconds, total_seconds, work_of
from miopy.solvers.nvidia.tensor_product import LoadMode, Product
from miopy.solvers.space import Config, Space, combinations, covering

_TILES_M = (16, 32, 64, 128, 192, 256)
_TILES_N = (16, 32, 48, 64, 96, 112, 128, 144, 160, 192, 256)
# For each work-item.
_MOST_GATHERED_LINES = 1.25


def space(product: Product) -> Space:
    view = product.view
    extent = max(view.most_m, view.most_n)

    def allows(config: Config) -> bool:
        variant, (warps_m, warps_n) = product.variant(config), product.warps(config)
        size, steps = product.group_size(config), product.steps(config)
        if config.tile_m % (16 * warps_m) or config.tile_n % (16 * warps_n) or size > product.device.max_group_size:
            return False
        for mode, tile, extent in (
            (variant.a, config.tile_m, variant.view.most_m),
            (variant.b, config.tile_n, variant.view.most_n),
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
            and product.local_bytes(config) <= product.device.static_local_bytes
            and product.registers(config) <= tensor_cores.most_registers(size, 1)
        )

    choices = {
        "tile_m": covering(_TILES_M[2:] if product.wgmma else _TILES_M, max(extent, 64)),
        "tile_n": covering(_TILES_N, max(extent, 64)),
        **({"warps_m": (4, 8, 12, 16)} if product.wgmma else {"warps_m": (1, 2, 4), "warps_n": (1, 2, 4)}),
        "stages": (1, 2, 3, 4, 5, 6, 8),
        "splits": split_k.choices(view, product.tile_k),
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
    configs, room = [], tensor_bytes(product.problem)
    for tiles in combinations(choices):
        warps_m, warps_n = product.warps(tiles)
        if tiles.tile_m % (16 * warps_m) or not 8 <= product.accumulators(tiles) <= 192 or warps_m * warps_n < 4:
            continue
        blocks = product.variant(tiles).view.blocks(tiles.tile_m, tiles.tile_n)
        # The copies leave the workspace no larger than the tensors.
        packed = 0 if product.problem.packed_weights else sum(product.variant(tiles).packing.packed.values())
        copies = (room - packed) // (4 * max(product.view.result_elements, 1))
        # Worth a look: no split, and the splits that just fill one, two or three groups per compute unit.
        filling = {
            max(count for count in splits if count == 1 or (count * blocks <= waves * units and count <= copies))
            for waves in (0, 0.5, 1, 2, 3)
        }
        # Gathering needs the cache that more stages would take for local memory.
        variant = product.variant(tiles)
        useful = [each for each in stages if each <= 3 or (variant.a.piece and variant.b.piece)]
        configs += [Config(tiles, splits=count, stages=each) for count in sorted(filling) for each in useful]
    sound = (each for each in configs if legal.allows(each) and not _is_out_of_step(product, each))
    return [config for config in sound if not _is_cramped(product, config)]


def _is_out_of_step(product: Product, config: Config) -> bool:
    """Twelve warps copy twelve lines of 4-byte pieces at a time, against a swizzle of eight. That ran 4x slower."""
    variant = product.variant(config)
    return product.group_size(config) == 384 and 4 in (variant.a.piece, variant.b.piece)


def _is_cramped(product: Product, config: Config) -> bool:
    """Many small work-groups at the limit of their registers, or items that gather very much, ran at half the speed."""
    resident, variant = product.resident(config), product.variant(config)
    lines = max(0 if variant.a.piece else config.tile_m, 0 if variant.b.piece else config.tile_n)
    if lines > _MOST_GATHERED_LINES * product.group_size(config):
        return True
    most = tensor_cores.most_registers(product.group_size(config), resident)
    return resident > 4 and product.registers(config) > (0.85 if lines else 0.95) * most


@functools.lru_cache(maxsize=64)
def default_config(product: Product) -> Config:
    return min(shortlist(product), key=lambda config: total_seconds(product, config), default=None) or next(
        iter(space(product))
    )


def plan(product: Product, config: Config) -> Plan:
    launch = _launch(product, config, split_k.epilogue_for(product.problem, config.splits))
    multiplying = product.variant(config).packing + Plan((launch,))
    return split_k.reduced(multiplying, product.problem, product.device, config.splits)


def _launch(product: Product, config: Config, epilogue: Epilogue) -> Launch:
    variant, size = product.variant(config), product.group_size(config)
    view, (warps_m, warps_n) = variant.view, product.warps(config)
    direct_width, device = product.direct_width(config), product.device
    work = work_of(product, config)
    estimate, per_unit = seconds(work, device), ceil_div(work.blocks, device.compute_units)
    leaves_room = 0 < per_unit <= work.resident and not device.shapes_vary

    def fitted(mode: LoadMode, tile: int) -> LoadMode:
        # The items cover whole chunks of a power of two of lines.
        lines = max(widest(size, tile), size // 8)
        return replace(mode, items_along_outer=lines) if mode.gathers_along_outer else mode

    return Launch(
        "gemm_tensor",
        (view.a.buffer, view.b.buffer, *epilogue.buffers),
        work.blocks,
        size,
        constants={
            "WGMMA": product.wgmma,
            "RESERVED_BYTES": tensor_cores.reserved_bytes(device, per_unit, estimate) * leaves_room,
            "TILE_M": config.tile_m,
            "TILE_N": config.tile_n,
            "TILE_K": product.tile_k,
            "WARPS_M": warps_m,
            "WARPS_N": warps_n,
            "STAGES": config.stages,
            "SPLITS": config.splits,
            "WHOLE_TILES": divides(product.tile_k, view.gemm_k),
            "WHOLE_CHUNKS": divides(product.tile_k // 8, view.gemm_k),
            "A_STEADY": view.a.inner.is_steady(product.tile_k),
            "B_STEADY": view.b.inner.is_steady(product.tile_k),
            "DIRECT_STORE": direct_width > 0,
            "STORE_ALONG_ROWS": config.swap,
            "OWN_WAIT": variant.a.piece > 0 and variant.b.piece > 0,
            # Four accumulators are one conflict-free read of local memory.
            "STORE_WIDTH": direct_width or min(variant.store_width, 4),
        },
        sizes=view.sizes(),
        context={
            "view": view,
            "epilogue": epilogue,
            "modes": {"a": fitted(variant.a, config.tile_m), "b": fitted(variant.b, config.tile_n)},
            **tensor_cores.warp_context(
                product.device, "wgmma" if product.wgmma else "mma", variant.a.dtype, variant.b.dtype
            ),
            "wgmma_n": config.tile_n if product.wgmma else 0,
            "wgmma_transposed": (int(variant.a.transposed), int(variant.b.transposed)),
        },
        wide=view.wide,
        seconds=estimate,
        max_registers=tensor_cores.most_registers(size, work.resident),
    )
