{# Moves accumulators between lanes, to where tile_store.cl's vectors are. Each exclusive or spreads both the writing
   and the reading over all banks. #}
{% set width = [STORE_WIDTH, 4] | min %}
INLINE void read_staged(acc_t *accumulators, int vector, int first, local const float *staged) {
    const float{{ width }} read = *(local const float{{ width }} *)staged;
{% for each in range(width) %}
    accumulators[place_of(vector, first + {{ each }})] = read.s{{ each }};
{% endfor %}
}

{% if ALONG_ROWS %}
INLINE uint staged_place(uint row, uint column) { return column % 16 * 64 + row ^ column / 2 % 4 * 8 ^ row / 32 * 4; }

// With a vector go the others of its 16 columns.
INLINE void stage(acc_t *accumulators, int vector, local float *room) {
    local float *const staged = room + get_local_id(0) / 128 * 1024;
    const uint id = get_local_id(0) % 128, row = id / 32 * 16 + id % 32 / 4;
    const int first = vector * STORE_WIDTH;
    if (first % 8) return;
    sync_four_warps();
    UNROLL for (int i = 0; i < 8; i++)
        staged[staged_place(row + i / 2 % 2 * 8, i / 4 * 8 + id % 4 * 2 + i % 2)] = accumulators[first + i];
    sync_four_warps();
    UNROLL for (int i = 0; i < 8; i += {{ width }}) {
        const uint2 start = start_of(i / STORE_WIDTH);
        read_staged(accumulators, vector + i / STORE_WIDTH, i % STORE_WIDTH,
                    staged + staged_place(start.x + i % STORE_WIDTH, start.y));
    }
}
{% else %}
INLINE uint staged_place(uint row, uint column) { return row * 32 + column ^ row % 4 * 8 ^ row % 2 * 4; }

INLINE void stage(acc_t *accumulators, int vector, local float *room) {
    local float *const staged = room + get_local_id(0) / 32 * 256;
    const uint row = get_local_id(0) % 32 / 4, lane = get_local_id(0) % 4;
    const Vector values = vector_of(accumulators, vector);
    sync_warp();
    UNROLL for (int i = 0; i < STORE_WIDTH; i += 2)
        *(local float2 *)(staged + staged_place(row, i * 4 + lane * 2)) = (float2)(values.each[i], values.each[i + 1]);
    sync_warp();
    UNROLL for (int i = 0; i < STORE_WIDTH; i += {{ width }})
        read_staged(accumulators, vector, i, staged + staged_place(row, lane * STORE_WIDTH + i));
}
{% endif %}
