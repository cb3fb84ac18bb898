{# The tiles of Winograd on squares: TILE x TILE results, which read SIDE x SIDE elements. #}
{% from "cpu/square_reading.cl" import square_reader with context %}
{% include "cpu/square_reading.cl" %}

INLINE void transform_tiles_store(global float *inputs, Sizes sizes, uint tile, index_t channel,
                                  const vector_t elements[POINTS]) {
    vector_t points[POINTS];
    transform_input(points, elements);
    store_points(inputs, sizes, tile, channel, points);
}
{{ square_reader("transform_tiles", "SOURCE", source_dtype) }}

INLINE void store_tile(Result result, Sizes sizes, Tile tile, index_t channel, index_t filters,
                       const vector_t points[POINTS]) {
    const index_t first =
        tile.n * RESULT_STRIDE_N + channel * RESULT_STRIDE_C + tile.h * RESULT_STRIDE_H + tile.w * RESULT_STRIDE_W;
    const int rows = min((index_t)TILE, RESULT_H - tile.h), columns = min((index_t)TILE, RESULT_W - tile.w);
    vector_t elements[TILE * TILE], spilled[TILE][4];
    transform_output(elements, points);
{% if CHANNELS_LAST and early_epilogue.is_brief %}
    if (rows == TILE && columns == TILE && filters >= WIDTH) {
        UNROLL for (int i = 0; i < TILE * TILE; i++)
            finish_vector(result, first + i / TILE * RESULT_STRIDE_H + i % TILE * RESULT_STRIDE_W, channel,
                          elements[i]);
        return;
    }
{% endif %}
    UNROLL for (int i = 0; i < TILE * 4; i++) spilled[i / 4][i % 4] = elements[i / 4 * TILE + i % TILE];
    NO_UNROLL for (int row = 0; row < rows; row++)
{% if CHANNELS_LAST %}
        NO_UNROLL for (int i = 0; i < columns; i++)
            finish_vector_some(result, first + row * RESULT_STRIDE_H + i * RESULT_STRIDE_W, channel,
                               (const float *)&spilled[row][i], filters);
{% else %}
        finish_elements(result, first + row * RESULT_STRIDE_H, RESULT_STRIDE_C, channel, filters, spilled[row],
                        columns);
{% endif %}
}

INLINE void activate_tile(Result result, Sizes sizes, Tile tile, index_t channel, index_t filters) {
    const index_t first = tile.n * RESULT_STRIDE_N + tile.w * RESULT_STRIDE_W + channel;
    NO_UNROLL for (index_t h = tile.h; h < min((index_t)tile.h + TILE, RESULT_H); h++)
        activate_runs(result, result.out + first + h * RESULT_STRIDE_H, filters, min((index_t)TILE, RESULT_W - tile.w),
                      RESULT_STRIDE_W);
}
