/* The kernels of interface.py, pair_interface.py and sparse_interface.py for CPUs.
 * Plain C with GCC's vector types, loaded by ctypes: it links against neither libtorch nor libpython.
 * The work on tokens is here, and that on rows in native_*rows.h.
 */
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "native.h"
#include "native_pages.h"
#include "native_pairs.h"

enum { HEADER = sizeof(Header) / sizeof(double), STATISTICS = sizeof(Statistics) / sizeof(double) };
enum { RESULTS = sizeof(Results) / sizeof(double) };
enum { MAX_THREADS = 256, ELEMENTS_PER_THREAD = 1 << 17 };

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int spreads(const Options *o) { return o->soft || o->label_smoothing > 0; }

static inline int is_plain(const Options *o) { return !o->softcap && !o->with_entropy && !spreads(o); }

static inline int is_kept(const Options *o, int64_t id) { return !o->ignores || id != o->ignore_index; }

static inline double temperature_of(const Options *o, int64_t token) {
    return o->token_temperature ? o->token_temperature[token] : o->temperature;
}

/* The coefficients of dlogits = exp(d) * (on_exp + on_moment * d) - on_target * [target] - on_weight * w. */
typedef struct {
    float on_exp, on_moment, on_target, on_weight;
} Coefficients;

static inline Coefficients coefficients(const GradientJob *job, int64_t token) {
    const Results *r = job->results + token;
    double factor = job->factor ? *job->factor : 1;
    if (!job->grad_loss.data) return (Coefficients){.on_exp = r->inverse_sum};
    if (!r->kept || factor == 0) return (Coefficients){0};
    double grad_loss = r->scale * factor * job->grad_loss.data[token * job->grad_loss.stride];
    double grad_entropy = job->grad_entropy.data ? r->scale * factor * job->grad_entropy.data[token * job->grad_entropy.stride] : 0;
    return (Coefficients){
        .on_exp = (grad_loss * r->on_softmax - grad_entropy * r->depth) * r->inverse_sum,
        .on_moment = -grad_entropy * r->inverse_sum,
        .on_target = grad_loss * r->on_target,
        .on_weight = grad_loss * r->on_weight,
    };
}

/* The row kernels, compiled once for each instruction set. */

typedef struct {
    char *data;
    int64_t dtype, stride;
} Row;

static inline int64_t item_size(int64_t dtype) { return dtype == FP64 ? 8 : dtype == FP32 ? 4 : 2; }

static inline Row row_of(const Strided *t, int64_t outer, int64_t inner) {
    return (Row){t->data + (outer * t->outer + inner * t->inner) * item_size(t->dtype), t->dtype, t->stride};
}

static inline Row from(Row row, int64_t column) {
    return (Row){row.data + column * row.stride * item_size(row.dtype), row.dtype, row.stride};
}

typedef struct { /* one thread's tokens */
    const void *job;
    int64_t first, last;
    const Strided *out; /* what it writes, if that is shaped as the rows */
} Share;

/* Return the memory under a thread's rows of the output, if they lie in order and take up most of it. */
static inline Pages pages_of(Share share, const Rows *rows) {
    const Strided *out = share.out;
    if (!out || out->data == rows->logits.data || out->stride != 1 || out->inner > 2 * rows->width) return (Pages){0};
    if (rows->count > rows->inner && out->outer != rows->inner * out->inner) return (Pages){0};
    return pages_between(row_of(out, 0, share.first).data, from(row_of(out, 0, share.last - 1), rows->width).data);
}

#define JOIN(name, lanes) name##_##lanes
#define EXPAND(name, lanes) JOIN(name, lanes)
#define V(name) EXPAND(name, LANES)
#define F V(floats)
#define I V(ints)
#define U V(words)
#define S V(shorts)
#define INLINE TARGET static inline __attribute__((always_inline))
#define ALL(value) ((float)(value) - (F){0})
#define PICK(mask, yes, no) ((F)(((mask) & (I)(yes)) | (~(mask) & (I)(no))))
#define UNLESS(mask, value) ((F)(~(mask) & (I)(value)))

