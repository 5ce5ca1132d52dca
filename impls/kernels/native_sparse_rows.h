/* The kernels of sparse_interface.py, for the instruction set that has vectors of LANES floats. */

/* Ask for the start of a row that is read next. It lies anywhere, so the hardware cannot guess it. */
INLINE void V(prefetch_row)(const Strided *rows, int64_t index, int64_t start, int64_t count) {
    if (index < 0 || rows->stride != 1) return;
    const char *data = from(row_of(rows, 0, index), start).data;
    for (int64_t byte = 0; byte < smaller(count * item_size(rows->dtype), 1024); byte += 64) __builtin_prefetch(data + byte);
}

TARGET static void *V(products)(void *argument) {
    const Share share = *(const Share *)argument;
    const SparseJob job = *(const SparseJob *)share.job;
    F hidden[TILE / LANES], weight[TILE / LANES];
    for (int64_t token = share.first; token < share.last; token++) {
        const int64_t *columns = job.indices + token * job.k;
        float *out = job.values + token * job.k;
        memset(out, 0, job.k * sizeof *out);
        for (int64_t start = 0; start < job.features; start += TILE) {
            int64_t count = smaller(TILE, job.features - start), vectors = (count + LANES - 1) / LANES;
            V(load)(hidden, from(row_of(&job.in_order, 0, token), start), count);
            for (int64_t slot = 0; slot < job.k; slot++) {
                if (columns[slot] < 0) continue;
                if (slot + 1 < job.k) V(prefetch_row)(&job.gathered, columns[slot + 1], start, count);
                V(load)(weight, from(row_of(&job.gathered, 0, columns[slot]), start), count);
                F even = {0}, odd = {0};
                for (int64_t i = 0; i + 1 < vectors; i += 2) even += hidden[i] * weight[i], odd += hidden[i + 1] * weight[i + 1];
                if (vectors % 2) even += hidden[vectors - 1] * weight[vectors - 1];
                out[slot] += V(total)(even + odd);
            }
        }
    }
    return NULL;
}

TARGET static void *V(weighted_rows)(void *argument) {
    const Share share = *(const Share *)argument;
    const SparseJob job = *(const SparseJob *)share.job;
    enum { RUN = 256 }; /* entries are summed in runs: a large sum would swallow a long series of small terms */
    F sums[TILE / LANES], run[TILE / LANES], source[TILE / LANES];
    for (int64_t row = share.first; row < share.last; row++) {
        for (int64_t start = 0; start < job.features; start += TILE) {
            int64_t count = smaller(TILE, job.features - start), vectors = (count + LANES - 1) / LANES;
            memset(sums, 0, vectors * sizeof(F));
            for (int64_t first = job.starts[row], stop = job.starts[row + 1]; first < stop; first += RUN) {
                memset(run, 0, vectors * sizeof(F));
                for (int64_t entry = first; entry < smaller(first + RUN, stop); entry++) {
                    if (job.indices[entry] < 0) continue;
                    if (entry + 1 < stop) V(prefetch_row)(&job.gathered, job.indices[entry + 1], start, count);
                    V(load)(source, from(row_of(&job.gathered, 0, job.indices[entry]), start), count);
                    const float factor = job.values[entry];
                    for (int64_t i = 0; i < vectors; i++) run[i] += source[i] * factor;
                }
                for (int64_t i = 0; i < vectors; i++) sums[i] += run[i];
            }
            V(store)(sums, from(row_of(&job.in_order, 0, row), start), count);
        }
    }
    return NULL;
}
