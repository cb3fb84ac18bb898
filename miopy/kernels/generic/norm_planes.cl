{# Cuts the planes, one for each image and channel, into SPLITS, and gives each work-item up to RUN vectors of a split.
   Channels last, a vector is WIDTH channels of one position, and the columns lie side by side in memory.
   Channels first, it is WIDTH positions of one channel, and the slices do.
   On a GPU the splits are interleaved, so that all work-groups sweep through memory together, and may go BACKWARDS to
   begin with what the kernel before them left in the cache. #}
typedef struct {
    // Where its first plane begins, that plane's place among the terms, and its split's among the partial results.
    index_t origin, term, entry;
    // Where its vectors lie in memory.
    index_t first, step;
    int count, slice;
    bool exists, is_first;
} Share;

INLINE Share share_of(Sizes sizes) {
    uindex_t group = BACKWARDS ? GROUPS - 1 - get_group_id(0) : get_group_id(0), id = get_local_id(0);
    Share share;
{% if channels_last %}
    const index_t channel = (peel(&group, BLOCKS) * COLUMNS + peel(&id, COLUMNS)) * WIDTH;
    const index_t split = peel(&group, SPLITS), image = group, vectors = POSITIONS, pitch = CHANNELS;
    share.slice = id, share.exists = channel < CHANNELS;
    share.origin = image * POSITIONS * CHANNELS + channel;
{% else %}
    const index_t split = peel(&group, SPLITS), vectors = POSITIONS / WIDTH, pitch = WIDTH;
    share.slice = peel(&id, SLICES);
    uindex_t image = group * COLUMNS + id;
    share.exists = image < PLANES, share.origin = image * POSITIONS;
    const index_t channel = peel(&image, CHANNELS);
{% endif %}
    const index_t at = split * SPLIT_STEP + share.slice;
    share.term = (image * CHANNELS + channel) % TERMS, share.entry = (image * SPLITS + split) * CHANNELS + channel;
    share.count = share.exists && at < vectors ? min(CEIL_DIV(vectors - at, RUN_STEP), RUN) : 0;
    share.first = share.origin + at * pitch, share.step = RUN_STEP * pitch, share.is_first = share.exists && !at;
    if (BACKWARDS) share.first += (share.count - 1) * share.step, share.step = -share.step;
    return share;
}

// Past its end it gives the first again, so that loads need no condition and many are under way at once.
INLINE index_t place_of(Share share, int i) { return share.first + (i < share.count ? i * share.step : 0); }

{% if device.is_cpu and channels_last %}
// A core's own prefetcher does not follow a column, so each step asks for the same place in the next split.
#define ASK_AHEAD(tensor, share, i) PREFETCH(tensor + place_of(share, i) + SPLIT_STEP * CHANNELS)
{% else %}
#define ASK_AHEAD(tensor, share, i) (void)0
{% endif %}

#define FOR_EACH_BATCH(i, share) NO_UNROLL for (int i = 0; i < share.count; i += AT_ONCE)
#define IN_BATCH(j) UNROLL for (int j = 0; j < AT_ONCE; j++)

// One work-item also takes the positions that a plane has beyond its whole vectors.
#define FOR_EACH_LEFT_OVER(at, share) \
    if ({{ (not channels_last and not aligned) | int }} && share.is_first) \
        for (index_t at = share.origin + POSITIONS / WIDTH * WIDTH; at < share.origin + POSITIONS; at++)

// From one slice's work-item to the next one's.
#define SLICE_DISTANCE {{ "COLUMNS" if channels_last else "1" }}
