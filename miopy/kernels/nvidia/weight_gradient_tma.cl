// The gradient of the weights on Hopper: (taps, channels) x filters, summed over the pixels, a box of them at a step.
//
// In local memory a pixel is one line, of x's channels or of dy's, so wgmma reads both tiles transposed. The rows of a
// tile are atoms: a line's channels under one tap. A slot holds X_BOXES boxes of x. With a halo, as in gemm_tma.cl, one
// box is INNER_TAPS atoms, each from another starting line.
//
// A tile keeps to one band of whole groups, whose are the CHANNELS and the FILTERS. Small groups share a band, and so
// an instruction; the products of one's channels with another's filters are not stored.
//
// Needs channels last. `maps` is 256 bytes of scratch for each work-group.
{% from "common/epilogue.cl" import result_type with context %}
{{ result_type(epilogue) }}
{% include "nvidia/ring.cl" %}

#define PER_LINE (LINE_BYTES / 2)
#define PER_DY_LINE (DY_LINE_BYTES / 2)
#define INNER_TAPS (INNER_D * INNER_H * INNER_W)
#define CHUNKS CEIL_DIV(CHANNELS, PER_LINE)
#define ALL_X_BOXES (CHUNKS * TAPS_D * TAPS_H * TAPS_W / INNER_TAPS)
#define PIXELS (BOX_W * BOX_H * BOX_D * BOX_N)
#define DY_BOXES CEIL_DIV(TILE_N, PER_DY_LINE)
#define STEPS \
    (CEIL_DIV(RESULT_W, BOX_W) * CEIL_DIV(RESULT_H, BOX_H) * CEIL_DIV(RESULT_D, BOX_D) * CEIL_DIV(BATCH, BOX_N))

typedef struct { index_t filter, x_box, band, split, first_step, end_step; } Tile;
// Its `channel` is a group of the band.
typedef struct { index_t offset, channel; bool exists; } Spot;

INLINE Tile locate_tile(Sizes sizes, uindex_t number) {
    Tile tile;
    tile.filter = peel(&number, CEIL_DIV(FILTERS, TILE_N)) * TILE_N;
    tile.x_box = peel(&number, CEIL_DIV(ALL_X_BOXES, X_BOXES)) * X_BOXES;
    tile.band = peel(&number, CEIL_DIV(ALL_FILTERS, FILTERS));
    tile.split = number;
    tile.first_step = (ulong)STEPS * number / SPLITS, tile.end_step = (ulong)STEPS * (number + 1) / SPLITS;
    return tile;
}

typedef struct { index_t channel, w, h, d; } Atom;

// The first channel and the tap of one atom of a box of x.
INLINE Atom locate_atom(Sizes sizes, uindex_t x_box, uindex_t inner) {
    Atom atom;
    atom.channel = peel(&x_box, CHUNKS) * PER_LINE;
    atom.w = peel(&x_box, TAPS_W / INNER_W) + peel(&inner, INNER_W);
    atom.h = peel(&x_box, TAPS_H / INNER_H) + peel(&inner, INNER_H);
    atom.d = x_box + inner;
    return atom;
}

INLINE Spot row_spot(Sizes sizes, Tile tile, uint block, uint row) {
    const uint number = (block * 64 + row) / PER_LINE, x_box = number / INNER_TAPS;
    const Atom atom = locate_atom(sizes, tile.x_box + x_box, number % INNER_TAPS);
    const index_t channel = atom.channel + row % PER_LINE, tap = (atom.d * TAPS_H + atom.h) * TAPS_W + atom.w;
    const index_t group = BANDED ? (uindex_t)channel / GROUP_CHANNELS : 0;
    return (Spot){ tile.split * SPLIT_STRIDE + (tap - group) * GROUP_CHANNELS + channel, group,
                   x_box < X_BOXES & tile.x_box + x_box < ALL_X_BOXES & channel < CHANNELS };
}

INLINE Spot column_spot(Sizes sizes, Tile tile, uint place) {
    const uindex_t filter = tile.filter + place, of_all = tile.band * FILTERS + filter;
    return (Spot){ of_all * (TAPS_D * TAPS_H * TAPS_W * GROUP_CHANNELS), BANDED ? filter / GROUP_FILTERS : 0,
                   (FILTERS % TILE_N == 0 || filter < FILTERS) & (!BANDED || of_all < ALL_FILTERS) };
}

