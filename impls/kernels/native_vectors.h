/* Arithmetic on vectors of LANES floats, and moving tiles of a row between memory and such vectors. */

typedef float V(floats) __attribute__((vector_size(4 * LANES)));
typedef int32_t V(ints) __attribute__((vector_size(4 * LANES)));
typedef uint32_t V(words) __attribute__((vector_size(4 * LANES)));
typedef uint16_t V(shorts) __attribute__((vector_size(2 * LANES)));

/* Return the larger of each pair of lanes, or `b` if either is NaN. */
INLINE F V(larger)(F a, F b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return PICK(a > b, a, b);
#endif
}

/* Return the smaller of each pair of lanes, or `b` if either is NaN. */
INLINE F V(smaller)(F a, F b) {
#if LANES == 16
    return _mm512_min_ps(a, b);
#elif LANES == 8
    return _mm256_min_ps(a, b);
#else
    return PICK(a < b, a, b);
#endif
}

/* Return exp(x) for x <= 0, within 1 ulp; results well below the smallest normal number are 0, and NaN stays NaN. */
INLINE F V(exp)(F x) {
    x = V(larger)(ALL(-88), x); /* there n is -127, whose power of 2 below is 0 */
    const float rounder = 0x1.8p23f + 127; /* adding it leaves an integer in the low bits, biased as an exponent is */
    F shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    F r = x - n * 0.693145752f - n * 1.42860677e-6f; /* ln 2 in two parts, of which n times the first is exact */
    F p = (((r * 0.0013814565f + 0.0083687352f) * r + 0.041668389f) * r + 0.166665211f) * r + 0.49999994f; /* minimax */
    return ((p * r + 1.f) * r + 1.f) * (F)((U)shifted << 23);
}

#define EACH for (int i = 0; i < n; i++)
#define LOG2_E 1.4426950408889634

/* Take 2 to the power of each of n <= 4 vectors, in place, with the limits of exp. It takes fewer multiplications, since
 * the caller folds LOG2_E into its temperature. The vectors take each operation in turn, so that none waits for its own. */
INLINE void V(exp2_together)(F *x, const int n) {
    const float rounder = 0x1.8p23f + 127;
    F shifted[4], p[4];
    EACH x[i] = V(larger)(ALL(-127), x[i]);
    EACH shifted[i] = x[i] + rounder;
    EACH x[i] -= shifted[i] - rounder;
    EACH p[i] = x[i] * 0.000153533707f + 0.00133988773f; /* minimax */
    EACH p[i] = p[i] * x[i] + 0.00961843692f;
    EACH p[i] = p[i] * x[i] + 0.0555033237f;
    EACH p[i] = p[i] * x[i] + 0.240226477f;
    EACH p[i] = p[i] * x[i] + 0.693147182f;
    EACH x[i] = (p[i] * x[i] + 1.f) * (F)((U)shifted[i] << 23);
}

/* Return tanh(x). It uses a continued fraction near 0, where the exponential form cancels. */
INLINE F V(tanh)(F x) {
    F size = (F)((U)x & 0x7fffffff), square = x * x, decay = V(exp)(size * -2.f);
    I near = size < .625f;
    F above = PICK(near, size * ((square + 105.f) * square + 945.f), 1.f - decay);
    F below = PICK(near, (square * 15.f + 420.f) * square + 945.f, 1.f + decay);
    return (F)((U)(above / below) | ((U)x & 0x80000000));
}

