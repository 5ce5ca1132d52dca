/* The arguments of the CPU kernels. interface.py defines the fields, and native_backend.py packs them. */

enum { FP32, BF16, FP16, FP64, CODES };
enum { LAST_CODE = 65535 };
enum { SUM, MEAN, NONE };
enum { PORTABLE, AVX2, AVX512 };

typedef struct {
    int64_t class_count; /* the length of class_weight */
    const double *class_weight, *token_temperature;
    double label_smoothing, temperature, softcap, z_loss, beta;
    int64_t divergence, ignore_index, vocab_start, vocab_size, ignores, soft, with_entropy, with_softmax, with_predictions;
    int64_t raises, checks_on_host;
} Options;

typedef struct {
    double start, size, lowest_id, highest_id, lowest_temperature, settings, constants, tokens;
} Header;

#define STEP 0x1E3779B97F4A7C15u
#define MULTIPLIER 0x3F58476D1CE4E5B9u
#define LOW_BITS 0xFFFFFFFFFFFFFu

typedef struct { /* what the header's checksums are made of, beside the options and the target; see checksums.py */
    int64_t settings /* 0 for no checksums */, shape, constant_count;
    const double *constants, *token_checksum;
} Compared;

typedef struct {
    double peak, sum, target, spread, mass, moment, top, likeliest;
} Statistics;

typedef struct {
    double loss, weight, entropy, kept, target_id, scale, peak, inverse_sum, depth, prediction, on_softmax, on_target, on_weight;
} Results;

#define INVALID -INFINITY

typedef struct { /* [outer, inner, width], with strides in elements */
    char *data;
    int64_t dtype, outer, inner, stride;
} Strided;

typedef struct {
    float origin, step;
} Grid;

typedef struct {
    Strided logits, soft_labels;
    double *class_weight;
    const int64_t *left_out;
    int64_t left_out_count, count, inner, width, threads, isa;
    Strided codes;
    Grid *grid; /* NULL unless the logits are packed */
    double reach;
} Rows;

typedef struct {
    Options options;
    const int64_t *target;
    int64_t tokens, start, size;
    Header *out;
    Compared compared;
} HeaderJob;

typedef struct {
    Options options;
    Rows rows;
    const int64_t *target;
    int64_t width; /* negative for no header */
    double *out;
    Compared compared;
} StatisticsJob;

typedef struct {
    Options options;
    const double *messages;
    int64_t ranks;
    const int64_t *target;
    int64_t tokens;
    Results *out;
} FinishJob;

typedef struct {
    Options options;
    const double *parts;
    int64_t count, stride, length /* negative for no headers */, mean, dtype;
    void *loss;
    double *factor;
} TotalJob;

typedef struct {
    Options options;
    Rows rows;
    const int64_t *target;
    int64_t width;
    Results *results;
    int64_t reduction;
    float *loss;
    double *factor;
} ForwardJob;

typedef struct {
    const float *data;
    int64_t stride;
} PerToken;

typedef struct {
    Options options;
    Rows rows;
    const Results *results;
    PerToken grad_loss /* NULL asks for the softmax */, grad_entropy;
    const double *factor;
    Strided out;
} GradientJob;

typedef struct { /* see sparse_interface.py */
    Strided gathered; /* whose rows are read by index: the weight, or the source */
    Strided in_order; /* [count, features]: the hidden states, or the output */
    const int64_t *indices;
    float *values; /* one for each index: the products to write, or the factors */
    const int64_t *starts;
    int64_t count, features, k /* indices for each row, on average if there are starts */, threads, isa;
} SparseJob;
