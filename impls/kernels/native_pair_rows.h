/* The row kernels of pair_interface.py, for the instruction set that has vectors of LANES floats. */

/* Return exp(x) - 1 - x, for |x| < NEAR. */
INLINE F V(excess)(F x) {
    return x * x * (((((x * (1.f / 5040) + 1.f / 720) * x + 1.f / 120) * x + 1.f / 24) * x + 1.f / 6) * x + .5f);
}

/* Return log(y) for a normal float y. `less_one` is y - 1 before y was rounded, and is at most 0. */
INLINE F V(log)(F y, F less_one) {
    I exponent = ((I)y - 0x3f3504f3) >> 23; /* what is left of y is then between the roots of 1/2 and 2 */
    F x = PICK(exponent == 0, less_one, (F)((U)y - ((U)exponent << 23)) - 1.f), z = x / (x + 2.f), square = z * z;
    F atanh = z * ((((square * (1.f / 9) + 1.f / 7) * square + 1.f / 5) * square + 1.f / 3) * square + 1.f);
    return atanh * 2.f + __builtin_convertvector(exponent, F) * 0.693147181f;
}

/* Return each class's JSD term, and set score = (1 - beta) * log(q / m). Both use gap = log(q / p), so none cancels. */
INLINE F V(jsd)(F q, F p, F gap, double beta, F *score) {
    F size = (F)((U)gap & 0x7fffffff), decay = V(exp)(-size);
    I near = size < NEAR, is_q_high = gap > 0;
    F high_weight = PICK(is_q_high, ALL(1 - beta), ALL(beta)), low_weight = PICK(is_q_high, ALL(beta), ALL(1 - beta));
    F less_one = low_weight * PICK(near, V(excess)(-size) - size, decay - 1.f);
    F over_high = V(log)(high_weight + low_weight * decay, less_one), over_low = over_high + size; /* the mixture's */
    F over_q = PICK(is_q_high, over_high, over_low), over_p = PICK(is_q_high, over_low, over_high);
    *score = over_q * (float)(beta - 1);
    return UNLESS(p == 0, p * PICK(near, V(excess)(over_p), -over_p)) * (float)beta +
           UNLESS(q == 0, q * PICK(near, V(excess)(over_q), -over_q)) * (float)(1 - beta);
}

/* Load a tile of one model's logits, apply any soft cap, and pad it with -inf. */
INLINE void V(load_side)(F *tile, Row row, int64_t count, float scale, float cap) {
    V(logits)(tile, NULL, row, count, scale, cap);
    V(pad)(tile, count, -INFINITY);
}

/* Load a tile as load_side does, but padded to an even number of vectors. Return its maximum. */
INLINE float V(load_with_peak)(F *tile, Row row, int64_t count, float scale, float cap) {
    F tops[2] = {ALL(-INFINITY), ALL(-INFINITY)};
    int64_t vectors = (count + LANES - 1) / LANES;
    if (!cap && row.stride == 1 && row.dtype != FP64 && count % (2 * LANES) == 0) {
        FOR_DTYPE(row.dtype, for (int64_t at = 0, n = 2; at < vectors; at += n) EACH {
            tile[at + i] = V(read)(row.data + (at + i) * LANES * item_size(dtype), 1, LANES, dtype);
            tops[i] = V(larger)(tile[at + i], tops[i]);
        });
    } else {
        V(load_side)(tile, row, count, scale, cap);
        if (vectors % 2) tile[vectors] = ALL(-INFINITY);
        for (int64_t at = 0, n = 2; at < vectors; at += n) EACH tops[i] = V(larger)(tile[at + i], tops[i]);
    }
    return V(largest)(V(larger)(tops[0], tops[1]));
}

/* Sum exp(b) - exp(a) * (1 + b - a) over a tile term by term, for models so close that whole sums would cancel. */
INLINE double V(total_excess)(const F *exp_a, const F *far, const F *gap, int64_t vectors) {
    double total = 0;
    for (int64_t run = 0; run < vectors; run += 16) {
        F excesses = {0};
        for (int64_t i = run; i < smaller(run + 16, vectors); i++)
            excesses += PICK((F)((U)gap[i] & 0x7fffffff) < NEAR, exp_a[i] * V(excess)(gap[i]), far[i]);
        total += V(total)(excesses);
    }
    return total;
}

/* Sum exp(a) * gap in fp64 over the classes of a tile whose exp(a) is 0 in fp32, and whose gap is steep. */
INLINE double V(underflowed_cross)(const F *logits, const F *gaps, int64_t count, float origin, float scale_for_exp2) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) {
        float gap = gaps[i / LANES][i % LANES], power = (logits[i / LANES][i % LANES] - origin) * scale_for_exp2;
        if (gap < STEEP && power < -126.5f && power > NO_MASS * LOG2_E) total += exp2(power) * gap;
    }
    return total;
}

