{# Each window's average; or its largest, or a NaN that is in it. A tap in the padding reads the nearest element.
   A GPU's item is one vector of the result, and a CPU's all the vectors of a position. #}
{% from "common/elements.cl" import stored with context %}
{% include "generic/pool_elements.cl" %}
#define ITEM_VECTORS {{ "VECTORS" if device.is_cpu else "1" }}

// The taps of one axis that an average counts. A last window may reach past the padding.
INLINE index_t counted(Sizes sizes, index_t first, index_t taps, index_t size, index_t padding) {
    const index_t margin = COUNTS_PADDING ? padding : 0;
    return min(first + taps, size + margin) - max(first, -margin);
}

KERNEL void pool_window(global const source_t *restrict x, global result_t *restrict y,
                        {{ "global uchar *restrict winners, " if KEEPS_WINNERS else "" }}Sizes sizes) {
    FOR_EACH_ITEM(item, ITEMS) {
        uindex_t index = item;
        const index_t first = peel(&index, {{ "1" if device.is_cpu else "VECTORS" }});
        const index_t left = peel(&index, RESULT_W) * STRIDE_W - PAD_W, top = peel(&index, RESULT_H) * STRIDE_H - PAD_H;
        index_t rows[TAPS_H], columns[TAPS_W];
        UNROLL for (int i = 0; i < TAPS_H; i++)
            rows[i] = ((index_t)index * SOURCE_H + clamp(top + i, (index_t)0, SOURCE_H - 1)) * SOURCE_W * CHANNELS;
        UNROLL for (int j = 0; j < TAPS_W; j++) columns[j] = clamp(left + j, (index_t)0, SOURCE_W - 1) * CHANNELS;
        NO_UNROLL for (index_t vector = 0; vector < ITEM_VECTORS; vector++) {
            values_t pooled = AVERAGES ? 0 : -INFINITY;
            int{{ lanes(WIDTH) }} winner = (int)(max(-top, (index_t)0) * TAPS_W + max(-left, (index_t)0));
            UNROLL for (int i = 0; i < TAPS_H; i++)
                UNROLL for (int j = 0; j < TAPS_W; j++) {
                    const values_t value = load(x + rows[i] + columns[j] + (first + vector) * WIDTH);
{% if AVERAGES %}
                    if (within(top + i, SOURCE_H) && within(left + j, SOURCE_W)) pooled += value;
{% elif KEEPS_WINNERS %}
                    // As in PyTorch: the first of the largest, or the last NaN.
                    if (within(top + i, SOURCE_H) && within(left + j, SOURCE_W)) {
                        const int{{ lanes(WIDTH) }} wins = (value > pooled) | (value != value), tap = i * TAPS_W + j;
                        pooled = wins ? value : pooled;
                        winner = wins ? tap : winner;
                    }
{% else %}
                    pooled = value > pooled ? value : pooled;
                    pooled = value != value ? value : pooled;
{% endif %}
                }
            if (AVERAGES)
                pooled /= (float)(counted(sizes, top, TAPS_H, SOURCE_H, PAD_H)
                                  * counted(sizes, left, TAPS_W, SOURCE_W, PAD_W));
            const index_t at = (item * ITEM_VECTORS + vector) * WIDTH;
            store(y + at, pooled);
{% if KEEPS_WINNERS %}
            {{ stored("convert_uchar%s(winner)" % lanes(WIDTH), "winners + at", "uint8", WIDTH, not device.is_cpu) }}
{% endif %}
        }
    }
}
