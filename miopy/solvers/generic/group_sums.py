"""Depthwise weights' gradients that a work-group sums in local memory (kernels/generic/group_sums.cl)."""

from miopy.device import Device
from miopy.problem import ConvProblem
from miopy.solvers.common import split_k
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.space import covering

# Those that kernels/generic/words.cl holds.
WORD_TYPES = ("float16", "bfloat16", "float32")
_SPLITS = (*split_k.SPLITS, 384, 512, 768, 1024)
# More local memory would leave room for fewer work-groups.
_MEETING_BYTES = 20 * 1024


def group_sizes(device: Device) -> list[int]:
    return [size for size in (64, 128, 256, 512) if size <= device.max_group_size] or [device.max_group_size]


def split_choices(problem: ConvProblem, most: int) -> list[int]:
    return [splits for splits in covering(_SPLITS, most) if split_k.fit(problem.elements_of("w"), splits)]


def adding_seconds(problem: ConvProblem, device: Device, splits: int) -> float:
    return split_k.seconds(device, problem.elements_of("w"), splits)


def resident_groups(device: Device, group_size: int, registers: float) -> int:
    """How many work-groups a GPU's compute unit holds at once, with 64K registers."""
    return max(int(min(65536 / round_up(int(registers), 8), device.architecture.unit_items) // group_size), 1)


def meeting_constants(device: Device, taps: int, group_size: int, width: int, columns: int) -> dict[str, int]:
    tap_bytes = 4 * (group_size * width + columns)
    most_taps = max(min(_MEETING_BYTES, device.local_bytes - 64) // tap_bytes, 1)
    round_taps = balanced(taps, most_taps)
    gap = min(round_up(ceil_div(32, round_taps), width), columns)
    return {"TAPS": taps, "WIDTH": width, "COLUMNS": columns, "ROUND_TAPS": round_taps, "TAP_GAP": gap}
