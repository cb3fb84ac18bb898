"""Adds a solver from outside the package. Find then verifies it, times it and ranks it among the others."""

import math

import miopy

# A work-item sums one output cell for FILTERS neighbouring filters, so that each input it loads serves them all.
SOURCE = """
KERNEL void filter_blocks(global const float *x, global const float *w, global float *y, Sizes sizes) {
    if (item_id() >= ITEMS) return;
    const index_t column = item_id() % OUT_W, row = item_id() / OUT_W % OUT_H, block = item_id() / (OUT_W * OUT_H);
    const index_t image = block / (K / FILTERS), first = block % (K / FILTERS) * FILTERS;
    float sums[FILTERS] = {0};
    for (index_t c = 0; c < C; c++)
        for (index_t r = 0; r < R; r++)
            for (index_t s = 0; s < S; s++) {
                const index_t at_h = row * STRIDE_H + r - PAD_H, at_w = column * STRIDE_W + s - PAD_W;
                if (at_h < 0 || at_h >= H || at_w < 0 || at_w >= W) continue;
                const float value = x[((image * C + c) * H + at_h) * W + at_w];
                for (int f = 0; f < FILTERS; f++) sums[f] += value * w[(((first + f) * C + c) * R + r) * S + s];
            }
    for (int f = 0; f < FILTERS; f++) y[((image * K + first + f) * OUT_H + row) * OUT_W + column] = sums[f];
}
"""


class FilterBlocks(miopy.Solver):
    name = "FilterBlocks"

    def why_not(self, problem, device):
        if (problem.direction, problem.layout, problem.weight_layout) != ("forward", "NCHW", "OIHW"):
            return "it runs only forward, in NCHW"
        if {problem.dtype, problem.w_dtype, problem.out_dtype} != {"float32"}:
            return "it takes only float32"
        if (problem.groups, problem.dilation, problem.padding_mode) != (1, (1, 1), "zeros"):
            return "it has no groups, dilation or padding modes"
        return "it has no epilogue" if problem.bias or problem.residual or problem.activation else None

    def space(self, problem, device):
        return miopy.Space(
            {"filters": (1, 2, 4, 8, 16), "group_size": (16, 64, 256)},
            lambda config: problem.w_shape[0] % config.filters == 0 and config.group_size <= device.max_group_size,
        )

    def default_config(self, problem, device):
        return miopy.Config(filters=math.gcd(problem.w_shape[0], 8), group_size=16)

    def plan(self, problem, device, config):
        items = math.prod(problem.y_shape) // config.filters
        names = ("H", "W", "K", "C", "R", "S", "OUT_H", "OUT_W", "STRIDE_H", "STRIDE_W")
        numbers = (*problem.x_shape[2:], *problem.w_shape, *problem.y_shape[2:], *problem.stride)
        sizes = dict(zip(names, numbers, strict=True))
        sizes |= {"PAD_H": problem.padding[0][0], "PAD_W": problem.padding[1][0], "ITEMS": items}
        grid = math.ceil(items / config.group_size), config.group_size
        constants = {"FILTERS": config.filters}
        return miopy.Plan((miopy.Launch("filter_blocks", ("x", "w", "y"), *grid, constants, sizes, source=SOURCE),))


if __name__ == "__main__":
    miopy.register_solver(FilterBlocks())
    problem = miopy.ConvProblem(x_shape=(2, 3, 64, 64), w_shape=(16, 3, 5, 5), stride=2, padding=2)
    for place, result in enumerate(miopy.find(problem), 1):
        print(f"{place}. {result.solver:16} {result.time_ms:8.3f} ms  {result.config}")
