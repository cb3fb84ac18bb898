"""What solvers may know about a device."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal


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
    def static_local_bytes(self) -> int:
        """The most that a kernel can declare. Hopper reports 48 KiB, yet gives this much to the target sm_90a."""
        return 224 * 1024 if self.sm == 90 else self.local_bytes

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

    # The three figures below only feed the cost model, so rough is enough.

    @property
    def nominal_flops(self) -> float:
        multiply_adds = 2 * self.vector_width if self.is_cpu else 128 if self.sm else 64
        # A CPU's reported clock can differ from run to run, and the cost model's choice must not.
        megahertz = 3000 if self.is_cpu else max(self.clock_mhz, 1000)
        return 2e6 * megahertz * self.compute_units * multiply_adds

    @property
    def nominal_bandwidth(self) -> float:
        return self.compute_units * (1e10 if self.is_cpu else 2.2e10)

    @property
    def launch_seconds(self) -> float:
        return 1e-5 if self.is_cpu else 1e-6 if self.launcher == "cuda" else 4e-6
