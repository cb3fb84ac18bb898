{# Fills a slot of gemm_tma.cl from a source that TMA cannot read: above all one whose channels lie first.

   A piece is 16 bytes of channels for GATHER_WIDTH neighbours along W, read as one word for each channel. Neighbouring
   lanes take neighbouring pixels. Pairs start on even pixels, and so LEAD pixels before the box. #}
{% from "common/elements.cl" import wrapper with context %}
{{ wrapper(padding_mode) }}
#define PER_PIECE (16 / ELEMENT_BYTES)
#define ROW_PIECES CEIL_DIV(LEAD + LOADED_W, GATHER_WIDTH)
#define PIECES (ROW_PIECES * LOADED_H * BOX_D * BOX_N * (LINE_BYTES / 16))
typedef {{ "ushort" if ELEMENT_BYTES * GATHER_WIDTH == 2 else "uint" }} gathered_t;

// `w` and `row` are its place in the box. Only the first `channels` exist; the others are zeros.
typedef struct { index_t offset; int w, row, chunk, channels; } Piece;

INLINE Piece locate_piece(Sizes sizes, Corner corner, uindex_t number) {
    Piece piece;
    piece.w = peel(&number, ROW_PIECES) * GATHER_WIDTH - LEAD;
    uindex_t row = piece.row = peel(&number, LOADED_H * BOX_D * BOX_N);
    piece.chunk = number;
    const index_t w = wrap(corner.w + piece.w * STEP_W, SOURCE_W);
    const index_t h = wrap(corner.h + peel(&row, LOADED_H) * STEP_H, SOURCE_H);
    const index_t d = wrap(corner.d + peel(&row, BOX_D) * STEP_D, SOURCE_D), n = corner.n + row;
    const index_t channel = corner.channel + piece.chunk * PER_PIECE;
    const bool exists =
        within(w, SOURCE_W) & within(h, SOURCE_H) & within(d, SOURCE_D) & n < BATCH & channel < CHANNELS;
    piece.channels = !exists ? 0 : CHANNELS % PER_PIECE ? min(CHANNELS - channel, (index_t)PER_PIECE) : PER_PIECE;
    piece.offset = !exists ? 0 : n * SOURCE_STRIDE_N + (corner.first_channel + channel) * SOURCE_STRIDE_C
                                 + d * SOURCE_STRIDE_D + h * SOURCE_STRIDE_H + w * SOURCE_STRIDE_W;
    return piece;
}

INLINE void write_piece(local uchar *slot, Piece piece, uint *words) {
    UNROLL for (int i = 0; i < PER_PIECE; i++) words[i] = i < piece.channels ? words[i] : 0;
    UNROLL for (int turn = 0; turn < GATHER_WIDTH; turn++) {
        // Half of the lanes write their odd pixel first, so that eight neighbours meet in no bank.
        const bool odd = GATHER_WIDTH == 2 && (piece.w + LEAD) / 8 % 2 != turn;
        const uint byte = (piece.row * LOADED_W + piece.w + odd) * LINE_BYTES + piece.chunk * 16;
{% set word = "words[#]" if ELEMENT_BYTES == 4 else "halves_of(words[2 * #], words[2 * # + 1], odd)" %}
{% set ready = "activated" if input_activation else "rounded4_to_tf32" if ELEMENT_BYTES == 4 else "" %}
        const uint4 line = {{ ready }}((uint4)({{ listed(word, range(4)) }}));
        if (within(piece.w + odd, LOADED_W))
            *(local uint4 *)(slot + (byte ^ byte / 128 % (LINE_BYTES / 16) * 16)) = line;
    }
}

// Each of GATHERERS work-items has GATHER_BATCH pieces under way, and starts on them before the slot is free.
{# Inlined beside the stand-ins' barriers, this is miscompiled by PoCL. #}
{{ "INLINE" if SPECIALISED else "static __attribute__((noinline))" }} void gather_pixels(
    Ring ring, local uchar *slots, global const element_t *source, Sizes sizes, Corner corner, uint id) {
    NO_UNROLL for (uint first = id; first - id < PIECES; first += GATHERERS * GATHER_BATCH) {
        uint words[GATHER_BATCH][PER_PIECE];
        WARP_UNROLL for (int each = 0; each < GATHER_BATCH; each++) {
            const Piece piece = locate_piece(sizes, corner, min(first + each * GATHERERS, PIECES - 1u));
            UNROLL for (int i = 0; i < PER_PIECE; i++) {
                const index_t channel = CHANNELS % PER_PIECE && i >= piece.channels ? 0 : i;
                words[each][i] = *(global const gathered_t *)(source + piece.offset + channel * SOURCE_STRIDE_C);
            }
        }
        await_free(ring);
        WARP_UNROLL for (int each = 0; each < GATHER_BATCH; each++) {
            const Piece piece = locate_piece(sizes, corner, min(first + each * GATHERERS, PIECES - 1u));
            if (first + each * GATHERERS < PIECES) write_piece(slots + ring.slot * PIXEL_BYTES, piece, words[each]);
        }
    }
    publish_tiles();
    arrive(filled_signal(ring));
}
