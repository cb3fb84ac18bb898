{# What the norms' kernels share: vectors of WIDTH elements, the gain and the shift, and the activation.
   A work-group is COLUMNS by SLICES work-items, and the SLICES of a column share their statistics.
   For a buffer that a norm lacks, a kernel is given some other, and never touches it. #}
{% from "common/elements.cl" import reader, writer with context %}
{% from "common/activation.cl" import activator with context %}
#define COLUMNS (GROUP_SIZE / SLICES)
#define FLOAT_SIZE(name) as_float((int)name##_BITS)
typedef float{{ lanes(WIDTH) }} values_t;
typedef union { values_t all; float each[WIDTH]; } Lanes;
// What a vector has for each of its channels.
#define VECTOR_CHANNELS {{ affine_width }}
typedef float{{ lanes(affine_width) }} affine_t;
typedef union { affine_t all; float each[VECTOR_CHANNELS]; } Affine;

typedef {{ c_type(norm.dtype) }} x_t;
typedef {{ c_type(norm.out_dtype) }} y_t;
{% for name, dtype in (("x", norm.dtype), ("y", norm.out_dtype)) %}
{{ reader("load_" ~ name, dtype, "float32", WIDTH, aligned) }}
{{ reader("load_one_" ~ name, dtype, "float32") }}
{{ writer("store_" ~ name, dtype, "float32", WIDTH, aligned) }}
{{ writer("store_one_" ~ name, dtype, "float32") }}
{% endfor %}
{{ reader("term", "float32", "float32", affine_width, aligned) }}
// The rows of the terms, which have TERMS numbers each. Normed, x is (x - mean - lost) * inverse, and with the gain and
// the shift it is (x - mean) * scale + shift. Norms over channels have at most the first three.
#define INVERSES 0
#define MEANS TERMS
#define LOSTS (2 * TERMS)
#define SCALES (3 * TERMS)
#define SHIFTS (4 * TERMS)

{% for name, dtype in vectors.items() %}
typedef {{ c_type(dtype or "float32") }} {{ name }}_t;
{% if dtype %}
{{ reader(name ~ "_of", dtype, "float32", affine_width, aligned) }}
{{ writer("set_" ~ name, dtype, "float32") }}
{% else %}
INLINE float {{ name }}_of(global const float *absent) { return {{ (name == "gain") | int }}; }
INLINE void set_{{ name }}(global float *absent, float value) {}
{% endif %}
{% endfor %}

typedef struct { float parameters[2]; } Result;
#define RESULT { { FLOAT_SIZE(FIRST_PARAMETER), FLOAT_SIZE(SECOND_PARAMETER) } }
{{ activator("activate", epilogue, WIDTH, false) }}
{{ activator("activate_one", epilogue, 1, false) }}

INLINE float sum_of(values_t values) {
    Lanes lanes = { values };
    UNROLL for (int half_width = WIDTH / 2; half_width; half_width /= 2)
        UNROLL for (int i = 0; i < half_width; i++) lanes.each[i] += lanes.each[i + half_width];
    return lanes.each[0];
}

INLINE affine_t by_channel(values_t values) { return {{ "values" if affine_width == WIDTH else "sum_of(values)" }}; }
