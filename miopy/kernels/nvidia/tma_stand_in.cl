{# tma.cl in plain OpenCL. Its work-items do not run side by side, so kernels put barriers in the signals' place. #}
typedef Tensor TensorMap;
INLINE void draft_map(local uint *draft, Tensor tensor) {}
INLINE TensorMap send_map(global uchar *map, local uint *draft, Tensor tensor) { return tensor; }
INLINE void await_maps(global uchar *maps, int count) {}

INLINE void copy_box(shared_t tile, TensorMap map, int c0, int c1, int c2, int c3, int c4, shared_t signal) {
    const int corner[5] = { c0, c1, c2, c3, c4 };
    NO_UNROLL for (uint element = 0; element < map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4];
                   element++) {
        uindex_t rest = element;
        index_t offset = 0;
        bool inside = true;
        for (int axis = 0; axis < 5; axis++) {
            const index_t at = corner[axis] + peel(&rest, map.box[axis]) * map.steps[axis];
            offset += at * map.strides[axis], inside &= within(at, map.sizes[axis]);
        }
        const element_t value = inside ? map.data[offset] : 0;
        *(local element_t *)swizzled(tile + ELEMENT_BYTES * element, map.box[0] * ELEMENT_BYTES) =
            {{ "map.is_exact ? value : rounded_to_tf32(value)" if ELEMENT_BYTES == 4 else "value" }};
    }
}

INLINE void init_signal(shared_t signal, uint arrivals) {}
INLINE void arrive(shared_t signal) {}
INLINE void arrive_announcing(shared_t signal, uint bytes) {}
INLINE void await_round(shared_t signal, uint parity) {}
INLINE void copy_word_async(local float *to, global const ushort *from, uint bytes) {
    *to = as_float(bytes == 4 ? upsample(from[1], from[0]) : (uint)from[0]);
}
INLINE void sync_warp(void) { barrier(CLK_LOCAL_MEM_FENCE); }
INLINE void sync_four_warps(void) { barrier(CLK_LOCAL_MEM_FENCE); }
INLINE void sync_multiplying_warps(void) { barrier(CLK_LOCAL_MEM_FENCE); }
INLINE void store_matrices_transposed(Warp warp, shared_t row, const uint *words) {
    const int lane = get_local_id(0) % 32;
    warp.rows[lane] = row;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < 8; i++)
        ((local ushort *)warp.rows[i / 2 * 8 + lane % 4 * 2 + i % 2])[lane / 4] = words[i / 2] >> i % 2 * 16;
    barrier(CLK_LOCAL_MEM_FENCE);
}
INLINE uint ballot(Warp warp, bool vote) {
    warp.words[get_local_id(0) % 32] = vote;
    barrier(CLK_LOCAL_MEM_FENCE);
    uint bits = 0;
    NO_UNROLL for (int lane = 0; lane < 32; lane++) bits |= warp.words[lane] << lane;
    barrier(CLK_LOCAL_MEM_FENCE);
    return bits;
}
INLINE float2 widened_halves(uint word) { return vload_half2(0, (const half *)&word); }
INLINE uint warp_number(void) { return get_local_id(0) / 32; }
INLINE uindex_t unknown(uindex_t value) { return value; }
INLINE uint halves_of(uint first, uint second, bool high) {
    return high ? first >> 16 | second & 0xffff0000u : first & 0xffffu | second << 16;
}
#define GIVE_REGISTERS(kept)
#define TAKE_REGISTERS(count)
