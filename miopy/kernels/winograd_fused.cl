// Winograd's three steps in one kernel for CPUs, so that what is transformed stays in the cache.
//
// A job is BLOCK_M tiles and BLOCK_N filters. It transforms its tiles' inputs once; then, one panel of filters at a
// time, it multiplies every point and transforms the products back. Unless PACKED, it transforms each panel's weights
// just before that. A work-item takes consecutive jobs, and has SCRATCH floats of its own:
//
//     zeros [DEPTH]    inputs [point][tile / TILE_M][channel / WIDTH][TILE_M][WIDTH]    one panel of weights
//
// Vectors always run across channels. Needs BLOCK_M a multiple of TILE_M up to MOST_TILES, and BLOCK_N of PANEL.
{% from "partial_vectors.cl" import finishers, readers with context %}
{% from "register_tile.cl" import register_tile with context %}
{% from "transposing.cl" import transposers with context %}
{% include "cpu_sweep.cl" %}
{% include "winograd_panel.cl" %}
{{ register_tile(arithmetic, "global", "global") }}
{{ readers("read", source_dtype, "float32", WIDTH) }}
{{ finishers("finish_vector", epilogue, WIDTH, true) if CHANNELS_LAST else transposers(source_dtype, epilogue, WIDTH) }}

#define X_POINT (MOST_TILES * DEPTH + 16)

// The first result cell of a tile.
typedef struct { index_t n, h, w; } Tile;

INLINE Tile locate_tile(Sizes sizes, uindex_t index) {
    const index_t w = peel(&index, CEIL_DIV(RESULT_W, TILE)) * TILE, h = peel(&index, CEIL_DIV(RESULT_H, TILE)) * TILE;
    const Tile tile = { index, h, w };
    return tile;
}

INLINE void store_points(global float *inputs, Sizes sizes, uint tile, index_t channel, const vector_t cells[POINTS]) {
    vector_t points[POINTS];
    transform_input(points, cells);
    inputs += tile / TILE_M * TILE_M * DEPTH + channel * TILE_M + tile % TILE_M * WIDTH;
    UNROLL for (int point = 0; point < POINTS; point++) vstore{{ WIDTH }}(points[point], 0, inputs + point * X_POINT);
}

// The slow way, for the last few channels and whatever else a whole vector cannot read.
RARELY void transform_each(global float *inputs, global const source_t *planes, Sizes sizes, Tile tile, int place, index_t channel) {
    vector_t cells[POINTS];
    NO_UNROLL for (int i = 0; i < POINTS; i++) {
        const index_t h = wrap(ORIGIN_H + tile.h + i / SIDE, SOURCE_H), w = wrap(ORIGIN_W + tile.w + i % SIDE, SOURCE_W);
        cells[i] = read_some(planes + channel * SOURCE_STRIDE_C + source_offset(sizes, tile.n, 0, h, w), SOURCE_STRIDE_C, in_source(sizes, 0, h, w) ? CHANNELS - channel : 0);
    }
    store_points(inputs, sizes, place, channel, cells);
}

