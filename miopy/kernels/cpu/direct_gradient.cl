// The weights' gradient on a CPU, with the channels last. The names are those of the forward sliding window.
//
// GEMM M is the filters, N a patch of x, and K the pixels. Both operands have K outermost, so nothing is transposed:
// a work-item copies the patches of BLOCK_K pixels, and broadcasts dy from where it lies. It takes BLOCK_M x BLOCK_N
// weights and one of SPLITS splits of the pixels. While it multiplies, it asks for the next pixels.
//
// Needs one group, at least TILE_M filters, BLOCK_M a multiple of TILE_M, and BLOCK_N of PANEL.
{% from "common/elements.cl" import multiply_add, reader with context %}
{% from "cpu/partial_vectors.cl" import finishers, readers with context %}
{% include "cpu/cores.cl" %}
typedef {{ c_type(dy_dtype) }} dy_t;
typedef {{ c_type(epilogue.accumulator, WIDTH) }} acc_v;
{{ multiply_add("multiply_add", epilogue.accumulator, WIDTH) }}
{{ readers("read", source_dtype, epilogue.accumulator, WIDTH) }}
{{ reader("read_dy", dy_dtype, epilogue.accumulator) }}
{{ finishers("finish_vector", epilogue, WIDTH, false) }}

#define PANEL (TILE_VECTORS * WIDTH)
#define PATCH (TAPS_D * TAPS_H * TAPS_W * CHANNELS)

// Copies the part of a patch from `first` to `last`, in runs of `taps` taps along W. It may write a vector too far.
INLINE void copy_patch(acc_t *to, global const source_t *source, Sizes sizes, Pixel pixel, index_t first, index_t last,
                       index_t taps, const bool clear) {
    const index_t run = taps * CHANNELS;
    for (index_t at = first / run * run; at < last; at += run) {
        uindex_t tap = at / CHANNELS;
        index_t w = pixel.w + peel(&tap, TAPS_W) * TAP_STEP_W, h = pixel.h + peel(&tap, TAPS_H) * TAP_STEP_H;
        index_t d = pixel.d + tap * TAP_STEP_D;
        if (!clear) d = wrap(d, SOURCE_D), h = wrap(h, SOURCE_H), w = wrap(w, SOURCE_W);
        const index_t begin = max(at, first), end = min(at + run, last);
        const index_t offset = source_offset(sizes, pixel.n, d, h, w) - at;
        if (!clear && !in_source(sizes, d, h, w))
            for (index_t i = begin; i < end; i += WIDTH) vstore{{ WIDTH }}((acc_v)(0), 0, to + i - first);
        else if (clear || offset + end + WIDTH <= SOURCE_ELEMENTS)
            for (index_t i = begin; i < end; i += WIDTH)
                vstore{{ WIDTH }}(read(source + offset + i), 0, to + i - first);
        else
            NO_UNROLL for (index_t i = begin; i < end; i++) to[i - first] = read_one(source + offset + i);
    }
}

OUT_OF_LINE void copy_at_edge(acc_t *to, global const source_t *source, Sizes sizes, Pixel pixel, index_t first,
                              index_t last) {
    copy_patch(to, source, sizes, pixel, first, last, 1, false);
}

INLINE void add_pixel(acc_v accumulators[TILE_M][TILE_VECTORS], global const dy_t *dy, const acc_t *patch) {
    acc_v values[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) values[v] = vload{{ WIDTH }}(v, patch);
    UNROLL for (int m = 0; m < TILE_M; m++) {
        const acc_v gradient = read_dy(dy + m);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            accumulators[m][v] = multiply_add(gradient, values[v], accumulators[m][v]);
    }
}

INLINE void multiply_tile(acc_v *totals, global const dy_t *dy, const acc_t *panel, Sizes sizes, long count) {
    acc_v accumulators[TILE_M][TILE_VECTORS];
    UNROLL for (int m = 0; m < TILE_M; m++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) accumulators[m][v] = 0;
    NO_UNROLL for (; count >= 4; count -= 4) {
{% if device.is_intel_cpu %}
        UNROLL for (int k = 8; k < 12; k++) __builtin_prefetch(dy + k * FILTERS + TILE_M - 1, 0, 3);
{% endif %}
        UNROLL for (int k = 0; k < 4; k++) add_pixel(accumulators, dy + k * FILTERS, panel + k * PITCH);
        dy += 4 * FILTERS, panel += 4 * PITCH;
    }
    NO_UNROLL for (; count > 0; count--, dy += FILTERS, panel += PITCH) add_pixel(accumulators, dy, panel);
    UNROLL for (int m = 0; m < TILE_M; m++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) totals[m * TILE_VECTORS + v] += accumulators[m][v];
}

