"""The CPU's dense convolution with the channels last (kernels/cpu/direct_channels_last.cl)."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common.cost import cpu_seconds, memory_seconds
from miopy.solvers.common.cpu_limits import MOST_PRIVATE_BYTES, native_width
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.gather import Panels
from miopy.solvers.common.gemm_view import gemm_view
from miopy.solvers.common.grid import ceil_div, fill_zero, round_up
from miopy.solvers.common.packing import PACKED, packed_weights
from miopy.solvers.common.sliding_window import why_not_sliding
from miopy.solvers.cpu import cores, register_tile
from miopy.solvers.cpu.register_tile import Arithmetic, panel_of
from miopy.solvers.space import Config, Space, at_most, covering

_ZEROS = "zeros"
_FIRST_CACHE_BYTES = 32768
# What `prefetch` asks for, of the source and the results.
_NOTHING, _BOTH, _RESULTS = range(3)


class DirectChannelsLast(Solver):
    """Forward and backward-data in any type. It reads the input where it lies, and needs no workspace."""

    name = "DirectChannelsLast"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := cores.why_not_cpu(problem, device) or why_not_sliding(problem):
            return reason
        if not layouts.is_channels_last(problem.layout):
            return "it needs the channels last"
        product = _Product(problem, device)
        return None if product.stagings(1) else "one patch must fit a thread's stack, unless it needs no conversion"

    def space(self, problem: ConvProblem, device: Device) -> Space:
        products = _products(problem, device)
        window, tiles = products[0].window, products[-1].tiles
        choices = {
            "block_m": covering((24, 48, 96, 192, 384, 768, 1536), window.pixels),
            "block_n": covering((16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024), window.filters),
            "staged": products[0].stagings(1),
            "prefetch": (_NOTHING, _BOTH, _RESULTS),
            "along_depth": range(len(products)),
        }
        return Space(
            {**tiles.choices, "width": products[0].tiles.choices["width"], **choices},
            lambda config: products[config.along_depth].allows(config),
        )

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        products, space = _products(problem, device), self.space(problem, device)
        blockings = [products[0].likely_blockings(space, staged) for staged in (0, 1)]
        configs = [
            Config(tile, **blocking, staged=staged, along_depth=along_depth)
            for along_depth, product in enumerate(products)
            for tile in register_tile.likely_tiles(product.tiles, product.columns)
            for staged in product.stagings(tile.tile_m)
            for blocking in blockings[staged]
        ]
        best = min(configs, key=lambda config: products[config.along_depth].seconds(config), default=None)
        return best or next(iter(space))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        product = _Product(problem, device, bool(config.along_depth))
        window, arithmetic = product.window, product.arithmetic
        packing = product.packing(config)
        padded = not config.staged and bool(window.padded_axes)
        if padded:
            zeros = fill_zero(_ZEROS, "int64", window.channels, device)
            packing += Plan(packing=(zeros,), packed={_ZEROS: 8 * window.channels})
        block_m, block_n, items = product.blocks(config)
        constants = {
            "STAGED": config.staged,
            "PADDED": padded,
            "PATCH_WORDS": product.patch_words,
            "ASKS_FOR_RESULTS": config.prefetch != _NOTHING,
            "ASKS_FOR_SOURCE": config.prefetch == _BOTH,
            "PACED": config.prefetch == _RESULTS and not config.staged and product.has_one_tap,
        }
        launch = cores.window_launch(
            "direct_channels_last",
            problem,
            window,
            (PACKED, *[_ZEROS] * padded),
            items,
            constants=register_tile.tile_constants(config) | constants,
            sizes={"BLOCK_M": block_m, "BLOCK_N": block_n},
            context={"arithmetic": arithmetic},
            seconds=product.seconds(config),
            activates_late=True,
        )
        return packing + Plan((launch,)) + border_plan(problem, device)


@dataclass(frozen=True)
class _Product(cores.Work):
    along_depth: bool = False

    @cached_property
    def arithmetic(self) -> Arithmetic:
        if self.along_depth:
            accumulator = self.problem.accumulator
            return replace(Arithmetic.plain(accumulator), lanes=native_width(self.device, accumulator))
        return register_tile.arithmetic_of(self.problem, self.device)

    @property
    def columns(self) -> int:
        """The lanes that the filters take."""
        return self.window.filters * self.arithmetic.lanes

    @property
    def has_one_tap(self) -> bool:
        """Whether every result reads one pixel, and none the padding."""
        return self.window.phases == self.window.mean_taps == 1 and not self.window.padded_axes

    def panel(self, config: Config) -> int:
        return config.tile_vectors if self.along_depth else panel_of(config)

    def allows(self, config: Config) -> bool:
        tile = Config(width=config.width, tile_m=config.tile_m, tile_vectors=config.tile_vectors)
        return tile in self.tiles and config.staged in self.stagings(config.tile_m)

    @cached_property
    def patch_words(self) -> int:
        return ceil_div(self.window.patch, self.arithmetic.word_elements)

    @cached_property
    def tiles(self) -> Space:
        return register_tile.tile_space(self.device, self.arithmetic, self.window.pixels, self.columns)

    def stagings(self, tile_m: int) -> list[int]:
        """The legal values of `staged`."""
        in_place = (
            self.problem.dtype == self.arithmetic.source and self.window.channels % self.arithmetic.word_elements == 0
        )
        fits = tile_m * self.patch_words * self.arithmetic.word_bytes <= MOST_PRIVATE_BYTES
        return [0] * in_place + [1] * (fits and not self.along_depth)

    def streams_weights(self, staged: int) -> bool:
        """Whether a few rows should stay in the second cache while the panels pass, and not the other way round."""
        return not staged and register_tile.feeds_itself(self.device, self.patch_words)

    def likely_blockings(self, space: Space, staged: int) -> list[Config]:
        device, heights, widths = self.device, space.choices["block_m"], space.choices["block_n"]
        filter_bytes = self.patch_words * self.arithmetic.word_bytes
        if self.streams_weights(staged):
            block_n = at_most(widths, max(_FIRST_CACHE_BYTES / filter_bytes, 64))
            return [Config(block_m=at_most(heights, 96), block_n=block_n, prefetch=_RESULTS)]
        # Each block of filters stages its patches anew, which costs more than weights from the last cache.
        block_n = at_most(widths, max(device.block_bytes / filter_bytes, 256 * staged))
        widens = self.has_one_tap and self.window.filters >= self.window.channels
        wanted = _RESULTS if device.is_intel_cpu and widens and not staged else _BOTH
        prefetch = wanted if cores.wants_prefetch(self.problem, device) else _NOTHING
        return [Config(block_m=block_m, block_n=block_n, prefetch=prefetch) for block_m in heights]

    def packing(self, config: Config) -> Plan:
        problem, window, arithmetic, panel = self.problem, self.window, self.arithmetic, self.panel(config)
        if arithmetic.word_elements > 1:
            layout = Panels(
                window.filters, self.patch_words * arithmetic.word_elements, panel, arithmetic.word_elements
            )
            return packed_weights(gemm_view(problem, self.device), self.device, layout, arithmetic.weights)[0]
        # Channels are read in long runs where they are neighbours, and a few at a time where the filters are.
        chunk = (
            16 if window.w_filter == 1 else max(round_up(ceil_div(window.channels, self.device.compute_units), 16), 64)
        )
        nbytes = window.phases * window.groups * round_up(window.filters, panel) * window.patch * arithmetic.word_bytes
        launch = Launch(
            "pack_panels",
            ("w", PACKED),
            window.phases * window.groups * ceil_div(window.channels, chunk),
            group_size=1,
            constants={"WIDTH": config.width, "PANEL": panel},
            # As arguments, so that one binary packs every layer.
            sizes=cores.as_arguments(window.weight_sizes() | {"CHUNK": chunk, "PATCH": window.patch}),
            context={"w_dtype": problem.w_dtype, "packed_dtype": arithmetic.weights},
            seconds=memory_seconds(
                self.device, problem.bytes_of("w") * (2 if 1 in (window.w_filter, window.w_channel) else 5)
            ),
        )
        return Plan(packing=(launch,), packed={PACKED: nbytes})

    def blocks(self, config: Config) -> tuple[int, int, int]:
        """The pixels and the filters of a work-item, and how many items there are."""
        window, device = self.window, self.device
        block_m = round_up(config.block_m, config.tile_m)
        others = window.groups * window.phases
        if config.block_n < window.filters or window.pixels <= block_m:
            block_n = cores.balanced_block(
                window.filters, config.block_n, self.panel(config), device, others * ceil_div(window.pixels, block_m)
            )
        else:
            block_n = round_up(window.filters, self.panel(config))
        others *= ceil_div(window.filters, block_n)
        block_m = cores.balanced_block(window.pixels, block_m, config.tile_m, device, others)
        return block_m, block_n, others * ceil_div(window.pixels, block_m)

    def seconds(self, config: Config) -> float:
        window, width, panel = self.window, self.device.vector_width, self.panel(config)
        _, block_n, items = self.blocks(config)
        words, accumulators = (
            window.mean_taps * window.channels / self.arithmetic.word_elements,
            config.tile_m * config.tile_vectors,
        )
        panels = ceil_div(window.filters, panel)
        per_panel = (
            words * register_tile.step_cycles(self.arithmetic, config)
            + 10
            + (6 if self.along_depth else 1.2) * accumulators
        )
        # Accumulators that leave one by one, at the end of the filters.
        per_tile = panels * per_panel + config.tile_m * (window.filters % panel > 0) * (8 + window.filters % 4 * 3)
        per_pixel, runs = 4.0, window.mean_taps / (window.slides[2].most_taps if window.groups == 1 else 1)
        if window.groups > 1 and window.channels * dtypes.size_of(self.problem.dtype) <= 64:
            # A group's lines lie far apart, so each that is new is waited for.
            per_pixel += 14 * math.prod(min(slide.step, slide.most_taps) for slide in window.slides)
        if config.staged:
            per_pixel += 16 + 12 * runs + 1.5 * words / width
        else:
            at_border = min(sum(slide.span(1) / slide.source_size for slide in window.slides if slide.leaves_source), 1)
            per_tile += panels * ((runs - 1) * 6 + at_border * window.mean_taps * (10 + 3 * config.tile_m))
        # Narrow blocks of streaming weights repay their passes over the pixels.
        passes = 1 if self.streams_weights(config.staged) else ceil_div(window.filters, block_n)
        per_tile += passes * config.tile_m * per_pixel
        # Each item waits for its weights once, unless they all stay in the cache.
        waiting = (passes > 1) * items * words * block_n * self.arithmetic.word_bytes / 40
        cycles = window.groups * window.phases * ceil_div(window.pixels, config.tile_m) * per_tile + waiting
        return cpu_seconds(self.device, cycles, items, self.traffic)


def _products(problem: ConvProblem, device: Device) -> list[_Product]:
    """With vectors across the filters, and also along GEMM K if the filters would leave lanes idle."""
    across, along = _Product(problem, device), _Product(problem, device, along_depth=True)
    return [across, along] if across.window.filters < along.arithmetic.lanes and along.stagings(1) else [across]
