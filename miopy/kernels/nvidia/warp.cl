{# NVIDIA's warp-level instructions, each in a small function. On a device that only emulates them, each has a plain
   OpenCL stand-in with the same effect, so that a kernel's indexing can be tested without a GPU. Stand-ins trade
   values between lanes through local memory, so every work-item of the group must call them together.

   `operands` names the instruction's two input types: f16, bf16, tf32, e4m3, s8 or u8. One instruction is always
   32 bytes deep. Instructions that only sm_90a has are written as comments, which runtime/ptx.py restores. #}
{% from "common/elements.cl" import float_of_float8 with context %}
{% set native = device.architecture.inline_ptx %}
{% set constraint = "r" if instruction.accumulator == "s32" else "f" %}
{% set instruction_types = [instruction.accumulator, operands[0], operands[1]] | join(".") %}
{% set in_out = '"+%s"(accumulators[#])' % constraint %}
{% if native %}
typedef int Warp;
#define DECLARE_WARP(name) const Warp name = 0
#define WARP_UNROLL UNROLL

// Local memory goes by its 32-bit address.
typedef uint shared_t;
INLINE shared_t shared_address(local uchar *p) { return (uint)(size_t)p; }

// Copies BYTES from global memory in the background, or writes zeros if the piece is not wanted.
{% for bytes in (4, 8, 16) %}
INLINE void copy_async{{ bytes }}(shared_t to, global const void *from, bool wanted) {
    asm volatile("cp.async.{{ "cg" if bytes == 16 else "ca" }}.shared.global [%0], [%1], {{ bytes }}, %2;"
                 :: "r"(to), "l"(from), "r"(wanted ? {{ bytes }} : 0) : "memory");
}
{% endfor %}
INLINE void commit_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define AWAIT_COPIES(still_pending) asm volatile("cp.async.wait_group %0;" :: "n"(still_pending) : "memory")

{% for name, suffix in (("load_matrices", ""), ("load_matrices_transposed", ".trans")) %}
INLINE uint4 {{ name }}(Warp warp, shared_t row) {
    uint a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ suffix }}.shared.b16 { %0, %1, %2, %3 }, [%4];" : "=r"(a), "=r"(b),
                 "=r"(c), "=r"(d) : "r"(row) : "memory");
    return (uint4)(a, b, c, d);
}
{% endfor %}

