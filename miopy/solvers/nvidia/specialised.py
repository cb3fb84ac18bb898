"""What the warp-specialised kernels share: their warps' registers, their stores and their launch."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from miopy.device import Device
from miopy.plan import Launch, Plan, Size
from miopy.solvers.common import moments
from miopy.solvers.common.epilogue import Epilogue
from miopy.solvers.common.grid import round_up
from miopy.solvers.nvidia import tensor_cores

# With the warp that copies, they make up a group of four.
REWRITING_WARPS = 3
# The registers that they could do with: to activate, and to hold terms or a piece that they transpose.
FEW_REGISTERS, MANY_REGISTERS = (56, 40), (88, 72)
_MAPS = "tensor_maps"
# Earlier drivers read a map's strides in other units.
_LEAST_DRIVER = 580
# For the signals and the drafts of the maps.
_SIGNAL_BYTES = 1024
# What a multiplying work-item needs beside its accumulators, and what more an epilogue can use.
_OTHER_REGISTERS, _SPARE_REGISTERS = 30, 16


def why_not(device: Device) -> str | None:
    driver = device.driver.split(".")[0]
    is_old = device.architecture.inline_ptx and driver.isdecimal() and int(driver) < _LEAST_DRIVER
    if is_old or not device.tensor_architecture.tma:
        return f"it needs a Hopper GPU (compute capability 9.0) with driver {_LEAST_DRIVER} or later"
    return None


class Roles(NamedTuple):
    multiplying_warps: int
    loading_warps: int
    # How many work-groups share a compute unit.
    resident: int
    # A work-item's registers: at the launch, and then in each role.
    registers: int
    multiplying_registers: int
    loading_registers: int


@functools.cache
def roles_of(
    warps: int, gathering_warps: int, resident: int, accumulators: int, tile_n: int, rewriting: tuple[int, ...] = ()
) -> Roles | None:
    """Where even shares of the registers would be tight, the loading warps give up some, in groups of four.

    `rewriting` is the registers that rewriting warps could do with, the most first, if there are such warps.
    """
    wishes = (104, 88, 72) if gathering_warps else rewriting or (40, 32)
    needed, loading = accumulators + _OTHER_REGISTERS, 1 + gathering_warps + REWRITING_WARPS * bool(rewriting)
    even = tensor_cores.most_registers(32 * (warps + loading), resident)
    shared = Roles(warps, loading, resident, even, even, even) if even >= max(needed, wishes[-1]) else None
    if shared and (gathering_warps or even >= needed + _SPARE_REGISTERS):
        return shared
    loading = max(loading, 4)
    even = tensor_cores.most_registers(32 * (warps + loading), resident) // 8 * 8
    for kept in wishes:
        taken = min((even * (warps + loading) - kept * loading) // warps // 8 * 8, 240)
        # The assembler wants the even share to hold one instruction's accumulators.
        if (
            taken >= max(needed, shared.registers + 1 if shared else 0)
            and max(kept + 1, tile_n // 2 + 26) <= even < taken
        ):
            return Roles(warps, loading, resident, even, taken, kept)
    return shared


class Store(NamedTuple):
    """How accumulators leave (kernels/nvidia/tile_store.cl)."""

    width: int = 1
    staged: bool = False
    along_rows: bool = False
    across_channels: bool = False
    dealt: bool = False
    # Whether results are staged in their 16 bits (kernels/nvidia/tile_rounding.cl).
    rounded: bool = False
    # The bytes of a tile's residual, if local memory holds it.
    residual_bytes: int = 0
    moments: bool = False

    def local_bytes(self, warps: int, tile_n: int) -> int:
        """With room for a scale and a bias in any case, so that a config holds for every epilogue."""
        return (self.staged * 1024 + self.moments * 512) * warps + warps // 4 * tile_n * 8 + self.residual_bytes


def store_along_rows(width: int, result_size: int, has_residual: bool = False) -> Store:
    """For a result whose neighbours in memory are a tile's rows."""
    rounded = result_size == 2 and not has_residual
    return Store(width, staged=True, along_rows=True, rounded=rounded) if width > 1 else Store()


def room_for_slots(device: Device, roles: Roles, store: Store, tile_n: int) -> int:
    return (
        device.static_local_bytes // roles.resident - _SIGNAL_BYTES - store.local_bytes(roles.multiplying_warps, tile_n)
    )


def walkers_of(device: Device, roles: Roles, tiles: int, multiple: int = 1) -> int:
    return min(tiles, device.compute_units * roles.resident // multiple * multiple)


def plan(
    kernel: str,
    operands: tuple[str, ...],
    dtype: str,
    device: Device,
    roles: Roles,
    store: Store,
    epilogue: Epilogue,
    *,
    tiles: int,
    transposed: tuple[bool, bool],
    constants: Mapping[str, int],
    sizes: Mapping[str, Size],
    context: Mapping[str, Any],
    wide: bool,
    seconds: float,
    walkers: int | None = None,
) -> Plan:
    is_real, walkers = device.architecture.inline_ptx, walkers or walkers_of(device, roles, tiles)
    trades = roles.multiplying_registers > roles.registers
    constants = {
        **constants,
        "SPECIALISED": is_real,
        "RESERVED_BYTES": tensor_cores.reserved_bytes(device, roles.resident, seconds),
        "WARPS_M": roles.multiplying_warps,
        "MULTIPLYING_REGISTERS": roles.multiplying_registers * trades,
        "LOADING_REGISTERS": roles.loading_registers * trades,
        "STORE_WIDTH": store.width,
        "STAGED": store.staged,
        "ALONG_ROWS": store.along_rows,
        "ACROSS_CHANNELS": store.across_channels,
        "DEALT": store.dealt,
        "ROUNDED": store.rounded,
        "HOLDS_RESIDUAL": store.residual_bytes > 0,
        "MOMENTS": store.moments,
        "STORE_BYTES": round_up(store.local_bytes(roles.multiplying_warps, constants["TILE_N"]), 128),
    }
    shape = {"wgmma_n": constants["TILE_N"], "wgmma_transposed": tuple(map(int, transposed))}
    launch = Launch(
        kernel,
        (*operands, _MAPS, *[moments.PARTS] * store.moments, *epilogue.buffers),
        walkers,
        32 * (roles.multiplying_warps + roles.loading_warps * is_real),
        constants=constants,
        sizes={name: size for name, size in sizes.items() if name not in constants}
        | {"TILES": tiles, "WALKERS": walkers},
        context={**tensor_cores.warp_context(device, "wgmma", dtype, dtype), **shape, **context, "epilogue": epilogue},
        wide=wide,
        seconds=seconds,
        max_registers=roles.registers,
    )
    # Records state the workspace, so it must not follow `walkers`.
    return Plan((launch,), {_MAPS: 256 * walkers_of(device, roles, tiles)})
