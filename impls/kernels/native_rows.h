/* The two row kernels, for the instruction set that has vectors of LANES floats.
 *
 * A row is walked a tile at a time. A tile is widened to fp32 once, and stays in the L1 cache while its
 * maximum and its exponentials are taken.
 */
#include "native_vectors.h"

#define TILE 2048

/* Apply any soft cap to a tile of logits, keeping its tanh unless `tanh` is NULL. Return the factor on distances below
 * the peak: `scale`, which is 1 / temperature, or 1 if the cap has applied that already. */
INLINE float V(cap)(F *y, F *tanh, int64_t count, float scale, float cap) {
    if (!cap) return scale;
    for (int64_t i = 0; i * LANES < count; i++) {
        F squashed = V(tanh)(y[i] * scale * (1 / cap));
        if (tanh) tanh[i] = squashed;
        y[i] = squashed * cap;
    }
    return 1;
}

INLINE float V(logits)(F *y, F *tanh, Row logits, int64_t count, float scale, float cap) {
    V(load)(y, logits, count);
    return V(cap)(y, tanh, count, scale, cap);
}

/* Return the largest of `least` and a tile, whose last vector is padded with -inf. NaN is passed over. */
INLINE float V(peak)(const F *y, int64_t vectors, float least) {
    F tops[2] = {ALL(least), ALL(least)};
    for (int64_t i = 0; i < vectors; i += 2) {
        tops[0] = V(larger)(y[i], tops[0]);
        tops[1] = V(larger)(y[i + (i + 1 < vectors)], tops[1]);
    }
    return V(largest)(V(larger)(tops[0], tops[1]));
}

/* Raise a row's largest logit so far by a tile, whose first class has the id `first`. */
INLINE void V(raise_top)(Statistics *s, F *x, int64_t count, int64_t first, int with_predictions) {
    V(pad)(x, count, -INFINITY);
    float top = V(peak)(x, (count + LANES - 1) / LANES, s->top);
    if (with_predictions && top > s->top) {
        int64_t at = 0;
        while (x[at / LANES][at % LANES] != top) at++;
        s->likeliest = first + at;
    }
    s->top = top;
}

/* Write the codes and the grid of a row whose largest logit is `top`. */
INLINE void V(pack)(const StatisticsJob *job, int64_t token, Row logits, float top, int64_t width) {
    const Rows *rows = &job->rows;
    double reach = rows->reach * temperature_of(&job->options, token);
    if (job->options.softcap) top = fmin(top, reach / 2);
    const Grid grid = rows->grid[token] = (Grid){top == -INFINITY ? 0 : top, sqrt(reach) / LAST_CODE};
    F x[TILE / LANES];
    for (int64_t start = 0; start < width; start += TILE) {
        int64_t count = smaller(TILE, width - start);
        V(load)(x, from(logits, start), count);
        for (int64_t i = 0; i * LANES < count; i++)
            x[i] = V(smaller)(V(sqrt)(V(larger)(grid.origin - x[i], ALL(0))) * (1 / grid.step) + .5f, ALL(LAST_CODE));
        V(store)(x, from(row_of(&rows->codes, 0, token), start), count);
    }
}

/* Turn a tile of codes into the logits that they stand for. */
INLINE void V(unpack)(F *x, int64_t vectors, Grid grid) {
    for (int64_t i = 0; i < vectors; i++) {
        F root = x[i] * grid.step;
        x[i] = PICK(x[i] == ALL(LAST_CODE), ALL(-INFINITY), grid.origin - root * root);
    }
}

/* Load a tile of each class's weight in the smoothing or soft-label term, padded with 0. */
INLINE void V(weights)(F *w, const Options *o, const Rows *rows, Row soft_labels, int64_t start, int64_t count) {
    F labels[TILE / LANES];
    if (rows->class_weight) V(load)(w, (Row){(char *)(rows->class_weight + start), FP64, 1}, count);
    for (int64_t i = 0; !rows->class_weight && i * LANES < count; i++) w[i] = ALL(1);
    if (rows->soft_labels.data) {
        float rest = 1 - o->label_smoothing, floor = o->label_smoothing / o->vocab_size;
        V(load)(labels, from(soft_labels, start), count);
        for (int64_t i = 0; i * LANES < count; i++) w[i] *= labels[i] * rest + floor;
    }
    V(pad)(w, count, 0);
}

