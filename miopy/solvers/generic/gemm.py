"""The portable matrix product: packing, splitting and the main loop that suits the device."""

from collections.abc import Callable, Iterable

from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.common import split_k
from miopy.solvers.common.epilogue import Epilogue, epilogue_of
from miopy.solvers.common.gather import Panels
from miopy.solvers.common.gemm_view import GemmView
from miopy.solvers.common.grid import fill_zero, joined
from miopy.solvers.common.matrix import largest
from miopy.solvers.common.packing import packed_weights
from miopy.solvers.generic import gemm_tiled, gemm_vector
from miopy.solvers.space import Config, Space

# Cuts a product into pieces, each with the plan that prepares it.
Pieces = Callable[[GemmView], Iterable[tuple[Plan, GemmView]]]


def space(view: GemmView, device: Device) -> Space:
    tiles = gemm_vector.space(view, device) if device.is_cpu else gemm_tiled.space(view, device)
    return tiles.extended({"splits": split_k.choices(view), "pack": (0, 1) if view.weights else (0,)})


def default_config(view: GemmView, device: Device, packed_once: bool, most_splits: int = split_k.SPLITS[-1]) -> Config:
    loop = gemm_vector if device.is_cpu else gemm_tiled
    pack = view.weights is not None and (view.is_bytes or loop.wants_packing(view, packed_once))
    legal = space(view, device)

    def seconds(config: Config) -> float:
        summing = split_k.seconds(device, view.result_elements, config.splits)
        return float(loop.seconds(view, device, config)) + summing

    # Splitting can pay only while blocks are too few to keep every compute unit busy.
    configs = [
        Config(tiles, splits=splits, pack=int(pack))
        for tiles in loop.shortlist(view, device)
        for splits in legal.choices["splits"]
        if splits == 1 or splits <= min(16 * device.compute_units / loop.blocks(view, device, tiles), most_splits)
    ]
    return min(filter(legal.__contains__, configs), key=seconds, default=None) or next(iter(legal))


def with_packed_weights(view: GemmView, device: Device, config: Config) -> tuple[Plan, GemmView]:
    if not config.pack or view.weights is None:
        return Plan(), view
    filters, gemm_k = largest(view.outer_extent(view.weights)), max(view.most_k, 1)
    panel = gemm_vector.weight_panel(view, config) if device.is_cpu else filters
    # Bytes stay bytes, four to a word, for the dot-product instructions. A CPU converts anything else now.
    layout = Panels(filters, gemm_k, panel, block=4 if view.is_bytes and gemm_k % 4 == 0 else 1)
    dtype = view.accumulator if device.is_cpu and not view.is_bytes else view.operand(view.weights).dtype
    return packed_weights(view, device, layout, dtype)


def launch(view: GemmView, device: Device, config: Config, epilogue: Epilogue) -> Launch:
    view = view.in_quads_if_possible()
    return (gemm_vector.launch if device.is_cpu else gemm_tiled.launch)(view, device, config, epilogue)


def plan(problem: ConvProblem, view: GemmView, device: Device, config: Config, pieces: Pieces | None = None) -> Plan:
    packing, view = with_packed_weights(view, device, config)
    parts = list(pieces(view)) if pieces else [(Plan(), view)]
    # Pieces of GEMM K all add to the same accumulators.
    adding = view.pixels_are_k and len(parts) > 1
    is_split = adding or config.splits > 1
    epilogue = Epilogue.raw(split_k.BUFFER, view.accumulator, adding) if is_split else epilogue_of(problem)
    plans = [packing]
    if adding:
        plans.append(Plan((fill_zero(split_k.BUFFER, view.accumulator, config.splits * view.result_elements, device),)))
    for preparing, part in parts:
        plans += [preparing, Plan((launch(part, device, config, epilogue),))]
    return split_k.reduced(joined(plans), problem, device, config.splits)