OUT_OF_LINE void compute_item(global const dy_t *restrict dy, global const source_t *restrict source, Result result,
                              uindex_t split, Sizes sizes) {
    const index_t first = ONE_BLOCK_N ? 0 : peel(&split, CEIL_DIV(PATCH, BLOCK_N)) * BLOCK_N;
    const index_t last = min(first + BLOCK_N, PATCH), filter = peel(&split, CEIL_DIV(FILTERS, BLOCK_M)) * BLOCK_M;
    const index_t panels = CEIL_DIV(last - first, PANEL), rows = min((index_t)BLOCK_M, FILTERS - filter);
    const index_t tiles = CEIL_DIV(rows, TILE_M), end = (split + 1) * PIXELS / SPLITS;
    acc_t patches[BLOCK_K * PITCH] ALIGNED(64);
    acc_v totals[BLOCK_M * BLOCK_N / WIDTH];
    // What lies past the patch's end is multiplied too, and a subnormal there would be slow.
    NO_UNROLL for (index_t k = 0; k < BLOCK_K; k++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            vstore{{ WIDTH }}((acc_v)(0), v, patches + k * PITCH + (panels - 1) * PANEL);
    NO_UNROLL for (index_t i = 0; i < panels * tiles * TILE_M * TILE_VECTORS; i++) totals[i] = 0;

    NO_UNROLL for (index_t next = split * PIXELS / SPLITS; next < end; next += BLOCK_K) {
        const index_t count = min(end - next, (index_t)BLOCK_K);
        Position at = position_of(sizes, next);
        NO_UNROLL for (index_t k = 0; k < count; k++, advance(&at, sizes)) {
            const Pixel pixel = pixel_at(sizes, at);
            const index_t reach = pixel.source + source_offset(sizes, 0, (TAPS_D - 1) * TAP_STEP_D,
                                                               (TAPS_H - 1) * TAP_STEP_H, TAPS_W * TAP_STEP_W);
            if (is_inside(sizes, pixel) && reach + WIDTH <= SOURCE_ELEMENTS)
                copy_patch(patches + k * PITCH, source, sizes, pixel, first, last, TAP_STEP_W == 1 ? TAPS_W : 1, true);
            else
                copy_at_edge(patches + k * PITCH, source, sizes, pixel, first, last);
        }
        global const source_t *coming = source + pixel_at(sizes, at).source + first % CHANNELS
            + source_offset(sizes, 0, (TAPS_D - 1) * TAP_STEP_D, (TAPS_H - 1) * TAP_STEP_H, 0);
        // Each tile asks for its share of the next pixels' lines.
        const index_t dy_lines = CEIL_DIV(rows, LINE(dy)), lines = CEIL_DIV(min(last - first, CHANNELS), LINE(source));
        const index_t share = CEIL_DIV(BLOCK_K, panels * tiles);
        index_t asked = 0;
        acc_v *total = totals;
        NO_UNROLL for (index_t panel = 0; panel < panels; panel++)
            NO_UNROLL for (index_t tile = 0; tile < tiles; tile++, total += TILE_M * TILE_VECTORS) {
                NO_UNROLL for (const index_t stop = min(asked + share, (index_t)BLOCK_K); asked < stop; asked++) {
                    for (index_t i = 0; i < dy_lines; i++)
                        PREFETCH(dy + (next + BLOCK_K + asked) * FILTERS + filter + i * LINE(dy));
                    for (index_t i = 0; i < lines; i++) PREFETCH(coming + asked * STEP_W * CHANNELS + i * LINE(source));
                }
                // The last tile moves back, so as to end with the filters.
                multiply_tile(total, dy + next * FILTERS + min(filter + tile * TILE_M, FILTERS - TILE_M),
                              patches + panel * PANEL, sizes, count);
            }
    }

    NO_UNROLL for (index_t m = 0; m < rows; m++) {
        const index_t tile = m / TILE_M, row = filter + m - min(filter + tile * TILE_M, FILTERS - TILE_M);
        const index_t offset = split * SPLIT_STRIDE + (filter + m) * W_STRIDE_FILTER;
        NO_UNROLL for (index_t n = 0; n < last - first; n += WIDTH) {
            const acc_t *sums = (acc_t *)totals + ((n / PANEL * tiles + tile) * TILE_M + row) * PANEL + n % PANEL;
{% if IN_PATCH_ORDER %}
            finish_vector_some(result, offset + first + n, 0, sums, last - first - n);
{% else %}
            NO_UNROLL for (index_t lane = 0; lane < min(last - first - n, (index_t)WIDTH); lane++) {
                uindex_t d = first + n + lane;
                const index_t c = peel(&d, CHANNELS), w = peel(&d, TAPS_W), h = peel(&d, TAPS_H);
                finish(result, offset + c * W_STRIDE_CHANNEL + d * W_STRIDE_D + h * W_STRIDE_H + w * W_STRIDE_W, 0,
                       sums[lane]);
            }
{% endif %}
        }
    }
}

KERNEL void direct_gradient(global const dy_t *restrict dy, global const source_t *restrict source, RESULT_PARAMETERS,
                            Sizes sizes) {
    const Result result = RESULT;
    compute_item(dy, source, result, get_group_id(0), sizes);
}