INLINE void V(row_statistics)(const StatisticsJob *job, int64_t token, int64_t outer, int64_t inner, int plain) {
    const Options *o = &job->options;
    const Row logits = row_of(&job->rows.logits, outer, inner);
    const int with_spread = !plain && spreads(o), with_moment = !plain && o->with_entropy;
    const int64_t width = is_kept(o, job->target[token]) || o->with_softmax ? job->rows.width : 0;
    const float inverse_temperature = 1 / temperature_of(o, token);
    F y[TILE / LANES], w[TILE / LANES];
    float peak = -INFINITY;
    Statistics s = {.top = -INFINITY, .likeliest = width ? o->vocab_start : INFINITY};
    const int64_t *left_out = job->rows.left_out;
    int64_t taken = token * job->rows.left_out_count, all = taken + job->rows.left_out_count;
    for (int64_t start = 0; start < width; start += TILE) {
        int64_t count = smaller(TILE, width - start), vectors = (count + LANES - 1) / LANES;
        V(load)(y, from(logits, start), count);
        if (o->with_predictions || job->rows.grid) V(raise_top)(&s, y, count, o->vocab_start + start, o->with_predictions);
        float scale = V(cap)(y, w, count, inverse_temperature, plain ? 0 : o->softcap);
        V(pad)(y, count, -INFINITY);
        for (int64_t first = o->vocab_start + start; taken < all && left_out[taken] < first + count; taken++)
            if (left_out[taken] >= first) y[(left_out[taken] - first) / LANES][(left_out[taken] - first) % LANES] = -INFINITY;
        uint64_t at = (uint64_t)job->target[token] - o->vocab_start - start;
        if (at < (uint64_t)count) s.target = y[at / LANES][at % LANES];

        float raised = V(peak)(y, vectors, peak);
        if (raised > peak && peak > -INFINITY) {
            double rise = ((double)raised - peak) * scale, shrink = exp(-rise);
            s.spread += s.mass * rise;
            s.moment = shrink * (s.moment + rise * s.sum);
            s.sum *= shrink;
        }
        peak = raised;

        float origin = peak == -INFINITY ? 0 : peak; /* -inf minus -inf would be NaN */
        Row next = from(logits, start + count);
        if (with_spread) V(weights)(w, o, &job->rows, row_of(&job->rows.soft_labels, outer, inner), start, count);
        /* Short runs in fp32, added up in fp64: a large term would swallow a long run of small ones. */
        for (int64_t first = 0; first < vectors; first += 16) {
            int64_t last = smaller(first + 16, vectors);
            F sums = {0}, moments = {0}, spreads = {0}, masses = {0};
            for (int64_t i = first; i < last; i++) {
                V(prefetch)(next, i);
                F d = (y[i] - origin) * scale, e = V(exp)(d);
                sums += e;
                if (with_moment) moments += UNLESS(e == 0, e * d);
            }
            s.sum += V(total)(sums);
            if (with_moment) s.moment -= V(total)(moments);
            if (!with_spread) continue;
            for (int64_t i = first; i < last; i++) {
                spreads += UNLESS(w[i] == 0, w[i] * ((y[i] - origin) * scale));
                masses += w[i];
            }
            s.spread -= V(total)(spreads);
            s.mass += V(total)(masses);
        }
    }
    s.peak = peak;
    if (job->rows.grid) V(pack)(job, token, logits, s.top, width);
    ((Statistics *)(job->out + (job->width < 0 ? 0 : HEADER)))[token] = s;
}

INLINE void V(row_gradient)(const GradientJob *job, int64_t token, int64_t outer, int64_t inner, int plain) {
    const Options *o = &job->options;
    const Results *results = job->results + token;
    const Row logits = row_of(&job->rows.logits, outer, inner), out = row_of(&job->out, outer, inner);
    const Coefficients c = coefficients(job, token);
    const int is_gradient = job->grad_loss.data != NULL, with_moment = !plain && o->with_entropy;
    const int idle = !c.on_exp && !c.on_moment && !c.on_target && !c.on_weight; /* zeros, whatever its logits */
    const float peak = results->peak;
    const double column = results->target_id - o->vocab_start;
    F y[TILE / LANES], w[TILE / LANES], tanh[TILE / LANES];
    for (int64_t start = 0; start < job->rows.width; start += TILE) {
        int64_t count = smaller(TILE, job->rows.width - start), vectors = (count + LANES - 1) / LANES;
        if (idle) {
            memset(y, 0, vectors * sizeof(F));
        } else {
            V(load)(y, from(logits, start), count);
            if (job->rows.grid) V(unpack)(y, vectors, job->rows.grid[token]);
            float scale = V(cap)(y, tanh, count, results->scale, plain ? 0 : o->softcap);
            Row next = from(logits, start + count);
            for (int64_t i = 0; i < vectors; i++) {
                V(prefetch)(next, i);
                F d = (y[i] - peak) * scale, e = V(exp)(d);
                y[i] = with_moment ? e * c.on_exp + UNLESS(e == 0, e * d) * c.on_moment : e * c.on_exp;
            }
            if (column >= start && column < start + count) {
                int64_t at = column - start;
                y[at / LANES] -= UNLESS(V(lanes)() != (int32_t)(at % LANES), ALL(c.on_target));
            }
            if (!plain && is_gradient && spreads(o)) {
                V(weights)(w, o, &job->rows, row_of(&job->rows.soft_labels, outer, inner), start, count);
                for (int64_t i = 0; i < vectors; i++) y[i] -= w[i] * c.on_weight;
            }
            if (!plain && is_gradient && o->softcap)
                for (int64_t i = 0; i < vectors; i++) y[i] *= (1.f - tanh[i]) * (1.f + tanh[i]);
        }
        V(store)(y, from(out, start), count);
    }
}

/* Define a thread's loop over its rows. It copies the job, so that the compiler need not read that again after each
 * store. The row kernel is compiled twice, with `flag` as a constant 0 and 1, so that the common case has no branches. */
#define THREAD(name, Job, row_kernel, flag)                                                      \
    TARGET static void *V(name)(void *argument) {                                                \
        const Share share = *(const Share *)argument;                                            \
        const Job job = *(const Job *)share.job;                                                 \
        int64_t outer = share.first / job.rows.inner, inner = share.first % job.rows.inner;      \
        Pages pages = pages_of(share, &job.rows);                                                \
        for (int64_t token = share.first; token < share.last; token++) {                         \
            if (pages.stop) reach(&pages, from(row_of(share.out, outer, inner), job.rows.width).data); \
            if (flag) V(row_kernel)(&job, token, outer, inner, 1);                               \
            else V(row_kernel)(&job, token, outer, inner, 0);                                    \
            if (++inner == job.rows.inner) inner = 0, outer++;                                   \
        }                                                                                        \
        return NULL;                                                                             \
    }

THREAD(statistics, StatisticsJob, row_statistics, is_plain(&job.options))
THREAD(gradient, GradientJob, row_gradient, is_plain(&job.options))

#include "native_pair_rows.h"
#include "native_sparse_rows.h"

#undef TARGET
#undef LANES