INLINE void V(row_pair_statistics)(const StatisticsJob *job, int64_t token, int64_t outer, int64_t inner, int own) {
    const Options *o = &job->options;
    const Row student = row_of(&job->rows.logits, outer, inner), teacher = row_of(&job->rows.soft_labels, outer, inner);
    const Row first = o->divergence == REVERSE_KL ? student : teacher, second = o->divergence == REVERSE_KL ? teacher : student;
    const int64_t width = is_kept(o, job->target[token]) ? job->rows.width : 0;
    const float cap = o->softcap, inverse_temperature = 1 / temperature_of(o, token);
    const double divisor = cap ? 1 : temperature_of(o, token); /* capped logits are divided by the temperature already */
    const float scale = 1 / divisor, scale_for_exp2 = LOG2_E / divisor;
    F x[TILE / LANES], y[TILE / LANES], far[TILE / LANES];
    PairStatistics row = {-INFINITY, -INFINITY};
    for (int64_t start = 0; start < width; start += TILE) {
        int64_t count = smaller(TILE, width - start), vectors = (count + LANES - 1) / LANES;
        PairStatistics tile = {V(load_with_peak)(x, from(first, start), count, inverse_temperature, cap),
                               V(load_with_peak)(y, from(second, start), count, inverse_temperature, cap)};
        const float origin_a = tile.peak_a == -INFINITY ? 0 : tile.peak_a, origin_b = tile.peak_b == -INFINITY ? 0 : tile.peak_b;
        F lowest_gaps = {0};
        const Row next_a = from(first, start + count), next_b = from(second, start + count);
        for (int64_t run = 0; run < vectors; run += 16) { /* short runs in fp32, as in native_rows.h */
            F sums_a = {0}, sums_b = {0}, crosses = {0};
            for (int64_t at = run, n = 2; at < smaller(run + 16, vectors); at += n) {
                F e[4];
                EACH if (i * LANES % 16 == 0) V(prefetch)(next_a, at + i), V(prefetch)(next_b, at + i);
                EACH {
                    F below_a = x[at + i] - origin_a, below_b = y[at + i] - origin_b;
                    e[i] = below_a * scale_for_exp2, e[n + i] = below_b * scale_for_exp2;
                    y[at + i] = (own ? below_b - below_a : below_b) * scale; /* the gap */
                }
                V(exp2_together)(e, 2 * n);
                EACH {
                    F cross = UNLESS(e[i] == 0, e[i] * y[at + i]);
                    sums_a += e[i], sums_b += e[n + i], crosses += cross;
                    lowest_gaps = V(smaller)(y[at + i], lowest_gaps);
                    if (own) x[at + i] = e[i], far[at + i] = e[n + i] - e[i] - cross;
                }
            }
            tile.sum_a += V(total)(sums_a), tile.sum_b += V(total)(sums_b), tile.cross += V(total)(crosses);
        }
        if (own && tile.sum_b - tile.sum_a - tile.cross < SMALL_EXCESS * tile.sum_a)
            tile.sum_b = tile.sum_a + tile.cross + V(total_excess)(x, far, y, vectors);
        if (-V(largest)(-lowest_gaps) < STEEP) {
            V(load_with_peak)(x, from(first, start), count, inverse_temperature, cap);
            tile.cross += V(underflowed_cross)(x, y, count, origin_a, scale_for_exp2);
        }
        row = join_pairs(row, tile, 1 / divisor, own);
    }
    ((PairStatistics *)job->out)[token] = row;
}

/* Set the student's and teacher's probabilities q and p for a vector of classes, and return log(q / p). */
INLINE F V(compare)(F student, F teacher, const Normalisers *n, F *q, F *p) {
    F below_q = student - n->student_peak, below_p = teacher - n->teacher_peak;
    *q = V(exp)(below_q * n->scale) * n->student_inverse, *p = V(exp)(below_p * n->scale) * n->teacher_inverse;
    return (below_q - below_p) * n->scale - n->offset;
}

INLINE void V(row_pair_mixture)(const GradientJob *job, int64_t token, int64_t outer, int64_t inner, int unused) {
    const PairResults *results = (const PairResults *)job->results + token;
    const Row student = row_of(&job->rows.logits, outer, inner), teacher = row_of(&job->rows.soft_labels, outer, inner);
    const Normalisers n = normalisers(results, job->options.softcap);
    F x[TILE / LANES], y[TILE / LANES];
    double loss = 0, centre = 0;
    for (int64_t start = 0; results->weight && start < job->rows.width; start += TILE) {
        int64_t count = smaller(TILE, job->rows.width - start), vectors = (count + LANES - 1) / LANES;
        V(load_side)(x, from(student, start), count, results->scale, job->options.softcap);
        V(load_side)(y, from(teacher, start), count, results->scale, job->options.softcap);
        for (int64_t run = 0; run < vectors; run += 16) {
            F losses = {0}, centres = {0}, q, p, score;
            for (int64_t i = run; i < smaller(run + 16, vectors); i++) {
                F gap = V(compare)(x[i], y[i], &n, &q, &p);
                losses += V(jsd)(q, p, gap, job->options.beta, &score);
                centres += UNLESS(q == 0, q * score);
            }
            loss += V(total)(losses), centre += V(total)(centres);
        }
    }
    ((double *)job->out.data)[2 * token] = loss, ((double *)job->out.data)[2 * token + 1] = centre;
}