INLINE void mma(Warp warp, acc_t *accumulators, uint4 a, uint2 b) {
{% set types = instruction_types ~ "." ~ instruction.accumulator %}
    asm("mma.sync.aligned.m16n8k{{ instruction.k }}.row.col.{{ types }} "
        "{ %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
        : {{ listed(in_out, range(4)) }}
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}
{% else %}
// Intel's compiler can crash while it recomputes values from these ids after each barrier, so it is kept from trying.
INLINE size_t opaque(size_t value) {
    volatile size_t copy = value;
    return copy;
}
#define get_local_id(axis) opaque(get_local_id(axis))
#define get_group_id(axis) opaque(get_group_id(axis))

typedef struct { local uint *words; local uchar *local *rows; } Warp;
#define DECLARE_WARP(name) \
    local uint name##_words[GROUP_SIZE * 6]; \
    local uchar *local name##_rows[GROUP_SIZE]; \
    const Warp name = { name##_words + get_local_id(0) / 32 * 192, name##_rows + get_local_id(0) / 32 * 32 }
// Hundreds of unrolled barriers would take a CPU compiler minutes.
#define WARP_UNROLL NO_UNROLL

typedef local uchar *shared_t;
INLINE shared_t shared_address(local uchar *p) { return p; }

{% for bytes in (4, 8, 16) %}
INLINE void copy_async{{ bytes }}(shared_t to, global const void *from, bool wanted) {
    typedef {{ c_type("uint32", bytes // 4) }} piece_t;
    *(local piece_t *)to = wanted ? *(global const piece_t *)from : (piece_t)(0);
}
{% endfor %}
INLINE void commit_copies(void) {}
#define AWAIT_COPIES(still_pending)

// Lanes 8m to 8m + 7 name the rows of matrix m. A lane gets two neighbours of one row, or of one column.
INLINE uint4 exchange_matrices(Warp warp, shared_t row, bool transposed) {
    const int lane = get_local_id(0) % 32;
    warp.rows[lane] = row;
    barrier(CLK_LOCAL_MEM_FENCE);
    ushort halves[8];
    for (int i = 0; i < 8; i++) {
        const int across = lane / 4, along = lane % 4 * 2 + i % 2;
        halves[i] = ((local ushort *)warp.rows[i / 2 * 8 + (transposed ? along : across)])[transposed ? across : along];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return as_uint4(vload8(0, halves));
}
INLINE uint4 load_matrices(Warp warp, shared_t row) { return exchange_matrices(warp, row, false); }
INLINE uint4 load_matrices_transposed(Warp warp, shared_t row) { return exchange_matrices(warp, row, true); }

{% for kind in operands %}
INLINE acc_t operand{{ loop.index0 }}_value(uint word, int i) {
{% if kind == "f16" %}
    const ushort bits = word >> 16 * i;
    return vload_half(0, (const half *)&bits);
{% elif kind == "bf16" %}
    return as_float(word >> 16 * i << 16);
{% elif kind == "e4m3" %}
    return {{ float_of_float8("(word >> 8 * i & 0xffu)", 1) }};
{% elif kind == "tf32" %}
    return as_float(word & 0xffffe000u);
{% else %}
    return ({{ "char" if kind == "s8" else "uchar" }})(word >> 8 * i);
{% endif %}
}
{% endfor %}

INLINE acc_t dot_words(uint a, uint b) {
    acc_t sum = 0;
    for (int i = 0; i < {{ instruction.k // 8 }}; i++) sum += operand0_value(a, i) * operand1_value(b, i);
    return sum;
}

INLINE void mma(Warp warp, acc_t *accumulators, uint4 a, uint2 b) {
    const int lane = get_local_id(0) % 32;
    vstore4(a, 0, warp.words + lane * 6);
    vstore2(b, 0, warp.words + lane * 6 + 4);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < 4; i++)
        for (int word = 0; word < 8; word++)
            accumulators[i] += dot_words(warp.words[(lane / 4 * 4 + word % 4) * 6 + word / 4 * 2 + i / 2],
                                 warp.words[((lane % 4 * 2 + i % 2) * 4 + word % 4) * 6 + 4 + word / 4]);
    barrier(CLK_LOCAL_MEM_FENCE);
}
{% endif %}

// An array that may be larger than the local memory that the device reports.
{% set is_roomy = native and device.static_local_bytes > device.local_bytes %}
{% set declares_late = is_roomy and not device.architecture.has("wgmma") %}
{% if declares_late %}
// The first build would refuse it, so it is a comment until then.
#define DECLARE_LARGE(type, name, count, alignment) \
    ulong name##_address; \
    asm volatile("//@late .shared .align %1 .b8 large_" #name "[%2];\n//@late mov.u64 %0, large_" #name ";\n" \
                 : "=l"(name##_address) : "n"(alignment), "n"((int)((count) * sizeof(type)))); \
    local type *const name = (local type *)name##_address
{% else %}
#define DECLARE_LARGE(type, name, count, alignment) local type name[count] ALIGNED(alignment)
{% endif %}

// Tensor cores ignore a float32's last 13 bits, so it is rounded to the others first.
INLINE uint rounded_to_tf32(uint bits) {
{% if native %}
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(as_float(bits)));
    return bits;
{% else %}
    return isnan(as_float(bits)) ? bits | 0x400000u : bits + 0x1000u & 0xffffe000u;
{% endif %}
}
INLINE uint4 rounded4_to_tf32(uint4 bits) { return (uint4)({{ listed("rounded_to_tf32(bits.s#)", range(4)) }}); }

// Local memory for swizzled tiles. The swizzle works on address bits, so it starts on a multiple of 1024.
{% if native %}
#define DECLARE_TILES(name, bytes) DECLARE_LARGE(uchar, name, (bytes) > RESERVED_BYTES ? bytes : RESERVED_BYTES, 1024)
{% else %}
#define DECLARE_TILES(name, bytes) \
    local uchar name##_room[(bytes) + 1024] ALIGNED(16); \
    local uchar *const name = name##_room + -(size_t)name##_room % 1024
{% endif %}

// Marks where a kernel that was launched early must wait (runtime/ptx.py). Without a mark, it waits at once. Only for
// kernels whose first reads are copies: a compiler may move an ordinary read of constant data above the mark.
INLINE void await_earlier_kernel(void) { {{ 'asm volatile("//@await\\n" ::: "memory");' if native else "" }} }

{% if is_roomy %}
// Until runtime/ptx.py has restored the comments the kernel ends here, which spares the first build most of its work.
#define NEEDS_SM_90A asm volatile("exit; //@before_90a")
{% else %}
#define NEEDS_SM_90A
{% endif %}

{% if wgmma_n %}
{% include "nvidia/wgmma.cl" %}
{% endif %}

// A lane's accumulators are pairs of columns, eight apart. With the columns dealt to the lines of the operand like
// this, its consecutive pairs are `width` neighbours, which it can store as one vector.
INLINE uint column_on_line(uint line, uint width) {
    const uint place = line % (4 * width);
    return width <= 2 ? line : line - place + place % 8 / 2 * width + place / 8 * 2 + place % 2;
}

// The STORE_WIDTH accumulators of one row from `first` on, as a vector.
#define LANE_ACCUMULATORS(first) ({{ c_type(epilogue.accumulator, STORE_WIDTH) }})( \
{% for i in range(STORE_WIDTH) %}
    first[{{ i // 2 * 4 + i % 2 }}]{{ ")" if loop.last else ", \\" }}
{% endfor %}