{% if CHANNELS_LAST %}
INLINE void transform_tiles(global float *inputs, global const source_t *source, global const source_t *zeros, Sizes sizes, index_t group, const Tile *tiles, int count) {
    source += group * CHANNELS;
    NO_UNROLL for (int t = 0; t < count; t++) {
        global const source_t *starts[POINTS];
        NO_UNROLL for (int row = 0; row < SIDE; row++)
            UNROLL for (int column = 0; column < SIDE; column++) {
                const index_t h = wrap(ORIGIN_H + tiles[t].h + row, SOURCE_H), w = wrap(ORIGIN_W + tiles[t].w + column, SOURCE_W);
                starts[row * SIDE + column] = in_source(sizes, 0, h, w) ? source + source_offset(sizes, tiles[t].n, 0, h, w) : zeros;
            }
        NO_UNROLL for (index_t channel = 0; channel + WIDTH <= CHANNELS; channel += WIDTH) {
            vector_t cells[POINTS];
            UNROLL for (int i = 0; i < POINTS; i++) cells[i] = read(starts[i] + channel);
            store_points(inputs, sizes, t, channel, cells);
        }
        if (CHANNELS % WIDTH) transform_each(inputs, source, sizes, tiles[t], t, CHANNELS / WIDTH * WIDTH);
    }
}
{% else %}
INLINE void transform_tiles(global float *inputs, global const source_t *source, global const source_t *zeros, Sizes sizes, index_t group, const Tile *tiles, int count) {
    NO_UNROLL for (index_t channel = 0; channel < CHANNELS; channel += WIDTH)
        NO_UNROLL for (int t = 0; t < count; t++) {
            const index_t top = ORIGIN_H + tiles[t].h, left = ORIGIN_W + tiles[t].w;
            const index_t first = (group * CHANNELS + channel) * SOURCE_STRIDE_C + source_offset(sizes, tiles[t].n, 0, top, left);
            // Cells in the padding are read from the neighbouring rows and masked, provided that those exist.
            const bool is_safe = first >= 0 && first + (WIDTH - 1) * SOURCE_STRIDE_C + (SIDE - 1) * SOURCE_STRIDE_H + 8 <= SOURCE_ELEMENTS;
            const bool is_inside = in_source(sizes, 0, top, left) & in_source(sizes, 0, top + SIDE - 1, left + SIDE - 1);
            if (!is_safe || channel + WIDTH > CHANNELS{{ "" if padding_mode == "zeros" else " || !is_inside" }}) {
                transform_each(inputs, source + group * CHANNELS * SOURCE_STRIDE_C, sizes, tiles[t], t, channel);
                continue;
            }
            vector_t cells[POINTS];
            NO_UNROLL for (int row = 0; row < SIDE; row++) {
                vector_t line[8];
                UNROLL for (int i = 0; i < SIDE; i += 4) read_cells(line + i, source + first + row * SOURCE_STRIDE_H + i, SOURCE_STRIDE_C);
                UNROLL for (int i = 0; i < SIDE; i++) cells[row * SIDE + i] = line[i];
                if (!is_inside)
                    UNROLL for (int i = 0; i < SIDE; i++) if (!in_source(sizes, 0, top + row, left + i)) cells[row * SIDE + i] = 0;
            }
            store_points(inputs, sizes, t, channel, cells);
        }
}
{% endif %}

// One point's products, for TILE_M tiles. It asks for the next point's weights meanwhile.
INLINE void multiply(vector_t *products, global const float *inputs, global const float *weights, global const float *coming, Sizes sizes) {
    sum_v sums[TILE_M][TILE_VECTORS];
    FOR_EACH_SUM(m, v) sums[m][v] = 0;
    NO_UNROLL for (long channel = 0; channel < DEPTH; channel += WIDTH) {
        global const any_word_t *rows[TILE_M];
        UNROLL for (int m = 0; m < TILE_M; m++) rows[m] = inputs + channel * TILE_M + m * WIDTH;
        UNROLL for (int i = 0; i < LINES_AHEAD; i++) PREFETCH(coming), coming += 16;
        accumulate(sums, rows, weights + channel * PANEL, WIDTH);
    }
    FOR_EACH_SUM(m, v) products[(m * TILE_VECTORS + v) * POINTS] = sums[m][v];
}

