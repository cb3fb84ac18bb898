// Copies a matrix from one addressing to another: this packs weights, samples pixels and unfolds patches.
//
// The target is OUTER x INNER per group and stride phase; where it is larger than the source, it gets zeros.
// An item is WIDTH elements along one index. Consecutive items move along that index too, unless the target's
// panels of RUN elements make them turn to the other index sooner. The target's WIDTH elements are neighbours,
// and so is each PIECE of them in the source.
{% from "common/elements.cl" import writer with context %}
{% from "common/matrix.cl" import addressing, coord_type, loader with context %}
{{ coord_type(padding_mode) }}
{{ addressing("source", source) }}
{{ addressing("target", target) }}
{% set is_narrow = target.dtype in FLOATS and size_of(target.dtype) < 4 %}
{% set carrier = "float32" if is_narrow and target.dtype != source.dtype else target.dtype %}
{{ loader("load", "source", source, carrier, PIECE, not device.is_cpu) }}
{{ writer("write", target.dtype, carrier, WIDTH, not device.is_cpu) }}

{% set loaded_t = c_type(carrier, PIECE) %}
INLINE {{ loaded_t }} element(global const source_t *source, Sizes sizes, index_t group, index_t outer, index_t inner) {
    const Coord coord = join(source_outer(sizes, group, outer), source_inner(sizes, inner));
    return load(source, sizes, coord, outer < SOURCE_OUTER && inner < SOURCE_INNER);
}

KERNEL void gather(global const source_t *restrict source, global target_t *restrict target, Sizes sizes) {
{% set fast, slow = ("inner", "outer") if ALONG_INNER else ("outer", "inner") %}
    FOR_EACH_ITEM(item, ITEMS) {
        uindex_t rest = item;
        index_t {{ fast }} = peel(&rest, RUN / WIDTH) * WIDTH;
        const index_t {{ slow }} = peel(&rest, {{ slow | upper }});
        {{ fast }} += peel(&rest, {{ fast | upper }} / RUN) * RUN;
        const index_t group = peel(&rest, GROUPS);
        sizes.phase = PHASES == 1 ? 0 : rest;
        write(target + target_outer(sizes, group, outer).offset + target_inner(sizes, inner).offset,
              ({{ c_type(carrier, WIDTH) }})(
{% for lane in range(0, WIDTH, PIECE) %}
{% set across, along = (0, lane) if ALONG_INNER else (lane, 0) %}
                  element(source, sizes, group, outer + {{ across }},
                          inner + {{ along }}){{ "));" if loop.last else "," }}
{% endfor %}
    }
}
