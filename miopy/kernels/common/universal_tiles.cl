{# The universal kernel of a GPU (common/universal.cl), less the product of two tiles.

   A work-group of four warps gathers BLOCK_K elements of 64 rows of A and of 64 columns of B into local memory, each a
   line of PITCH words. A warp sums a quarter of the block, and a lane holds 4 x 8 sums in the order of NVIDIA's mma:
   sums[i][j][e] is row 16 i + 8 (e / 2) + lane / 4, column 8 j + 2 (lane % 4) + e % 2.

   The includer defines `tile_t` and its TILE_ONE; `fetch_a_if` and `fetch_b_if`, which read an element as a tile_t;
   PITCH, BEGIN_KERNEL and MULTIPLY. #}
#define SHARE (BLOCK_M * BLOCK_K / GROUP_SIZE)
#define LINE_ELEMENTS (PITCH * 4 / (int)sizeof(tile_t))
#define TILE_WORDS (2 * PITCH > BLOCK_M + 1 ? 2 * PITCH * BLOCK_M : (BLOCK_M + 1) * BLOCK_M)

// A work-item's first line and element in a tile, and its step in each. Neighbours take neighbours in memory.
INLINE int4 walk(int id, bool along_elements, int elements) {
    return along_elements ? (int4)(id / elements, id % elements, GROUP_SIZE / elements, 0)
                          : (int4)(id % BLOCK_M, id / BLOCK_M, 0, GROUP_SIZE / BLOCK_M);
}

INLINE bool is_inside(Sizes sizes, int4 place) {
    return within(place.x, LIMIT1) & within(place.y, LIMIT2) & within(place.z, LIMIT3);
}

// `row` is the offset in C of the element's place along GEMM M.
INLINE void store(global float *copies, Result result, Sizes sizes, int split, int group, int row, int n, float sum) {
    const int offset = C_FIRST + group * C_GROUP + n * C_N + row;
    const float value = finished(result, sizes, group * N_COUNT + n, sum, residual_at(result, sizes, offset));
    if (SPLITS > 1) copies[split * ELEMENTS + offset] = value;
    else write_result(result.out + offset, value);
}

// Where GEMM N would leave a tile nearly empty, as in a depthwise filter, each work-item sums one element of C.
INLINE void sum_one_element(global const a_t *a, global const b_t *b, global float *copies, Result result, Sizes sizes,
                            local int4 *depths, local int *b_offsets) {
    const uint columns = GROUPS * N_COUNT, count = columns * M_COUNT, id = get_local_id(0);
    uint split = get_group_id(0);
    const uint item = peel(&split, CEIL_DIV(count, GROUP_SIZE)) * GROUP_SIZE + id;
    uint rest = min(item, count - 1);
    const uint fastest = peel(&rest, A_ALONG_GROUPS ? columns : M_COUNT), column = A_ALONG_GROUPS ? fastest : rest;
    const int group = column / N_COUNT, n = column % N_COUNT, last = min((int)(split + 1) * SPLIT_K, K_COUNT);
    int row, other;
    const int4 start = locate_m(sizes, A_ALONG_GROUPS ? rest : fastest, &row) + origin(sizes, group);
    float sum = 0;
    NO_UNROLL for (int first = split * SPLIT_K; first < last; first += GROUP_SIZE) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (first + id < last) depths[id] = locate_k(sizes, first + id, &other), b_offsets[id] = other;
        barrier(CLK_LOCAL_MEM_FENCE);
        float part = 0;
        _Pragma("unroll 4") for (int k = 0; k < min(last - first, GROUP_SIZE); k++) {
            const int4 place = start + depths[k];
            const float weight = read_b(b + (B_FIRST + group * B_GROUP + n * B_N + b_offsets[k]));
            part = fma(read_a_if(a + place.w, is_inside(sizes, place)), weight, part);
        }
        sum += part;
    }
    if (item < count) store(copies, result, sizes, split, group, row, n, sum);
}

