"""The CPU's dense convolution with the channels first (kernels/cpu/direct_channels_first.cl)."""

from functools import cached_property

from miopy import layouts
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common.cost import cpu_seconds
from miopy.solvers.common.cpu_limits import MOST_PRIVATE_BYTES
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.gather import Panels
from miopy.solvers.common.gemm_view import gemm_view, weight_matrix
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.common.matrix import Axis
from miopy.solvers.common.packing import packed_weights
from miopy.solvers.common.sliding_window import sliding_window_of, why_not_sliding
from miopy.solvers.cpu import cores, register_tile
from miopy.solvers.cpu.register_tile import Arithmetic, panel_of
from miopy.solvers.space import Config, Space, covering

# What the kernel keeps of each pixel beside its patch.
_PIXEL_BYTES = 80


class DirectChannelsFirst(Solver):
    """Forward and backward-data in any type. It reads OIHW weights where they lie, and needs no workspace."""

    name = "DirectChannelsFirst"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := cores.why_not_cpu(problem, device) or why_not_sliding(problem):
            return reason
        if layouts.is_channels_last(problem.layout):
            return "it needs the channels first"
        return None if _Product(problem, device).fits(16) else "the patches of 16 pixels must fit a thread's stack"

    def space(self, problem: ConvProblem, device: Device) -> Space:
        product = _Product(problem, device)
        choices = {
            "block_m": covering((32, 64, 128, 256, 512, 1024, 4096), product.window.filters),
            "block_n": covering((16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024), product.window.pixels),
            "prefetch": (0, 1),
        }
        return product.tiles.extended(choices, lambda config: product.fits(round_up(config.block_n, panel_of(config))))

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        product, space = _Product(problem, device), self.space(problem, device)
        fitting = device.block_bytes / (product.patch_words * product.arithmetic.word_bytes)
        prefetch = (
            0 if register_tile.feeds_itself(device, product.patch_words) else cores.wants_prefetch(problem, device)
        )
        configs = [
            Config(tile, block_m=block_m, block_n=block_n, prefetch=prefetch)
            for tile in register_tile.likely_tiles(product.tiles, product.window.pixels)
            for block_m in space.choices["block_m"]
            for block_n in [size for size in space.choices["block_n"] if size <= min(max(fitting, 16), 256)][-3:]
        ]
        return min(filter(space.allows, configs), key=product.seconds, default=None) or next(iter(space))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        product = _Product(problem, device)
        window, arithmetic = product.window, product.arithmetic
        taps_first = arithmetic.word_elements > 1
        weights, packing = weight_matrix(problem, sliding_window_of(problem), taps_first), Plan()
        in_rows = weights.inner.axes == (Axis(window.patch, 1),) and window.w_filter == window.patch
        if not (in_rows and problem.direction == "forward" and weights.dtype == arithmetic.weights):
            view = gemm_view(problem, device).with_operand("a", weights)
            packing, view = packed_weights(view, device, Panels(window.filters, window.patch), arithmetic.weights)
            weights = view.a
        block_m, block_n, items = product.blocks(config)
        constants = {
            "PATCH_WORDS": product.patch_words,
            "TAPS_FIRST": taps_first,
            "LANE_STEP": window.slides[2].step,
            "MOST_VECTORS": round_up(config.block_n, panel_of(config)) // config.width,
            "PREFETCHES": config.prefetch,
        }
        launch = cores.window_launch(
            "direct_channels_first",
            problem,
            window,
            (weights.buffer,),
            items,
            constants=register_tile.tile_constants(config) | constants,
            sizes={"BLOCK_M": block_m, "BLOCK_N": block_n},
            context={"arithmetic": arithmetic, "padded_axes": window.padded_axes},
            seconds=product.seconds(config),
            activates_late=window.phases == 1,
        )
        return packing + Plan((launch,)) + border_plan(problem, device)


class _Product(cores.Work):
    @cached_property
    def arithmetic(self) -> Arithmetic:
        fastest = register_tile.arithmetic_of(self.problem, self.device)
        return Arithmetic.plain(fastest.accumulator) if self.window.channels % fastest.word_elements else fastest

    @cached_property
    def patch_words(self) -> int:
        return self.window.patch // self.arithmetic.word_elements

    @cached_property
    def tiles(self) -> Space:
        return register_tile.tile_space(self.device, self.arithmetic, self.window.filters, self.window.pixels)

    def fits(self, pixels: int) -> bool:
        return pixels * (self.patch_words * self.arithmetic.word_bytes + _PIXEL_BYTES) <= MOST_PRIVATE_BYTES

    def blocks(self, config: Config) -> tuple[int, int, int]:
        """The filters and the pixels of a work-item, and how many items there are."""
        window = self.window
        block_m = round_up(balanced(window.filters, config.block_m), config.tile_m)
        others = window.groups * window.phases * ceil_div(window.filters, block_m)
        block_n = cores.balanced_block(window.pixels, config.block_n, panel_of(config), self.device, others)
        return block_m, block_n, others * ceil_div(window.pixels, block_n)

    def seconds(self, config: Config) -> float:
        window, along_w = self.window, self.window.slides[2]
        block_m, _, items = self.blocks(config)
        elements, accumulators = window.mean_taps * window.channels, config.tile_m * config.tile_vectors
        words = elements / self.arithmetic.word_elements
        # The share of vectors that reach over the end of a row, or of an image.
        row_breaks = min(config.width / along_w.count, 1)
        image_breaks = 1 if window.phases > 1 else min(config.width * window.batch / window.pixels, 1)
        continuous = along_w.step == 1 and along_w.count == along_w.source_size
        reading = (1.5, 2.5, config.width)[min(along_w.step, 3) - 1] + 3 * (image_breaks if continuous else row_breaks)
        per_vector = elements * (reading + 8 / min(window.channels, 16)) + 20 + 10 * config.width * row_breaks
        per_tile = words * register_tile.step_cycles(self.arithmetic, config) + 20
        per_tile += accumulators * (1.5 + 2 * config.width * image_breaks)
        per_panel = ceil_div(window.filters, config.tile_m) * per_tile
        per_panel += ceil_div(window.filters, block_m) * config.tile_vectors * per_vector
        waiting = items * words * block_m * self.arithmetic.word_bytes / 100
        # A panel too large for the cache is read from the next one.
        spill = 1 + 0.1 * (panel_of(config) * words * self.arithmetic.word_bytes > 1.5 * self.device.block_bytes)
        cycles = window.groups * window.phases * ceil_div(window.pixels, panel_of(config)) * per_panel * spill + waiting
        return cpu_seconds(self.device, cycles, items, self.traffic)
