// Copies BATCH matrices so that each one's columns become contiguous, through a tile in local memory.
//
// The target has PADDED_ROWS, and gets zeros past ROWS. A vector is READ_WIDTH neighbours in the tile's rows, or
// WRITE_WIDTH in its columns, and runs on into the next where the tile holds them whole.
typedef {{ c_type("uint%d" % (8 * ELEMENT_BYTES)) }} element_t;
typedef {{ c_type("uint%d" % (8 * ELEMENT_BYTES), READ_WIDTH) }} read_t;
typedef {{ c_type("uint%d" % (8 * ELEMENT_BYTES), WRITE_WIDTH) }} write_t;
#define TILE (TILE_ROWS * TILE_COLUMNS)
#define BAND (16 / ELEMENT_BYTES)
#define READS CEIL_DIV(TILE, GROUP_SIZE * READ_WIDTH)

// Neighbouring lanes read bands of rows, which an odd number of 16 bytes between them puts in different banks.
INLINE uint place_of(uint row, uint column) {
    return row * TILE_COLUMNS + column + (TILE_COLUMNS % 2 ? 0 : row / BAND * BAND);
}

KERNEL void transpose(global const element_t *restrict source, global element_t *restrict target, Sizes sizes) {
    local element_t tile[TILE + TILE_ROWS + 16] ALIGNED(16);
    uindex_t rest = get_group_id(0);
    const index_t first_row = peel(&rest, CEIL_DIV(PADDED_ROWS, TILE_ROWS)) * TILE_ROWS;
    const index_t first_column = peel(&rest, CEIL_DIV(COLUMNS, TILE_COLUMNS)) * TILE_COLUMNS;
    source += SOURCE_FIRST + rest * SOURCE_BATCH + first_row * SOURCE_ROW + first_column * SOURCE_COLUMN;
    target += rest * TARGET_BATCH + first_column * TARGET_COLUMN + first_row;

{% set row, column = ("% TILE_ROWS", "/ TILE_ROWS") if READS_DOWN else ("/ TILE_COLUMNS", "% TILE_COLUMNS") %}
    read_t held[READS];
    UNROLL for (int each = 0; each < READS; each++) {
        const uint at = (each * GROUP_SIZE + (uint)get_local_id(0)) * READ_WIDTH;
        const index_t row = at {{ row }}, column = at {{ column }};
        held[each] = 0;
        if (at < TILE & first_row + row < ROWS & first_column + column < COLUMNS)
            held[each] = *(global const read_t *)(source + row * SOURCE_ROW + column * SOURCE_COLUMN);
    }
    UNROLL for (int each = 0; each < READS; each++) {
        const uint at = (each * GROUP_SIZE + (uint)get_local_id(0)) * READ_WIDTH;
        if (at < TILE) *(local read_t *)(tile + place_of(at {{ row }}, at {{ column }})) = held[each];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    _Pragma("unroll 4") for (uint at = get_local_id(0) * WRITE_WIDTH; at < TILE; at += GROUP_SIZE * WRITE_WIDTH) {
        const uint row = at % TILE_ROWS, column = at / TILE_ROWS;
        union { write_t all; element_t each[WRITE_WIDTH]; } values;
        UNROLL for (int i = 0; i < WRITE_WIDTH; i++)
            values.each[i] = TILE_ROWS % WRITE_WIDTH ? tile[place_of((at + i) % TILE_ROWS, (at + i) / TILE_ROWS)]
                                                     : tile[place_of(row, column) + i * TILE_COLUMNS];
        if (first_row + row < PADDED_ROWS & first_column + column < COLUMNS)
            *(global write_t *)(target + (index_t)column * TARGET_COLUMN + row) = values.all;
    }
}
