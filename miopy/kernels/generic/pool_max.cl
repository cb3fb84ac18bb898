{# The largest of each window, or a NaN that is in it. A tap in the padding reads the nearest one that is not.
   A GPU's item is one vector of the result, and a CPU's all the vectors of a position. #}
{% include "generic/pool_elements.cl" %}
#define ITEM_VECTORS {{ "VECTORS" if device.is_cpu else "1" }}

KERNEL void pool_max(global const source_t *restrict x, global result_t *restrict y, Sizes sizes) {
    FOR_EACH_ITEM(item, ITEMS) {
        uindex_t index = item;
        const index_t first = peel(&index, {{ "1" if device.is_cpu else "VECTORS" }});
        const index_t left = peel(&index, RESULT_W) * STRIDE_W - PAD_W, top = peel(&index, RESULT_H) * STRIDE_H - PAD_H;
        index_t rows[TAPS_H], columns[TAPS_W];
        UNROLL for (int i = 0; i < TAPS_H; i++)
            rows[i] = ((index_t)index * SOURCE_H + clamp(top + i, (index_t)0, SOURCE_H - 1)) * SOURCE_W * CHANNELS;
        UNROLL for (int j = 0; j < TAPS_W; j++) columns[j] = clamp(left + j, (index_t)0, SOURCE_W - 1) * CHANNELS;
        NO_UNROLL for (index_t vector = 0; vector < ITEM_VECTORS; vector++) {
            values_t largest = -INFINITY;
            UNROLL for (int i = 0; i < TAPS_H; i++)
                UNROLL for (int j = 0; j < TAPS_W; j++) {
                    const values_t value = load(x + rows[i] + columns[j] + (first + vector) * WIDTH);
                    largest = value > largest ? value : largest;
                    largest = value != value ? value : largest;
                }
            store(y + (item * ITEM_VECTORS + vector) * WIDTH, largest);
        }
    }
}
