// What Python sees of the kernels. cffi reads this file, so it holds nothing but declarations.
// The kernels trust every index in these structs, and Python checks them all.

#define MAX_HEAD_SIZE 256
#define JOB_LANES 192  // the heads of all its queries that a job serves in one pass over the keys

typedef uint16_t half;  // the bits of a float16 or a bfloat16

// ggml's names for the ways to store a weight
typedef enum { F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K } Format;

// A format's block is some float16 fields and some 32-bit words, for one output.
typedef struct {
    int inputs, bytes;      // in a block
    int halves_at, halves;  // where in it the float16 fields start, and how many there are
    // An integer weight is scale * (quant - offset) - min.
    int bits, offset;  // of a quant
    int group;         // the inputs that share a scale
    bool has_min;
} Traits;

// A weight matrix in panels of 2 * lanes outputs, laid out by packing.py.
typedef struct {
    const char *panels;
    const float *bias;  // or NULL
    int inputs, outputs;
    Format format;
} Matrix;

// What becomes of a sum s: y = s, y += s, y = silu(s), or y *= s.
typedef enum { ASSIGN, ADD, SILU, SCALE } Finish;

typedef struct {
    const Matrix *matrix;
    float *y;    // [rows, outputs up to a whole number of vectors]
    int stride;  // floats from one row of y to the next
    Finish finish;
} Product;

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // or NULL
    Matrix query, key, value, output, gate, up, down;
    bool rotates;  // whether it applies RoPE
} Layer;

typedef struct {
    int num_layers, num_heads, num_kv_heads, head_size, hidden_size;
    float norm_eps;
    const float *frequencies;  // RoPE's radians a position, for each pair of a head
    float magnitude;           // by which RoPE lengthens queries and keys
    const Layer *layers;
    const float *norm;
    Matrix embedding, head;
} Model;

// A token in a job. It sees keys `first` to `end`, and key `end + i` if bit i of `tree` is set.
typedef struct {
    uint32_t token, first, end, tree;
} Query;

// Some queries attend to keys `first` to `end` of the block table that starts at blocks[table].
typedef struct {
    int query, num_queries, table, first, end;
} Job;

// One layer's attention. Output i merges the queries parts[bounds[i]] to parts[bounds[i + 1] - 1].
typedef struct {
    const Job *jobs;
    const Query *queries;
    const int *parts, *bounds;
    int num_jobs, num_queries, num_outputs;
} Plan;

typedef struct {
    int num_tokens, block_size, threads;
    int64_t rows_per_layer;
    half *kv;                       // [layers, rows, 2 * kv heads, head size], float16
    const int *tokens, *positions;  // of the batch
    const int *blocks;              // all the block tables
    const int *rows;                // where each token's KV goes
    const int *kept;                // the tokens that the last layer's plan has outputs for
    const Plan *const *plans;       // for each layer
} Step;

int count_lanes(void);  // the floats in a vector
const Traits *traits_of(Format format);

// Each call that computes needs scratch memory, aligned to a cache line, of the size named here.
size_t forward_scratch(const Model *model, const Step *step);
size_t logits_scratch(const Model *model, int rows);
size_t multiply_scratch(int rows, int inputs);

// Write the step's KV, and the kept tokens' states to `out`: [kept, hidden size].
void forward(const Model *model, const Step *step, float *out, void *scratch);
void logits(const Model *model, const float *hidden, int rows, float *out, void *scratch,
            int threads);

// Multiply x, [rows, inputs], by each matrix. Products of the same size finish in their order.
void multiply(const Product *products, int count, const float *x, int rows, void *scratch,
              int threads);

// Write the weights of one output as floats.
void read_row(const Matrix *matrix, int output, float *row);
