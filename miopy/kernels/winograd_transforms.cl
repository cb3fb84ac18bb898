{# What the three Winograd transforms share. A transformed tensor is [point][group][channel][tile], or with channels
   last [point][group][tile][channel]; an item takes WIDTH consecutive channels of one tile. #}
typedef float{{ lanes(WIDTH) }} vector_t;

{# Defines `name(to, from)`: the matrix times a square of values times its transpose. #}
{% macro transform(name, matrix) %}
{% set rows, columns = matrix | length, matrix[0] | length %}
INLINE void {{ name }}_line(vector_t *to, int to_step, const vector_t *from, int from_step) {
{% for row in matrix %}
    to[{{ loop.index0 }} * to_step] ={% for factor in row %}{% if factor %} {{ "-" if factor < 0 else "+" }} {{ "" if factor | abs == 1 else "%.9ef * " % (factor | abs) }}from[{{ loop.index0 }} * from_step]{% endif %}{% endfor %};
{% endfor %}
}

INLINE void {{ name }}(vector_t to[{{ rows * rows }}], const vector_t from[{{ columns * columns }}]) {
    vector_t halfway[{{ rows * columns }}];
    UNROLL for (int column = 0; column < {{ columns }}; column++) {{ name }}_line(halfway + column, {{ columns }}, from + column, {{ columns }});
    UNROLL for (int row = 0; row < {{ rows }}; row++) {{ name }}_line(to + row * {{ rows }}, 1, halfway + row * {{ columns }}, 1);
}
{% endmacro %}
{{ transform("transform", matrix) }}

#define SIDE (TILE + 2)

// One tile of the chunk, and the first of the item's channels within its group.
typedef struct { index_t n, h, w, group, channel, offset; } Item;

INLINE Item locate_item(Sizes sizes, uindex_t rest, index_t channels) {
    Item item;
{% if CHANNELS_LAST %}
    item.channel = peel(&rest, channels / WIDTH) * WIDTH;
    item.group = peel(&rest, GROUPS);
    item.offset = (item.group * PITCH + rest) * channels + item.channel;
    uindex_t tile = FIRST_TILE + rest;
{% else %}
    uindex_t tile = peel(&rest, TILES);
    item.offset = rest * PITCH + tile;
    item.channel = peel(&rest, channels), item.group = rest;
    tile += FIRST_TILE;
{% endif %}
    item.w = peel(&tile, CEIL_DIV(RESULT_W, TILE)) * TILE;
    item.h = peel(&tile, CEIL_DIV(RESULT_H, TILE)) * TILE;
    item.n = tile;
    return item;
}
