// Winograd's three steps in one kernel for CPUs, so that what is transformed stays in the cache.
//
// A job is BLOCK_M tiles and BLOCK_N filters. It transforms its tiles' inputs once; then, one panel of filters at a
// time, it multiplies every point and transforms the products back. Unless PACKED, it transforms each panel's weights
// just before that. A work-item takes consecutive jobs, and has SCRATCH floats of its own:
//
//     zeros    inputs [point][tile / TILE_M][k / WIDTH][TILE_M][WIDTH]    one panel of weights
//
// Vectors always run across channels. Needs BLOCK_M a multiple of TILE_M up to MOST_TILES, and BLOCK_N of PANEL.
{% from "cpu/partial_vectors.cl" import finishers with context %}
{% from "cpu/register_tile.cl" import register_tile with context %}
{% from "cpu/transposing.cl" import element_finisher with context %}
{% include "cpu/cores.cl" %}
{% include "cpu/winograd_panel.cl" %}
{{ register_tile(arithmetic, "global", "global") }}
{{ finishers("finish_vector", early_epilogue, WIDTH, true) if CHANNELS_LAST else element_finisher(epilogue, WIDTH) }}
{% include "cpu/late_activation.cl" %}

#define X_POINT (MOST_TILES * GEMM_K + 16)

INLINE void store_points(global float *inputs, Sizes sizes, uint tile, index_t gemm_k, const vector_t points[POINTS]) {
    inputs += tile / TILE_M * TILE_M * GEMM_K + gemm_k * TILE_M + tile % TILE_M * WIDTH;
    UNROLL for (int point = 0; point < POINTS; point++) vstore{{ WIDTH }}(points[point], 0, inputs + point * X_POINT);
}

// Defines Tile, `locate_tile`, `transform_tiles` and `store_tile`.
{% if form == "rows" %}
{% include "cpu/winograd_rows.cl" %}
{% else %}
{% include "cpu/winograd_squares.cl" %}
{% endif %}

// One point's products, for TILE_M tiles. It asks for the next point's weights meanwhile.
INLINE void multiply(vector_t *products, global const float *inputs, global const float *weights,
                     global const float *coming, long gemm_k) {
    acc_v accumulators[TILE_M][TILE_VECTORS];
    FOR_EACH_ACCUMULATOR(m, v) accumulators[m][v] = 0;
    NO_UNROLL for (long k = 0; k < gemm_k; k += WIDTH) {
        global const any_word_t *rows[TILE_M];
        UNROLL for (int m = 0; m < TILE_M; m++) rows[m] = inputs + k * TILE_M + m * WIDTH;
        UNROLL for (int i = 0; i < LINES_AHEAD; i++) PREFETCH(coming), coming += 16;
        accumulate(accumulators, rows, weights + k * PANEL, WIDTH);
    }
    FOR_EACH_ACCUMULATOR(m, v) products[(m * TILE_VECTORS + v) * POINTS] = accumulators[m][v];
}

OUT_OF_LINE void compute_item(global const source_t *restrict source,
                              global const {{ "float" if PACKED else "w_t" }} *restrict w, global float *scratch,
                              Result result, long item, long items, Sizes sizes) {
    global float *zeros = scratch + item * SCRATCH, *inputs = zeros + ZEROS;
    for (index_t i = 0; i < ZEROS; i++) zeros[i] = 0;
    NO_UNROLL for (index_t job = item * JOBS / items; job < (item + 1) * JOBS / items; job++) {
        uindex_t rest = job;
        const index_t first_tile = peel(&rest, CEIL_DIV(TILES, BLOCK_M)) * BLOCK_M;
        const index_t first_filter = peel(&rest, CEIL_DIV(FILTERS, BLOCK_N)) * BLOCK_N, group = rest;
        // Past the end, the last tile is computed again and not stored.
        const int count = min(BLOCK_M, TILES - first_tile), padded_count = CEIL_DIV(count, TILE_M) * TILE_M;
        Tile tiles[MOST_TILES];
        NO_UNROLL for (int t = 0; t < padded_count; t++) tiles[t] = locate_tile(sizes, first_tile + min(t, count - 1));
        transform_tiles(inputs, source, zeros, sizes, tiles, padded_count, group * CHANNELS, CHANNELS);

        NO_UNROLL for (index_t filter = first_filter; filter < min(first_filter + BLOCK_N, FILTERS); filter += PANEL) {
{% if PACKED %}
            global const float *panel =
                w + (long)(group * CEIL_DIV(FILTERS, PANEL) + filter / PANEL) * POINTS * W_POINT;
{% else %}
            global float *panel = inputs + POINTS * X_POINT;
            transform_panel(panel, w, sizes, group, filter);
{% endif %}
            vector_t products[MOST_TILES][TILE_VECTORS][POINTS];
            NO_UNROLL for (int point = 0; point < POINTS; point++)
                NO_UNROLL for (int t = 0; t < padded_count; t += TILE_M) {
                    global const float *weights = panel + point * W_POINT;
                    multiply(&products[t][0][point], inputs + point * X_POINT + t * GEMM_K, weights,
                             weights + W_POINT + t / TILE_M * (GEMM_K / WIDTH) * LINES_AHEAD * 16, GEMM_K_OF(point));
                }
            const int vectors = CEIL_DIV(min(FILTERS - filter, (index_t)PANEL), WIDTH);
{% set loops = ["NO_UNROLL for (int t = 0; t < count; t++)", "NO_UNROLL for (int v = 0; v < vectors; v++)"] %}
            {{ loops[1 - CHANNELS_LAST] }}
                {{ loops[CHANNELS_LAST + 0] }}
                    store_tile(result, sizes, tiles[t], group * FILTERS + filter + v * WIDTH,
                               FILTERS - filter - v * WIDTH, products[t][v]);
        }
{% if early_epilogue != epilogue %}
        NO_UNROLL for (int t = 0; t < count; t++)
            activate_tile(result, sizes, tiles[t], group * FILTERS + first_filter,
                          min(FILTERS - first_filter, BLOCK_N));
{% endif %}
    }
}

KERNEL void winograd_fused(global const source_t *restrict source,
                           global const {{ "float" if PACKED else "w_t" }} *restrict w, global float *scratch,
                           RESULT_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    compute_item(source, w, scratch, result, get_group_id(0), get_num_groups(0), sizes);
}
