/* The loops that bundles.py times, so that no call from Python is counted. */
#include "model.h"

void forest_root(const double *rows, double *scores, int first, int end);

static char model[LEANREC_MODEL_SIZE];
static char scratch[LEANREC_SCRATCH_SIZE(16384, 0)];

int open_model(void) { return leanrec_open(model, sizeof model); }

int score(const leanrec_cell *cells, int rows, int step, double *scores) {
    int code = 0;
    for (int row = 0; row < rows; row += step)
        code |= leanrec_predict(model, cells + row * LEANREC_COLUMNS, step, scores + row, scratch,
                                sizeof scratch, NULL);
    return code;
}

void score_by_forest(const double *codes, int rows, double *scores) {
    for (int row = 0; row < rows; row++) forest_root(codes, scores, row, row + 1);
}
