{# y[image][split][channel] = the sum of x over that run of positions, over DIVISOR. #}
{% from "common/elements.cl" import writer with context %}
{% include "generic/pool_elements.cl" %}
{{ writer("store_one", out_dtype, "float32") }}

KERNEL void pool_mean(global const source_t *x, global result_t *y, Sizes sizes) {
{% if not device.is_cpu %}
    local float sums[GROUP_SIZE * WIDTH];
{% endif %}
    const Share share = share_of(sizes);
    y += (share.image * SPLITS + share.split) * CHANNELS;
    for (index_t vector = share.vector; vector < share.end; vector++) {
        global const source_t *column = x + share.position * CHANNELS + vector * WIDTH;
        values_t parts[2] = { (values_t)0, (values_t)0 };
        NO_UNROLL for (index_t i = 0; i < share.count; i += AT_ONCE) {
            values_t values[AT_ONCE];
            UNROLL for (int j = 0; j < AT_ONCE; j++)
                values[j] = load_if(column + (i + j) * SLICES * CHANNELS, i + j < share.count);
            UNROLL for (int j = 0; j < AT_ONCE; j++) parts[j % 2] += values[j];
        }
        const values_t sum = parts[0] + parts[1];
{% if device.is_cpu %}
        store(y + vector * WIDTH, sum / (float)DIVISOR);
    }
{% else %}
        {{ "sums[get_local_id(0)] = sum" if WIDTH == 1 else "vstore%d(sum, get_local_id(0), sums)" % WIDTH }};
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const index_t first = share.block * COLUMNS * WIDTH;
    for (index_t lane = get_local_id(0); lane < min(COLUMNS * WIDTH, CHANNELS - first); lane += GROUP_SIZE) {
        float total = 0;
        _Pragma("unroll 8") for (int slice = 0; slice < SLICES; slice++) total += sums[slice * COLUMNS * WIDTH + lane];
        store_one(y + first + lane, total / (float)DIVISOR);
    }
{% endif %}
}
