{# The float32 exponentials of the activations. A driver's own can take longer than the convolution before them.
   None of these needs to pass a NaN on, since each activation also uses its argument directly. #}

{# Defines `name_exp2_plus(t, addend)`, for 2^t + addend, and `name_divide(a, b)`, for a `b` of at least 1. Each is
   within two units in the last place, and may take what is below 2^-126 for zero. A CPU also has `name_exp2m1`. #}
{% macro exponentials(name, width) %}
{% set value_t = c_type("float32", width) %}
{% if device.architecture.inline_ptx %}
{% for function, instruction in (("exp2", "ex2"), ("reciprocal", "rcp")) %}
INLINE {{ value_t }} {{ name }}_{{ function }}({{ value_t }} x) {
    union { {{ value_t }} all; float each[{{ width }}]; } value = { x };
    UNROLL for (int i = 0; i < {{ width }}; i++) asm("{{ instruction }}.approx.ftz.f32 %0, %0;" : "+f"(value.each[i]));
    return value.all;
}
{% endfor %}
INLINE {{ value_t }} {{ name }}_exp2_plus({{ value_t }} t, float addend) { return {{ name }}_exp2(t) + addend; }
INLINE {{ value_t }} {{ name }}_divide({{ value_t }} a, {{ value_t }} b) { return a * {{ name }}_reciprocal(b); }
{% else %}
// Gives 2^n for the whole number nearest to t, be that 0 or infinity, and leaves t - n.
INLINE {{ value_t }} {{ name }}_split({{ value_t }} *t) {
    // Adding this rounds to a whole number, whose biased exponent then stands in the lowest bits.
    const {{ value_t }} shifter = 0x1.8p23f + 127, least = -127, most = 128;
    const {{ value_t }} raised = *t > least ? *t : least, clamped = raised < most ? raised : most;
    const {{ value_t }} shifted = clamped + shifter;
    *t = clamped - (shifted - shifter);
    return as_{{ value_t }}(as_{{ c_type("uint32", width) }}(shifted) << 23);
}
INLINE {{ value_t }} {{ name }}_exp2_plus({{ value_t }} t, float addend) {
    const {{ value_t }} whole = {{ name }}_split(&t);
    {{ polynomial("part", "t", value_t, (1.32647425e-3, 9.671518e-3, 5.55073376e-2, 0.24022242, 0.693146978, 1.0)) }}
    return fma(part, whole, ({{ value_t }})addend);
}
INLINE {{ value_t }} {{ name }}_exp2m1({{ value_t }} t) {
    const {{ value_t }} whole = {{ name }}_split(&t);
    {{ polynomial("slope", "t", value_t,
                  (1.54035215e-4, 1.33907407e-3, 9.61823749e-3, 5.55035742e-2, 0.240226498, 0.693147188)) }}
    return fma(slope * t, whole, whole - 1);
}
INLINE {{ value_t }} {{ name }}_divide({{ value_t }} a, {{ value_t }} b) { return a / b; }
{% endif %}
{% endmacro %}

{# Statements: declares `name` as a polynomial in `x`, whose coefficients start with the highest power's. #}
{% macro polynomial(name, x, value_t, coefficients) -%}
{{ value_t }} {{ name }} = {{ coefficients[0] }}f;
{%- for coefficient in coefficients[1:] +%}
    {{ name }} = fma({{ name }}, {{ x }}, ({{ value_t }}){{ coefficient }}f);
{%- endfor %}
{%- endmacro %}