/* Write (q - p) * multiplier for an even number of vectors, with no tile, so that loads overlap the arithmetic. */
INLINE void V(write_difference)(char *out, const char *student, const char *teacher, int64_t vectors, int64_t dtype,
                                const PairResults *row, float multiplier) {
    const float scale_for_exp2 = row->scale * LOG2_E, student_peak = row->student_peak, teacher_peak = row->teacher_peak;
    const float on_student = multiplier / row->student_sum, on_teacher = multiplier / row->teacher_sum;
    const int64_t size = LANES * item_size(dtype), ahead = 2048, n = 2;
    F pending[2] = {0}; /* written one iteration late, so that their rounding overlaps the next exponentials */
    for (int64_t at = 0; at < vectors * size; at += n * size) {
        F e[4];
        EACH if (i * size % 64 == 0) {
            __builtin_prefetch((const void *)((uintptr_t)student + at + i * size + ahead));
            __builtin_prefetch((const void *)((uintptr_t)teacher + at + i * size + ahead));
        }
        EACH e[i] = (V(read)(student + at + i * size, 1, LANES, dtype) - student_peak) * scale_for_exp2;
        EACH e[n + i] = (V(read)(teacher + at + i * size, 1, LANES, dtype) - teacher_peak) * scale_for_exp2;
        if (at) EACH V(write)(pending[i], out + at + (i - n) * size, 1, LANES, dtype);
        V(exp2_together)(e, 2 * n);
        EACH pending[i] = e[i] * on_student - e[n + i] * on_teacher;
    }
    if (vectors) EACH V(write)(pending[i], out + (vectors - n + i) * size, 1, LANES, dtype);
}

INLINE void V(row_pair_gradient)(const GradientJob *job, int64_t token, int64_t outer, int64_t inner, int has_score) {
    const PairResults *results = (const PairResults *)job->results + token;
    const Row student = row_of(&job->rows.logits, outer, inner), teacher = row_of(&job->rows.soft_labels, outer, inner);
    const Row out = row_of(&job->out, outer, inner);
    const Normalisers n = normalisers(results, job->options.softcap);
    const double factor = results->weight * (job->factor ? *job->factor : 1);
    const float multiplier = results->scale * factor * job->grad_loss.data[token * job->grad_loss.stride];
    const float centre = results->centre, cap = job->options.softcap;
    F x[TILE / LANES], y[TILE / LANES], tanh[TILE / LANES];
    int64_t start = 0;
    const int are_alike = student.dtype == teacher.dtype && student.dtype == out.dtype;
    if (!has_score && !cap && factor != 0 && are_alike && student.stride == 1 && teacher.stride == 1 && out.stride == 1) {
        start = job->rows.width / (2 * LANES) * (2 * LANES);
        FOR_DTYPE(out.dtype, V(write_difference)(out.data, student.data, teacher.data, start / LANES, dtype, results, multiplier));
    }
    for (; start < job->rows.width; start += TILE) {
        int64_t count = smaller(TILE, job->rows.width - start), vectors = (count + LANES - 1) / LANES;
        if (factor == 0) { /* an upstream gradient of 0 is no such case: it must not hide a NaN */
            memset(x, 0, vectors * sizeof(F));
        } else {
            V(logits)(x, tanh, from(student, start), count, results->scale, cap);
            V(logits)(y, NULL, from(teacher, start), count, results->scale, cap);
            const Row next_student = from(student, start + count), next_teacher = from(teacher, start + count);
            for (int64_t i = 0; i < vectors; i++) {
                V(prefetch)(next_student, i), V(prefetch)(next_teacher, i);
                F q, p, score = V(compare)(x[i], y[i], &n, &q, &p);
                if (has_score && job->options.divergence == JSD) V(jsd)(q, p, score, job->options.beta, &score);
                x[i] = (has_score ? UNLESS(q == 0, q * (score - centre)) : q - p) * multiplier;
            }
            for (int64_t i = 0; cap && i < vectors; i++) x[i] *= (1.f - tanh[i]) * (1.f + tanh[i]);
        }
        V(store)(x, from(out, start), count);
    }
}

THREAD(pair_statistics, StatisticsJob, row_pair_statistics, job.options.divergence != SOFT_CROSS_ENTROPY)
THREAD(pair_mixture, GradientJob, row_pair_mixture, 0)
THREAD(pair_gradient, GradientJob, row_pair_gradient, job.options.divergence == REVERSE_KL || job.options.divergence == JSD)
