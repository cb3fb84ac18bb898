{# Merges the slices of a column, in a fixed order. The includer defines `Partial`, and `merged` for two of them. #}

// Slice 0 gets that of all slices, whose work-items lie `distance` apart, and leaves it in `meeting` too.
INLINE Partial merged_over(local Partial *meeting, Partial own, int slice, int slices, int distance) {
#if GROUP_SIZE > 1
    const int id = get_local_id(0);
    meeting[id] = own;
    for (int reach = slices / 2; reach; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (slice < reach) meeting[id] = own = merged(own, meeting[id + reach * distance]);
    }
#endif
    return own;
}

// Every slice gets it.
INLINE Partial merged_for_all(local Partial *meeting, Partial own, int slice, int slices, int distance) {
#if GROUP_SIZE > 1
    merged_over(meeting, own, slice, slices, distance);
    barrier(CLK_LOCAL_MEM_FENCE);
    own = meeting[get_local_id(0) - slice * distance];
#endif
    return own;
}
