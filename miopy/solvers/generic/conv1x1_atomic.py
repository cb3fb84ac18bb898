"""A 1x1 convolution with its input channels split across work-groups, whose sums meet by atomic add."""

import math

from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import compute_seconds, memory_seconds
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.epilogue import Epilogue, epilogue_of
from miopy.solvers.common.gemm_view import GemmView, gemm_view, why_no_view
from miopy.solvers.common.grid import ceil_div, fill_zero
from miopy.solvers.space import Config, Space, at_most, covering

_ITEM_EXTENTS = (1, 2, 4, 8, 16)
_SPLITS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# A GPU's wait for one step's operands.
_STEP_SECONDS = 3e-7


class Conv1x1Atomic(Solver):
    """Keeps the device busy when there are few pixels. Fills first, adds in 32 bits, runs the epilogue last."""

    name = "Conv1x1Atomic"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if math.prod(problem.w_extents.spatial) > 1:
            return "it needs a 1x1 filter"
        if problem.accumulator not in ("float32", "int32"):
            return f"it adds atomically in 32 bits, and this problem sums in {problem.accumulator}"
        return why_no_view(problem)

    def traits(self, problem: ConvProblem) -> Traits:
        return Traits(atomics=problem.accumulator == "float32")

    def space(self, problem: ConvProblem, device: Device) -> Space:
        view = gemm_view(problem, device)
        choices = {
            "group_size": [size for size in (1, 16, 64, 128, 256) if size <= device.max_group_size],
            "items_n": covering((1, 4, 16, 32, 64), view.most_n),
            "item_m": covering(_ITEM_EXTENTS, view.most_m),
            "item_n": covering(_ITEM_EXTENTS, view.most_n),
            "depth_step": (1, 2, 4),
            "splits": covering(_SPLITS, ceil_div(view.most_k, 4)),
        }
        return Space(
            choices,
            lambda config: config.items_n <= config.group_size and config.item_m * config.item_n <= 32,
        )

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        view = gemm_view(problem, device)
        item_m, item_n = (2, 8) if view.channels_are_n else (8, 2)
        items = view.groups * ceil_div(view.most_m, item_m) * ceil_div(view.most_n, item_n)
        wanted = device.compute_units * (64 if device.is_cpu else 1024)
        wish = {"group_size": 16 if device.is_cpu else 128, "items_n": 16, "item_m": item_m, "item_n": item_n}
        wish |= {"depth_step": 2, "splits": at_most(_SPLITS, min(wanted / items, view.most_k / 16))}
        return self.space(problem, device).first_legal(wish, {"items_n": 1})

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        view = gemm_view(problem, device)
        in_place = epilogue_of(problem) == Epilogue.raw(problem.result, problem.accumulator)
        target = Epilogue.raw(problem.result if in_place else split_k.BUFFER, problem.accumulator)
        fill = fill_zero(target.buffer, problem.accumulator, view.result_elements, device)
        adding = Plan((fill, _launch(view, device, config, target)))
        finishing = Plan() if in_place else split_k.reduction_plan(problem, device, splits=1)
        return adding + finishing + border_plan(problem, device)


def _launch(view: GemmView, device: Device, config: Config, target: Epilogue) -> Launch:
    rows, columns = config.group_size // config.items_n * config.item_m, config.items_n * config.item_n
    groups = view.blocks(rows, columns) * config.splits
    flops = 2 * groups * rows * columns * view.mean_k / config.splits
    atomic_bytes = view.result_elements * config.splits * (160 if device.is_cpu else 12)
    # A GPU's work-items read their operands by the element, each from a sector of its own.
    read_bytes = 0 if device.is_cpu else 16 * (view.a.elements + view.b.elements)
    waiting = 0 if device.is_cpu else _STEP_SECONDS * view.mean_k / (config.splits * config.depth_step)
    return Launch(
        "conv1x1_atomic",
        (view.a.buffer, view.b.buffer, target.buffer),
        groups,
        config.group_size,
        constants={name.upper(): value for name, value in config.items() if name != "group_size"},
        sizes=view.sizes() | {"SPLIT_STRIDE": 0},
        context={"view": view, "epilogue": target},
        wide=view.wide,
        seconds=compute_seconds(device, flops, 0.05 if device.is_cpu else 0.15)
        + memory_seconds(device, atomic_bytes + read_bytes)
        + waiting,
    )
