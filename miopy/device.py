"""What solvers may know about a device."""

from dataclasses import dataclass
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

    # The three figures below only feed the cost model, so rough is enough.

    @property
    def nominal_flops(self) -> float:
        multiply_adds = 2 * self.vector_width if self.is_cpu else 128 if self.sm else 64
        return 2e6 * max(self.clock_mhz, 2500 if self.is_cpu else 1000) * self.compute_units * multiply_adds

    @property
    def nominal_bandwidth(self) -> float:
        return self.compute_units * (1e10 if self.is_cpu else 2.2e10)

    @property
    def launch_seconds(self) -> float:
        return 1e-5 if self.is_cpu else 1e-6 if self.launcher == "cuda" else 4e-6