KERNEL void {{ launch.kernel }}(UNIVERSAL_PARAMETERS, Sizes sizes) {
    local int4 rows[BLOCK_M], depths[GROUP_SIZE];
    local int c_offsets[BLOCK_M], b_offsets[GROUP_SIZE];
    local uint tiles[TILE_WORDS];
    BEGIN_KERNEL;
    const Result result = RESULT;
    if (REDUCES) {
        reduce_splits(copies, result, sizes);
        return;
    }
    if (NARROW) {
        sum_one_element(a, b, copies, result, sizes, depths, b_offsets);
        return;
    }
    const Block block = block_of(sizes);
    const int id = get_local_id(0), row = id / 64 * 32 + id % 32 / 4, column = id / 32 % 2 * 32;
    const int4 in_a = walk(id, A_ALONG_K, BLOCK_K), in_b = walk(id, B_ALONG_K, BLOCK_K);
    const int b_start = B_FIRST + block.group * B_GROUP + block.n * B_N, width = N_COUNT - block.n;
    local tile_t *const a_tile = (local tile_t *)tiles, *const b_tile = a_tile + BLOCK_M * LINE_ELEMENTS;
    int other;
    if (id < BLOCK_M) {
        rows[id] = locate_m(sizes, block.m + id, &other) + origin(sizes, block.group);
        c_offsets[id] = other;
    }
    float sums[2][4][4] = { 0 };

    NO_UNROLL for (int first = block.first_k; first < block.last_k; first += BLOCK_K) {
        // The table of GEMM K serves GROUP_SIZE / BLOCK_K steps.
        const int at = (first - block.first_k) % GROUP_SIZE;
        if (at == 0) {
            depths[id] = locate_k(sizes, first + id, &other);
            b_offsets[id] = other;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        tile_t a_values[SHARE], b_values[SHARE];
        UNROLL for (int i = 0; i < SHARE; i++) {
            const int4 place = rows[in_a.x + i * in_a.z] + depths[at + in_a.y + i * in_a.w];
            const bool inside = is_inside(sizes, place);
            a_values[i] = fetch_a_if(a + place.w, inside & !A_IS_ONES);
            if (A_IS_ONES & inside) a_values[i] = TILE_ONE;
            const int n = in_b.x + i * in_b.z, k = in_b.y + i * in_b.w;
            b_values[i] = fetch_b_if(b + (b_start + n * B_N + b_offsets[at + k]), (n < width) & (first + k < K_COUNT));
        }
        UNROLL for (int i = 0; i < SHARE; i++) {
            a_tile[(in_a.x + i * in_a.z) * LINE_ELEMENTS + in_a.y + i * in_a.w] = a_values[i];
            b_tile[(in_b.x + i * in_b.z) * LINE_ELEMENTS + in_b.y + i * in_b.w] = b_values[i];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        MULTIPLY(sums, tiles + row * PITCH, tiles + (BLOCK_M + column) * PITCH, id % 32);
    }

    // The sums leave through local memory, so that the epilogue is compiled once and neighbours write neighbours.
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < 32; i++) {
        const int m = row + i / 16 * 16 + i / 2 % 2 * 8, n = column + i / 4 % 4 * 8 + id % 4 * 2 + i % 2;
        tiles[m * (BLOCK_M + 1) + n] = as_uint(sums[i / 16][i / 4 % 4][i % 4]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const int4 in_c = walk(id, C_N == 1, BLOCK_M);
    NO_UNROLL for (int m = in_c.x, n = in_c.y; m < min(M_COUNT - block.m, BLOCK_M) && n < min(width, BLOCK_M);
                   m += in_c.z, n += in_c.w)
        store(copies, result, sizes, block.split, block.group, c_offsets[m], block.n + n,
              as_float(tiles[m * (BLOCK_M + 1) + n]));
}
