{# The activation before a convolution, on the pixels' way into gemm_tma.cl's slots.

   Warps that gather or transpose apply it in their registers. What TMA has copied as lines, the REWRITERS
   rewrite in place, between the signal that it has landed and the one that the slot is filled. An activation alone
   keeps the padding's zeros. After a scale and a shift it would not, so then only the source's pixels are rewritten. #}
{% from "common/elements.cl" import pair_rounder with context %}
{% from "common/input_activation.cl" import input_activator with context %}
{% set dtype = input_activation.dtype %}
{% if device.architecture.inline_ptx and (dtype, input_activation.activation) == ("bfloat16", "swish") %}
// One special function in place of two. It keeps more bits than a bfloat16 has.
INLINE float activate_input(float x) {
    float tangent;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(x * 0.5f * {{ input_parameters[0] | literal("float32") }}));
    return fma(x * 0.5f, tangent, x * 0.5f);
}
{% else %}
{{ input_activator("activate_input", 1) }}
{% endif %}
{% if dtype in HALVES %}
{{ pair_rounder("input_pair", dtype) }}
{% endif %}

// Those of a piece's channels.
typedef struct { float scale[8], shift[8]; } InputTerms;

INLINE float activated_value(float value, const InputTerms *terms, int channel) {
    return activate_input(INPUT_TERMS ? fma(value, terms->scale[channel], terms->shift[channel]) : value);
}

INLINE uint activated_word(uint word, const InputTerms *terms, int place) {
{% if dtype == "float32" %}
    return rounded_to_tf32(as_uint(activated_value(as_float(word), terms, place)));
{% else %}
    const float2 pair = {{ "widened_halves(word)" if dtype == "float16"
                           else "as_float2((uint2)(word << 16, word & 0xffff0000u))" }};
    return input_pair(activated_value(pair.x, terms, 2 * place), activated_value(pair.y, terms, 2 * place + 1));
{% endif %}
}

INLINE uint4 activated_with(uint4 piece, const InputTerms *terms) {
    return (uint4)({{ listed("activated_word(piece.s#, terms, #)", range(4)) }});
}
INLINE uint4 activated(uint4 piece) { return activated_with(piece, 0); }

{% if REWRITERS and not PIECE_W %}
#define LINE_PIECES (LINE_BYTES / 16)
#define LINES_AT_ONCE (REWRITERS / LINE_PIECES)
typedef struct { global const float *scale, *shift; } InputVectors;

INLINE bool is_in_source(Sizes sizes, Corner corner, uindex_t line) {
    const index_t w = corner.w + peel(&line, LOADED_W) * STEP_W, h = corner.h + peel(&line, LOADED_H) * STEP_H;
    const index_t d = corner.d + peel(&line, BOX_D) * STEP_D;
    return within(w, SOURCE_W) & within(h, SOURCE_H) & within(d, SOURCE_D);
}

// A work-item takes the same 16 bytes of channels on each of its lines.
{# Inlined beside the stand-ins' barriers, this is miscompiled by PoCL. #}
{{ "INLINE" if SPECIALISED else "static __attribute__((noinline))" }} void activate_pixels(
    Ring ring, local uchar *slots, InputVectors vectors, Sizes sizes, Corner corner, uint id) {
    const index_t channel = corner.channel + id % LINE_PIECES * (16 / ELEMENT_BYTES);
    InputTerms terms;
{% if INPUT_TERMS %}
    const index_t at = (TERMS_OF_IMAGES ? corner.n * CHANNELS : 0) + (channel < CHANNELS ? channel : 0);
    UNROLL for (int i = 0; i < 4 / ELEMENT_BYTES; i++) {
        vstore4(((global const float4 *)(vectors.scale + at))[i], i, terms.scale);
        vstore4(((global const float4 *)(vectors.shift + at))[i], i, terms.shift);
    }
{% endif %}
    await_round(landed_signal(ring), ring.parity);
    NO_UNROLL for (uint first = 0; first < BOX_BYTES / LINE_BYTES; first += LINES_AT_ONCE * REWRITER_BATCH) {
        uint4 held[REWRITER_BATCH];
        local uint4 *pieces[REWRITER_BATCH];
        bool wanted[REWRITER_BATCH];
        UNROLL for (int i = 0; i < REWRITER_BATCH; i++) {
            const uint line = first + i * LINES_AT_ONCE + id / LINE_PIECES;
            const uint byte = line * LINE_BYTES + id % LINE_PIECES * 16;
            const uint swizzle = INPUT_TERMS ? byte / 128 % LINE_PIECES * 16 : 0;
            pieces[i] = (local uint4 *)(slots + ring.slot * PIXEL_BYTES + (byte ^ swizzle));
            wanted[i] = line < BOX_BYTES / LINE_BYTES;
            held[i] = wanted[i] ? *pieces[i] : (uint4)(0);
            if (INPUT_TERMS) wanted[i] &= channel < CHANNELS & is_in_source(sizes, corner, line);
        }
        UNROLL for (int i = 0; i < REWRITER_BATCH; i++) held[i] = activated_with(held[i], &terms);
        UNROLL for (int i = 0; i < REWRITER_BATCH; i++)
            if (wanted[i]) *pieces[i] = held[i];
    }
    publish_tiles();
    {{ "sync_warp();" if SPECIALISED else "" }}
    if (id % 32 == 0) arrive(filled_signal(ring));
}
{% endif %}
