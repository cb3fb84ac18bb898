"""A transposition whose sizes arrive at run time, so that a new shape compiles nothing."""

from dataclasses import replace

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, RunTime
from miopy.solvers.common.geometry import WIDE_ELEMENTS
from miopy.solvers.common.grid import ceil_div
from miopy.solvers.common.matrix import Axis
from miopy.solvers.nvidia.transposing import transpose_launch


def any_transpose_launch(
    buffers: tuple[str, str], dtype: str, count: int, rows: int, columns: int, device: Device
) -> Launch:
    """Of dense matrices. One kernel serves all sizes that are alike in which of them are whole vectors."""
    size, elements = dtypes.size_of(dtype), rows * columns
    band = 16 // size
    # Planned for one large matrix, and then given the true sizes.
    like_rows, like_columns = (4096 + bool(side % band) for side in (rows, columns))
    launch = transpose_launch(
        buffers, dtype, (1, 0, 0), (like_columns, 1, like_rows), Axis(like_rows, like_columns), like_rows, device
    )
    tiles = ceil_div(rows, launch.constants["TILE_ROWS"]) * ceil_div(columns, launch.constants["TILE_COLUMNS"])
    sizes = {"ROWS": rows, "PADDED_ROWS": rows, "COLUMNS": columns, "SOURCE_ROW": columns, "TARGET_COLUMN": rows}
    sizes |= {"SOURCE_BATCH": elements, "TARGET_BATCH": elements}
    run_time = {name: RunTime(value) for name, value in sizes.items()}
    wide = count * elements >= WIDE_ELEMENTS
    return replace(launch, groups=count * tiles, sizes={**launch.sizes, **run_time}, wide=wide)
