{# The activation before a convolution, on the pixels' way into gemm_tma.cl's slots. It keeps the padding's zeros.

   Gathering warps apply it in their registers. What TMA has copied, ACTIVATORS further work-items rewrite in place,
   between the signal that it has landed and the one that the slot is filled. #}
{% from "common/elements.cl" import pair_rounder with context %}
{% from "common/input_activation.cl" import input_activator with context %}
{% set dtype = input_activation.dtype %}
{{ input_activator("activate_input", 1) }}
{% if dtype in HALVES %}
{{ pair_rounder("input_pair", dtype) }}
{% endif %}

INLINE uint activated_word(uint word) {
{% if dtype == "float32" %}
    return rounded_to_tf32(as_uint(activate_input(as_float(word))));
{% elif dtype == "bfloat16" %}
    return input_pair(activate_input(as_float(word << 16)), activate_input(as_float(word & 0xffff0000u)));
{% else %}
    const float2 pair = widened_halves(word);
    return input_pair(activate_input(pair.x), activate_input(pair.y));
{% endif %}
}

INLINE uint4 activated(uint4 piece) { return (uint4)({{ listed("activated_word(piece.s#)", range(4)) }}); }

{% if ACTIVATORS %}
INLINE void activate_pixels(Ring ring, local uchar *slots, uint id) {
    local uint4 *const pieces = (local uint4 *)(slots + ring.slot * PIXEL_BYTES);
    await_round(landed_signal(ring), ring.parity);
    NO_UNROLL for (uint first = id; first < BOX_BYTES / 16; first += ACTIVATORS * ACTIVATOR_BATCH) {
        uint4 held[ACTIVATOR_BATCH];
        UNROLL for (int i = 0; i < ACTIVATOR_BATCH; i++)
            held[i] = first + i * ACTIVATORS < BOX_BYTES / 16 ? pieces[first + i * ACTIVATORS] : (uint4)(0);
        UNROLL for (int i = 0; i < ACTIVATOR_BATCH; i++) held[i] = activated(held[i]);
        UNROLL for (int i = 0; i < ACTIVATOR_BATCH; i++)
            if (first + i * ACTIVATORS < BOX_BYTES / 16) pieces[first + i * ACTIVATORS] = held[i];
    }
    publish_tiles();
    if (SPECIALISED) sync_warp();
    if (id % 32 == 0) arrive(filled_signal(ring));
}
{% endif %}