INLINE F V(sqrt)(F x) {
#if LANES == 16
    return _mm512_sqrt_ps(x);
#elif LANES == 8
    return _mm256_sqrt_ps(x);
#else
    return (F){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
#endif
}

INLINE F V(widen)(S narrow, int64_t dtype) {
    if (dtype == CODES) return __builtin_convertvector(__builtin_convertvector(narrow, I), F);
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

/* Round fp32 to 16 bits: to nearest, with ties to even. A code is rounded down. */
INLINE S V(narrow)(F x, int64_t dtype) {
    U bits = (U)x, result;
    if (dtype == CODES) {
        result = (U)__builtin_convertvector(x, I);
    } else if (dtype == BF16) {
        result = (U)PICK(x == x, (bits + 0x7fff + (bits >> 16 & 1)) >> 16, (U){0} + 0x7fc0);
    } else {
#if LANES == 16
        return (S)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif LANES == 8
        return (S)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
        U size = bits & 0x7fffffff;
        U normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
        U subnormal = (U)((F)size + .5f) - 0x3f000000; /* the last place of 0.5 is fp16's smallest spacing */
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

INLINE float V(largest)(F lanes) {
#if LANES == 16
    return _mm512_reduce_max_ps(lanes);
#else
    float top = lanes[0];
    for (int i = 1; i < LANES; i++) top = lanes[i] > top ? lanes[i] : top;
    return top;
#endif
}

INLINE double V(total)(F lanes) {
#if LANES == 16
    __m512d low = _mm512_cvtps_pd(_mm512_castps512_ps256(lanes));
    return _mm512_reduce_add_pd(low + _mm512_cvtps_pd(_mm512_extractf32x8_ps(lanes, 1)));
#elif LANES == 8
    __m256d four = _mm256_cvtps_pd(_mm256_castps256_ps128(lanes)) + _mm256_cvtps_pd(_mm256_extractf128_ps(lanes, 1));
    __m128d two = _mm256_castpd256_pd128(four) + _mm256_extractf128_pd(four, 1);
    return two[0] + two[1];
#else
    double even = 0, odd = 0;
    for (int i = 0; i < LANES; i += 2) even += lanes[i], odd += lanes[i + 1];
    return even + odd;
#endif
}

INLINE I V(lanes)(void) {
    I lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    return lanes;
}

/* Replace what follows the first `count` elements in their last vector. */
INLINE void V(pad)(F *tile, int64_t count, float value) {
    int32_t rest = count % LANES;
    if (rest) tile[count / LANES] = PICK(V(lanes)() < rest, tile[count / LANES], ALL(value));
}

/* Read up to LANES elements, `stride` apart, and then zeros. */
INLINE F V(read)(const char *from, int64_t stride, int64_t count, int64_t dtype) {
    F wide = {0};
    S narrow = {0};
    if (stride == 1 && count == LANES && dtype != FP64) {
        if (dtype == FP32) memcpy(&wide, from, sizeof wide);
        else memcpy(&narrow, from, sizeof narrow);
#if LANES == 16
    } else if (stride == 1 && dtype != FP64) {
        if (dtype == FP32) wide = _mm512_maskz_loadu_ps((1 << count) - 1, from);
        else narrow = (S)_mm256_maskz_loadu_epi16((1 << count) - 1, from);
#endif
    } else {
        for (int64_t i = 0; i < count; i++) {
            if (dtype == FP64) wide[i] = ((const double *)from)[i * stride];
            else if (dtype == FP32) wide[i] = ((const float *)from)[i * stride];
            else narrow[i] = ((const uint16_t *)from)[i * stride];
        }
    }
    return item_size(dtype) == 2 ? V(widen)(narrow, dtype) : wide;
}

INLINE void V(write)(F wide, char *to, int64_t stride, int64_t count, int64_t dtype) {
    S narrow = dtype == FP32 ? (S){0} : V(narrow)(wide, dtype);
    if (stride == 1 && count == LANES) {
        if (dtype == FP32) memcpy(to, &wide, sizeof wide);
        else memcpy(to, &narrow, sizeof narrow);
#if LANES == 16
    } else if (stride == 1) {
        if (dtype == FP32) _mm512_mask_storeu_ps(to, (1 << count) - 1, wide);
        else _mm256_mask_storeu_epi16(to, (1 << count) - 1, (__m256i)narrow);
#endif
    } else {
        for (int64_t i = 0; i < count; i++) {
            if (dtype == FP32) ((float *)to)[i * stride] = wide[i];
            else ((uint16_t *)to)[i * stride] = narrow[i];
        }
    }
}

/* Expand to a copy of the statement for each of these dtypes, in which `dtype` is a constant, so that its loop has no branch. */
#define FOR_DTYPE(given, ...)                                                    \
    do {                                                                         \
        if (given == FP32) { const int64_t dtype = FP32; __VA_ARGS__; }          \
        if (given == BF16) { const int64_t dtype = BF16; __VA_ARGS__; }          \
        if (given == FP16) { const int64_t dtype = FP16; __VA_ARGS__; }          \
    } while (0)
#define EACH_WHOLE_VECTOR(statement) FOR_DTYPE(row.dtype, for (; row.stride == 1 && i < count / LANES; i++) statement)

/* Load a row's first `count` elements as fp32, padded with 0 to a whole vector. */
INLINE void V(load)(F *tile, Row row, int64_t count) {
    int64_t i = 0;
    EACH_WHOLE_VECTOR(tile[i] = V(read)(row.data + i * LANES * item_size(dtype), 1, LANES, dtype));
    for (; i * LANES < count; i++)
        tile[i] = V(read)(from(row, i * LANES).data, row.stride, smaller(LANES, count - i * LANES), row.dtype);
}

INLINE void V(store)(const F *tile, Row row, int64_t count) {
    int64_t i = 0;
    EACH_WHOLE_VECTOR(V(write)(tile[i], row.data + i * LANES * item_size(dtype), 1, LANES, dtype));
    for (; i * LANES < count; i++)
        V(write)(tile[i], from(row, i * LANES).data, row.stride, smaller(LANES, count - i * LANES), row.dtype);
}

/* Ask for the next tile while this one's exponentials are taken. A prefetch never faults. */
INLINE void V(prefetch)(Row next, int64_t i) {
    __builtin_prefetch((const void *)((uintptr_t)next.data + i * LANES * item_size(next.dtype)));
}