#define LANES 4
#define TARGET
#include "native_rows.h"
#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "native_rows.h"
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")))
#include "native_rows.h"
#define FOR_ISA(name, isa) ((isa) == AVX512 ? name##_16 : (isa) == AVX2 ? name##_8 : name##_4)
#else
#define FOR_ISA(name, isa) name##_4
#endif

typedef void *RowKernel(void *share);

/* Share the rows among threads. Each row has one thread, so the results don't depend on the number of threads. */
static void for_each_row(RowKernel *kernel, const void *job, const Rows *rows, const Strided *out) {
    int64_t count = smaller(rows->count * rows->width / ELEMENTS_PER_THREAD, smaller(rows->threads, MAX_THREADS));
    count = smaller(count ? count : 1, rows->count);
    Share shares[MAX_THREADS];
    pthread_t threads[MAX_THREADS];
    int started[MAX_THREADS];
    for (int64_t i = count - 1; i >= 0; i--) {
        shares[i] = (Share){job, rows->count * i / count, rows->count * (i + 1) / count, out};
        started[i] = i > 0 && pthread_create(&threads[i], NULL, kernel, &shares[i]) == 0;
        if (!started[i]) kernel(&shares[i]);
    }
    for (int64_t i = 1; i < count; i++)
        if (started[i]) pthread_join(threads[i], NULL);
}

/* The per-token kernels, in fp64. */

static inline uint64_t bits_of(const double *values, int64_t index) {
    uint64_t bits = 0;
    if (values) memcpy(&bits, values + index, sizeof bits);
    return bits;
}

/* Return what a word adds to a checksum. The shifts keep the sign, as torch's do. */
static inline uint64_t checksum_term(uint64_t word, int64_t index) {
    word += (index + 1) * STEP;
    word = (word ^ ((int64_t)word >> 32)) * MULTIPLIER;
    return word ^ ((int64_t)word >> 32);
}

static void write_checksums(const Options *o, const Compared *c, const int64_t *target, int64_t tokens, Header *out) {
    uint64_t of_constants = 0, of_tokens = c->shape;
    for (int64_t i = 0; i < c->constant_count; i++) of_constants += checksum_term(bits_of(c->constants, i), i);
    for (int64_t token = 0; token < tokens; token++) {
        uint64_t word = target[token] + bits_of(o->token_temperature, token) + bits_of(c->token_checksum, token) * MULTIPLIER;
        if (is_kept(o, target[token])) of_tokens += checksum_term(word, token);
    }
    out->settings = c->settings, out->constants = of_constants & LOW_BITS, out->tokens = of_tokens & LOW_BITS;
}

static Header make_header(const Options *o, const Compared *compared, const int64_t *target, int64_t tokens, int64_t start, int64_t size) {
    int64_t lowest = tokens ? INT64_MAX : 0, highest = tokens ? INT64_MIN : 0;
    double coldest = tokens && o->token_temperature ? INFINITY : 1;
    for (int64_t token = 0; token < tokens; token++) {
        int kept = is_kept(o, target[token]);
        int64_t id = kept ? target[token] : 0;
        lowest = id < lowest ? id : lowest, highest = id > highest ? id : highest;
        if (!o->token_temperature) continue;
        double temperature = kept || o->with_softmax ? o->token_temperature[token] : 1;
        coldest = isnan(temperature) ? -INFINITY : fmin(coldest, temperature);
    }
    Header header = {start, size, lowest, highest, coldest};
    if (compared->settings) write_checksums(o, compared, target, tokens, &header);
    return header;
}

/* Return the number of classes if the ranks' headers, `stride` doubles apart, are valid; or else NaN. */
static double check_headers(const Options *o, const double *headers, int64_t stride, int64_t ranks, int64_t length) {
    double covered = 0;
    for (int64_t rank = 0; rank < ranks; rank++) covered += ((const Header *)(headers + rank * stride))->size;
    double classes = o->vocab_size ? o->vocab_size : covered;
    int valid = length < 0 ? classes <= covered : covered == length;
    if (length < 0 && o->class_weight) valid &= o->class_count == classes || o->class_count == covered;
    for (int64_t rank = 0; rank < ranks; rank++) {
        const Header *h = (const Header *)(headers + rank * stride), *first = (const Header *)headers;
        valid &= h->settings == first->settings && h->constants == first->constants && (length >= 0 || h->tokens == first->tokens);
        valid &= h->lowest_id >= 0 && h->highest_id < classes && h->lowest_temperature > 0;
        valid &= !h->size || (h->start >= 0 && h->start + h->size <= covered);
        for (int64_t earlier = 0; h->size && earlier < rank; earlier++) {
            const Header *e = (const Header *)(headers + earlier * stride);
            valid &= fmin(h->start + h->size, e->start + e->size) <= fmax(h->start, e->start);
        }
    }
    return valid ? classes : NAN;
}

