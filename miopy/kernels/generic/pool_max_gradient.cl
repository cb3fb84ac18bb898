{# Each element of dx gathers dy from the windows that it won. Items are as in pool_window.cl, but of the source. #}
{% from "common/elements.cl" import reader with context %}
{% include "generic/pool_elements.cl" %}
{{ reader("load_winners", "uint8", "int32", WIDTH, not device.is_cpu) }}
#define ITEM_VECTORS {{ "VECTORS" if device.is_cpu else "1" }}

KERNEL void pool_max_gradient(global const source_t *restrict dy, global const uchar *restrict winners,
                              global result_t *restrict dx, Sizes sizes) {
    FOR_EACH_ITEM(item, ITEMS) {
        uindex_t index = item;
        const index_t first = peel(&index, {{ "1" if device.is_cpu else "VECTORS" }});
        const uindex_t w = peel(&index, SOURCE_W) + PAD_W, h = peel(&index, SOURCE_H) + PAD_H;
        NO_UNROLL for (index_t vector = 0; vector < ITEM_VECTORS; vector++) {
            const values_t zero = 0;
            values_t sum = 0;
            // In the order of the windows, as PyTorch adds them.
            UNROLL for (int up = (TAPS_H - 1) / STRIDE_H; up >= 0; up--)
                UNROLL for (int back = (TAPS_W - 1) / STRIDE_W; back >= 0; back--) {
                    const index_t row = (index_t)(h / STRIDE_H) - up, column = (index_t)(w / STRIDE_W) - back;
                    const int i = h % STRIDE_H + up * STRIDE_H, j = w % STRIDE_W + back * STRIDE_W;
                    const bool exists = (i < TAPS_H) & (j < TAPS_W) & within(row, RESULT_H) & within(column, RESULT_W);
                    const index_t at =
                        (((index_t)index * RESULT_H + row) * RESULT_W + column) * CHANNELS + (first + vector) * WIDTH;
                    const values_t value = load_if(dy + at, exists);
                    sum += load_winners_if(winners + at, exists) == i * TAPS_W + j ? value : zero;
                }
            store(dx + (item * ITEM_VECTORS + vector) * WIDTH, sum);
        }
    }
}
