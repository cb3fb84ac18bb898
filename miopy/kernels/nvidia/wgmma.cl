{# Hopper's wgmma: four warps add a 64 x `wgmma_n` product of two tiles in local memory to their accumulators, in the
   background. `wgmma_anew` overwrites them instead.

   A tile is lines of 32, 64 or 128 bytes, swizzled, and `pitch` is the bytes from one eight lines to the next eight.
   Lines run along GEMM K. In a tile that is `wgmma_transposed` they run across it, and the tile is as many blocks side
   by side as the product's width needs, `block_pitch` bytes apart. #}
// Where a byte of a tile lies: its 16-byte chunk is permuted by the address's bits from 128 up.
INLINE shared_t swizzled(shared_t p, uint line_bytes) {
    const uint low = (size_t)p % 1024;
    return p - low + (low ^ low / 128 % (line_bytes / 16) * 16);
}

{% if not device.architecture.inline_ptx %}
{% include "nvidia/wgmma_stand_in.cl" %}
{% else %}
{% set count = wgmma_n // 2 %}
{% set is_float = instruction.accumulator == "f32" %}
{% set constraint = "f" if is_float else "r" %}
{% set variant = "m64n%dk%d.%s.%s.%s" % (wgmma_n, instruction.k, instruction.accumulator, operands[0], operands[1]) %}
typedef struct { uint low, high; } Descriptor;

INLINE Descriptor describe(shared_t tile, uint line_bytes, uint pitch, uint block_pitch) {
    const uint swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : 3;
    return (Descriptor){ (tile >> 4 & 0x3fff) | block_pitch >> 4 << 16, pitch >> 4 | swizzle << 30 };
}
// Hides how it came about. A compiler would otherwise keep a register for each way in which a loop moves it.
INLINE Descriptor settled(Descriptor tile) {
    asm volatile("" : "+r"(tile.low));
    return tile;
}
INLINE Descriptor moved(Descriptor tile, uint bytes) { return (Descriptor){ tile.low + (bytes >> 4), tile.high }; }

{% for name, adds in (("wgmma", 1), ("wgmma_anew", 0)) %}
INLINE void {{ name }}(acc_t *accumulators, Descriptor a, Descriptor b) {
    asm volatile("//@90a wgmma.mma_async.sync.aligned.{{ variant }} "
                 "{{ "{" ~ listed("%#", range(count)) ~ "}" }}, %{{ count }}, %{{ count + 1 }}, {{ adds }}"
                 "{{ ", 1, 1" if is_float else "" }}"
                 "{{ ", %d, %d" % wgmma_transposed if instruction.k == 16 else "" }};\n"
                 : {{ listed('"+%s"(accumulators[#])' % constraint, range(count)) }}
                 : "l"(upsample(a.high, a.low)), "l"(upsample(b.high, b.low)) : "memory");
}
{% endfor %}

INLINE void wgmma_fence(void) { asm volatile("//@90a wgmma.fence.sync.aligned;\n" ::: "memory"); }
INLINE void wgmma_commit(void) { asm volatile("//@90a wgmma.commit_group.sync.aligned;\n" ::: "memory"); }
#define WGMMA_WAIT(still_pending) \
    asm volatile("//@90a wgmma.wait_group.sync.aligned %0;\n" :: "n"(still_pending) : "memory")
// Lets the tensor cores see what this work-item wrote to local memory.
INLINE void publish_tiles(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Keeps the compiler from touching a sum before the wait that precedes this.
INLINE void pin_accumulator(acc_t *sum) { asm volatile("" : "+{{ constraint }}"(*sum) :: "memory"); }
{% endif %}
