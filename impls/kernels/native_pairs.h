/* The numbers that pair_interface.py has for each token, and their arithmetic. */

enum { FORWARD_KL, REVERSE_KL, JSD, SOFT_CROSS_ENTROPY };
#define NEAR .34f
#define NO_MASS -745
#define STEEP -1e25f /* a gap below this can outweigh a probability that is too small for fp32 */
#define SMALL_EXCESS .25

typedef struct {
    double peak_a, peak_b, sum_a, sum_b, cross;
} PairStatistics;

typedef struct {
    double loss, weight, scale, student_peak, teacher_peak, student_sum, teacher_sum, centre;
} PairResults;

typedef struct { /* what the rows' kernels need of the results */
    float scale, student_peak, teacher_peak, student_inverse, teacher_inverse, offset;
} Normalisers;

static inline Normalisers normalisers(const PairResults *r, double softcap) {
    double offset = log(r->student_sum / r->teacher_sum);
    return (Normalisers){softcap ? 1 : r->scale, r->student_peak, r->teacher_peak, 1 / r->student_sum, 1 / r->teacher_sum, offset};
}

/* Merge the statistics of two parts of a row. `own` is 1 for a KL, and 0 for soft cross-entropy. */
static inline PairStatistics join_pairs(PairStatistics one, PairStatistics other, double scale, int own) {
    PairStatistics whole = {fmax(one.peak_a, other.peak_a), fmax(one.peak_b, other.peak_b)};
    for (int i = 0; i < 2; i++) {
        const PairStatistics part = i ? other : one;
        double drop_a = part.peak_a == -INFINITY ? 0 : (whole.peak_a - part.peak_a) * scale;
        double drop_b = part.peak_b == -INFINITY ? 0 : (whole.peak_b - part.peak_b) * scale;
        double shrink = drop_a == 0 ? 1 : exp(-drop_a);
        whole.sum_a += shrink * part.sum_a, whole.sum_b += (drop_b == 0 ? 1 : exp(-drop_b)) * part.sum_b;
        if (shrink * part.sum_a != 0) whole.cross += shrink * (part.cross + part.sum_a * (own * drop_a - drop_b));
    }
    return whole;
}

static inline PairResults finish_pair(PairStatistics row, int64_t divergence, double scale, int kept, int valid) {
    if (!valid) row.sum_a = row.sum_b = NAN;
    double loss = log(divergence == SOFT_CROSS_ENTROPY ? row.sum_b : row.sum_b / row.sum_a) - row.cross / row.sum_a;
    if (!kept || divergence == JSD || loss < 0) loss = valid ? 0 : NAN;
    double weight = valid ? kept : INVALID;
    if (divergence == REVERSE_KL) return (PairResults){loss, weight, scale, row.peak_a, row.peak_b, row.sum_a, row.sum_b, loss};
    return (PairResults){loss, weight, scale, row.peak_b, row.peak_a, row.sum_b, row.sum_a, loss};
}
