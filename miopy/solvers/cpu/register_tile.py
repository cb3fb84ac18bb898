"""The CPU's register tile (kernels/cpu/register_tile.cl): its arithmetic, its shapes and its speed."""

from dataclasses import dataclass

from miopy import dtypes
from miopy.device import Device
from miopy.problem import ConvProblem
from miopy.solvers.common.cpu_limits import native_width
from miopy.solvers.common.grid import ceil_div
from miopy.solvers.space import Config, Space, at_most, covering


@dataclass(frozen=True)
class Arithmetic:
    """The types in which the source and the weights are multiplied, and by what."""

    source: str
    weights: str
    accumulator: str
    instruction: str | None = None
    # Above 1, a word is a vector of this many elements.
    lanes: int = 1

    @staticmethod
    def plain(accumulator: str) -> "Arithmetic":
        return Arithmetic(accumulator, accumulator, accumulator)

    @property
    def word_elements(self) -> int:
        """The elements in a word."""
        return 4 // dtypes.size_of(self.source) if self.instruction else self.lanes

    @property
    def word(self) -> str:
        return "uint32" if self.instruction else self.accumulator

    @property
    def word_bytes(self) -> int:
        return dtypes.size_of(self.word) * self.lanes

    @property
    def weights_first(self) -> bool:
        """vpdpbusd takes its unsigned operand first."""
        return self.weights == "uint8"


FLOAT32 = Arithmetic.plain("float32")


def arithmetic_of(problem: ConvProblem, device: Device) -> Arithmetic:
    """The fastest that gives the problem's result."""
    types, accumulator = {problem.dtype, problem.w_dtype}, problem.accumulator
    # vdpbf16ps takes subnormal numbers for zeros.
    if types == {"bfloat16"} and problem.math != "strict" and "vdpbf16ps" in device.instructions:
        return Arithmetic("bfloat16", "bfloat16", accumulator, "vdpbf16ps")
    if types == set(dtypes.BYTES) and "vpdpbusd" in device.instructions:
        return Arithmetic(problem.dtype, problem.w_dtype, accumulator, "vpdpbusd")
    if types <= set(dtypes.BYTES):
        for instruction in ("vpdpwssd", "vpmaddwd"):
            if instruction in device.instructions:
                return Arithmetic("int16", "int16", accumulator, instruction)
    return Arithmetic.plain(accumulator)


def tile_space(device: Device, arithmetic: Arithmetic, gemm_m: int, gemm_n: int) -> Space:
    native = native_width(device, arithmetic.accumulator)
    choices = {
        "width": [native]
        if arithmetic.word_elements > 1
        else sorted({max(native // 4, 2), max(native // 2, 2), native}),
        "tile_m": covering((1, 2, 3, 4, 5, 6, 7, 8, 12, 14), gemm_m),
        "tile_vectors": covering((1, 2, 3, 4), ceil_div(gemm_n, native)),
    }
    # Beside the accumulators: the panel's vectors, one broadcast, and vpmaddwd's product.
    spare = 1 + (arithmetic.instruction == "vpmaddwd")
    return Space(choices, lambda config: (config.tile_m + 1) * config.tile_vectors + spare <= device.vector_registers)


def likely_tiles(space: Space, gemm_n: int) -> list[Config]:
    """For each number of vectors the tallest tile, up to the rows that x86 has registers to point at."""
    width = next((width for width in space.choices["width"] if width >= gemm_n), space.choices["width"][-1])
    tiles = []
    for vectors in space.choices["tile_vectors"]:
        heights = [
            tile
            for tile_m in space.choices["tile_m"]
            if tile_m <= at_most(space.choices["tile_m"], 8)
            and (tile := Config(width=width, tile_m=tile_m, tile_vectors=vectors)) in space
        ]
        tiles += heights[-2:]
    return tiles


def feeds_itself(device: Device, words: int) -> bool:
    """Whether the loop asks for its panel ahead, and is so long that asking for whole rows too only holds it up."""
    return device.is_intel_cpu and words >= 64


def panel_of(config: Config) -> int:
    return config.tile_vectors * config.width


def tile_constants(config: Config) -> dict[str, int]:
    return {"WIDTH": config.width, "TILE_M": config.tile_m, "TILE_VECTORS": config.tile_vectors}


def step_cycles(arithmetic: Arithmetic, config: Config) -> float:
    """One word of GEMM K: two multiply-adds and two loads a cycle, and no faster than one accumulator's latency."""
    accumulators, loads = config.tile_m * config.tile_vectors, config.tile_m + config.tile_vectors
    slowness = 1 if arithmetic.instruction or dtypes.is_float(arithmetic.accumulator) else 2
    return slowness * max(accumulators / 2, loads / 2, 4.8) + 0.03 * loads