INLINE void store_tile(Result result, Sizes sizes, Tile tile, index_t channel, index_t filters, const vector_t points[POINTS]) {
    const index_t first = tile.n * RESULT_STRIDE_N + channel * RESULT_STRIDE_C + tile.h * RESULT_STRIDE_H + tile.w * RESULT_STRIDE_W;
    const int rows = min((index_t)TILE, RESULT_H - tile.h), columns = min((index_t)TILE, RESULT_W - tile.w);
    vector_t cells[TILE * TILE], spilled[TILE][4];
    transform_output(cells, points);
{% if CHANNELS_LAST and epilogue.is_brief %}
    if (rows == TILE && columns == TILE && filters >= WIDTH) {
        UNROLL for (int i = 0; i < TILE * TILE; i++) finish_vector(result, first + i / TILE * RESULT_STRIDE_H + i % TILE * RESULT_STRIDE_W, channel, cells[i]);
        return;
    }
{% endif %}
    UNROLL for (int i = 0; i < TILE * 4; i++) spilled[i / 4][i % 4] = cells[i / 4 * TILE + i % TILE];
    NO_UNROLL for (int row = 0; row < rows; row++)
{% if CHANNELS_LAST %}
        NO_UNROLL for (int i = 0; i < columns; i++)
            finish_vector_some(result, first + row * RESULT_STRIDE_H + i * RESULT_STRIDE_W, channel, (const float *)&spilled[row][i], filters);
{% else %}
        finish_cells(result, first + row * RESULT_STRIDE_H, RESULT_STRIDE_C, channel, filters, spilled[row], columns);
{% endif %}
}

KERNEL void winograd_fused(global const source_t *restrict source, global const {{ "float" if PACKED else "w_t" }} *restrict w, global float *scratch, RESULT_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    global float *zeros = scratch + get_group_id(0) * SCRATCH, *inputs = zeros + DEPTH + DEPTH % 16;
    for (index_t i = 0; i < DEPTH; i++) zeros[i] = 0;
    const long item = get_group_id(0), items = get_num_groups(0);
    NO_UNROLL for (index_t job = item * JOBS / items; job < (item + 1) * JOBS / items; job++) {
        uindex_t rest = job;
        const index_t first_tile = peel(&rest, CEIL_DIV(TILES, BLOCK_M)) * BLOCK_M;
        const index_t first_filter = peel(&rest, CEIL_DIV(FILTERS, BLOCK_N)) * BLOCK_N, group = rest;
        // Past the end, the last tile is computed again and not stored.
        const int count = min(BLOCK_M, TILES - first_tile), padded_count = CEIL_DIV(count, TILE_M) * TILE_M;
        Tile tiles[MOST_TILES];
        NO_UNROLL for (int t = 0; t < padded_count; t++) tiles[t] = locate_tile(sizes, first_tile + min(t, count - 1));
        transform_tiles(inputs, source, (global const source_t *)zeros, sizes, group, tiles, padded_count);

        NO_UNROLL for (index_t filter = first_filter; filter < min(first_filter + BLOCK_N, FILTERS); filter += PANEL) {
{% if PACKED %}
            global const float *panel = w + (long)(group * CEIL_DIV(FILTERS, PANEL) + filter / PANEL) * POINTS * W_POINT;
{% else %}
            global float *panel = inputs + POINTS * X_POINT;
            transform_panel(panel, w, sizes, group, filter);
{% endif %}
            vector_t products[MOST_TILES][TILE_VECTORS][POINTS];
            NO_UNROLL for (int point = 0; point < POINTS; point++)
                NO_UNROLL for (int t = 0; t < padded_count; t += TILE_M) {
                    global const float *weights = panel + point * W_POINT;
                    multiply(&products[t][0][point], inputs + point * X_POINT + t * DEPTH, weights,
                             weights + W_POINT + t / TILE_M * (DEPTH / WIDTH) * LINES_AHEAD * 16, sizes);
                }
            const int vectors = CEIL_DIV(min(FILTERS - filter, (index_t)PANEL), WIDTH);
{% set loops = ["NO_UNROLL for (int t = 0; t < count; t++)", "NO_UNROLL for (int v = 0; v < vectors; v++)"] %}
            {{ loops[1 - CHANNELS_LAST] }}
                {{ loops[CHANNELS_LAST + 0] }}
                    store_tile(result, sizes, tiles[t], group * FILTERS + filter + v * WIDTH, FILTERS - filter - v * WIDTH, products[t][v]);
        }
    }
}
