{# What the kernels between convolutions share. The channels lie last, in VECTORS vectors of WIDTH to a position.

   Those over whole images cut each into SPLITS runs of positions, and its channels into BLOCKS. A GPU's work-group is
   COLUMNS by SLICES work-items, where a column is one vector of channels. A CPU's item takes all of them. #}
{% from "common/elements.cl" import reader, writer with context %}
typedef float{{ lanes(WIDTH) }} values_t;
typedef {{ c_type(dtype) }} source_t;
typedef {{ c_type(out_dtype) }} result_t;
{{ reader("load", dtype, "float32", WIDTH, not device.is_cpu) }}
{{ writer("store", out_dtype, "float32", WIDTH, not device.is_cpu) }}
#define CHANNELS (VECTORS * WIDTH)

// This item takes `count` positions, SLICES apart from `position`, of the vectors from `vector` up to `end`.
typedef struct { index_t image, split, block, position, count, vector, end; } Share;

#ifdef SPLITS
INLINE Share share_of(Sizes sizes) {
    uindex_t group = get_group_id(0), item = get_local_id(0);
    Share share;
    share.block = peel(&group, BLOCKS);
    share.split = peel(&group, SPLITS);
    share.image = group;
    share.vector = share.block * COLUMNS + peel(&item, COLUMNS);
    share.end = {{ "VECTORS" if device.is_cpu else "share.vector + 1" }};
    const index_t slice = item, first = share.split * SLICES * RUN + slice;
    share.position = share.image * POSITIONS + first;
    const bool exists = slice < SLICES && share.vector < VECTORS && first < POSITIONS;
    share.count = exists ? min(CEIL_DIV(POSITIONS - first, SLICES), RUN) : 0;
    return share;
}
#endif
