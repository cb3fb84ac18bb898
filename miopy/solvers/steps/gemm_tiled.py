"""The GPU main loop: local-memory and register tiles (kernels/gemm_tiled.cl)."""

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, values_of
from miopy.solvers.space import Config, Space, covering
from miopy.solvers.steps.epilogue import Epilogue
from miopy.solvers.steps.grid import ceil_div, memory_seconds, widest
from miopy.solvers.steps.matrix import divides
from miopy.solvers.steps.view import GemmView, Operand

_TILES = (16, 32, 64, 128, 256)
# (tile_m, tile_n, item_m, item_n) worth estimating when nothing has been measured.
_SHORTLIST = (
    *((m, n, 8, 8) for m, n in ((128, 128), (64, 128), (128, 64), (64, 256), (256, 64), (64, 64))),
    *((m, n, 4, 8) for m, n in ((32, 128), (64, 64), (32, 256))),
    *((m, n, 4, 4) for m, n in ((64, 64), (32, 64), (64, 32), (32, 32), (16, 128), (128, 32))),
    *((m, 16, 4, 2) for m in (32, 128)),
    (16, 16, 2, 2),
)


def space(view: GemmView, device: Device) -> Space:
    size = dtypes.size_of(view.accumulator)

    def allows(config: Config) -> bool:
        items_m, items_n = config.tile_m // config.item_m, config.tile_n // config.item_n
        local_bytes = 2 * config.tile_k * (config.tile_m + config.tile_n + 8) * size
        loads = (config.tile_m + config.tile_n) * config.tile_k / (items_m * items_n)
        return (
            items_m >= 4
            and items_n >= 8
            and items_m * items_n <= min(device.max_group_size, 256)
            and local_bytes <= device.local_bytes - 256
            and loads <= 32
            and config.item_m * config.item_n * size <= 256
        )

    choices = {
        "tile_m": covering(_TILES, view.most_rows),
        "tile_n": covering(_TILES, view.most_columns),
        "tile_k": (8, 16, 32),
        "item_m": (2, 4, 8),
        "item_n": (2, 4, 8),
    }
    return Space(choices, allows)


def shortlist(view: GemmView, device: Device) -> list[Config]:
    return [
        Config(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, item_m=item_m, item_n=item_n)
        for tile_m, tile_n, item_m, item_n in _SHORTLIST
        for tile_k in (8, 16)
    ]


def wants_packing(view: GemmView, packed_once: bool) -> bool:
    assert view.weights is not None
    weights = view.operand(view.weights)
    return packed_once or abs(weights.index(weights.nearest_side).fastest.stride) > 1


def blocks(view: GemmView, device: Device, config: Config) -> int:
    return view.blocks(config.tile_m, config.tile_n)


def _group_size(config: Config) -> int:
    return config.tile_m // config.item_m * config.tile_n // config.item_n


def seconds(view: GemmView, device: Device, config: Config) -> float:
    """Blocks run in waves over the compute units, each as fast as its arithmetic or one load's latency allows."""
    tile, item = config.tile_m * config.tile_n, config.item_m * config.item_n
    # Issue slots per multiply-add: itself, its share of local reads, and its share of staging.
    slots = 1 + 1.2 * (config.item_m + config.item_n) / item + 6 * (config.tile_m + config.tile_n) / tile
    step = 2 * tile * (config.tile_k + 1) * slots / (device.nominal_flops / device.compute_units)
    steps = ceil_div(round(view.mean_depth), config.tile_k * config.splits) + 48 / config.tile_k
    per_unit = ceil_div(blocks(view, device, config) * config.splits, device.compute_units)
    resident = max(min(65536 // (_group_size(config) * (item + 64)), per_unit), 1)
    warps = resident * _group_size(config) / 32
    wave = max(resident * step * (1 + 1.5 / warps), step * 128 / _group_size(config), 4e-7)
    traffic = memory_seconds(
        device, 4 * (view.a.elements + view.b.elements + view.result_elements * config.splits)
    )
    return max(device.launch_seconds + per_unit / resident * steps * wave, traffic)


def launch(view: GemmView, device: Device, config: Config, epilogue: Epilogue) -> Launch:
    constants = {
        name.upper(): config[name] for name in ("tile_m", "tile_n", "tile_k", "item_m", "item_n", "splits")
    }
    constants |= _operand_constants(view, "a", config.item_m, config.tile_k)
    constants |= _operand_constants(view, "b", config.item_n, config.tile_k)
    constants["WHOLE_TILES"] = divides(config.tile_k, view.depth)
    store_width = view.out.vector_width("inner", constants["B_FRAGMENT"])
    constants["STORE_WIDTH"] = widest(store_width, view.most_columns, view.result_elements)
    return Launch(
        "gemm_tiled",
        (view.a.buffer, view.b.buffer, *epilogue.buffers),
        blocks(view, device, config) * config.splits,
        _group_size(config),
        constants=constants,
        sizes=view.sizes(),
        context={"view": view, "epilogue": epilogue},
        wide=view.wide,
        seconds=seconds(view, device, config),
        # Two groups of 256 then share a compute unit, and one's barrier is the other's turn.
        max_registers=128 if _group_size(config) == 256 else None,
    )


def _operand_constants(view: GemmView, name: Operand, item: int, tile_k: int) -> dict[str, int]:
    matrix = view.operand(name)
    side = matrix.nearest_side
    extent = view.depth if side == "inner" else view.outer_extent(name)
    constants = {
        "ALONG_DEPTH": side == "inner",
        "WIDTH": widest(matrix.vector_width(side, 4), *values_of(extent)),
        "FRAGMENT": min(item, 4),
        "STEADY": matrix.inner.is_steady(tile_k),
    }
    return {f"{name.upper()}_{key}": value for key, value in constants.items()}
