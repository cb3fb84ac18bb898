{# A set is the planes that share their statistics: GROUP_CHANNELS channels, with PARTS partial results each. A column
   takes one set. #}
typedef struct { index_t term, channel, entry, entries; int slice; } Set;

INLINE Set set_of(Sizes sizes) {
    uindex_t id = get_local_id(0);
    Set set;
    set.term = (get_group_id(0) * COLUMNS + peel(&id, COLUMNS)) * GROUP_CHANNELS, set.slice = id;
    set.entries = set.term < TERMS ? PARTS * GROUP_CHANNELS : 0;
    uindex_t image = set.entries ? set.term : 0;
    set.channel = peel(&image, CHANNELS), set.entry = image * PARTS * CHANNELS + set.channel;
    return set;
}

// Past the end, it is the set's first.
INLINE float4 entry_of(global const float *partials, Set set, uindex_t i, index_t *member, Sizes sizes) {
    i = i < set.entries ? i : 0;
    *member = peel(&i, GROUP_CHANNELS);
    return ((global const float4 *)partials)[set.entry + i * CHANNELS + *member];
}

#define FOR_EACH_BATCH(i, set) NO_UNROLL for (index_t i = set.slice; i < set.entries; i += AT_ONCE * SLICES)
#define IN_BATCH(j) UNROLL for (int j = 0; j < AT_ONCE; j++)
#define FOR_EACH_MEMBER(member, set) \
    for (index_t member = set.slice; set.entries && member < GROUP_CHANNELS; member += SLICES)
