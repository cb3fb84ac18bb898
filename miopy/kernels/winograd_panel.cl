{# One panel of transformed weights is [point][channel][PANEL], with zeros past the last channel and filter. #}
{% from "partial_vectors.cl" import readers with context %}
typedef float{{ WIDTH }} vector_t;
typedef {{ c_type(w_dtype) }} w_t;
{% include "winograd_transforms.cl" %}
{{ readers("read_w", w_dtype, "float32", WIDTH) }}

#define DEPTH (CEIL_DIV(CHANNELS, WIDTH) * WIDTH)
// One cache line of slack keeps the points out of each other's cache sets.
#define W_POINT (DEPTH * TILE_VECTORS * WIDTH + 16)

INLINE void transform_panel(global float *panel, global const w_t *w, Sizes sizes, index_t group, index_t first_filter) {
    NO_UNROLL for (index_t i = 0; i < DEPTH * TILE_VECTORS; i++) {
        const index_t channel = i / TILE_VECTORS, filter = first_filter + i % TILE_VECTORS * WIDTH;
        global const w_t *first = w + W_OFFSET + group * W_STRIDE_GROUP + filter * W_STRIDE_FILTER + channel * W_STRIDE_CHANNEL;
        vector_t taps[9], points[POINTS];
        if (channel < CHANNELS && filter + WIDTH <= FILTERS) {
            {{ "UNROLL" if ADJACENT_FILTERS else "NO_UNROLL" }} for (int tap = 0; tap < 9; tap++) {
                global const w_t *p = first + tap / 3 * W_STRIDE_H + tap % 3 * W_STRIDE_W;
{% if ADJACENT_FILTERS %}
                taps[tap] = read_w(p);
                PREFETCH(p + 4 * W_STRIDE_CHANNEL);
{% else %}
                taps[tap] = (vector_t)({% for lane in range(WIDTH) %}read_w_one(p + {{ lane }} * W_STRIDE_FILTER){{ "" if loop.last else ", " }}{% endfor %});
{% endif %}
            }
        } else {
            NO_UNROLL for (int tap = 0; tap < 9; tap++)
                taps[tap] = read_w_some(first + tap / 3 * W_STRIDE_H + tap % 3 * W_STRIDE_W, W_STRIDE_FILTER, channel < CHANNELS ? FILTERS - filter : 0);
        }
        transform_weights(points, taps);
        UNROLL for (int point = 0; point < POINTS; point++) vstore{{ WIDTH }}(points[point], i, panel + point * W_POINT);
    }
}
