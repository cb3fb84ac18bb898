{# Hopper's tensor memory accelerator, which copies a box of a five-axis tensor to a swizzled tile, with zeros where the
   box leaves the tensor, and the other instructions that warp-specialised kernels need.

   The kernel builds its own tensor maps, so the host needs neither CUDA nor a buffer's address. #}
typedef {{ c_type("uint%d" % (8 * ELEMENT_BYTES)) }} element_t;

// Axis 0 is contiguous, and the box's extent on it is a line of the tile. `strides` are in elements; along an axis the
// box takes `box` elements, `steps` apart.
typedef struct {
    global const element_t *data;
    index_t sizes[5], strides[5];
    int box[5], steps[5];
    // Whether float32 arrives as it is, and not as tf32.
    bool is_exact;
} Tensor;

{% if device.architecture.inline_ptx %}
{% macro replace(field, bits, operands) -%}
asm volatile("//@90a tensormap.replace.tile.{{ field }}.shared::cta.b1024.b{{ bits }} [%0], {{ operands }};\n"
{%- endmacro %}
typedef global const uchar *TensorMap;

// One whole warp writes the map of `tensor` to 128 bytes of local memory.
INLINE void draft_map(local uint *draft, Tensor tensor) {
    const shared_t map = shared_address((local uchar *)draft);
    draft[get_local_id(0) % 32] = 0;
    asm volatile("bar.warp.sync -1;" ::: "memory");
    if (get_local_id(0) % 32 == 0) {
        {{ replace("global_address", 64, "%1") }} :: "r"(map), "l"(tensor.data) : "memory");
        {{ replace("rank", 32, "4") }} :: "r"(map) : "memory");
{% for axis in range(5) %}
        {{ replace("box_dim", 32, "%d, %%1" % axis) }}
            :: "r"(map), "r"(tensor.box[{{ axis }}] * tensor.steps[{{ axis }}]) : "memory");
        {{ replace("global_dim", 32, "%d, %%1" % axis) }} :: "r"(map), "r"((uint)tensor.sizes[{{ axis }}]) : "memory");
        {{ replace("element_stride", 32, "%d, %%1" % axis) }} :: "r"(map), "r"(tensor.steps[{{ axis }}]) : "memory");
{% if axis > 0 %}
        {{ replace("global_stride", 64, "%d, %%1" % (axis - 1)) }}
            :: "r"(map), "l"(ELEMENT_BYTES * (ulong)tensor.strides[{{ axis }}]) : "memory");
{% endif %}
{% endfor %}
        const int line_bytes = tensor.box[0] * ELEMENT_BYTES;
{% for mode, bytes in ((1, 32), (2, 64), (3, 128)) %}
        if (line_bytes == {{ bytes }}) {{ replace("swizzle_mode", 32, mode) }} :: "r"(map) : "memory");
{% endfor %}
        // Plain bits, or float32 that is rounded to tf32 on its way; not interleaved; and zeros outside.
        if (ELEMENT_BYTES == 4 && !tensor.is_exact) {{ replace("elemtype", 32, 11) }} :: "r"(map) : "memory");
        else {{ replace("elemtype", 32, {1: 0, 2: 1, 4: 7}[ELEMENT_BYTES]) }} :: "r"(map) : "memory");
{% for field, value in (("interleave_layout", 0), ("fill_mode", 0)) %}
        {{ replace(field, 32, value) }} :: "r"(map) : "memory");
{% endfor %}
    }
    asm volatile("bar.warp.sync -1;" ::: "memory");
}

// The same warp then moves it to global memory, where the accelerator reads it. Several maps may be under way at once.
INLINE TensorMap send_map(global uchar *map, local uint *draft, Tensor tensor) {
    asm volatile("//@90a tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned "
                 "[%0], [%1], 128;\n"
                 :: "l"(map), "r"(shared_address((local uchar *)draft)) : "memory");
    return map;
}

// It waits for `count` of them, which lie one after the other, and has the accelerator fetch them.
INLINE void await_maps(global uchar *maps, int count) {
    UNROLL for (int i = 0; i < count; i++)
        asm volatile("//@90a fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n"
                     :: "l"(maps + i * 128) : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.warp.sync -1;" ::: "memory");
    if (get_local_id(0) % 32 == 0)
        UNROLL for (int i = 0; i < count; i++)
            asm volatile("prefetch.tensormap [%0];" :: "l"(maps + i * 128) : "memory");
}

INLINE void copy_box(shared_t tile, TensorMap map, int c0, int c1, int c2, int c3, int c4, shared_t signal) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes "
                 "[%0], [%1, { %2, %3, %4, %5, %6 }], [%7];"
                 :: "r"(tile), "l"(map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4), "r"(signal) : "memory");
}

// A signal is an mbarrier. It completes a round once `arrivals` have arrived, and all the bytes that they announced.
INLINE void init_signal(shared_t signal, uint arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
                 :: "r"(signal), "r"(arrivals) : "memory");
}
INLINE void arrive(shared_t signal) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(signal) : "memory");
}
INLINE void arrive_announcing(shared_t signal, uint bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(signal), "r"(bytes) : "memory");
}
INLINE void await_round(shared_t signal, uint parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                 "@!done bra again; }"
                 :: "r"(signal), "r"(parity) : "memory");
}

// Copies the first 2 or 4 bytes of a word in the background, and zeros for the others.
INLINE void copy_word_async(local float *to, global const ushort *from, uint bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :: "r"(shared_address((local uchar *)to)), "l"(from), "r"(bytes) : "memory");
}

INLINE void sync_warp(void) { asm volatile("bar.warp.sync -1;" ::: "memory"); }
INLINE void sync_four_warps(void) {
    asm volatile("bar.sync %0, 128;" :: "r"(1 + (uint)get_local_id(0) / 128) : "memory");
}

INLINE void sync_multiplying_warps(void) { asm volatile("bar.sync 15, %0;" :: "n"(WARPS_M * 32) : "memory"); }

// The reverse of load_matrices_transposed.
INLINE void store_matrices_transposed(Warp warp, shared_t row, const uint *words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], { %1, %2, %3, %4 };"
                 :: "r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// A bit for each lane.
INLINE uint ballot(Warp warp, bool vote) {
    uint bits;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; }"
                 : "=r"(bits) : "r"((uint)vote));
    return bits;
}

// The two float16 of a word.
INLINE float2 widened_halves(uint word) {
    float low, high;
    asm("{ .reg .b16 l, h; mov.b32 { l, h }, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high) : "r"(word));
    return (float2)(low, high);
}

// Through a shuffle, which tells the compiler that it is the same in all lanes.
INLINE uint warp_number(void) {
    uint number;
    asm("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(number) : "r"((uint)get_local_id(0) / 32));
    return number;
}

// The same value, of which the compiler knows nothing.
INLINE uindex_t unknown(uindex_t value) {
    asm volatile("" : "+{{ "l" if launch.wide else "r" }}"(value));
    return value;
}

// The low or the high halves of two words.
INLINE uint halves_of(uint first, uint second, bool high) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(high ? 0x7632 : 0x5410));
    return first;
}

// Groups of four warps trade registers: the loading ones give what the multiplying ones take.
{% for name, way in (("GIVE", "dec"), ("TAKE", "inc")) %}
#define {{ name }}_REGISTERS(count) \
    if (count) asm volatile("//@90a setmaxnreg.{{ way }}.sync.aligned.u32 %0;\n" :: "n"(count))
{% endfor %}
{% else %}
{% include "nvidia/tma_stand_in.cl" %}
{% endif %}
