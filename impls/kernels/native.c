/* The row kernels for CPUs; interface.py has the arithmetic. Plain C with GCC's vector types, loaded by
 * ctypes: it links against neither libtorch nor libpython.
 *
 * A row is walked a tile at a time. A tile is widened to fp32 once, and stays in the L1 cache while its
 * maximum and its exponentials are taken. The file includes itself, once for each instruction set.
 */
#ifndef LANES

#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { FP32, BF16, FP16 };
enum { PORTABLE, AVX2, AVX512 };
enum { TILE = 2048, MAX_THREADS = 256, ELEMENTS_PER_THREAD = 1 << 17, HUGE_PAGE = 2 << 20 };

typedef struct { /* [outer, inner, width], with strides in elements */
    char *data;
    int64_t dtype, outer, inner, step;
} Strided;

typedef struct { /* native_backend.py has the same layout */
    Strided logits, weights, out;
    const int64_t *column;
    const float *inverse_temperature, *peak, *coefficients;
    double *stats; /* NULL asks for the gradient */
    double softcap;
    int64_t rows, inner, width, spread, moment, chain, threads, isa;
} Job;

static inline int64_t item_size(const Strided *t) { return t->dtype == FP32 ? 4 : 2; }

static inline char *address(const Strided *t, const Job *job, int64_t row, int64_t column) {
    return t->data + (row / job->inner * t->outer + row % job->inner * t->inner + column * t->step) * item_size(t);
}

#define JOIN(name, lanes) name##_##lanes
#define EXPAND(name, lanes) JOIN(name, lanes)
#define V(name) EXPAND(name, LANES)

#define LANES 4
#define TARGET
#include "native.c"
#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "native.c"
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")))
#include "native.c"
#endif

int64_t best_isa(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return AVX2;
#endif
    return PORTABLE;
}

typedef struct {
    const Job *job;
    int64_t first, last;
} Share;

static void *work(void *argument) {
    const Share *share = argument;
    void (*row)(const Job *, int64_t) = share->job->stats ? stats_row_4 : grad_row_4;
#ifdef __x86_64__
    if (share->job->isa == AVX2) row = share->job->stats ? stats_row_8 : grad_row_8;
    if (share->job->isa == AVX512) row = share->job->stats ? stats_row_16 : grad_row_16;
#endif
    for (int64_t index = share->first; index < share->last; index++) row(share->job, index);
    return NULL;
}

/* A row is one thread's alone, so the results don't depend on the number of threads. */
void run(const Job *job) {
    int64_t count = job->rows * job->width / ELEMENTS_PER_THREAD;
    if (count > job->threads) count = job->threads;
    if (count > job->rows) count = job->rows;
    if (count > MAX_THREADS) count = MAX_THREADS;
    if (count < 1) count = 1;
    Share shares[MAX_THREADS];
    pthread_t threads[MAX_THREADS];
    int started[MAX_THREADS];
    for (int64_t i = count - 1; i >= 0; i--) {
        shares[i] = (Share){job, job->rows * i / count, job->rows * (i + 1) / count};
        started[i] = i > 0 && pthread_create(&threads[i], NULL, work, &shares[i]) == 0;
        if (!started[i]) work(&shares[i]);
    }
    for (int64_t i = 1; i < count; i++)
        if (started[i]) pthread_join(threads[i], NULL);
}

