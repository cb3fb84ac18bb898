{# What the CPU's kernels over a sliding window share (solvers/common/sliding_window.py). Each has one work-item to a
   group, uses explicit vectors of WIDTH, and needs no alignment. #}
{% from "common/elements.cl" import wrapper with context %}
{% from "common/epilogue.cl" import finisher, result_type with context %}
{{ result_type(epilogue) }}
{{ finisher("finish", early_epilogue | default(epilogue)) }}
{{ wrapper(padding_mode) }}
typedef {{ c_type(source_dtype) }} source_t;

INLINE index_t source_offset(Sizes sizes, index_t n, index_t d, index_t h, index_t w) {
    return n * SOURCE_STRIDE_N + d * SOURCE_STRIDE_D + h * SOURCE_STRIDE_H + w * SOURCE_STRIDE_W;
}

INLINE bool in_source(Sizes sizes, index_t d, index_t h, index_t w) {
    return within(d, SOURCE_D) & within(h, SOURCE_H) & within(w, SOURCE_W);
}

// Which of one stride phase's PIXELS result elements, counted along each axis.
typedef struct { index_t n, d, h, w; } Position;
#define PIXELS (BATCH * COUNT_D * COUNT_H * COUNT_W)

INLINE Position position_of(Sizes sizes, uindex_t index) {
    const index_t w = peel(&index, COUNT_W), h = peel(&index, COUNT_H), d = peel(&index, COUNT_D);
    const Position at = { index, d, h, w };
    return at;
}

INLINE void advance(Position *at, Sizes sizes) {
    if (++at->w < COUNT_W) return;
    at->w = 0;
    if (COUNT_H > 1 && ++at->h < COUNT_H) return;
    at->h = 0;
    if (COUNT_D > 1 && ++at->d < COUNT_D) return;
    at->d = 0, at->n++;
}

// A result element. Its first tap lies on the source's element (d, h, w) of image n; `source` and `result` are offsets.
typedef struct { index_t n, d, h, w, source, result; bool exists; } Pixel;

INLINE Pixel pixel_at(Sizes sizes, Position at) {
    const index_t d = ORIGIN_D + at.d * STEP_D, h = ORIGIN_H + at.h * STEP_H, w = ORIGIN_W + at.w * STEP_W;
    const index_t out_d = FIRST_D + at.d * PHASES_D, out_h = FIRST_H + at.h * PHASES_H,
                  out_w = FIRST_W + at.w * PHASES_W;
    const Pixel pixel = {
        at.n, d, h, w, source_offset(sizes, at.n, d, h, w),
        at.n * RESULT_STRIDE_N + out_d * RESULT_STRIDE_D + out_h * RESULT_STRIDE_H + out_w * RESULT_STRIDE_W,
        // The later phases can have one element fewer.
        PHASES == 1 || (out_d < RESULT_D && out_h < RESULT_H && out_w < RESULT_W)
    };
    return pixel;
}

// Whether none of its taps lies in the padding.
INLINE bool is_inside(Sizes sizes, Pixel pixel) {
    return in_source(sizes, pixel.d, pixel.h, pixel.w)
         & in_source(sizes, pixel.d + (TAPS_D - 1) * TAP_STEP_D, pixel.h + (TAPS_H - 1) * TAP_STEP_H,
                     pixel.w + (TAPS_W - 1) * TAP_STEP_W);
}
