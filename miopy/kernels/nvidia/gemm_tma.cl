// A sliding window as an implicit GEMM on Hopper, in work-groups that stay and walk over the tiles.
//
// The rows of a tile are a box of pixels: BOX_W x BOX_H x BOX_D in BOX_N images. In local memory a pixel is one line of
// LINE_BYTES of its channels. Along the last HALO axes the box is loaded with the filter's reach, as LOADED_W x
// LOADED_H, and each tap reads it from another starting line:
//
//      0  1  2  3  4  5  6  7 | 8  9      Eight rows of the tile are eight consecutive lines, and the next eight start
//     10 11 12 13 14 15 16 17 |18 19      GROUP_LINES on. Here that is 10, and tap (1, 2) starts from line 12.
//     20 21 22 ...                        Rows that fall on the halo are not stored.
//
// Pixels and weights each have a ring of slots. If a slot of weights has all the taps of a box, the two are JOINT, and
// share their signals. STATIONARY weights fit whole, and are loaded once. Columns are filters, or with COLUMN_PHASES
// each filter's stride phases along W. `maps` is 256 bytes of scratch for each work-group.
//
// With few filters, reading the pixels takes longer than multiplying them. So ROLLED_TAPS along D can stand side by
// side in one wide product. A work-group then walks along D, and loads each plane once. The sums move on by one tap
// from plane to plane, and those of the last tap are a result.
{% from "common/epilogue.cl" import result_type with context %}
{{ result_type(epilogue) }}
{% include "nvidia/ring.cl" %}
{% include "nvidia/gemm_tma_loads.cl" %}

#define SUMS (ROLLED_TAPS * TILE_N / 2)
#define FOR_EACH_SUM(m, i) WARP_UNROLL for (int m = 0; m < WARP_M; m++) WARP_UNROLL for (int i = SUMS - 1; i >= 0; i--)

typedef struct { index_t offset, channel; bool exists; } Spot;

INLINE uint first_line(uint block) { return block % BLOCKS_W * BLOCK_W + block / BLOCKS_W * BLOCK_LINES; }

INLINE Spot row_spot(Sizes sizes, Tile tile, uint block, uint row) {
    uindex_t line = first_line(block) + row / 8 * GROUP_LINES + row % 8;
    const index_t box_w = peel(&line, LOADED_W), box_h = peel(&line, LOADED_H), box_d = peel(&line, BOX_D);
    const index_t w = FIRST_W + (tile.w + box_w) * PHASES_W, h = FIRST_H + (tile.h + box_h) * PHASES_H;
    const index_t d = FIRST_D + (tile.d + box_d) * PHASES_D, n = tile.n + line;
    const index_t offset = n * RESULT_STRIDE_N + d * RESULT_STRIDE_D + h * RESULT_STRIDE_H + w * RESULT_STRIDE_W;
    const bool is_in_box = (OVERLAPS || box_w < BOX_W) & box_h < BOX_H & line < BOX_N;
    const bool is_in_result = n < BATCH & d < RESULT_D & h < RESULT_H & w < RESULT_W;
    return (Spot){ offset + tile.split * SPLIT_STRIDE, 0, is_in_box & is_in_result };
}

INLINE Spot column_spot(Sizes sizes, Tile tile, uint place) {
    const uindex_t column = tile.column + place;
    const bool exists = COLUMNS % TILE_N == 0 || column < COLUMNS;
    const index_t filter = tile.group * FILTERS + column / COLUMN_PHASES;
    return (Spot){ filter * RESULT_STRIDE_C + column % COLUMN_PHASES, exists ? filter : 0, exists };
}

// Memory is slow to take part of a sector. So where the result's planes start inside one, blocks overlap by a sector's
// 16 pixels, and each stores the sectors that start in its first BLOCK_W rows.
INLINE bool owns(Tile tile, uint block, int row, Spot of_row, Spot of_column) {
    const int start = row - (int)((uindex_t)(of_row.offset + of_column.offset) % 16);
    return !OVERLAPS || start < BLOCK_W & (start >= 0 | tile.w + block == 0);
}

{% include "nvidia/tile_store.cl" %}

// `line` is where the tap starts in the box. The product is added, or made `anew`.
INLINE void multiply_tap(acc_t sums[WARP_M][SUMS], const Descriptor *blocks, uint line, Descriptor weights, bool anew) {
    WARP_UNROLL for (int part = 0; part < LINE_BYTES / 32; part++)
        WARP_UNROLL for (int m = 0; m < WARP_M; m++) {
            const Descriptor a = moved(blocks[m], line * LINE_BYTES + part * (PIXELS_TRANSPOSED ? 2048 : 32));
            const Descriptor b = moved(weights, part * (WEIGHTS_TRANSPOSED ? 2048 : 32));
            if (anew && part == 0) wgmma_anew(sums[m], a, b);
            else wgmma(sums[m], a, b);
        }
}

