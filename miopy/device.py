"""What solvers may know about a device."""

import functools
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class MatrixInstruction:
    """One tensor-core instruction on one type of operand."""

    family: Literal["mma", "wgmma"]
    dtype: str
    # PTX's names for the types of the operands and of the accumulators.
    operand: str
    accumulator: str
    # Its extent along GEMM K.
    k: int


_MMA = (
    MatrixInstruction("mma", "float16", "f16", "f32", 16),
    MatrixInstruction("mma", "bfloat16", "bf16", "f32", 16),
    MatrixInstruction("mma", "float32", "tf32", "f32", 8),
    MatrixInstruction("mma", "int8", "s8", "s32", 32),
    MatrixInstruction("mma", "uint8", "u8", "s32", 32),
)
_WGMMA = tuple(replace(instruction, family="wgmma") for instruction in _MMA)
_WGMMA += (MatrixInstruction("wgmma", "float8_e4m3fn", "e4m3", "f32", 32),)


@dataclass(frozen=True)
class Architecture:
    """What a driver does not report. The defaults are those of a device that is not NVIDIA's."""

    # The work-items of a warp.
    lanes: int = 32
    # Of a GPU's compute unit: its float32 multiply-adds in a cycle, and the work-items that it can hold.
    multiply_adds: int = 64
    unit_items: int = 2048
    # The registers that a work-item's defaults keep within, where that is fewer than NVIDIA's cost models assume.
    item_registers: int | None = None
    # The local memory that a work-group can declare, and a compute unit's; None to go by what the driver reports.
    group_local_bytes: int | None = None
    unit_local_bytes: int | None = None
    # What lies past the reported size is dynamic shared memory, which only CUDA's driver can ask for.
    dynamic_local: bool = False
    # CUDA's driver can launch its kernels too.
    cuda: bool = False
    inline_ptx: bool = False
    dp4a: bool = False
    # One instruction rounds two floats to float16 or to bfloat16.
    pair_conversion: bool = False
    # A kernel can start before the one ahead of it has ended.
    dependent_launch: bool = False
    tma: bool = False
    matrix_instructions: tuple[MatrixInstruction, ...] = ()

    def has(self, family: str) -> bool:
        return any(instruction.family == family for instruction in self.matrix_instructions)

    def matrix_instruction(self, family: str, dtype: str) -> MatrixInstruction:
        return next(each for each in self.matrix_instructions if (each.family, each.dtype) == (family, dtype))


# NVIDIA's compiler adds up to this much to the local memory that a kernel declares.
_LOCAL_MARGIN = 1024


def _with_local(family: Architecture, unit_kib: int, unit_items: int = 2048) -> Architecture:
    """The driver reserves another KiB for each work-group."""
    unit = unit_kib * 1024
    return replace(family, group_local_bytes=unit - 1024 - _LOCAL_MARGIN, unit_local_bytes=unit, unit_items=unit_items)


_NVIDIA = Architecture(multiply_adds=128, cuda=True, inline_ptx=True)
_PASCAL = replace(_NVIDIA, dp4a=True)
_VOLTA = replace(_PASCAL, multiply_adds=64, unit_local_bytes=96 * 1024)
_AMPERE = replace(_PASCAL, dynamic_local=True, pair_conversion=True, matrix_instructions=_MMA)
# From Hopper on, a target such as sm_90a lets a kernel declare all the memory.
_BLACKWELL = replace(_AMPERE, dynamic_local=False, dependent_launch=True)
# wgmma, and our way of writing tensor maps, exist on sm_90a alone.
_HOPPER = replace(
    _BLACKWELL, group_local_bytes=224 * 1024, unit_local_bytes=228 * 1024, tma=True, matrix_instructions=_MMA + _WGMMA
)

# By the first compute capability that each row holds for.
_ARCHITECTURES = {
    1: _NVIDIA,
    61: _PASCAL,
    70: _VOLTA,  # V100
    75: replace(_VOLTA, unit_local_bytes=64 * 1024, unit_items=1024),  # T4, RTX 20
    80: _with_local(replace(_AMPERE, multiply_adds=64), 164),  # A100
    86: _with_local(_AMPERE, 100, 1536),  # A10, RTX 30
    87: _with_local(_AMPERE, 164, 1536),  # Orin
    88: _with_local(_AMPERE, 100, 1536),  # And 89: L4, L40, RTX 40
    90: _HOPPER,  # H100, H200
    100: _with_local(_BLACKWELL, 228),  # B200, B300
    104: replace(_BLACKWELL, unit_items=1536),  # Unknown, so held to what it reports
    120: _with_local(_BLACKWELL, 100, 1536),  # RTX 50
    122: replace(_BLACKWELL, unit_items=1536),
}


