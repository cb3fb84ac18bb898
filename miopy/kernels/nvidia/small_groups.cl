// Grouped and depthwise convolution on tensor cores, channels last (solvers/common/sliding_window.py).
//
// A warp owns 16 filters. They read 16 channels, or the 32 of their group, so several small groups share one
// instruction, with zeros for weights that would cross groups. The warp keeps those weights in registers. A work-group
// stages SLAB channels of the input under TILE_H x TILE_W results once, and walks over many such tiles.
//
// Needs a 16-bit type, as many filters as channels in a group, that number a power of two up to 32, and a
// multiple of 8 channels in all. Buffers are aligned to 16 bytes.
{% from "common/elements.cl" import wrapper with context %}
{% from "common/epilogue.cl" import finisher, result_type with context %}
{{ result_type(epilogue) }}
{{ finisher("finish_vector", epilogue, STORE_WIDTH, true, true) }}
{{ wrapper(padding_mode) }}
{% include "nvidia/warp.cl" %}

#define TAPS (TAPS_H * TAPS_W)
#define STEPS CEIL_DIV(CHANNELS, 16)
#define CHUNKS (SLAB / 8)
// One chunk of padding moves each pixel to other banks.
#define PIXEL_BYTES (SLAB * 2 + 16)
#define TILE_PIXELS (TILE_H * TILE_W)
#define WARPS_N (SLAB / 16)
#define WARPS_M (GROUP_SIZE / 32 / WARPS_N)

// The last slab may reach past them.
INLINE bool is_channel(Sizes sizes, index_t channel) { return WHOLE_SLABS || channel < GROUPS * CHANNELS; }

INLINE ushort weight(global const ushort *tap, Sizes sizes, uindex_t filter, uindex_t channel) {
    if (filter / CHANNELS != channel / CHANNELS || !is_channel(sizes, filter)) return 0;
    return tap[filter / CHANNELS * W_STRIDE_GROUP + filter % CHANNELS * W_STRIDE_FILTER
               + channel % CHANNELS * W_STRIDE_CHANNEL];
}

INLINE void stage_patch(shared_t patch, global const ushort *image, Sizes sizes, index_t slab, index_t tile_h,
                        index_t tile_w) {
    // The group's size is a multiple of CHUNKS, so an item keeps to one chunk of the slab.
    const uint chunk = (uint)get_local_id(0) % CHUNKS;
    _Pragma("unroll 2") for (uint pixel = (uint)get_local_id(0) / CHUNKS; pixel < PATCH_H * PATCH_W;
                             pixel += GROUP_SIZE / CHUNKS) {
        const index_t h = wrap(ORIGIN_H + tile_h * STEP_H + (index_t)(pixel / PATCH_W), SOURCE_H);
        const index_t w = wrap(ORIGIN_W + tile_w * STEP_W + (index_t)(pixel % PATCH_W), SOURCE_W);
        copy_async16(patch + pixel * PIXEL_BYTES + chunk * 16,
                     image + h * SOURCE_STRIDE_H + w * SOURCE_STRIDE_W + chunk * 8,
                     within(h, SOURCE_H) & within(w, SOURCE_W) & is_channel(sizes, slab + chunk * 8));
    }
}

typedef struct { index_t n, h, w; } Tile;

INLINE Tile locate_tile(Sizes sizes, uindex_t number) {
    Tile tile;
    tile.w = peel(&number, CEIL_DIV(RESULT_W, TILE_W)) * TILE_W;
    tile.h = peel(&number, CEIL_DIV(RESULT_H, TILE_H)) * TILE_H;
    tile.n = number;
    return tile;
}

INLINE void fetch_tile(shared_t patch, global const ushort *source, Sizes sizes, index_t slab, uindex_t number) {
    const Tile tile = locate_tile(sizes, number);
    if (number < TILES) stage_patch(patch, source + slab + tile.n * SOURCE_STRIDE_N, sizes, slab, tile.h, tile.w);
    commit_copies();
}