#define FOR_EACH_STEP(h, w) \
    NO_UNROLL for (int h = 0; h < INNER_H; h += SLOT_H) NO_UNROLL for (int w = 0; w < INNER_W; w += SLOT_W)
#define SLOTS_BYTES (PIXEL_STAGES * PIXEL_BYTES + WEIGHT_STAGES * WEIGHT_BYTES)
#define LANDED_BYTES (REWRITERS ? PIXEL_STAGES * 8 : 0)

KERNEL void gemm_tma(global const element_t *source, global const element_t *w,
                     {{ "global const float *input_scale, global const float *input_shift," * INPUT_TERMS }}
                     global uchar *maps, {{ "global float4 *parts, " * MOMENTS }}RESULT_PARAMETERS, Sizes sizes) {
    NEEDS_SM_90A;
    DECLARE_TILES(memory, SLOTS_BYTES + STORE_BYTES + 256 + (PIXEL_STAGES + WEIGHT_STAGES) * 16 + LANDED_BYTES);
    local uchar *const room = memory + SLOTS_BYTES;
    local uint *const drafts = (local uint *)(room + STORE_BYTES);
    const shared_t signals = shared_address((local uchar *)drafts + 256);
    Ring pixels = { shared_address(memory), signals, PIXEL_STAGES, PIXEL_BYTES, 0, 0 };
    Ring weights = { pixels.slots + PIXEL_STAGES * PIXEL_BYTES, signals + (JOINT ? 0 : PIXEL_STAGES * 16),
                     WEIGHT_STAGES, WEIGHT_BYTES, 0, 0 };
    const uint id = get_local_id(0), warp = warp_number();
    {{ "DECLARE_WARP(lanes);" if MOMENTS or ROUNDED or PIECE_W else "" }}
{% if REWRITERS and not PIECE_W %}
    const InputVectors vectors = { {{ "input_scale, input_shift" if INPUT_TERMS else "0" }} };
{% endif %}
    const bool copies = warp == WARPS_M || !SPECIALISED;

    init_ring(pixels, (GATHERERS ? GATHERERS : REWRITERS ? REWRITERS / 32 : 1) + JOINT);
    if (REWRITERS && id < PIXEL_STAGES) init_signal(landed_signal(pixels) + id * 8, 1);
    if (!JOINT) init_ring(weights, 1);
    if (copies) {
        draft_map(drafts, weight_tensor(w, sizes));
        {{ "" if GATHERERS else "draft_map(drafts + 32, pixel_tensor(source, sizes));" }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    await_earlier_kernel();

    TensorMap weight_map, pixel_map;
    if (copies) {
        maps += get_group_id(0) * 256;
        weight_map = send_map(maps, drafts, weight_tensor(w, sizes));
        {{ "" if GATHERERS else "pixel_map = send_map(maps + 128, drafts + 32, pixel_tensor(source, sizes));" }}
        await_maps(maps, GATHERERS ? 1 : 2);
    }
    if (SPECIALISED && warp >= WARPS_M) {
        GIVE_REGISTERS(LOADING_REGISTERS);
        if (id == WARPS_M * 32)
            FOR_EACH_TILE(number) {
                const Tile tile = enter_tile(&sizes, number);
                NO_UNROLL for (index_t box = tile.first_box; box < tile.end_box; box++, pixels = advanced(pixels)) {
                    const Corner corner = locate_box(sizes, tile, box);
                    {{ "" if GATHERERS else "load_pixels(pixels, pixel_map, corner);" }}
                    if (!STATIONARY || IS_FIRST(number))
                        FOR_EACH_STEP(tap_h, tap_w) {
                            load_weights(weights, weight_map, sizes, tile, corner, tap_h, tap_w);
                            weights = advanced(weights);
                        }
                }
            }
{% if GATHERERS or REWRITERS %}
        if (warp > WARPS_M)
            FOR_EACH_TILE(number) {
                const Tile tile = enter_tile(&sizes, number);
                NO_UNROLL for (index_t box = tile.first_box; box < tile.end_box; box++, pixels = advanced(pixels))
{% if GATHERERS %}
                    gather_pixels(pixels, memory, source, sizes, locate_box(sizes, tile, box), id - WARPS_M * 32 - 32);
{% elif PIECE_W %}
                    transpose_pixels(pixels, lanes, id - WARPS_M * 32 - 32);
{% else %}
                    activate_pixels(pixels, memory, vectors, sizes, locate_box(sizes, tile, box),
                                    id - WARPS_M * 32 - 32);
{% endif %}
            }
{% endif %}
        return;
    }

    TAKE_REGISTERS(MULTIPLYING_REGISTERS);
    const Result result = RESULT;
    {{ "Moments moments = { 0 };" * MOMENTS }}
    {{ "acc_t sums[WARP_M][SUMS] = { 0 };" * (ROLLED_TAPS > 1) }}
    FOR_EACH_TILE(number) {
        const Tile tile = enter_tile(&sizes, number);
        acc_t accumulators[WARP_M][TILE_N / 2];
        start_tile(accumulators, result, sizes, tile, room);
{% if PROMOTES %}
        // wgmma keeps too few bits of a float8 product's sums, so each step's are added up outside it.
        acc_t sums[WARP_M][SUMS];
{% elif ROLLED_TAPS > 1 %}
        FOR_EACH_SUM(m, i) sums[m][i] = i < TILE_N / 2 ? 0 : sums[m][i - TILE_N / 2];
{# Or some would move after the first wgmma, which the assembler would then wait for. #}
        FOR_EACH_SUM(m, i) pin_accumulator(&sums[m][i]);
{% else %}
#define sums accumulators
{% endif %}
        NO_UNROLL for (index_t box = tile.first_box; box < tile.end_box; box++, pixels = advanced(pixels)) {
            Descriptor blocks[WARP_M];
            WARP_UNROLL for (int m = 0; m < WARP_M; m++)
                blocks[m] = settled(describe(slot_of(pixels) + first_line(block_of(warp, m)) * LINE_BYTES,
                                             PIXELS_TRANSPOSED ? 128 : LINE_BYTES,
                                             PIXELS_TRANSPOSED ? 1024 : GROUP_LINES * LINE_BYTES, 64 * LINE_BYTES));
            await_filled(pixels);
            FOR_EACH_STEP(tap_h, tap_w) {
                const bool opens_box = tap_h + tap_w == 0, opens_tile = opens_box && box == tile.first_box;
{% if not SPECIALISED %}
                const Corner corner = locate_box(sizes, tile, box);
                barrier(CLK_LOCAL_MEM_FENCE);
{% if GATHERERS %}
                if (opens_box && id < GATHERERS) gather_pixels(pixels, memory, source, sizes, corner, id);
{% else %}
                if (opens_box && id == 0) load_pixels(pixels, pixel_map, corner);
{% endif %}
                if (id == 0 && (!STATIONARY || IS_FIRST(number)))
                    load_weights(weights, weight_map, sizes, tile, corner, tap_h, tap_w);
                barrier(CLK_LOCAL_MEM_FENCE);
{% if PIECE_W %}
                if (opens_box) transpose_pixels(pixels, lanes, id);
{% elif REWRITERS %}
                if (opens_box && id < REWRITERS) activate_pixels(pixels, memory, vectors, sizes, corner, id);
                barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
{% endif %}
                if (!JOINT && (!STATIONARY || IS_FIRST(number))) await_filled(weights);
                const uint weight_line = WEIGHTS_TRANSPOSED ? 128 : LINE_BYTES;
                const Descriptor first = describe(slot_of(weights), weight_line, 8 * weight_line, 64 * LINE_BYTES);
                wgmma_fence();
                WARP_UNROLL for (int tap = 0; tap < SLOT_H * SLOT_W; tap++) {
                    const uint line = (tap_h + tap / SLOT_W) * TAP_STEP_H * LOADED_W
                                      + (tap_w + tap % SLOT_W) * TAP_STEP_W + SKIPPED_LINES;
                    multiply_tap(sums, blocks, line, moved(first, tap * TAP_BYTES), PROMOTES && tap == 0);
                    if (tap > 0) continue;
                    // With one tap under way, the slots of the step before can go.
                    wgmma_commit();
                    WGMMA_WAIT(1);
                    if (opens_box && !opens_tile) release_previous(pixels);
                    if (!JOINT && !STATIONARY && !opens_tile) release_previous(weights);
                }
                if (SLOT_H * SLOT_W > 1) wgmma_commit();
{% if PROMOTES %}
                WGMMA_WAIT(0);
                FOR_EACH_ACCUMULATOR(m, i) pin_accumulator(&sums[m][i]), accumulators[m][i] += sums[m][i];
{% endif %}
                weights = advanced(weights);
            }
        }
        WGMMA_WAIT(0);
        if (tile.first_box < tile.end_box) {
            release_previous(pixels);
            if (!JOINT && !STATIONARY) release_previous(weights);
        }
{% if ROLLED_TAPS > 1 %}
        FOR_EACH_SUM(m, i) pin_accumulator(&sums[m][i]);
        FOR_EACH_ACCUMULATOR(m, i) accumulators[m][i] = sums[m][SUMS - TILE_N / 2 + i];
{% endif %}
        // Located afresh, or the offsets of start_tile would take up registers all through the loop.
        const Tile done = enter_tile(&sizes, unknown(number));
        store_tile(accumulators, result, sizes, done, room{{ ", lanes" * (MOMENTS or ROUNDED) }}
                   {{- ", &moments" * MOMENTS }});
{% if MOMENTS %}
        const index_t image = IMAGES > 1 ? done.n : 0;
        const index_t next =
            number + TILE_STEP >= END_TILE ? IMAGES : IMAGES > 1 ? locate_tile(sizes, number + TILE_STEP).n : 0;
        if (next > image) write_moments(&moments, parts, sizes, done.column, image, next, room);
{% endif %}
    }
}
