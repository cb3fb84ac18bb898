{# The moments of the rounded results (common/moment_parts.cl), gathered while tile_store.cl writes them.

   A warp's vectors are 8 rows of 32 columns. They pass through 512 bytes of local memory, from which ldmatrix gives
   each lane the rows of one column. A work-group keeps its columns from tile to tile, so the lanes carry their moments
   until its image changes. It then writes one part: parts[image][work-group with these columns][filter]. #}
{% from "common/elements.cl" import pair_rounder with context %}
{% include "common/moment_parts.cl" %}
{{ pair_rounder("result_pair", epilogue.dtype) }}
#define CHUNKS (TILE_N / 32)

// `unwritten` is the first image that has no part of this work-group yet.
typedef struct { float pivot[CHUNKS], sum[CHUNKS], squares[CHUNKS], count; index_t unwritten; } Moments;

// Eight rows of a tile. Those that do not exist are read as the first that does, whose weight makes up for them.
typedef struct { shared_t line; float first_weight; bool exist, come_first; } Rows;

INLINE local uchar *moments_room(local uchar *room) { return room + STORE_BYTES - WARPS_M * 512; }

INLINE Rows take_rows(Warp warp, Moments *moments, bool exists, local uchar *room) {
    const uint lane = get_local_id(0) % 32, existing = ballot(warp, exists) & 0x11111111u;
    const uint wanted = lane / 8 * 2 + lane % 2, first = popcount(existing - 1 & ~existing) / 4 % 8;
    const uint row = existing >> 4 * wanted & 1 ? wanted : first;
    local uchar *const line = moments_room(room) + get_local_id(0) / 32 * 512 + row * 64 + lane % 8 / 2 * 16;
    const float count = popcount(existing);
    const Rows rows = { shared_address(line), count - 7, existing != 0, moments->count == 0 };
    moments->count += count;
    return rows;
}

INLINE uint4 rounded_results(float8 results) {
    return (uint4)(result_pair(results.s0, results.s1), result_pair(results.s2, results.s3),
                   result_pair(results.s4, results.s5), result_pair(results.s6, results.s7));
}

INLINE void add_rows(Warp warp, Moments *moments, int chunk, Rows rows, uint4 rounded, local uchar *room) {
    sync_warp();
    ((local uint4 *)moments_room(room))[get_local_id(0)] = rounded;
    sync_warp();
    const union { uint4 all; uint each[4]; } words = { load_matrices_transposed(warp, rows.line) };
    float sum = moments->sum[chunk], squares = moments->squares[chunk];
    UNROLL for (int row = 0; row < 8; row++) {
        const uint word = words.each[row / 2];
{% if epilogue.dtype == "bfloat16" %}
        const float value = as_float(row % 2 ? word & 0xffff0000u : word << 16);
{% else %}
        const float value = row % 2 ? widened_halves(word).y : widened_halves(word).x;
{% endif %}
        if (row == 0 && rows.come_first) moments->pivot[chunk] = value;
        const float gap = value - moments->pivot[chunk], weighted = row == 0 ? gap * rows.first_weight : gap;
        sum += weighted, squares = fma(weighted, gap, squares);
    }
    if (rows.exist) moments->sum[chunk] = sum, moments->squares[chunk] = squares;
}

INLINE float4 part_of(const Moments *moments, int chunk) {
    return (float4)(moments->pivot[chunk], moments->sum[chunk], moments->squares[chunk], moments->count);
}

// The pivots move to the means, so that a first value far from those costs no accuracy in later tiles.
INLINE void centre(Moments *moments) {
    if (moments->count == 0) return;
    const float share = native_recip(moments->count);
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const float4 part = about(part_of(moments, chunk), fma(moments->sum[chunk], share, moments->pivot[chunk]));
        moments->pivot[chunk] = part.x, moments->sum[chunk] = part.y, moments->squares[chunk] = part.z;
    }
}

// Writes this image's part, and empty ones for the images that the work-group skips on its way to the `next`.
INLINE void write_moments(Moments *moments, global float4 *parts, Sizes sizes, index_t first_column, index_t image,
                          index_t next, local uchar *room) {
    local float4 *const meeting = (local float4 *)moments_room(room);
    const uint id = get_local_id(0), across = CEIL_DIV(FILTERS, TILE_N);
    // This code runs seldom, so it is kept short: the chunks move up in their registers, and leave zeros.
    NO_UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        sync_multiplying_warps();
        meeting[id] = moments->count > 0 ? part_of(moments, 0) : (float4)(0);
        UNROLL for (int i = 0; i < CHUNKS; i++) {
            const float4 part = i + 1 < CHUNKS ? part_of(moments, i + 1) : (float4)(0);
            moments->pivot[i] = part.x, moments->sum[i] = part.y, moments->squares[i] = part.z;
        }
        sync_multiplying_warps();
        const index_t filter = first_column + chunk * 32 + id % 4 * 8 + id / 4;
        if (id >= 32 || filter >= FILTERS) continue;
        float weighted = 0, count = 0;
        UNROLL for (int i = 0; i < WARPS_M * 32; i += 32)
            weighted = fma(meeting[id + i].x, meeting[id + i].w, weighted), count += meeting[id + i].w;
        float4 all = (float4)(native_divide(weighted, fmax(count, 1.0f)), 0, 0, 0);
        _Pragma("unroll 4") for (int i = 0; i < WARPS_M * 32; i += 32) all = added(all, about(meeting[id + i], all.x));
        NO_UNROLL for (index_t each = moments->unwritten; each < next; each++)
            parts[(each * (WALKERS / across) + (uint)get_group_id(0) / across) * FILTERS + filter] =
                each == image ? all : (float4)(0);
    }
    sync_multiplying_warps();
    moments->count = 0, moments->unwritten = next;
}
