"""Where the moments of a result go (kernels/common/moment_parts.cl)."""

from miopy.device import Device
from miopy.plan import Launch, RunTime
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import memory_seconds
from miopy.solvers.common.grid import ceil_div, widest

# The scratch in which a plan leaves them, as [image][part][channel].
PARTS = "moment_parts"
PART_BYTES = 16
_GROUP_SIZE, _ACROSS = 256, 4


def pass_seconds(problem: ConvProblem, device: Device) -> float:
    """What it takes to gather them from the stored result. The cache saves this pass little."""
    return 2 * device.launch_seconds + 1.15 * problem.bytes_of(problem.result) / device.nominal_bandwidth


def merging(problem: ConvProblem, device: Device, nbytes: int) -> Launch:
    """From so many bytes of PARTS to the tensor "moments"."""
    images, _, channels, _ = problem.shape_of("moments")
    size = 1 if device.is_cpu else widest(_GROUP_SIZE, device.max_group_size)
    across = min(size, _ACROSS)
    return Launch(
        "merge_moments",
        (PARTS, "moments"),
        images * ceil_div(channels, across),
        size,
        constants={"SLICES": size // across},
        sizes={"CHANNELS": RunTime(channels), "PARTS": RunTime(nbytes // (PART_BYTES * images * channels))},
        wide=device.is_cpu,
        seconds=memory_seconds(device, nbytes),
    )
