{# Gives a column the channels of some positions. Channels last, that is one position, and its slices lie side by side
   in memory, WIDTH channels each. Channels first, it is WIDTH positions, and the columns do. #}
{% from "common/elements.cl" import reader, writer with context %}
// One number for each position of a column.
typedef {{ "float" if channels_last else "values_t" }} total_t;
{{ reader("load_totals", "float32", "float32", 1 if channels_last else WIDTH, aligned) }}
{{ writer("store_totals", "float32", "float32", 1 if channels_last else WIDTH, aligned) }}

typedef struct {
    // It has no channels if it lies past the end.
    index_t channels, position, first, step;
    int slice, place;
} Column;

// A work-group takes RUN turns.
INLINE Column column_of(int turn, Sizes sizes) {
    uindex_t id = get_local_id(0), index = (get_group_id(0) * RUN + turn) * COLUMNS;
    Column column;
{% if channels_last %}
    column.slice = peel(&id, SLICES), column.place = id, index += id;
    column.channels = index < ALL_COLUMNS ? CHANNELS : 0, column.position = index;
    column.first = index * CHANNELS + column.slice * WIDTH, column.step = SLICES * WIDTH;
{% else %}
    column.place = peel(&id, COLUMNS), column.slice = id, index += column.place;
    column.channels = index < ALL_COLUMNS ? CHANNELS : 0;
    // An image's last vector may overlap the one before it.
    const index_t position = min(peel(&index, CEIL_DIV(POSITIONS, WIDTH)) * WIDTH, POSITIONS - WIDTH);
    column.position = index * POSITIONS + position;
    column.first = (index * CHANNELS + column.slice) * POSITIONS + position, column.step = SLICES * POSITIONS;
{% endif %}
    return column;
}

// Every slice of the column gets it.
INLINE total_t total_of(local total_t *meeting, values_t values, Column column, Sizes sizes) {
    total_t total = {{ "sum_of(values)" if channels_last else "values" }};
#if GROUP_SIZE > 1
    const int id = get_local_id(0), distance = {{ "1" if channels_last else "COLUMNS" }};
    barrier(CLK_LOCAL_MEM_FENCE);
    meeting[id] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = 0;
    for (int i = 0; i < SLICES; i++) total += meeting[id + (i - column.slice) * distance];
#endif
    return total;
}

#define FOR_EACH_VECTOR(channel, at, column) \
    _Pragma("unroll 2") for (index_t channel = column.slice * VECTOR_CHANNELS, at = column.first; \
                             channel < column.channels; channel += SLICES * VECTOR_CHANNELS, at += column.step)
