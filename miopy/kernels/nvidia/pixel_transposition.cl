{# Fills a slot of gemm_tma.cl from 16-bit channels first, where TMA can read the rows.

   It needs an aligned start, so the box starts SKIPPED_LINES early. Each row of the box arrives in pieces of PIECE_W
   pixels, channel after channel, in the place of those pixels' lines. One of the REWRITERS' warps then takes a piece
   into its registers as matrices of 8 x 8, four to an instruction, and puts them back transposed. #}
#define ROW_PIECES (LOADED_W / PIECE_W)
#define PIECES (ROW_PIECES * LOADED_H * BOX_D * BOX_N)
#define PIECE_BYTES (PIECE_W * LINE_BYTES)
#define INSTRUCTIONS (PIECE_BYTES / 512)

INLINE Tensor pixel_tensor(global const element_t *source, Sizes sizes) {
    return (Tensor){ source, { SOURCE_W, GROUPS * CHANNELS, SOURCE_H, SOURCE_D, BATCH },
                     { 1, SOURCE_STRIDE_C, SOURCE_STRIDE_H, SOURCE_STRIDE_D, SOURCE_STRIDE_N },
                     { PIECE_W, PER_LINE, 1, 1, 1 }, { 1, 1, 1, 1, 1 } };
}

INLINE void load_pixels(Ring ring, TensorMap map, Corner corner) {
    await_free(ring);
    arrive_announcing(landed_signal(ring), BOX_BYTES);
    NO_UNROLL for (uint piece = 0; piece < PIECES; piece++) {
        uindex_t rest = piece;
        const index_t w = corner.w - SKIPPED_LINES + peel(&rest, ROW_PIECES) * PIECE_W;
        const index_t h = corner.h + peel(&rest, LOADED_H) * STEP_H, d = corner.d + peel(&rest, BOX_D) * STEP_D;
        copy_box(slot_of(ring) + piece * PIECE_BYTES, map, w, corner.first_channel + corner.channel, h, d,
                 corner.n + rest, landed_signal(ring));
    }
}

// Which eight channels and eight pixels.
INLINE uint2 matrix_of(int instruction, uint id) {
    const uint matrix = instruction * 4 + id % 32 / 8;
    return (uint2)(matrix % (PER_LINE / 8), matrix / (PER_LINE / 8)) * 8;
}

INLINE void transpose_pixels(Ring ring, Warp warp, uint id) {
    await_round(landed_signal(ring), ring.parity);
    NO_UNROLL for (uint first = 0; first < PIECES; first += REWRITERS / 32) {
        // The stand-ins need every warp, so there the idle ones repeat the last piece.
        if (SPECIALISED && first + id / 32 >= PIECES) break;
        const shared_t piece = slot_of(ring) + min(first + id / 32, PIECES - 1u) * PIECE_BYTES;
        union { uint4 all; uint each[4]; } held[INSTRUCTIONS];
        WARP_UNROLL for (int i = 0; i < INSTRUCTIONS; i++) {
            const uint2 at = matrix_of(i, id);
            held[i].all = load_matrices(warp, swizzled(piece + ((at.x + id % 8) * PIECE_W + at.y) * 2, PIECE_W * 2));
        }
        sync_warp();
        WARP_UNROLL for (int i = 0; i < INSTRUCTIONS; i++) {
            const uint2 at = matrix_of(i, id);
            {{ "held[i].all = activated(held[i].all);" if input_activation else "" }}
            const shared_t line = piece + (at.y + id % 8) * LINE_BYTES;
            store_matrices_transposed(warp, swizzled(line + at.x * 2, LINE_BYTES), held[i].each);
        }
    }
    publish_tiles();
    sync_warp();
    if (id % 32 == 0) arrive(filled_signal(ring));
}