/* Merge a row's statistics from its shards', `stride` doubles apart. `unit` turns peaks into logits. */
static inline Statistics merge(const double *shards, int64_t stride, int64_t ranks, double unit) {
    Statistics whole = {.peak = -INFINITY, .top = -INFINITY, .likeliest = INFINITY};
    for (int64_t rank = 0; rank < ranks; rank++)
        whole.peak = shards[rank * stride] > whole.peak ? shards[rank * stride] : whole.peak;
    for (int64_t rank = 0; rank < ranks; rank++) {
        const Statistics *s = (const Statistics *)(shards + rank * stride);
        double drop = s->peak == -INFINITY ? 0 : (whole.peak - s->peak) * unit, shrink = drop == 0 ? 1 : exp(-drop);
        whole.sum += shrink * s->sum, whole.target += s->target;
        whole.spread += s->spread + s->mass * drop, whole.mass += s->mass;
        whole.moment += shrink * s->moment + shrink * drop * s->sum;
        if (s->top > whole.top || (s->top == whole.top && s->likeliest < whole.likeliest))
            whole.top = s->top, whole.likeliest = s->likeliest;
    }
    return whole;
}

/* Compute a token's results from its merged statistics. `classes` is NaN if the headers are not valid. */
static inline Results finish_token(const Options *o, Statistics row, int64_t id, double scale, double classes) {
    double unit = o->softcap ? 1 : scale, log_sum = log(row.sum), weight = 1;
    if (o->class_weight && !o->soft) weight = o->class_weight[id < 0 ? 0 : smaller(id, o->class_count - 1)];
    Results r = {.target_id = id, .scale = scale, .peak = row.peak, .inverse_sum = 1 / row.sum};
    if (!o->soft) {
        r.on_softmax = r.on_target = weight * (1 - o->label_smoothing);
        r.loss = r.on_target * ((row.peak - row.target) * unit + log_sum);
    }
    if (spreads(o)) {
        r.on_weight = o->soft ? 1 : o->label_smoothing / classes;
        r.loss += r.on_weight * (row.spread + row.mass * log_sum);
        r.on_softmax += r.on_weight * row.mass;
    }
    if (o->z_loss) {
        double lse = row.peak * unit + log_sum;
        r.loss += o->z_loss * lse * lse, r.on_softmax += 2 * o->z_loss * lse;
    }
    if (o->with_entropy) r.depth = row.moment / row.sum;
    if (is_kept(o, id)) r.kept = 1, r.weight = weight, r.entropy = log_sum + r.depth, r.prediction = row.likeliest;
    else r.loss = 0, r.prediction = -1;
    if (isnan(classes)) r.loss = r.entropy = r.inverse_sum = NAN, r.weight = INVALID;
    return r;
}

/* Sum pairwise, so that the error stays a few roundings however many there are. */
static double sum(const double *values, int64_t stride, int64_t count) {
    if (count > 256) return sum(values, stride, count / 2) + sum(values + count / 2 * stride, stride, count - count / 2);
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += values[i * stride];
    return total;
}

/* The entry points, which native_backend.py calls. */

void impls_header(const HeaderJob *job) {
    *job->out = make_header(&job->options, &job->compared, job->target, job->tokens, job->start, job->size);
}

void impls_statistics(const StatisticsJob *job) {
    const Options *o = &job->options;
    if (job->width >= 0) *(Header *)job->out = make_header(o, &job->compared, job->target, job->rows.count, o->vocab_start, job->width);
    for_each_row(FOR_ISA(statistics, job->rows.isa), job, &job->rows, NULL);
}