/* Touching fresh memory 4 KiB at a time costs more than computing the gradient that goes there. */
void prefer_huge_pages(char *data, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    int64_t skip = -(uintptr_t)data % HUGE_PAGE;
    if (bytes - skip >= HUGE_PAGE) madvise(data + skip, (bytes - skip) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

#else /* one instruction set, with vectors of LANES floats */

typedef float V(floats) __attribute__((vector_size(4 * LANES)));
typedef int32_t V(ints) __attribute__((vector_size(4 * LANES)));
typedef uint32_t V(words) __attribute__((vector_size(4 * LANES)));
typedef uint16_t V(shorts) __attribute__((vector_size(2 * LANES)));
#define F V(floats)
#define I V(ints)
#define U V(words)
#define S V(shorts)
#define INLINE TARGET static inline __attribute__((always_inline))
#define ALL(value) ((F){0} + (float)(value))
#define PICK(mask, yes, no) ((F)(((mask) & (I)(yes)) | (~(mask) & (I)(no))))
#define UNLESS(mask, value) ((F)(~(mask) & (I)(value)))

INLINE F V(larger)(F a, F b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return PICK(a > b, a, b);
#endif
}

/* For x <= 0, within 1 ulp; results well below the smallest normal number are 0, and NaN stays NaN. */
INLINE F V(exp)(F x) {
    F shifted = x * 1.44269504f + 12582912.f; /* adding 1.5 * 2^23 rounds to an integer, in the low bits */
    F n = shifted - 12582912.f;
    F r = x - n * 0.693145752f - n * 1.42860677e-6f; /* ln 2 in two parts, of which n times the first is exact */
    F p = ((((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f;
    F scale = (F)(((U)shifted << 23) + 0x3f800000);
    return UNLESS(x < -87.6f, ((p * r + 1.f) * r + 1.f) * scale);
}

/* As in triton_kernels.py: a continued fraction near 0, where the exponential form cancels. */
INLINE F V(tanh)(F x) {
    F size = (F)((U)x & 0x7fffffff), square = x * x, decay = V(exp)(size * -2.f);
    I near = size < .625f;
    F above = PICK(near, size * ((square + 105.f) * square + 945.f), 1.f - decay);
    F below = PICK(near, (square * 15.f + 420.f) * square + 945.f, 1.f + decay);
    return (F)((U)(above / below) | ((U)x & 0x80000000));
}

INLINE F V(widen)(S narrow, int64_t dtype) {
#if LANES == 16
    return dtype == FP16 ? (F)_mm512_cvtph_ps((__m256i)narrow) : (F)((U)_mm512_cvtepu16_epi32((__m256i)narrow) << 16);
#elif LANES == 8
    return dtype == FP16 ? (F)_mm256_cvtph_ps((__m128i)narrow) : (F)((U)_mm256_cvtepu16_epi32((__m128i)narrow) << 16);
#else
    U bits = __builtin_convertvector(narrow, U), size = bits & 0x7fff;
    if (dtype == BF16) return (F)(bits << 16);
    F finite = PICK((I)size < 0x400, __builtin_convertvector((I)size, F) * 0x1p-24f, (F)((size << 13) + 0x38000000));
    return (F)((U)PICK((I)size >= 0x7c00, (F)(size << 13 | 0x7f800000), finite) | (bits & 0x8000) << 16);
#endif
}

/* To nearest, ties to even. */
INLINE S V(narrow)(F x, int64_t dtype) {
    U bits = (U)x, result;
    if (dtype == BF16) {
        result = (U)PICK(x == x, (bits + 0x7fff + (bits >> 16 & 1)) >> 16, (U){0} + 0x7fc0);
    } else {
#if LANES == 16
        return (S)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif LANES == 8
        return (S)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
        U size = bits & 0x7fffffff;
        U normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
        U subnormal = (U)((F)size + .5f) - 0x3f000000; /* the last place of 0.5 is fp16's smallest step */
        result = (U)PICK((F)size < 0x1p-14f, subnormal, normal);
        result = (U)PICK((F)size >= 65520.f, (U){0} + 0x7c00, result);
        result = (U)PICK(x == x, result, (U){0} + 0x7e00) | (bits >> 16 & 0x8000);
#endif
    }
#if LANES == 8
    return (S)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)result), _mm256_extracti128_si256((__m256i)result, 1));
#else
    return __builtin_convertvector(result, S);
#endif
}

/* Copy `count` elements, `from_step` and `to_step` elements apart. */
INLINE void V(copy)(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count, int64_t size) {
    if (to_step == 1 && from_step == 1) memcpy(to, from, count * size);
    else if (size == 4) for (int64_t i = 0; i < count; i++) memcpy(to + 4 * i * to_step, from + 4 * i * from_step, 4);
    else for (int64_t i = 0; i < count; i++) memcpy(to + 2 * i * to_step, from + 2 * i * from_step, 2);
}

INLINE void V(pad)(F *tile, int64_t count, float value) {
    for (int64_t i = count; i % LANES; i++) tile[i / LANES][i % LANES] = value;
}

/* `count` elements as fp32, padded with 0 to a whole vector. */
INLINE void V(load)(F *tile, const Strided *t, const char *from, int64_t count) {
    if (t->dtype == FP32) {
        V(copy)((char *)tile, 1, from, t->step, count, 4);
    } else {
        S packed[TILE / LANES], narrow;
        if (t->step != 1 || count % LANES) {
            packed[(count - 1) / LANES] = (S){0};
            V(copy)((char *)packed, 1, from, t->step, count, 2);
            from = (const char *)packed;
        }
        for (int64_t i = 0, dtype = t->dtype; i * LANES < count; i++) {
            memcpy(&narrow, from + i * sizeof narrow, sizeof narrow);
            tile[i] = V(widen)(narrow, dtype);
        }
    }
    V(pad)(tile, count, 0);
}

INLINE void V(store)(const F *tile, const Strided *t, char *to, int64_t count) {
    S packed[TILE / LANES];
    for (int64_t i = 0, dtype = t->dtype; dtype != FP32 && i * LANES < count; i++) packed[i] = V(narrow)(tile[i], dtype);
    V(copy)(to, t->step, t->dtype == FP32 ? (const char *)tile : (const char *)packed, 1, count, item_size(t));
}

INLINE double V(total)(F lanes) {
    double total = 0;
    for (int i = 0; i < LANES; i++) total += lanes[i];
    return total;
}

/* A tile of y, and with a soft cap its tanh. Returns the factor on distances. */
INLINE float V(logits)(F *y, F *tanh, const Job *job, int64_t row, int64_t start, int64_t count) {
    float inverse = job->inverse_temperature ? job->inverse_temperature[row] : 1, cap = job->softcap;
    V(load)(y, &job->logits, address(&job->logits, job, row, start), count);
    if (!cap) return inverse;
    for (int64_t i = 0; i * LANES < count; i++) y[i] = (tanh[i] = V(tanh)(y[i] * (inverse / cap))) * cap;
    return 1;
}

INLINE void V(weights)(F *w, const Job *job, int64_t row, int64_t start, int64_t count) {
    if (job->weights.data) return V(load)(w, &job->weights, address(&job->weights, job, row, start), count);
    for (int64_t i = 0; i * LANES < count; i++) w[i] = ALL(1);
    V(pad)(w, count, 0);
}

/* Ask for the next tile while this one's exponentials are taken. A prefetch never faults. */
INLINE void V(prefetch)(const char *next, int64_t size, int64_t i) {
    __builtin_prefetch((const void *)((uintptr_t)next + i * LANES * size));
}

TARGET static void V(stats_row)(const Job *job, int64_t row) {
    F y[TILE / LANES], w[TILE / LANES];
    float peak = -INFINITY;
    double sum = 0, target = 0, spread = 0, mass = 0, moment = 0;
    for (int64_t start = 0; start < job->width; start += TILE) {
        int64_t count = job->width - start < TILE ? job->width - start : TILE, vectors = (count + LANES - 1) / LANES;
        float scale = V(logits)(y, w, job, row, start, count);
        V(pad)(y, count, -INFINITY);
        uint64_t at = (uint64_t)job->column[row] - start;
        if (at < (uint64_t)count) target = y[at / LANES][at % LANES];

        F tops[2] = {ALL(peak), ALL(peak)};
        for (int64_t i = 0; i < vectors; i += 2) {
            tops[0] = V(larger)(y[i], tops[0]);
            tops[1] = V(larger)(y[i + (i + 1 < vectors)], tops[1]);
        }
        F top = V(larger)(tops[0], tops[1]);
        float raised = peak;
        for (int i = 0; i < LANES; i++) raised = top[i] > raised ? top[i] : raised;
        if (raised > peak && peak > -INFINITY) {
            double rise = ((double)raised - peak) * scale, shrink = exp(-rise);
            spread += mass * rise;
            moment = shrink * (moment + rise * sum);
            sum *= shrink;
        }
        peak = raised;

        float origin = peak == -INFINITY ? 0 : peak; /* -inf minus -inf would be NaN */
        const char *next = address(&job->logits, job, row, start + count - 1);
        int64_t size = item_size(&job->logits), with_moment = job->moment;
        if (job->spread) V(weights)(w, job, row, start, count);
        /* Short runs in fp32, added up in fp64: a large term would swallow a long run of small ones. */
        for (int64_t first = 0; first < vectors; first += 16) {
            int64_t last = first + 16 < vectors ? first + 16 : vectors;
            F sums = {0}, moments = {0}, spreads = {0}, masses = {0};
            for (int64_t i = first; i < last; i++) {
                V(prefetch)(next, size, i);
                F d = (y[i] - origin) * scale, e = V(exp)(d);
                sums += e;
                if (with_moment) moments += UNLESS(e == 0, e * d);
            }
            sum += V(total)(sums);
            if (with_moment) moment -= V(total)(moments);
            if (!job->spread) continue;
            for (int64_t i = first; i < last; i++) {
                spreads += UNLESS(w[i] == 0, w[i] * ((y[i] - origin) * scale));
                masses += w[i];
            }
            spread -= V(total)(spreads);
            mass += V(total)(masses);
        }
    }
    double *out = job->stats + row;
    out[0] = peak, out[job->rows] = sum, out[2 * job->rows] = target;
    if (job->spread) out[3 * job->rows] = spread, out[4 * job->rows] = mass;
    if (job->moment) out[(job->spread ? 5 : 3) * job->rows] = moment;
}

TARGET static void V(grad_row)(const Job *job, int64_t row) {
    F y[TILE / LANES], w[TILE / LANES], tanh[TILE / LANES];
    const float *on = job->coefficients + row, peak = job->peak[row];
    float on_exp = on[0], on_target = on[job->rows], on_weight = on[2 * job->rows], on_moment = on[3 * job->rows];
    int idle = !on_exp && !on_target && !on_weight && !on_moment;
    for (int64_t start = 0; start < job->width; start += TILE) {
        int64_t count = job->width - start < TILE ? job->width - start : TILE, vectors = (count + LANES - 1) / LANES;
        if (idle) {
            memset(y, 0, vectors * sizeof(F));
        } else {
            float scale = V(logits)(y, tanh, job, row, start, count);
            const char *next = address(&job->logits, job, row, start + count - 1);
            for (int64_t i = 0, size = item_size(&job->logits), with_moment = job->moment; i < vectors; i++) {
                V(prefetch)(next, size, i);
                F d = (y[i] - peak) * scale, e = V(exp)(d);
                y[i] = with_moment ? e * on_exp + UNLESS(e == 0, e * d) * on_moment : e * on_exp;
            }
            uint64_t at = (uint64_t)job->column[row] - start;
            if (at < (uint64_t)count) y[at / LANES][at % LANES] -= on_target;
            if (job->spread) V(weights)(w, job, row, start, count);
            for (int64_t i = 0; job->spread && i < vectors; i++) y[i] -= w[i] * on_weight;
            for (int64_t i = 0; job->softcap && job->chain && i < vectors; i++) y[i] *= (1.f - tanh[i]) * (1.f + tanh[i]);
        }
        V(store)(y, &job->out, address(&job->out, job, row, start), count);
    }
}

#undef F
#undef I
#undef U
#undef S
#undef INLINE
#undef ALL
#undef PICK
#undef UNLESS
#undef TARGET
#undef LANES
#endif
