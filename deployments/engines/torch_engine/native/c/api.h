// What Python sees of the kernels. cffi reads this file, so it holds nothing but declarations.
// The kernels trust every index in these structs, and Python checks them all.

#define MAX_HEAD_SIZE 512
#define MAX_CONV_WIDTH 8
#define MAX_RANK 1024
#define PIECE_ROWS 12
#define JOB_LANES 192  // the heads of all its queries that a job serves in one pass over the keys

typedef uint16_t half;  // the bits of a float16 or a bfloat16

// ggml's names for the ways to store a weight
typedef enum { F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, MXFP4 } Format;

// A format's block is some float16 fields and some 32-bit words, for one output.
typedef struct {
    int inputs, bytes;      // in a block
    int halves_at, halves;  // where in it the float16 fields start, and how many there are
    // An integer weight is scale * (quant - offset) - min.
    int bits, offset;  // of a quant
    int group;         // the inputs that share a scale
    bool has_min;
} Traits;

typedef struct {
    const float *values;
    int size;
} Vector;

// A weight matrix in panels of 2 * lanes outputs, laid out by packing.py. Its outputs are padded to
// two panels. Experts' matrices follow each other, and so do their biases.
typedef struct {
    const char *panels;
    const float *bias;  // or NULL
    int inputs, outputs;
    Format format;
    int count;
    int number;  // among the model's matrices
} Matrix;

// What becomes of a sum s: y = s, y += s, y *= s, y *= clip(s) + 1, or y = that function of s.
typedef enum { ASSIGN, ADD, SCALE, CLIPPED_SCALE, SILU, CLIPPED_SILU, GELU, SIGMOID } Finish;

typedef struct {
    const Matrix *matrix;
    float *y;    // [rows, outputs up to a whole number of vectors]
    int stride;  // floats from one row of y to the next
    Finish finish;
    const float *addend;  // or NULL. Like a bias for each row: [rows, outputs in whole vectors].
} Product;

// The structs from here to `Model` are filled from their namesakes in deployments/models/
// architecture.py, which explains the fields. What a model lacks is all zeros. Weights are packed
// in the order of these fields, so that is the order in which they should be read.

typedef struct {
    Vector frequencies;
    float magnitude, growth;
    int period;
} Rope;

typedef struct {
    int num_heads, num_kv_heads, head_size;
    float scale;
    bool normalises_values;
    Rope rope;
    Vector norm, query_norm, key_norm, sinks, post_norm;
    Matrix query, key, value, gate, output;
} SelfAttention;

typedef struct {
    int num_key_heads, num_value_heads, key_size, value_size, conv_width, state_size;
    bool cycles_keys;
    Vector norm, conv, decay, alpha_bias, head_norm;
    Matrix qkv, gate, beta, alpha, output;
} GatedDelta;

typedef struct {
    Finish activation;
    Vector norm, post_norm;
    Matrix share, gate, up, down;
} Mlp;

typedef struct {
    Finish activation;
    int num_active;
    bool normalises;
    float router_scale;
    Vector norm, router_norm, scales, post_norm;
    Matrix router, gate, up, down;
} Experts;

typedef struct {
    Vector post_norm;
    Matrix gate, down;
} LayerInput;

typedef struct {
    Vector norm;
    Matrix embedding, projection;
} LayerInputs;

typedef struct {
    SelfAttention attention;
    GatedDelta delta;
    Vector post_norm, scale;
    Mlp mlp;
    Experts experts;
    LayerInput layer_input;
} Layer;

typedef struct {
    int num_layers, last_writer, hidden_size;
    float norm_eps, embedding_scale;
    const Layer *layers;
    Vector norm;
    Matrix head, embedding;
    LayerInputs layer_inputs;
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

// The KV of the full layers, or that of the windowed ones.
typedef struct {
    half *kv;            // [layers, rows, 2 * kv heads, head size], float16
    int64_t layer_size;  // in elements
    const int *blocks;   // all the block tables
    const int *rows;     // where each token's KV goes
} Group;

// Some tokens of one sequence, which take the recurrent state from one page to another.
typedef struct {
    int first, count, source, target;
} Segment;

// Where a layer's cache is: in which group, if it attends, and which layer of that it is.
typedef struct {
    int group, index;
} Slot;

// What an adapter adds to a product: b a x. Both have 16 bits, and the rank is whole vectors.
typedef struct {
    Matrix a, b;
} LowRank;

// Up to PIECE_ROWS tokens that have the same adapter.
typedef struct {
    const LowRank *updates;  // for each matrix by its number, or NULL for the base model
    int first, count;
} Piece;

// They cover all the tokens. A step without adapters has none.
typedef struct {
    const Piece *items;
    int count;
} Pieces;

typedef struct {
    int num_tokens, num_kept, num_segments, block_size, threads;
    const int *tokens, *positions;  // of the batch
    const int *kept;                // the tokens that need logits, in rising order
    Group groups[2];
    float *states;  // [pages, recurrent layers, state size]
    int64_t page_size;
    const Segment *segments;   // in the order of their tokens
    const Slot *slots;         // for each layer
    const Plan *const *plans;  // for each layer. From the last writer on, tokens count among `kept`.
    Pieces pieces, kept_pieces;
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
