"""The launches of image filters that suit any device: any pass at all, running sums, and the joining of terms."""

import math

from miopy.device import Device
from miopy.plan import Launch
from miopy.solvers.common.cpu_limits import native_width
from miopy.solvers.common.filter_passes import Stage, at_run_time, axis_sizes, merged_axes
from miopy.solvers.common.grid import item_launch

# The vectors of lines that a CPU's work-item sums side by side.
_VECTORS = 256
# Up to so many channels make one vector.
_PIXEL_LANES = 4


def general_launch(stage: Stage, buffers: tuple[str, ...], device: Device) -> Launch:
    (only,), axes, elements = stage.passes, merged_axes(stage), math.prod(stage.result_shape)
    sizes = {"ELEMENTS": elements, "TAPS": len(only.weights), "PAIRING": only.kind != "dense" and only.pairing}
    for place, axis in enumerate(axes):
        sizes |= axis_sizes(str(place), *axis)
    return item_launch(
        "filter_general",
        buffers,
        device,
        elements,
        constants={"WIDTH": 1, "RANK": len(axes)},
        sizes=at_run_time(sizes),
        context=stage.context(device),
        wide=stage.is_wide(device),
        seconds=math.inf,
    )


def running_sum_launch(stage: Stage, buffers: tuple[str, ...], device: Device) -> Launch:
    (reach,) = stage.passes[0].reaches
    outer, inner = math.prod(stage.shape[: reach.axis]), math.prod(stage.shape[reach.axis + 1 :])
    width = native_width(device, stage.accumulator)
    width, vectors = (width, _VECTORS) if device.is_cpu and inner >= width else (1, 1)
    if by_pixel := device.is_cpu and 1 < inner <= _PIXEL_LANES:
        width, vectors = _PIXEL_LANES, 1
    blocks = max(inner // (width * vectors), 1)
    sizes = {"OUTER": outer, "INNER": inner, "BLOCKS": blocks} | axis_sizes("L", stage.shape[reach.axis], reach)
    return item_launch(
        "running_sum",
        buffers,
        device,
        outer * blocks,
        constants={"WIDTH": width, "VECTORS": vectors, "AHEAD": 4 if device.is_cpu else 32},
        sizes=at_run_time(sizes),
        context=stage.context(device) | {"by_pixel": by_pixel},
        wide=stage.is_wide(device),
        seconds=math.inf,
    )


def merge_launch(merge: str, dtype: str, elements: int, buffers: tuple[str, ...], device: Device) -> Launch:
    """`merge` is "add", "add_times_i", or the part of a complex result to set. Complex elements count once."""
    return item_launch(
        "merge_terms",
        buffers,
        device,
        elements,
        sizes=at_run_time({"ELEMENTS": elements}),
        context={"merge": merge, "dtype": dtype},
        wide=True,
        seconds=math.inf,
    )
