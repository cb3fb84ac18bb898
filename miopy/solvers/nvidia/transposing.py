"""Copies that make another axis contiguous, at the speed of memory (kernels/nvidia/transpose.cl)."""

import math

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.solvers.common.cost import memory_seconds
from miopy.solvers.common.geometry import WIDE_ELEMENTS, Strides
from miopy.solvers.common.grid import balanced, ceil_div, round_up, widest
from miopy.solvers.common.matrix import Axis

# An axis's extent, and its stride in the source and in the target.
Run = tuple[int, int, int]

_TILE_BYTES = 8192
_MOST_WHOLE = 128


def transpose_launch(
    buffers: tuple[str, str],
    dtype: str,
    batch: Run,
    columns: Run,
    rows: Axis,
    padded_rows: int,
    device: Device,
    first: int = 0,
) -> Launch:
    """From the source's element `first` on. The target's `rows` are contiguous, with zeros up to `padded_rows`."""
    assert isinstance(rows.extent, int)
    size = dtypes.size_of(dtype)
    (count, source_batch, target_batch), (width, source_column, target_column) = batch, columns
    moved = count * width * (rows.extent + padded_rows) * size
    # A small copy is over sooner in many small tiles.
    is_small = moved < _TILE_BYTES * device.compute_units and not device.shapes_vary
    band, elements = 16 // size, _TILE_BYTES // (4 if is_small else 1) // size
    tile_columns = width if width <= _MOST_WHOLE else max(128 // size, min(elements // padded_rows // 16 * 16, 512))
    most_rows = max(elements // tile_columns // band, 1) * band
    tile_rows = (
        padded_rows
        if padded_rows <= max(most_rows, 32)
        else balanced(ceil_div(padded_rows, band), most_rows // band) * band
    )

    reading = [first, *[source_batch] * (count > 1)]
    if tile_columns == width == rows.stride:
        reading += [rows.extent * width, tile_rows * width]
    else:
        reading += [width, tile_columns, rows.stride]
    writing = [target_batch] * (count > 1)
    if tile_rows == padded_rows == target_column:
        writing += [padded_rows * width, tile_columns * padded_rows]
    else:
        writing += [padded_rows, tile_rows, *[target_column] * (width > 1)]
    read_width = widest(min(band, 8), *reading) if source_column == 1 else 1
    write_width = widest(min(band, 8), *writing)
    slowness = max(1, 1.3 * (read_width * size <= 2), 1.5 * (write_width * size <= 2), 2 * (source_column > 1))
    slowness *= 1.4 if width > 32 and width % band else 1  # Its rows end inside vectors.
    return Launch(
        "transpose",
        buffers,
        count * ceil_div(width, tile_columns) * ceil_div(padded_rows, tile_rows),
        min(128 if tile_rows * tile_columns * size <= _TILE_BYTES else 256, device.max_group_size),
        constants={
            "ELEMENT_BYTES": size,
            "TILE_ROWS": tile_rows,
            "TILE_COLUMNS": tile_columns,
            "READ_WIDTH": read_width,
            "WRITE_WIDTH": write_width,
            "READS_DOWN": source_column > rows.stride,
        },
        sizes={
            "ROWS": rows.extent,
            "PADDED_ROWS": padded_rows,
            "COLUMNS": width,
            "SOURCE_FIRST": first,
            "SOURCE_BATCH": source_batch,
            "SOURCE_ROW": rows.stride,
            "SOURCE_COLUMN": source_column,
            "TARGET_BATCH": target_batch,
            "TARGET_COLUMN": target_column,
        },
        wide=max(moved // size, first + count * source_batch + rows.extent * rows.stride) >= WIDE_ELEMENTS,
        seconds=memory_seconds(device, moved * slowness) + 1e-6,
    )


def channels_last(
    name: str, dtype: str, shape: tuple[int, ...], strides: Strides, device: Device, first: int = 0, axis: int = 0
) -> tuple[Plan, str, Strides]:
    """A dense copy of `shape` (N, C, D, H, W), in which each pixel is a multiple of 16 bytes.

    The source starts at element `first`. It is whole images, or a slab of one that was cut along a spatial `axis`.
    """
    batch, channels, *spatial = shape
    size, target = dtypes.size_of(dtype), f"{name}_channels_last"
    pitch, planes, pixels = round_up(channels, 16 // size), math.prod(spatial[:axis]), math.prod(spatial[axis:])
    # A slab is dense from its axis on, so the planes before that are copied as images are.
    count, gap = batch * planes, strides.spatial[axis - 1] if planes > 1 else strides.outer
    images: Run = (count, gap, pixels * pitch)
    columns: Run = (pixels, strides.spatial[2], pitch)
    if strides.channel == 1 and gap == pixels * channels:
        images, columns = (1, 0, 0), (count * pixels, channels, pitch)
    rows = Axis(channels, strides.channel)
    launch = transpose_launch((name, target), dtype, images, columns, rows, pitch, device, first)
    outer, *steps = (math.prod(spatial[each:]) * pitch for each in range(4))
    return Plan((launch,), {target: batch * outer * size}), target, Strides(outer, 1, tuple(steps))
