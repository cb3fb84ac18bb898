{# What the universal kernels share. They compute C[m, n] = sum over k of A[m, k] * B[k, n] for each group, and know
   nothing at compile time but the types: sizes, strides and the epilogue's steps all arrive in `sizes`.

   GEMM M and K each count in five digits (inner, W, H, D, outer). A digit moves an offset in A, an offset in the other
   tensor (C for M, B for K), and perhaps a position on a spatial axis. A[m, k] lies at the sum of the two offsets, and
   is a zero of the padding if the sum of the two positions is out of bounds. #}
{% from "common/elements.cl" import reader, writer with context %}
{% from "common/activation.cl" import activator with context %}
{% from "common/epilogue.cl" import result_type with context %}
{{ result_type(epilogue) }}
typedef {{ c_type(a_dtype) }} a_t;
typedef {{ c_type(b_dtype) }} b_t;
typedef {{ c_type("float32", WIDTH) }} float_v;
{{ reader("read_a", a_dtype, "float32") }}
{{ reader("read_b", b_dtype, "float32") }}
{{ reader("read_residual", epilogue.residual.dtype, "float32") }}
{{ reader("read_float16", "float16", "float32") }}
{{ reader("read_bfloat16", "bfloat16", "float32") }}
{{ writer("write_result", epilogue.dtype, "float32") }}

// Beyond GEMM M or K: a position that is out of bounds whatever is added to it.
#define NOWHERE (-0x30000000)

// x, y and z are the position on W, H and D, and w is the offset in A.
{% for index in "MK" %}
INLINE int4 locate_{{ index | lower }}(Sizes sizes, uint index, int *other) {
    const bool exists = index < (uint){{ index }}_COUNT;
    const int inner = peel(&index, {{ index }}_EXTENT0), w = peel(&index, {{ index }}_EXTENT1);
    const int h = peel(&index, {{ index }}_EXTENT2), d = peel(&index, {{ index }}_EXTENT3), outer = index;
    *other = inner * {{ index }}_OTHER0 + w * {{ index }}_OTHER1 + h * {{ index }}_OTHER2 + d * {{ index }}_OTHER3
        + outer * {{ index }}_OTHER4;
    const int offset = inner * {{ index }}_A0 + w * {{ index }}_A1 + h * {{ index }}_A2 + d * {{ index }}_A3
        + outer * {{ index }}_A4;
    return (int4)(w * {{ index }}_STEP1, h * {{ index }}_STEP2, exists ? d * {{ index }}_STEP3 : NOWHERE, offset);
}
{% endfor %}

INLINE int4 origin(Sizes sizes, int group) { return (int4)(ORIGIN1, ORIGIN2, ORIGIN3, A_FIRST + group * A_GROUP); }

// What one work-group computes.
typedef struct { int group, split, m, n, first_k, last_k; } Block;

INLINE Block block_of(Sizes sizes) {
    uint index = get_group_id(0);
    Block block;
    block.group = peel(&index, GROUPS);
    block.n = peel(&index, CEIL_DIV(N_COUNT, BLOCK_N)) * BLOCK_N;
    block.m = peel(&index, CEIL_DIV(M_COUNT, BLOCK_M)) * BLOCK_M;
    block.split = index;
    block.first_k = block.split * SPLIT_K;
    block.last_k = min(block.first_k + SPLIT_K, K_COUNT);
    return block;
}

{% for each in activations %}
{{ activator("activate_" ~ each.activation, each, WIDTH, false) }}
{% endfor %}

INLINE float bias_of(Result result, Sizes sizes, int channel) {
    global const ushort *const narrow = (global const ushort *)result.bias + channel;
    return BIAS_TYPE == 0 ? result.bias[channel] : BIAS_TYPE == 1 ? read_float16(narrow) : read_bfloat16(narrow);
}

INLINE float residual_at(Result result, Sizes sizes, int offset) {
    const float residual = read_residual_if(result.residual + offset, HAS_RESIDUAL);
    return HAS_ADDEND ? residual + read_residual(result.addend + offset) : residual;
}

INLINE float_v finished(Result result, Sizes sizes, int channel, float_v value, float_v residual) {
    if (HAS_SCALE) value *= result.scale[channel];
    if (HAS_BIAS) value += bias_of(result, sizes, channel);
    if (HAS_RESIDUAL) value += residual;
    value *= as_float(FACTOR_BITS);
    switch (ACTIVATION) {
{% for each in activations %}
        case {{ loop.index0 }}: return activate_{{ each.activation }}(result, channel, value);
{% endfor %}
    }
    return value;
}

// Under split-K each split writes its own copy of C. A second launch, with REDUCES set, adds them up.
INLINE void reduce_splits(global const float *copies, Result result, Sizes sizes) {
    FOR_EACH_ITEM(item, ELEMENTS) {
        float sum = 0;
        NO_UNROLL for (int split = 0; split < SPLITS; split++) sum += copies[split * ELEMENTS + item];
        write_result(result.out + item, sum);
    }
}

#define UNIVERSAL_PARAMETERS global const a_t *a, global const b_t *b, global float *copies, RESULT_PARAMETERS
