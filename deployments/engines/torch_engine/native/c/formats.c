// Reads one output's weights back out of their panel. That is how a token finds its embedding.
#include "formats.h"

int count_lanes(void) { return LANES; }

const Traits *traits_of(Format format) { return &TRAITS[format]; }

static void read_run(const char *panel, int output, int first, Format format, float *row) {
    const Traits *traits = &TRAITS[format];
    const char *start = panel + (size_t)(first / traits->inputs) * traits->bytes * PANEL;
    int lane = output % LANES;
    Run run = {0};
    Block block = block_at(start, output % PANEL / LANES, format);
    unpack(&run, block, first % traits->inputs / RUN, format);
    for (int i = 0; i < RUN; i++) {
        int8_t quant = run.quants[i / 4][lane] >> i % 4 * 8;
        float scale = run.scales[i / traits->group][lane];
        row[first + i] = scale * (quant - traits->offset) - run.min[lane];
    }
}

void read_row(const Matrix *matrix, int output, float *row) {
    const char *panel = matrix->panels + output / PANEL * panel_bytes(matrix);
    if (is_quantised(matrix->format)) {
        for (int first = 0; first < matrix->inputs; first += RUN) {
            read_run(panel, output, first, matrix->format, row);
        }
        return;
    }
    for (int i = 0; i < matrix->inputs; i++) {
        const half *pair = (const half *)panel + (size_t)(i - i % 2) * PANEL;
        row[i] = widen(pair, i % 2, output % PANEL / LANES, matrix->format)[output % LANES];
    }
}