@functools.cache
def _architecture(sm: int, lanes: int = 0, multiply_adds: int = 0) -> Architecture:
    if sm:
        return _ARCHITECTURES[max(first for first in _ARCHITECTURES if first <= sm)]
    if not (lanes or multiply_adds):
        return Architecture()
    # A narrow compute unit runs one wide warp in turns, out of a small file of registers.
    return Architecture(lanes or 32, multiply_adds or 64, item_registers=64 if 0 < multiply_adds <= 16 else 128)


@dataclass(frozen=True)
class Device:
    """A device's identity and capabilities, as plain data."""

    name: str
    platform: str
    driver: str
    kind: Literal["cpu", "gpu"]
    compute_units: int
    clock_mhz: int
    # Floats in one vector register.
    vector_width: int
    max_group_size: int
    local_bytes: int
    max_buffer_bytes: int
    memory_bytes: int
    has_float64: bool
    # NVIDIA's compute capability times ten, such as 90; 0 on other devices.
    sm: int = 0
    # For tests: plan as for this compute capability, with plain OpenCL standing in for its instructions.
    emulated_sm: int = 0
    # What starts the kernels: "opencl" or "cuda".
    launcher: str = "opencl"
    # The x86 dot-product instructions that both the CPU and its compiler take.
    instructions: Container[str] = field(default=(), compare=False, repr=False)
    # For tests: plain OpenCL stands in for those.
    emulated_instructions: bool = False
    # Plan for kernels that many shapes share: keep the batch and the extents out of a launch's constants.
    shapes_vary: bool = False
    # As a GPU that is not NVIDIA's reports them, or 0: the work-items that run in step, and a compute unit's float32
    # multiply-adds in a cycle.
    lanes: int = 0
    multiply_adds: int = 0
    # The kernels have not been tested on its like, so each is verified before its first result is trusted.
    is_untried: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def driver_family(self) -> str:
        """The name that people know the platform by."""
        return "PoCL" if self.platform == "Portable Computing Language" else self.platform

    @property
    def tensor_sm(self) -> int:
        return self.sm or self.emulated_sm

    @property
    def architecture(self) -> Architecture:
        return _architecture(self.sm, 0 if self.emulated_sm else self.lanes, self.multiply_adds)

    @property
    def tensor_architecture(self) -> Architecture:
        """The one whose matrix instructions solvers plan for, be they real or emulated."""
        return _architecture(self.tensor_sm)

    @property
    def static_local_bytes(self) -> int:
        """The most that a kernel can declare."""
        architecture = self.architecture
        if architecture.group_local_bytes and (self.launcher == "cuda" or not architecture.dynamic_local):
            return architecture.group_local_bytes
        return self.local_bytes - (_LOCAL_MARGIN if self.sm else 0)

    @property
    def unit_local_bytes(self) -> int:
        """What the work-groups on one compute unit have between them, with the driver's own reserve."""
        return self.architecture.unit_local_bytes or self.local_bytes + 4096

    @property
    def vector_registers(self) -> int:
        """A CPU core's: 16 in AVX2, 32 in AVX-512 and NEON."""
        return 16 if self.vector_width == 8 else 32

    @property
    def block_bytes(self) -> int:
        """What a CPU core can keep in its second-level cache beside the data that streams through: half of it."""
        return (512 if self.vector_width == 16 else 256) * 1024

    @property
    def is_native_cpu(self) -> bool:
        """Whether kernels become the host's own code, by a compiler that is known to take clang's extensions."""
        return self.is_cpu and self.driver_family in ("PoCL", "Intel(R) OpenCL")

    @property
    def is_intel_cpu(self) -> bool:
        """Its loads from the second-level cache come late unless they are asked for ahead."""
        return self.is_native_cpu and "intel" in self.name.lower()

    # The three figures below only feed the cost model, so rough is enough.

    @property
    def nominal_flops(self) -> float:
        multiply_adds = 2 * self.vector_width if self.is_cpu else self.architecture.multiply_adds
        # A CPU's reported clock can differ from run to run, and the cost model's choice must not.
        megahertz = 3000 if self.is_cpu else max(self.clock_mhz, 1000)
        return 2e6 * megahertz * self.compute_units * multiply_adds

    @property
    def nominal_bandwidth(self) -> float:
        # Intel's compute units are an eighth the size of the others'.
        return self.compute_units * (1e10 if self.is_cpu else 2.2e10 * min(self.architecture.multiply_adds / 64, 1))

    @property
    def launch_seconds(self) -> float:
        return 1e-5 if self.is_cpu else 1e-6 if self.launcher == "cuda" else 4e-6