INLINE bool owns(Tile tile, uint block, int row, Spot of_row, Spot of_column) {
    return of_row.channel == of_column.channel;
}

{% include "nvidia/tile_store.cl" %}

INLINE uint line_of(uint d, uint h, uint w) { return (d * LOADED_H + h) * LOADED_W + w; }

// Where an atom of the tile starts in a slot. Those past the last repeat it.
INLINE uint atom_byte(uint number) {
    uindex_t rest = min(number, X_BOXES * INNER_TAPS - 1u);
    const uint w = peel(&rest, INNER_W), h = peel(&rest, INNER_H), d = peel(&rest, INNER_D);
    return rest * X_BOX_BYTES + line_of(d * TAP_STEP_D, h * TAP_STEP_H, w * TAP_STEP_W) * LINE_BYTES;
}

// The same for one pixel of the box, from its atom's start.
INLINE uint pixel_byte(uindex_t pixel) {
    const uint w = peel(&pixel, BOX_W), h = peel(&pixel, BOX_H), d = peel(&pixel, BOX_D);
    return line_of(pixel * LOADED_D + d, h, w) * LINE_BYTES;
}

INLINE Tensor x_tensor(global const element_t *x, Sizes sizes) {
    return (Tensor){ x, { ALL_CHANNELS, SOURCE_W, SOURCE_H, SOURCE_D, BATCH },
                     { 1, SOURCE_STRIDE_W, SOURCE_STRIDE_H, SOURCE_STRIDE_D, SOURCE_STRIDE_N },
                     { PER_LINE, LOADED_W, LOADED_H, LOADED_D, BOX_N }, { 1, STEP_W, STEP_H, STEP_D, 1 } };
}

INLINE Tensor dy_tensor(global const element_t *dy, Sizes sizes) {
    return (Tensor){ dy, { ALL_FILTERS, RESULT_W, RESULT_H, RESULT_D, BATCH },
                     { 1, RESULT_STRIDE_W, RESULT_STRIDE_H, RESULT_STRIDE_D, RESULT_STRIDE_N },
                     { PER_DY_LINE, BOX_W, BOX_H, BOX_D, BOX_N }, { 1, 1, 1, 1, 1 } };
}

// Each lane of the loading warp copies one box, of dy or of x, whose `atom` it has worked out for the whole tile.
INLINE void load_step(Ring ring, TensorMap x, TensorMap dy, Sizes sizes, Tile tile, Atom atom, uindex_t step) {
    const uint lane = get_local_id(0) % 32;
    const index_t w = peel(&step, CEIL_DIV(RESULT_W, BOX_W)) * BOX_W;
    const index_t h = peel(&step, CEIL_DIV(RESULT_H, BOX_H)) * BOX_H;
    const index_t d = peel(&step, CEIL_DIV(RESULT_D, BOX_D)) * BOX_D, n = step * BOX_N;
    await_free(ring);
    if (lane < X_BOXES) {
        arrive_announcing(filled_signal(ring), LOADED_W * LOADED_H * LOADED_D * BOX_N * LINE_BYTES);
        copy_box(slot_of(ring) + lane * X_BOX_BYTES, x, tile.band * CHANNELS + atom.channel,
                 ORIGIN_W + w * STEP_W + atom.w * TAP_STEP_W, ORIGIN_H + h * STEP_H + atom.h * TAP_STEP_H,
                 ORIGIN_D + d * STEP_D + atom.d * TAP_STEP_D, n, filled_signal(ring));
    } else {
        arrive_announcing(filled_signal(ring), PIXELS * DY_LINE_BYTES);
        copy_box(slot_of(ring) + X_BOXES * X_BOX_BYTES + (lane - X_BOXES) * PIXELS * DY_LINE_BYTES, dy,
                 tile.band * FILTERS + tile.filter + (lane - X_BOXES) * PER_DY_LINE, w, h, d, n, filled_signal(ring));
    }
}

