{# A store ALONG_ROWS of 16-bit results with no residual. They are finished and ROUNDED before they change lanes, so
   half as many bytes pass through local memory: 32 columns at a time, each a line of its block's 64 rows. #}
{% from "common/elements.cl" import pair_rounder with context %}
{{ pair_rounder("result_pair", epilogue.dtype) }}
typedef {{ c_type("uint32", STORE_WIDTH // 2) }} rounded_t;

INLINE uint rounded_byte(uint row, uint column) { return column % 32 * 128 + (row * 2 ^ column % 8 * 16); }

INLINE float finished(const acc_t *accumulators, int i, Result result, Sizes sizes, Tile tile, local uchar *room) {
    const uint column = i / 4 * 8 + get_local_id(0) % 4 * 2 + i % 2;
    const float value = {{ "apply_steps(terms_in(room, result)" if epilogue.steps else "finish_steps(result" }},
                                    0, column, accumulators[i], true);
    return finish_activate(result, column_spot(sizes, tile, column).channel, value);
}

INLINE void store_rounded(acc_t accumulators[WARP_M][TILE_N / 2], Result result, Sizes sizes, Tile tile,
                          local uchar *room, Warp lanes) {
    local uchar *const staged = room + get_local_id(0) / 128 * 4096;
    const uint id = get_local_id(0) % 128, row = id / 32 * 16 + id / 8 % 2 * 8, column = id / 16 % 2 * 8 + id % 8;
    WARP_UNROLL for (int first = 0; first < TILE_N / 2; first += 16)
        WARP_UNROLL for (int m = 0; m < WARP_M; m++) {
{# A plain 16 lets clang unroll the loops below, and so keep the accumulators in registers. #}
            const int count = TILE_N % 32 ? min(16, TILE_N / 2 - first) : 16;
            uint words[8];
            UNROLL for (int i = 0; i < count; i += 2)
                words[i / 2] = result_pair(finished(accumulators[m], first + i, result, sizes, tile, room),
                                           finished(accumulators[m], first + i + 1, result, sizes, tile, room));
            sync_four_warps();
            WARP_UNROLL for (int i = 0; i < count; i += 8)
                store_matrices_transposed(lanes, shared_address(staged + rounded_byte(row, 2 * i + column)),
                                          words + i / 2);
            sync_four_warps();
            rounded_t vectors[16 / STORE_WIDTH];
            UNROLL for (int i = 0; i < count / STORE_WIDTH; i++)
                vectors[i] = *(local const rounded_t *)(staged + rounded_byte(start_of(i).x, start_of(i).y));
            UNROLL for (int i = 0; i < count / STORE_WIDTH; i++) {
                const Spot spot = spot_of(sizes, tile, m, first / STORE_WIDTH + i);
                if (spot.exists) *(global rounded_t *)(result.out + spot.offset) = vectors[i];
            }
        }
}
