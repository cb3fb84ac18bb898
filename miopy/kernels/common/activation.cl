{# Defines `name(result, channel, x)`. The comparisons are written so that a NaN falls through them. #}
{% macro activator(name, epilogue, width, across_channels) %}
{% set value_t = c_type(epilogue.activation_dtype, width) %}
{% set activation = epilogue.activation %}
INLINE {{ value_t }} {{ name }}(Result result, index_t channel, {{ value_t }} x) {
    const {{ value_t }} zero = 0, one = 1;
{% if activation == "prelu" and across_channels and width > 1 %}
    const {{ value_t }} slope = vload{{ width }}(0, result.parameters + channel);
{% elif activation == "prelu" %}
    const {{ value_t }} slope = result.parameters[channel];
{% else %}
{% for parameter in epilogue.parameter_names %}
    const {{ value_t }} {{ parameter }} = result.parameters[{{ loop.index0 }}];
{% endfor %}
{% endif %}
{% if activation == "relu" %}
    return x < zero ? zero : x;
{% elif activation in ("leaky_relu", "prelu") %}
    return x > zero ? x : x * slope;
{% elif activation == "clip" %}
    return x < lower ? lower : x > upper ? upper : x;
{% elif activation == "elu" %}
    return x < zero ? alpha * expm1(x) : x;
{% elif activation == "hswish" %}
    return x * scale * fmax(fmin(x, shift) + shift, zero);
{% elif activation == "mish" %}
    return x > threshold ? x : x * tanh(log1p(exp(x)));
{% elif activation == "hard_sigmoid" %}
    x = x * scale + shift;
    return x < zero ? zero : x > one ? one : x;
{% elif activation == "swish" %}
    return x / (one + exp(-slope * x));
{% elif activation == "gelu" and device.is_cpu and epilogue.activation_dtype == "float32" %}
    // A CPU driver's erf can take longer than the convolution. This fitted ratio is within 5e-7 of it.
    const {{ value_t }} z = x * M_SQRT1_2_F, t = z * z;
    const {{ value_t }} above = ((((2.05008314e-6f * t + 2.84883921e-4f) * t + 3.76565871e-3f) * t + 5.27488515e-2f) * t
                                 + 0.190407410f) * t + 1.12837911f;
    const {{ value_t }} below =
        ((((3.80917336e-5f * t + 1.16254610e-3f) * t + 1.49692995e-2f) * t + 0.114109501f) * t + 0.502076924f) * t + 1;
    return x * (z > 3.92f ? one : z < -3.92f ? zero : 0.5f + 0.5f * z * above / below);
{% elif activation == "gelu" %}
    return x * (one + erf(x * M_SQRT1_2{{ "_F" if epilogue.activation_dtype == "float32" else "" }})) * 0.5f;
{% else %}
    return x;
{% endif %}
}
{% endmacro %}
