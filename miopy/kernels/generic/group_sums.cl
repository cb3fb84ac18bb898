{# Ends a kernel that sums depthwise weights' gradients. The work-group is SLICES slices of work-items, and a slice
   holds TAPS sums for each of COLUMNS channels, WIDTH channels to a work-item. The slices meet in local memory,
   ROUND_TAPS taps at a time, and are added in a fixed order. #}
#define SLICES (GROUP_SIZE * WIDTH / COLUMNS)
// The gap puts the taps in different banks.
#define TAP_PITCH (SLICES * COLUMNS + TAP_GAP)

INLINE void finish_group(Result result, Sizes sizes, local float *meeting, const float sums[TAPS][WIDTH],
                         index_t first_channel, index_t split) {
    const int id = get_local_id(0);
    UNROLL for (int first_tap = 0; first_tap < TAPS; first_tap += ROUND_TAPS) {
        if (first_tap) barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int i = 0; i < ROUND_TAPS * WIDTH; i++)
            if (first_tap + i / WIDTH < TAPS)
                meeting[i / WIDTH * TAP_PITCH + id * WIDTH + i % WIDTH] = sums[first_tap + i / WIDTH][i % WIDTH];
        barrier(CLK_LOCAL_MEM_FENCE);
        // Neighbours take the taps of a channel, which usually are neighbours in the result.
        const int taps = min(ROUND_TAPS, TAPS - first_tap);
        for (int i = id; i < taps * COLUMNS; i += GROUP_SIZE) {
            const index_t tap = first_tap + i % taps, channel = first_channel + i / taps;
            float total = 0;
            _Pragma("unroll 16") for (int slice = 0; slice < SLICES; slice++)
                total += meeting[i % taps * TAP_PITCH + slice * COLUMNS + i / taps];
            if (channel < GROUPS)
                finish(result, split * GROUPS * TAPS + channel * W_STRIDE_GROUP + tap * W_STRIDE_W, 0, total);
        }
    }
}
