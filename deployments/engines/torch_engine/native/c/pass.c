// Work on the rows of a step, shared among the threads by token.
#include "pass.h"

#define TOKENS_PER_TASK 16

typedef struct {
    const Pass *pass;
    TokenWork *work;
    const void *context;
} TokenTask;

static void run_token_task(const void *context, int index) {
    const TokenTask *task = context;
    int end = min(task->pass->tokens, (index + 1) * TOKENS_PER_TASK);
    for (int token = index * TOKENS_PER_TASK; token < end; token++) {
        task->work(task->pass, task->context, token);
    }
}

void for_each_token(const Pass *p, TokenWork *work, const void *context) {
    TokenTask task = {p, work, context};
    run_tasks(run_token_task, &task, ceil_div(p->tokens, TOKENS_PER_TASK), p->step->threads);
}

static void normalize_token(const Pass *p, const void *context, size_t token) {
    size_t at = token * p->model->hidden_size;
    const Vector *norm = context;
    normalize(p->buffers.hidden + at, *norm, p->buffers.normed + at, p->model->norm_eps);
}

void normalize_hidden(const Pass *p, Vector norm) { for_each_token(p, normalize_token, &norm); }

typedef struct {
    const float *x;
    Vector norm;
    float *target;
} Addition;

static void add_token(const Pass *p, const void *context, size_t token) {
    const Addition *a = context;
    int size = p->model->hidden_size;
    const float *x = a->x + token * size, *scale = a->norm.values;
    float *y = a->target + token * size;
    float factor = scale ? inverse_rms(x, size, p->model->norm_eps) : 1;
    for (int i = 0; i < size; i += LANES) {
        store(y + i, load(y + i) + (scale ? load(x + i) * factor * load(scale + i) : load(x + i)));
    }
}

void add_rows(const Pass *p, const float *x, Vector post_norm, float *target) {
    for_each_token(p, add_token, &(Addition){x, post_norm, target});
}

void add_product_rows(const Pass *p, const Matrix *matrix, const float *x, Vector post_norm,
                      float *target) {
    if (!post_norm.values) {
        project(p, x, &(Product){matrix, target, matrix->outputs, ADD}, 1);
        return;
    }
    project(p, x, &(Product){matrix, p->buffers.branch, matrix->outputs, ASSIGN}, 1);
    add_rows(p, p->buffers.branch, post_norm, target);
}

void keep_rows(const Pass *p, void *rows, int width) {
    size_t bytes = width * sizeof(float);
    for (int i = 0; i < p->step->num_kept; i++) {
        int token = p->step->kept[i];
        if (token != i) memcpy((char *)rows + i * bytes, (char *)rows + token * bytes, bytes);
    }
}

void drop_tokens(Pass *p) {
    if (p->step->num_kept == p->tokens) return;
    keep_rows(p, p->buffers.positions, 1);
    keep_rows(p, p->buffers.hidden, p->model->hidden_size);
    keep_rows(p, p->buffers.layer_inputs, p->model->layer_inputs.projection.outputs);
    p->tokens = p->step->num_kept;
    p->pieces = p->step->kept_pieces;
    p->rotated[0] = p->rotated[1] = NULL;
}
