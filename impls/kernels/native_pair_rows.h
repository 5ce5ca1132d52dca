/* The row kernels of pair_interface.py, for the instruction set that has vectors of LANES floats. */

/* exp(x) - 1 - x, for |x| < NEAR. */
INLINE F V(excess)(F x) {
    return x * x * (((((x * (1.f / 5040) + 1.f / 720) * x + 1.f / 120) * x + 1.f / 24) * x + 1.f / 6) * x + .5f);
}

/* The log of y, which is normal. `less_one` is y - 1 before y was rounded, and is at most 0. */
INLINE F V(log)(F y, F less_one) {
    I exponent = ((I)y - 0x3f3504f3) >> 23; /* what is left of y is then between the roots of 1/2 and 2 */
    F x = PICK(exponent == 0, less_one, (F)((U)y - ((U)exponent << 23)) - 1.f), z = x / (x + 2.f), square = z * z;
    F atanh = z * ((((square * (1.f / 9) + 1.f / 7) * square + 1.f / 5) * square + 1.f / 3) * square + 1.f);
    return atanh * 2.f + __builtin_convertvector(exponent, F) * 0.693147181f;
}

/* A class's term of the JSD; and its score. Both come from the gap alone, so neither cancels. */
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

/* A tile, padded with -inf. */
INLINE void V(load_side)(F *tile, Row row, int64_t count) {
    V(load)(tile, row, count);
    V(pad)(tile, count, -INFINITY);
}

INLINE void V(row_pair_statistics)(const StatisticsJob *job, int64_t token, int64_t outer, int64_t inner, int own) {
    const Options *o = &job->options;
    const Row student = row_of(&job->rows.logits, outer, inner), teacher = row_of(&job->rows.soft_labels, outer, inner);
    const Row first = o->divergence == REVERSE_KL ? student : teacher, second = o->divergence == REVERSE_KL ? teacher : student;
    const int64_t width = is_kept(o, job->target[token]) ? job->rows.width : 0;
    const float scale = 1 / temperature_of(o, token);
    F x[TILE / LANES], y[TILE / LANES];
    PairStatistics row = {-INFINITY, -INFINITY};
    for (int64_t start = 0; start < width; start += TILE) {
        int64_t count = smaller(TILE, width - start), vectors = (count + LANES - 1) / LANES;
        V(load_side)(x, from(first, start), count);
        V(load_side)(y, from(second, start), count);
        F top_a = ALL(-INFINITY), top_b = top_a;
        for (int64_t i = 0; i < vectors; i++) top_a = V(larger)(x[i], top_a), top_b = V(larger)(y[i], top_b);
        PairStatistics tile = {V(largest)(top_a), V(largest)(top_b)};
        const float origin_a = tile.peak_a == -INFINITY ? 0 : tile.peak_a, origin_b = tile.peak_b == -INFINITY ? 0 : tile.peak_b;
        const Row next_a = from(first, start + count), next_b = from(second, start + count);
        double excess = 0;
        for (int64_t run = 0; run < vectors; run += 16) { /* short runs in fp32, as in native_rows.h */
            F sums_a = {0}, sums_b = {0}, crosses = {0}, excesses = {0};
            for (int64_t i = run; i < smaller(run + 16, vectors); i++) {
                V(prefetch)(next_a, i), V(prefetch)(next_b, i);
                F below_a = x[i] - origin_a, below_b = y[i] - origin_b, gap = (own ? below_b - below_a : below_b) * scale;
                F exp_a = V(exp)(below_a * scale), exp_b = V(exp)(below_b * scale), cross = UNLESS(exp_a == 0, exp_a * gap);
                sums_a += exp_a, sums_b += exp_b, crosses += cross;
                if (own) excesses += PICK((F)((U)gap & 0x7fffffff) < NEAR, exp_a * V(excess)(gap), exp_b - exp_a - cross);
            }
            tile.sum_a += V(total)(sums_a), tile.sum_b += V(total)(sums_b), tile.cross += V(total)(crosses);
            if (own) excess += V(total)(excesses);
        }
        if (own && excess < SMALL_EXCESS * tile.sum_a) tile.sum_b = tile.sum_a + tile.cross + excess;
        row = join_pairs(row, tile, 1 / temperature_of(o, token), own);
    }
    ((PairStatistics *)job->out)[token] = row;
}

/* The probabilities of a vector of classes, and their gap. */
INLINE F V(compare)(F student, F teacher, const Normalisers *n, F *q, F *p) {
    F below_q = student - n->student_peak, below_p = teacher - n->teacher_peak;
    *q = V(exp)(below_q * n->scale) * n->student_inverse, *p = V(exp)(below_p * n->scale) * n->teacher_inverse;
    return (below_q - below_p) * n->scale - n->offset;
}

INLINE void V(row_pair_mixture)(const GradientJob *job, int64_t token, int64_t outer, int64_t inner, int unused) {
    const PairResults *results = (const PairResults *)job->results + token;
    const Row student = row_of(&job->rows.logits, outer, inner), teacher = row_of(&job->rows.soft_labels, outer, inner);
    const Normalisers n = normalisers(results);
    F x[TILE / LANES], y[TILE / LANES];
    double loss = 0, centre = 0;
    for (int64_t start = 0; results->weight && start < job->rows.width; start += TILE) {
        int64_t count = smaller(TILE, job->rows.width - start), vectors = (count + LANES - 1) / LANES;
        V(load_side)(x, from(student, start), count);
        V(load_side)(y, from(teacher, start), count);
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

INLINE void V(row_pair_gradient)(const GradientJob *job, int64_t token, int64_t outer, int64_t inner, int has_score) {
    const PairResults *results = (const PairResults *)job->results + token;
    const Row student = row_of(&job->rows.logits, outer, inner), teacher = row_of(&job->rows.soft_labels, outer, inner);
    const Row out = row_of(&job->out, outer, inner);
    const Normalisers n = normalisers(results);
    const double factor = results->weight * (job->factor ? *job->factor : 1);
    const float times = results->scale * factor * job->to_loss.data[token * job->to_loss.step];
    const float centre = results->centre;
    F x[TILE / LANES], y[TILE / LANES];
    for (int64_t start = 0; start < job->rows.width; start += TILE) {
        int64_t count = smaller(TILE, job->rows.width - start), vectors = (count + LANES - 1) / LANES;
        if (factor == 0) { /* an upstream gradient of 0 is no such case: it must not hide a NaN */
            memset(x, 0, vectors * sizeof(F));
        } else {
            V(load)(x, from(student, start), count);
            V(load)(y, from(teacher, start), count);
            const Row next_student = from(student, start + count), next_teacher = from(teacher, start + count);
            for (int64_t i = 0; i < vectors; i++) {
                V(prefetch)(next_student, i), V(prefetch)(next_teacher, i);
                F q, p, score = V(compare)(x[i], y[i], &n, &q, &p);
                if (has_score && job->options.divergence == JSD) V(jsd)(q, p, score, job->options.beta, &score);
                x[i] = (has_score ? UNLESS(q == 0, q * (score - centre)) : q - p) * times;
            }
        }
        V(store)(x, from(out, start), count);
    }
}

THREAD(pair_statistics, StatisticsJob, row_pair_statistics, job.options.divergence != SOFT_CROSS_ENTROPY)
THREAD(pair_mixture, GradientJob, row_pair_mixture, 0)
THREAD(pair_gradient, GradientJob, row_pair_gradient, job.options.divergence == REVERSE_KL || job.options.divergence == JSD)
