// Depthwise convolution on tensor cores, channels last, in one pass down the rows (solvers/common/sliding_window.py).
//
// Eight results of a row are the 16 pixels under them times a banded matrix of one row of the filter. A work-group
// takes SLAB channels of 16 such blocks: BLOCKS side by side, in each of LINES strips. A warp keeps all the bands of
// two channels in registers. It multiplies each source row with every band, into sums that roll from tap to tap.
//
// Source rows wait in registers, DEPTH rows ahead. In local memory each pair of channels is a plane of words, for a
// row of the source and for one of the result.
//
// Needs 16-bit types, channels in multiples of 8, a stride and dilation of 1, zeros for padding, and TAPS_W <= 9.
{% from "common/elements.cl" import pair_rounder with context %}
{% from "common/epilogue.cl" import finisher, result_type with context %}
{{ result_type(epilogue) }}
{{ finisher("finish", epilogue, 2, true, true) }}
{{ pair_rounder("rounded", epilogue.dtype) }}
{% include "nvidia/warp.cl" %}

#define DEPTH 2
#define LINES (16 / BLOCKS)
#define LINE_PIXELS (BLOCKS * 8 + 8)
#define SOURCE_PIXELS (LINES * LINE_PIXELS)
#define STRIPS CEIL_DIV(RESULT_W, BLOCKS * 8)
// A work-item moves one chunk of eight channels. Each chunk's planes start in other banks.
#define CHUNKS (SLAB / 8)
#define PIECES CEIL_DIV(LINES * COPY_W, 128)
INLINE uint source_plane(uint pair) { return pair * SOURCE_PIXELS + pair / 4 * (32 / CHUNKS); }
INLINE uint result_plane(uint pair) { return pair * 128 + pair / 4 * (32 / CHUNKS); }
#define SOURCE_WORDS (SLAB / 2 * SOURCE_PIXELS + 32)
#define RESULT_WORDS (SLAB / 2 * 128 + 32)

// A pixel of a strip, whose offset is that in its image's first row.
typedef struct { index_t offset; uint place; bool exists; } Spot;

INLINE Spot source_spot(Sizes sizes, uindex_t first_strip, uint pixel) {
    uindex_t n = first_strip + pixel / COPY_W;
    const index_t left = ORIGIN_W + peel(&n, STRIPS) * BLOCKS * 8, w = max(left, (index_t)0) + pixel % COPY_W;
    return (Spot){ n * SOURCE_STRIDE_N + w * SOURCE_STRIDE_W, pixel / COPY_W * LINE_PIXELS + w - left,
                   pixel < LINES * COPY_W & n < BATCH & w < SOURCE_W & w - left < BLOCKS * 8 + TAPS_W - 1 };
}

INLINE Spot result_spot(Sizes sizes, uindex_t first_strip, uint pixel) {
    uindex_t n = first_strip + pixel / (BLOCKS * 8);
    const index_t w = peel(&n, STRIPS) * BLOCKS * 8 + pixel % (BLOCKS * 8);
    return (Spot){ n * RESULT_STRIDE_N + w * RESULT_STRIDE_W, pixel, n < BATCH & w < RESULT_W };
}

INLINE void fetch_row(uint4 held[PIECES], global const ushort *source, Sizes sizes, const Spot *spots, index_t h,
                      bool wanted) {
    UNROLL for (int i = 0; i < PIECES; i++) {
        held[i] = 0;
        if (spots[i].exists & within(h, SOURCE_H) & wanted)
            held[i] = *(global const uint4 *)(source + spots[i].offset + h * SOURCE_STRIDE_H);
    }
}

INLINE void stage_row(local uint *planes, const uint4 held[PIECES], const Spot *spots) {
    UNROLL for (int i = 0; i < PIECES; i++) {
        local uint *const first = planes + source_plane(get_local_id(0) % CHUNKS * 4) + spots[i].place;
        if (!spots[i].exists) continue;
        first[0] = held[i].x, first[SOURCE_PIXELS] = held[i].y;
        first[2 * SOURCE_PIXELS] = held[i].z, first[3 * SOURCE_PIXELS] = held[i].w;
    }
}

// A lane's part of GEMM K is four neighbouring pixels, in the source and in the band alike.
INLINE uint2 band_of(global const ushort *row, Sizes sizes) {
    ushort taps[4];
    UNROLL for (int i = 0; i < 4; i++) {
        const index_t tap = (index_t)(get_local_id(0) % 4 * 4 + i) - (index_t)(get_local_id(0) % 32 / 4);
        taps[i] = within(tap, TAPS_W) ? row[tap * W_STRIDE_W] : 0;
    }
    return (uint2)(upsample(taps[1], taps[0]), upsample(taps[3], taps[2]));
}

// One channel's halves of two pixels' words.
INLINE uint halves_of(uint first, uint second, int channel) {
{% if device.architecture.inline_ptx %}
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(channel ? 0x7632 : 0x5410));
    return first;
{% else %}
    return channel ? first >> 16 | (second & 0xffff0000u) : (first & 0xffffu) | second << 16;
{% endif %}
}