KERNEL void weight_gradient_tma(global const element_t *dy, global const element_t *x, global uchar *maps,
                                RESULT_PARAMETERS, Sizes sizes) {
    NEEDS_SM_90A;
    dy += DY_FIRST, x += X_FIRST;
    DECLARE_TILES(memory, STAGES * SLOT_BYTES + STORE_BYTES + 256 + STAGES * 16);
    local uchar *const room = memory + STAGES * SLOT_BYTES;
    local uint *const drafts = (local uint *)(room + STORE_BYTES);
    Ring ring = { shared_address(memory), shared_address((local uchar *)drafts + 256), STAGES, SLOT_BYTES, 0, 0 };
    const uint id = get_local_id(0), warp = warp_number();
    const bool copies = warp == WARPS_M || !SPECIALISED;

    init_ring(ring, X_BOXES + DY_BOXES);
    if (copies) draft_map(drafts, x_tensor(x, sizes)), draft_map(drafts + 32, dy_tensor(dy, sizes));
    barrier(CLK_LOCAL_MEM_FENCE);
    await_earlier_kernel();

    TensorMap x_map, dy_map;
    if (copies) {
        maps += get_group_id(0) * 256;
        x_map = send_map(maps, drafts, x_tensor(x, sizes));
        dy_map = send_map(maps + 128, drafts + 32, dy_tensor(dy, sizes));
        await_maps(maps, 2);
    }
    if (SPECIALISED && warp >= WARPS_M) {
        GIVE_REGISTERS(LOADING_REGISTERS);
        if (id - WARPS_M * 32 < X_BOXES + DY_BOXES)
            NO_UNROLL for (uindex_t number = get_group_id(0); number < TILES; number += WALKERS) {
                const Tile tile = locate_tile(sizes, number);
                const Atom atom = locate_atom(sizes, tile.x_box + id % 32, 0);
                NO_UNROLL for (index_t step = tile.first_step; step < tile.end_step; step++, ring = advanced(ring))
                    load_step(ring, x_map, dy_map, sizes, tile, atom, step);
            }
        return;
    }

    TAKE_REGISTERS(MULTIPLYING_REGISTERS);
    const Result result = RESULT;
    {{ "DECLARE_WARP(lanes);" * ROUNDED }}
    NO_UNROLL for (uindex_t number = get_group_id(0); number < TILES; number += WALKERS) {
        const Tile tile = locate_tile(sizes, number);
        acc_t accumulators[WARP_M][TILE_N / 2];
        start_tile(accumulators, result, sizes, tile, room);
        NO_UNROLL for (index_t step = tile.first_step; step < tile.end_step; step++, ring = advanced(ring)) {
{% if not SPECIALISED %}
            barrier(CLK_LOCAL_MEM_FENCE);
            if (id < X_BOXES + DY_BOXES)
                load_step(ring, x_map, dy_map, sizes, tile, locate_atom(sizes, tile.x_box + id, 0), step);
            barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
            const Descriptor b = describe(slot_of(ring) + X_BOXES * X_BOX_BYTES, DY_LINE_BYTES, 8 * DY_LINE_BYTES,
                                          PIXELS * DY_LINE_BYTES);
            Descriptor blocks[WARP_M];
            WARP_UNROLL for (int m = 0; m < WARP_M; m++) {
                const uint atom = block_of(warp, m) * (64 / PER_LINE), start = atom_byte(atom);
                const uint next = PER_LINE == 64 ? start : atom_byte(atom + 1);
                blocks[m] = settled(describe(slot_of(ring) + start, LINE_BYTES, pixel_byte(8), next - start));
            }
            await_filled(ring);
            wgmma_fence();
            WARP_UNROLL for (int pixel = 0; pixel < PIXELS; pixel += 16) {
                WARP_UNROLL for (int m = 0; m < WARP_M; m++)
                    wgmma(accumulators[m], moved(blocks[m], pixel_byte(pixel)), moved(b, pixel * DY_LINE_BYTES));
                if (pixel > 0) continue;
                wgmma_commit();
                WGMMA_WAIT(1);
                if (step > tile.first_step) release_previous(ring);
            }
            if (PIXELS > 16) wgmma_commit();
        }
        WGMMA_WAIT(0);
        if (tile.first_step < tile.end_step) release_previous(ring);
        store_tile(accumulators, result, sizes, tile, room{{ ", lanes" * ROUNDED }});
    }
}
