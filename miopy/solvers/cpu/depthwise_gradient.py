"""The CPU's gradient of depthwise weights with the channels last (kernels/cpu/depthwise_gradient.cl)."""

from miopy import layouts
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import cpu_seconds
from miopy.solvers.common.cpu_limits import native_width
from miopy.solvers.common.grid import balanced, ceil_div, round_up, widest
from miopy.solvers.common.sliding_window import sliding_window_of
from miopy.solvers.cpu import cores
from miopy.solvers.cpu.depthwise_slide import (
    MOST_UNROLLED_TAPS,
    slide_constants,
    slide_cycles,
    tap_uses,
    why_not_depthwise,
)
from miopy.solvers.space import Config, Space, covering

# With the most channels in a block, the accumulators of this many taps fill a thread's stack.
_MOST_TAPS = 512


class DepthwiseGradient(Solver):
    """Backward-weights. It streams through both tensors in the order of memory."""

    name = "DepthwiseGradient"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := cores.why_not_cpu(problem, device) or why_not_depthwise(problem):
            return reason
        if problem.direction != "backward_weights" or not layouts.is_channels_last(problem.layout):
            return "it computes backward-weights with the channels last"
        window = sliding_window_of(problem)
        if window.slides[2].most_taps > MOST_UNROLLED_TAPS or window.patch > _MOST_TAPS:
            return f"it takes at most {MOST_UNROLLED_TAPS} taps along W, and {_MOST_TAPS} in all"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        splits = covering((1, 2, 4, 8, 16, 32, 64, 128), window.pixels // window.slides[2].count)
        return Space(
            {
                "width": (widest(native_width(device, problem.accumulator), window.groups),),
                "item_w": covering((1, 4, 5, 7, 8), window.slides[2].count),
                "channel_block": covering((64, 128, 256), window.groups),
                "splits": [count for count in splits if split_k.fit(problem.elements_of("w"), count)],
            }
        )

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        space, work = self.space(problem, device), cores.Work(problem, device)
        # Shorter items spread their requests to memory more evenly.
        items = [item for item in space.choices["item_w"] if item <= 5 or not cores.wants_prefetch(problem, device)]
        likely = space.extended({"channel_block": space.choices["channel_block"][-1:], "item_w": items})
        summing = {
            splits: split_k.seconds(device, problem.elements_of("w"), splits) for splits in space.choices["splits"]
        }
        return min(likely, key=lambda config: _seconds(work, config) + summing[config.splits])

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window = sliding_window_of(problem)
        along_w = window.slides[2]
        epilogue = split_k.epilogue_for(problem, config.splits)
        constants = {"CHANNEL_BLOCK": _block(window.groups, config), "TAP_ROWS": window.patch // along_w.most_taps}
        context = {
            "source_dtype": problem.w_dtype,
            "dy_dtype": problem.dtype,
            "epilogue": epilogue,
            "element_uses": tap_uses(along_w, config.item_w, along_w.most_taps),
        }
        launch = Launch(
            "depthwise_gradient",
            ("y", "x", *epilogue.buffers),
            _items(window.groups, config),
            group_size=1,
            constants=slide_constants(along_w, config) | constants,
            sizes=window.sizes() | {"SPLITS": config.splits, "SPLIT_STRIDE": problem.elements_of("w")},
            context=window.context(problem) | context,
            seconds=_seconds(cores.Work(problem, device), config),
        )
        return split_k.reduced(Plan((launch,)), problem, device, config.splits)


def _block(channels: int, config: Config) -> int:
    return round_up(balanced(channels, config.channel_block), config.width)


def _items(channels: int, config: Config) -> int:
    return config.splits * ceil_div(channels, _block(channels, config))


def _seconds(work: cores.Work, config: Config) -> float:
    window, device = sliding_window_of(work.problem), work.device
    along_w = window.slides[2]
    tiles, singles = divmod(along_w.count, config.item_w)
    per_tile = slide_cycles(along_w, device, config.item_w, along_w.most_taps) + 2 * along_w.most_taps + 4
    per_row = tiles * per_tile + singles * (3 * along_w.most_taps + 4)
    cycles = window.pixels / along_w.count * window.patch / along_w.most_taps * window.groups / config.width * per_row
    cycles += 2 * config.splits * window.groups * window.patch
    return cpu_seconds(device, cycles, _items(window.groups, config), work.traffic)
