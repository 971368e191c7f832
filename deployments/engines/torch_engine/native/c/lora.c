// Products in a step with LoRA adapters. Each token's low-rank update is computed first, and the
// model's own product, which still takes all tokens at once, then adds it to its sums.
#include "pass.h"

typedef struct {
    const Pass *pass;
    const float *x;
    const Product *products;
    float *addends[MAX_PRODUCTS];  // NULL for a product that no token adapts
    int count;
} Work;

static const LowRank *update_of(const Piece *piece, const Matrix *matrix) {
    const LowRank *update = piece->updates ? &piece->updates[matrix->number] : NULL;
    return update && has(&update->a) ? update : NULL;
}

static bool is_adapted(const Pass *p, const Matrix *matrix) {
    for (int i = 0; i < p->pieces.count; i++) {
        if (update_of(&p->pieces.items[i], matrix)) return true;
    }
    return false;
}

// A task takes one piece and one product.
static void find_addend(const void *context, int index) {
    const Work *w = context;
    const Piece *piece = &w->pass->pieces.items[index / w->count];
    const Matrix *matrix = w->products[index % w->count].matrix;
    float *addend = w->addends[index % w->count];
    if (!addend) return;
    int stride = whole_vectors(matrix->outputs), rows = piece->count;
    addend += (size_t)piece->first * stride;
    const LowRank *update = update_of(piece, matrix);
    if (!update) {
        memset(addend, 0, sizeof *addend * rows * stride);
        return;
    }
    float low[PIECE_ROWS * MAX_RANK];
    const float *x = w->x + (size_t)piece->first * matrix->inputs;
    multiply(&(Product){&update->a, low, update->a.outputs, ASSIGN}, 1, x, rows, NULL, 1);
    multiply(&(Product){&update->b, addend, stride, ASSIGN}, 1, low, rows, NULL, 1);
}

void project_adapted(const Pass *p, const float *x, const Product *products, int count) {
    Work w = {p, x, products, .count = count};
    Product adapted[MAX_PRODUCTS];
    float *unused = p->buffers.addends;
    for (int i = 0; i < count; i++) {
        adapted[i] = products[i];
        if (!is_adapted(p, products[i].matrix)) continue;
        adapted[i].addend = w.addends[i] = unused;
        unused += (size_t)p->tokens * whole_vectors(products[i].matrix->outputs);
    }
    if (unused != p->buffers.addends) {
        run_tasks(find_addend, &w, p->pieces.count * count, p->step->threads);
    }
    multiply(adapted, count, x, p->tokens, p->buffers.rounded, p->step->threads);
}