int impls_finish(const FinishJob *job) {
    const Options *o = &job->options;
    int64_t stride = HEADER + job->tokens * STATISTICS;
    double classes = check_headers(o, job->messages, stride, job->ranks, -1);
    for (int64_t token = 0; token < job->tokens; token++) {
        double scale = 1 / temperature_of(o, token);
        Statistics row = merge(job->messages + HEADER + token * STATISTICS, stride, job->ranks, o->softcap ? 1 : scale);
        job->out[token] = finish_token(o, row, job->target[token], scale, classes);
    }
    return !isnan(classes);
}

int impls_total(const TotalJob *job) {
    double loss = sum(job->parts, job->stride, job->count), weight = sum(job->parts + 1, job->stride, job->count), factor = 1;
    if (job->mean) loss = weight != 0 ? loss / weight : NAN, factor = weight != 0 ? 1 / weight : 0;
    int valid = job->length < 0 || (weight != INVALID && !isnan(check_headers(&job->options, job->parts + 2, job->stride, job->count, job->length)));
    if (!valid) loss = factor = NAN;
    if (job->dtype == FP64) *(double *)job->loss = loss;
    else *(float *)job->loss = loss;
    *job->factor = factor;
    return valid;
}

/* Run statistics, finish and total in one call, for unsharded logits. */
int impls_forward(const ForwardJob *job) {
    const Options o = job->options;
    int64_t tokens = job->rows.count;
    double *message = malloc((HEADER + tokens * STATISTICS) * sizeof *message);
    if (!message) return -1;
    impls_statistics(&(StatisticsJob){o, job->rows, job->target, job->width, message});
    int valid = impls_finish(&(FinishJob){o, message, 1, job->target, tokens, job->results});
    if (job->reduction == NONE) {
        for (int64_t token = 0; token < tokens; token++) job->loss[token] = job->results[token].loss;
        *job->factor = 1;
    } else impls_total(&(TotalJob){o, &job->results->loss, tokens, RESULTS, -1, job->reduction == MEAN, FP32, job->loss, job->factor});
    free(message);
    return valid;
}

void impls_gradient(const GradientJob *job) { for_each_row(FOR_ISA(gradient, job->rows.isa), job, &job->rows, &job->out); }

void impls_pair_statistics(const StatisticsJob *job) { for_each_row(FOR_ISA(pair_statistics, job->rows.isa), job, &job->rows, NULL); }

int impls_pair_finish(const FinishJob *job) {
    const Options *o = &job->options;
    int64_t stride = HEADER + job->tokens * sizeof(PairStatistics) / sizeof(double);
    int valid = !isnan(check_headers(o, job->messages, stride, job->ranks, -1));
    for (int64_t token = 0; token < job->tokens; token++) {
        double scale = 1 / temperature_of(o, token);
        PairStatistics row = {-INFINITY, -INFINITY};
        for (int64_t rank = 0; rank < job->ranks; rank++) {
            const PairStatistics *shard = (const PairStatistics *)(job->messages + rank * stride + HEADER) + token;
            row = join_pairs(row, *shard, o->softcap ? 1 : scale, o->divergence != SOFT_CROSS_ENTROPY);
        }
        ((PairResults *)job->out)[token] = finish_pair(row, o->divergence, scale, is_kept(o, job->target[token]), valid);
    }
    return valid;
}

void impls_pair_mixture(const GradientJob *job) { for_each_row(FOR_ISA(pair_mixture, job->rows.isa), job, &job->rows, NULL); }

void impls_pair_gradient(const GradientJob *job) { for_each_row(FOR_ISA(pair_gradient, job->rows.isa), job, &job->rows, &job->out); }

static void for_each_sparse_row(RowKernel *kernel, const SparseJob *job) {
    for_each_row(kernel, job, &(Rows){.count = job->count, .width = (job->k + 1) * job->features, .threads = job->threads}, NULL);
}

void impls_products(const SparseJob *job) { for_each_sparse_row(FOR_ISA(products, job->isa), job); }

void impls_weighted_rows(const SparseJob *job) { for_each_sparse_row(FOR_ISA(weighted_rows, job->isa), job); }

/* Raise this, and _REVISION in native_backend.py, whenever a build from older sources would compute something else. */
int impls_revision(void) { return 4; }

int impls_job_size(void) { return sizeof(StatisticsJob); }

int impls_best_isa(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return AVX2;
#endif
    return PORTABLE;
}
