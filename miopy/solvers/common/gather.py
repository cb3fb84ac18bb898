"""Copies one operand of a product into a buffer of its own, in the order that the main loop reads fastest."""

from dataclasses import dataclass

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, Size, per_phase, values_of
from miopy.solvers.common.cost import memory_seconds
from miopy.solvers.common.gemm_view import GemmView, Operand
from miopy.solvers.common.geometry import WIDE_ELEMENTS
from miopy.solvers.common.grid import item_launch, round_up, widest
from miopy.solvers.common.matrix import Axis, Index, Matrix, Side


@dataclass(frozen=True)
class Panels:
    """The layout [phase][group][outer / panel][k / block][panel][block]. A panel of 1 is row-major."""

    outer: int
    gemm_k: int
    panel: int = 1
    block: int = 1

    @property
    def padded_outer(self) -> int:
        return round_up(self.outer, self.panel)

    def matrix(self, view: GemmView, buffer: str, dtype: str) -> Matrix:
        size, panel, block = self.padded_outer * self.gemm_k, self.panel, self.block
        return Matrix(
            buffer,
            dtype,
            view.phases * view.groups * size,
            Index.over([Axis(self.padded_outer // panel, panel * self.gemm_k), Axis(panel, block)]),
            Index.over([Axis(self.gemm_k // block, panel * block), Axis(block, 1)]),
            size if view.groups > 1 else 0,
            per_phase([phase * view.groups * size for phase in range(view.phases)]),
        )


def gather_launch(
    view: GemmView,
    name: Operand,
    target: Matrix,
    layout: Panels,
    device: Device,
    most_width: int,
    most_run: int | None = None,
) -> Launch:
    """After `most_run` elements of the target's line, if they divide it, the work-items turn to the next line."""
    source, outer = view.operand(name), view.outer_extent(name)
    side: Side = "outer" if layout.panel > 1 and layout.block == 1 else "inner"
    run = layout.panel if side == "outer" else layout.gemm_k if layout.panel == 1 else layout.block
    run = most_run if most_run and run % most_run == 0 else run
    width = widest(
        min(
            most_width,
            32 // dtypes.size_of(target.dtype) if device.is_cpu else 16 // dtypes.size_of(target.dtype),
        ),
        run,
    )
    piece = widest(source.vector_width(side, width), *values_of(outer if side == "outer" else view.gemm_k))
    items = target.elements // width
    sizes: dict[str, Size] = {"ITEMS": items, "OUTER": layout.padded_outer, "INNER": layout.gemm_k, "RUN": run}
    sizes |= {"SOURCE_OUTER": outer, "SOURCE_INNER": view.gemm_k, "GROUPS": view.groups, "PHASES": view.phases}
    moved_bytes = bytes_of(target) * (2 if piece == width > 2 else 5)
    if most_run == run:
        moved_bytes = min(moved_bytes, 3 * bytes_of(target) + bytes_of(source))
    return item_launch(
        "gather",
        (source.buffer, target.buffer),
        device,
        items,
        constants={"WIDTH": width, "ALONG_INNER": side == "inner", "PIECE": piece},
        sizes=sizes | source.sizes("SOURCE") | target.sizes("TARGET"),
        context={"source": source, "target": target, "padding_mode": view.padding_mode},
        wide=view.wide or target.elements >= WIDE_ELEMENTS,
        seconds=memory_seconds(device, moved_bytes),
    )


def bytes_of(matrix: Matrix) -> int:
    return matrix.elements * dtypes.size_of(matrix.dtype)