KERNEL void small_groups(global const ushort *restrict source, global const ushort *restrict w, RESULT_PARAMETERS,
                         Sizes sizes) {
    NEEDS_SM_90A;
    typedef uchar patch_t[PATCH_H * PATCH_W * PIXEL_BYTES];
    DECLARE_LARGE(patch_t, patches, BUFFERS, 16);
    DECLARE_WARP(warp);
    const Result result = RESULT;
    const uint lane = get_local_id(0) % 32, warp_n = get_local_id(0) / 32 % WARPS_N,
               warp_m = get_local_id(0) / 32 / WARPS_N;
    uindex_t walker = get_group_id(0);
    const index_t slab = peel(&walker, CEIL_DIV(GROUPS * CHANNELS, SLAB)) * SLAB, first_filter = slab + warp_n * 16;
    const uint first_channel = warp_n / STEPS * STEPS * 16;
    fetch_tile(shared_address(patches[0]), source, sizes, slab, walker);

    uint2 filters[TAPS * STEPS][2];
    WARP_UNROLL for (int i = 0; i < TAPS * STEPS * 2; i++) {
        const int tap = i / 2 / STEPS;
        global const ushort *taps = w + W_OFFSET + tap / TAPS_W * W_STRIDE_H + tap % TAPS_W * W_STRIDE_W;
        const index_t filter = first_filter + column_on_line(i % 2 * 8 + lane / 4, STORE_WIDTH);
        const index_t c = slab + first_channel + i / 2 % STEPS * 16 + lane % 4 * 2;
        filters[i / 2][i % 2] = (uint2)(upsample(weight(taps, sizes, filter, c + 1), weight(taps, sizes, filter, c)),
                                        upsample(weight(taps, sizes, filter, c + 9),
                                                 weight(taps, sizes, filter, c + 8)));
    }

    int buffer = 0;
    NO_UNROLL for (uindex_t number = walker; number < TILES; number += WALKERS, buffer = (buffer + 1) % BUFFERS) {
        const Tile tile = locate_tile(sizes, number);
        AWAIT_COPIES(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (BUFFERS == 2) fetch_tile(shared_address(patches[buffer ^ 1]), source, sizes, slab, number + WALKERS);

        NO_UNROLL for (uint round = 0; round < TILE_PIXELS; round += WARPS_M * 16) {
            const uint first_pixel = round + warp_m * 16, named = min(first_pixel + lane % 16, (uint)TILE_PIXELS - 1);
            if (SKIPS_IDLE_WARPS && first_pixel >= TILE_PIXELS) break;
            const shared_t corner = shared_address(patches[buffer]) + first_channel * 2 + lane / 16 * 16
                                  + (named / TILE_W * STEP_H * PATCH_W + named % TILE_W * STEP_W) * PIXEL_BYTES;
            acc_t accumulators[8] = { 0 };
            WARP_UNROLL for (int i = 0; i < TAPS * STEPS; i++) {
                const int element = i / STEPS / TAPS_W * TAP_STEP_H * PATCH_W + i / STEPS % TAPS_W * TAP_STEP_W;
                const uint4 pixels = load_matrices(warp, corner + element * PIXEL_BYTES + i % STEPS * 32);
                mma(warp, accumulators, pixels, filters[i][0]);
                mma(warp, accumulators + 4, pixels, filters[i][1]);
            }
            WARP_UNROLL for (int m = 0; m < 2; m++) {
                const uint pixel = first_pixel + m * 8 + lane / 4;
                const index_t h = tile.h + pixel / TILE_W, column = tile.w + pixel % TILE_W,
                              filter = first_filter + lane % 4 * 4;
                const acc_t *first = accumulators + m * 2;
                if (pixel < TILE_PIXELS && h < RESULT_H && column < RESULT_W && is_channel(sizes, filter))
                    finish_vector(result,
                                  tile.n * RESULT_STRIDE_N + h * RESULT_STRIDE_H + column * RESULT_STRIDE_W + filter,
                                  filter, LANE_ACCUMULATORS(first));
            }
        }
        if (BUFFERS == 1 && number + WALKERS < TILES) {
            barrier(CLK_LOCAL_MEM_FENCE);
            fetch_tile(shared_address(patches[0]), source, sizes, slab, number + WALKERS);
        }
    }
}