INLINE void multiply_row(Warp warp, acc_t sums[2][TAPS_H][4], const uint2 bands[2][TAPS_H], local const uint *plane) {
    const uint lane = get_local_id(0) % 32, block = lane / 4;
    uint4 words[2];
    UNROLL for (uint i = 0; i < 2; i++)
        words[i] = *(local const uint4 *)(plane + (block + i * 8 + (block + i * 8) / BLOCKS) * 8 + lane % 4 * 4);
    const uint4 even = (uint4)(words[0].x, words[1].x, words[0].z, words[1].z);
    const uint4 odd = (uint4)(words[0].y, words[1].y, words[0].w, words[1].w);
    const uint4 pixels[2] = { (uint4)({{ listed("halves_of(even.s#, odd.s#, 0)", range(4)) }}),
                              (uint4)({{ listed("halves_of(even.s#, odd.s#, 1)", range(4)) }}) };
    WARP_UNROLL for (int tap = TAPS_H - 1; tap >= 0; tap--)
        WARP_UNROLL for (int c = 0; c < 2; c++) {
            UNROLL for (int i = 0; i < 4; i++) sums[c][tap][i] = tap ? sums[c][tap - 1][i] : 0;
            mma(warp, sums[c][tap], pixels[c], bands[c][tap]);
        }
}

// Takes a warp's complete sums, those of the result row `h`, through the epilogue into its plane.
INLINE void finish_row(local uint *plane, const acc_t sums[2][TAPS_H][4], Result result, Sizes sizes,
                       uindex_t first_strip, index_t h, index_t channel, bool exists) {
    uint words[4];
    UNROLL for (int i = 0; i < 4; i++) {
        const Spot spot = result_spot(sizes, first_strip, i / 2 * 64 + get_local_id(0) % 32 * 2 + i % 2);
        const float2 pair = (float2)(sums[0][TAPS_H - 1][i], sums[1][TAPS_H - 1][i]);
        const index_t offset = spot.offset + h * RESULT_STRIDE_H + channel;
        const float2 value =
            finish_activate(result, channel, finish_steps(result, offset, channel, pair, spot.exists & exists));
        words[i] = rounded(value.x, value.y);
    }
    UNROLL for (int i = 0; i < 2; i++) ((local uint2 *)plane)[i * 32 + get_local_id(0) % 32] = vload2(i, words);
}

KERNEL void depthwise_rolling(global const ushort *restrict source, global const ushort *restrict w, RESULT_PARAMETERS,
                              Sizes sizes) {
    NEEDS_SM_90A;
    DECLARE_LARGE(uint, source_planes, 2 * SOURCE_WORDS, 16);
    DECLARE_LARGE(uint, result_planes, 2 * RESULT_WORDS, 16);
    DECLARE_WARP(warp);
    const Result result = RESULT;
    const uint id = get_local_id(0), pair = id / 32;
    uindex_t rest = get_group_id(0);
    const index_t slab = peel(&rest, CEIL_DIV(GROUPS, SLAB)) * SLAB, channel = slab + id % CHUNKS * 8;
    const index_t first_h = peel(&rest, CEIL_DIV(RESULT_H, ROWS)) * ROWS, top = ORIGIN_H + first_h;
    // Counted from `top`. Source row r completes the result row r - (TAPS_H - 1), which leaves in the next turn.
    const index_t first = clamp(-top, (index_t)0, (index_t)TAPS_H - 1);
    const index_t end = min(RESULT_H - first_h, ROWS) + TAPS_H - 1;

    Spot spots[PIECES], spot = result_spot(sizes, rest * LINES, id / CHUNKS);
    UNROLL for (int i = 0; i < PIECES; i++) spots[i] = source_spot(sizes, rest * LINES, i * 128 + id / CHUNKS);
    uint4 held[DEPTH][PIECES];
    UNROLL for (int i = 0; i < DEPTH; i++)
        fetch_row(held[i], source + channel, sizes, spots, top + first + i, first + i < end & channel < GROUPS);
    uint2 bands[2][TAPS_H];
    acc_t sums[2][TAPS_H][4] = { 0 };
    const index_t own = min(slab + (index_t)pair * 2, GROUPS - 2);
    UNROLL for (int i = 0; i < 2 * TAPS_H; i++)
        bands[i % 2][i / 2] = band_of(w + W_OFFSET + (own + i % 2) * W_STRIDE_GROUP + i / 2 * W_STRIDE_H, sizes);
    for (uint i = id; i < SOURCE_WORDS / 2; i += GROUP_SIZE) ((local uint4 *)source_planes)[i] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);

    NO_UNROLL for (index_t round = first; round <= end; round += DEPTH)
        WARP_UNROLL for (int turn = 0; turn < DEPTH; turn++) {
            const index_t r = round + turn;
            if (r > end) break;
            stage_row(source_planes + turn * SOURCE_WORDS, held[turn], spots);
            fetch_row(held[turn], source + channel, sizes, spots, top + r + DEPTH, r + DEPTH < end & channel < GROUPS);
            barrier(CLK_LOCAL_MEM_FENCE);
            multiply_row(warp, sums, bands, source_planes + turn * SOURCE_WORDS + source_plane(pair));
            if (r >= TAPS_H - 1)
                finish_row(result_planes + turn * RESULT_WORDS + result_plane(pair), sums, result, sizes,
                           rest * LINES, first_h + r - (TAPS_H - 1), own, r < end & own == slab + pair * 2);
            local const uint *const done =
                result_planes + (1 - turn) * RESULT_WORDS + result_plane(id % CHUNKS * 4) + spot.place;
            if (r >= TAPS_H & spot.exists & channel < GROUPS)
                *(global uint4 *)(result.out + spot.offset + (first_h + r - TAPS_H) * RESULT_STRIDE_H + channel) =
                    (uint4)({{ listed("done[# * 128]", range(4)) }});
        }
}
