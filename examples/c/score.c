/* Score rows with a bundle from `leanrec export MODEL --bundle DIR --target native`.
 *
 *   cc score.c -I DIR DIR/libmodel.a -o score
 *   ./score < rows.tsv      tab-separated, in the order of the columns in model.h, with no header
 *   ./score ITEM...         for a recommender: the best items after these
 */
#include <stdio.h>
#include <string.h>

#include "model.h"

#define LINE 65536
#define K 5

static char model[LEANREC_MODEL_SIZE];
static char scratch[LEANREC_SCRATCH_SIZE(1, LEANREC_MOST_ITEMS)];

/* This program's text is in NFC, as nearly all is. Numbers and times may be text too. */
static leanrec_cell text(const char *start, size_t size) {
    return (leanrec_cell){.kind = LEANREC_NFC_TEXT, .size = (uint32_t)size, .text = start};
}

static int score_lines(void) {
    static char line[LINE];
    for (long row = 1; fgets(line, LINE, stdin); row++) {
        if (strlen(line) == LINE - 1) {
            fprintf(stderr, "Line %ld is too long.\n", row);
            return 1;
        }
        leanrec_cell cells[LEANREC_COLUMNS];
        const char *at = line;
        for (int column = 0; column < LEANREC_COLUMNS; column++) {
            cells[column] = text(at, strcspn(at, "\t\r\n"));
            at += cells[column].size;
            at += *at == '\t';
        }
        double scores[LEANREC_OUTPUTS];
        leanrec_error error;
        int code = leanrec_predict(model, cells, 1, scores, scratch, sizeof scratch, &error);
        if (code != LEANREC_OK) {
            const char *column = leanrec_column(model, (size_t)error.column);
            fprintf(stderr, "Line %ld, column %s: error %d.\n", row, column ? column : "-", code);
            return 1;
        }
        for (int output = 0; output < LEANREC_OUTPUTS; output++)
            printf("%.9g%c", scores[output], output + 1 < LEANREC_OUTPUTS ? '\t' : '\n');
    }
    return 0;
}

#if LEANREC_ITEMS
static int recommend(int count, char **items) {
    static leanrec_cell history[LEANREC_MOST_ITEMS];
    for (int at = 0; at < count && at < LEANREC_MOST_ITEMS; at++)
        history[at] = text(items[at], strlen(items[at]));
    leanrec_request request = {.history = {.kind = LEANREC_LIST, .size = count, .items = history}};
    leanrec_result best[K];
    int32_t found;
    int code = leanrec_recommend(model, &request, K, best, &found, scratch, sizeof scratch, NULL);
    for (int at = 0; code == LEANREC_OK && at < found; at++) {
        leanrec_cell item = best[at].item;
        if (item.kind == LEANREC_INTEGER)
            printf("%lld\t%.9g\n", (long long)item.integer, best[at].score);
        else
            printf("%.*s\t%.9g\n", (int)item.size, item.text, best[at].score);
    }
    return code;
}
#endif

int main(int count, char **arguments) {
    if (leanrec_open(model, sizeof model) != LEANREC_OK) return 1;
#if LEANREC_ITEMS
    if (count > 1) return recommend(count - 1, arguments + 1);
#endif
    (void)count, (void)arguments;
    return score_lines();
}
