// The universal kernel of a CPU (common/universal.cl). Vectors run along GEMM M.
//
// A work-item gathers BLOCK_K x BLOCK_M of A, and then for each TILE_N columns of B sweeps a register tile over it.
{% include "common/universal.cl" %}
typedef {{ c_type("int32", WIDTH) }} int_v;
typedef {{ c_type("uint32", WIDTH) }} uint_v;
typedef union { int_v all; int each[WIDTH]; } IntLanes;
typedef union { float_v all; float each[WIDTH]; } FloatLanes;
#define VECTORS (BLOCK_M / WIDTH)
#define AS_UINT as_uint{{ WIDTH }}

// WIDTH consecutive values of GEMM M.
typedef struct { IntLanes w, h, d, a, c; } Rows;

INLINE float_v gathered(global const a_t *a, Sizes sizes, const Rows *rows, int4 at) {
    const int_v inside = (AS_UINT(rows->w.all + at.x) < (uint)LIMIT1) & (AS_UINT(rows->h.all + at.y) < (uint)LIMIT2)
        & (AS_UINT(rows->d.all + at.z) < (uint)LIMIT3);
    const IntLanes offsets = { (rows->a.all + at.w) & inside };
    float_v values = 1;
    if (!A_IS_ONES) values = (float_v)({{ listed("read_a(a + offsets.each[#])", range(WIDTH)) }});
    return as_float{{ WIDTH }}(as_int{{ WIDTH }}(values) & inside);
}

INLINE void multiply(float_v (*sums)[VECTORS], float_v (*a)[2], float (*b)[TILE_N], int vector, int count) {
    float_v tile[TILE_N][2];
    UNROLL for (int n = 0; n < TILE_N; n++) tile[n][0] = tile[n][1] = 0;
    NO_UNROLL for (int k = 0; k < count; k++)
        UNROLL for (int n = 0; n < TILE_N; n++) {
            tile[n][0] = fma(a[k][0], (float_v)(b[k][n]), tile[n][0]);
            tile[n][1] = fma(a[k][1], (float_v)(b[k][n]), tile[n][1]);
        }
    UNROLL for (int n = 0; n < TILE_N; n++) sums[n][vector] += tile[n][0], sums[n][vector + 1] += tile[n][1];
}

OUT_OF_LINE void compute(global const a_t *a, global const b_t *b, global float *copies, Result result, Sizes sizes,
                         Block block) {
    const int height = min(M_COUNT - block.m, BLOCK_M), width = min(N_COUNT - block.n, BLOCK_N);
    const int vectors = CEIL_DIV(height, 2 * WIDTH) * 2;
    Rows rows[VECTORS];
    float_v sums[MOST_N][VECTORS], a_panel[VECTORS / 2][BLOCK_K][2];
    float b_panel[BLOCK_K][TILE_N];
    int b_offsets[BLOCK_K];

    NO_UNROLL for (int m = 0; m < vectors * WIDTH; m++) {
        Rows *to = rows + m / WIDTH;
        const int lane = m % WIDTH;
        const int4 at = locate_m(sizes, block.m + m, to->c.each + lane) + origin(sizes, block.group);
        to->w.each[lane] = at.x, to->h.each[lane] = at.y, to->d.each[lane] = at.z, to->a.each[lane] = at.w;
    }
    NO_UNROLL for (int i = 0; i < CEIL_DIV(width, TILE_N) * TILE_N * VECTORS; i++) sums[i / VECTORS][i % VECTORS] = 0;

    NO_UNROLL for (int first = block.first_k; first < block.last_k; first += BLOCK_K) {
        const int count = min(block.last_k - first, BLOCK_K);
        NO_UNROLL for (int k = 0; k < count; k++) {
            const int4 at = locate_k(sizes, first + k, b_offsets + k);
            NO_UNROLL for (int v = 0; v < vectors; v++) a_panel[v / 2][k][v % 2] = gathered(a, sizes, rows + v, at);
        }
        NO_UNROLL for (int column = 0; column < width; column += TILE_N) {
            const int start = B_FIRST + block.group * B_GROUP + (block.n + column) * B_N;
            NO_UNROLL for (int k = 0; k < count; k++)
                UNROLL for (int n = 0; n < TILE_N; n++)
                    b_panel[k][n] = read_b(b + (start + b_offsets[k] + min(n, width - column - 1) * B_N));
            NO_UNROLL for (int v = 0; v < vectors; v += 2) multiply(sums + column, a_panel[v / 2], b_panel, v, count);
        }
    }

    NO_UNROLL for (int v = 0; v * WIDTH < height; v++)
        NO_UNROLL for (int n = 0; n < width; n++) {
            const int lanes = min(height - v * WIDTH, WIDTH), *offsets = rows[v].c.each;
            const int start = C_FIRST + block.group * C_GROUP + (block.n + n) * C_N;
            FloatLanes values = { (float_v)(0) };
            if (HAS_RESIDUAL)
                NO_UNROLL for (int i = 0; i < lanes; i++)
                    values.each[i] = residual_at(result, sizes, start + offsets[i]);
            values.all = finished(result, sizes, block.group * N_COUNT + block.n + n, sums[n][v], values.all);
            NO_UNROLL for (int i = 0; i < lanes; i++)
                if (SPLITS > 1) copies[block.split * ELEMENTS + start + offsets[i]] = values.each[i];
                else write_result(result.out + (start + offsets[i]), values.each[i]);
        }
}

KERNEL void universal_vector(UNIVERSAL_PARAMETERS, Sizes sizes) {
    const Result result = RESULT;
    if (REDUCES) reduce_splits(copies, result, sizes);
    else compute(a, b, copies, result, sizes, block_of(sizes));
}
