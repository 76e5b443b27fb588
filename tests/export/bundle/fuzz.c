/* Calls a bundle with random cells and scratch sizes, and prints how often each code came back.
 *
 *   fuzz ROUNDS
 *
 * Every buffer touches a page that cannot be read, at its start or at its end, and the opened model
 * and the cells are read-only. So a stray access is a crash.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(test) ((test) ? (void)0 : (printf("line %d failed\n", __LINE__), exit(1)))
#define TEXTS 3000

static const char *const SEEDS[] = {
    "", "u7", "30", "-90", "2.50", "1,020", "1e308", "-1e-999999999999", "true", " NA ", "red|true",
    "(no genres)", "[1, 2]", "caf\xc3\xa9", "e\xcc\x81", "\xc2\xa0x\xe2\x80\x83", "\xf0\x9f\x99\x82",
    "2023-11-20T05:06:07.891+05:30", "2023-11-20 05:06Z", "20231120", "1700500000123", "hats-1",
    "-1 days +23:59:57.5", "P1DT2H 30.5min", "(1.0, 2.0]",
    "9223372036854775807", "-9223372036854775808", "0.000000000000000000000000000000000000001234567",
};
static const int64_t INTEGERS[] = {0, 1, 7, 30, 20231120, 1700500000, INT64_MAX, INT64_MIN, -1};
static const double NUMBERS[] = {0.0, -0.0, 30, 2.5, 1e11, 1e300, -1e300, INFINITY, NAN, 5e-324};

static uint64_t state = 1;
static leanrec_cell texts[TEXTS];
static leanrec_cell lists[TEXTS];
static size_t page;

static uint64_t below(uint64_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 24) % limit;
}

/* Whole pages between two that cannot be read. */
static char *fenced(size_t size, size_t *room) {
    *room = (size / page + 1) * page;
    char *start = mmap(NULL, *room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED && !mprotect(start + page, *room, PROT_READ | PROT_WRITE));
    return start + page;
}

static const void *read_only_copy(const void *data, size_t size) {
    size_t room;
    char *start = fenced(size, &room);
    char *copy = memcpy(below(4) ? start + room - size : start, data, size);
    CHECK(!mprotect(start, room, PROT_READ));
    return copy;
}

static leanrec_cell random_text(void) {
    char text[128];
    size_t size = strlen(strcpy(text, SEEDS[below(COUNT(SEEDS))]));
    if (!below(4)) size = strlen(strcat(text, SEEDS[below(COUNT(SEEDS))]));
    if (!below(3)) size = below(size + 1);
    while (size && !below(3)) text[below(size)] = below(2) ? below(256) : "09|.,-+:e( "[below(11)];
    int kind = below(2) ? LEANREC_TEXT : LEANREC_NFC_TEXT;
    return (leanrec_cell){.kind = kind, .size = size, .text = read_only_copy(text, size)};
}

static leanrec_cell random_cell(void) {
    int kind = (int)below(8) - 1;
    switch (below(12)) {
    case 0: /* a null pointer, or a size that is past every limit */
        return (leanrec_cell){.kind = kind, .size = below(2) ? below(9) : UINT32_MAX - below(2)};
    case 1:
    case 2:
        return (leanrec_cell){.kind = LEANREC_INTEGER, .integer = INTEGERS[below(COUNT(INTEGERS))]};
    case 3:
        return (leanrec_cell){.kind = LEANREC_INTEGER, .integer = (int64_t)state >> below(64)};
    case 4:
        return (leanrec_cell){.kind = LEANREC_NUMBER, .number = NUMBERS[below(COUNT(NUMBERS))]};
    case 5:
    case 6:
        return lists[below(TEXTS)];
    default:
        return texts[below(TEXTS)];
    }
}

static leanrec_cell random_list(void) {
    leanrec_cell items[200];
    size_t size = below(1 + below(COUNT(items)));
    int is_tame = below(2);
    for (size_t at = 0; at < size; at++)
        items[at] = is_tame ? (leanrec_cell){.kind = LEANREC_INTEGER, .integer = below(999)} : random_cell();
    const leanrec_cell *copy = read_only_copy(items, size * sizeof *items);
    return (leanrec_cell){.kind = LEANREC_LIST, .size = size, .items = copy};
}

int main(int count, char **arguments) {
    enum { ROWS = 40, ITEMS = ROWS * LEANREC_COLUMNS * 200 };
    page = sysconf(_SC_PAGESIZE);
    for (int at = 0; at < TEXTS; at++) texts[at] = random_text();
    for (int at = 0; at < TEXTS; at++) lists[at] = random_list();

    size_t room;
    char *start = fenced(LEANREC_MODEL_SIZE, &room);
    char *model = start + room - LEANREC_MODEL_SIZE;
    CHECK(leanrec_predict(model, texts, 1, NULL, NULL, 0, NULL) == LEANREC_BAD_ARGUMENT);
    CHECK(leanrec_open(NULL, LEANREC_MODEL_SIZE) == LEANREC_BAD_ARGUMENT);
    CHECK(leanrec_open(model, LEANREC_MODEL_SIZE - 1) == LEANREC_TOO_LITTLE_MEMORY);
    memset(start, 0xAB, room);
    CHECK(leanrec_open(model, leanrec_model_size()) == LEANREC_OK);
    CHECK(!mprotect(start, room, PROT_READ));
    CHECK(leanrec_predict(model, NULL, 1, NULL, NULL, 0, NULL) == LEANREC_BAD_ARGUMENT);
    CHECK(leanrec_predict(model, texts, SIZE_MAX, NULL, NULL, 0, NULL) == LEANREC_PAST_LIMIT);
    CHECK(leanrec_column(model, LEANREC_COLUMNS - 1) && !leanrec_column(model, LEANREC_COLUMNS));
    CHECK(leanrec_output(model, 0) && !leanrec_output(model, SIZE_MAX) && !leanrec_about(NULL));

    size_t most = LEANREC_SCRATCH_SIZE(ROWS, ITEMS);
    char *first = fenced(most, &room);
    char *scratch_end = memset(first, 0xFF, room) + room; /* NaN, should any be read unwritten */
    char *cells_end = fenced(ROWS * LEANREC_COLUMNS * sizeof(leanrec_cell), &room) + room;
    char *out_end = fenced((ROWS * LEANREC_OUTPUTS + 3 * LEANREC_ITEMS) * sizeof(double), &room) + room;
    static leanrec_cell accepted[ROWS * LEANREC_COLUMNS];
    long codes[6] = {0};
    for (long round = count > 1 ? atol(arguments[1]) : 0; round > 0; round--) {
        /* Cells that were read are kept, so that most calls get past the reading. */
        size_t rows = 1 + below(1 + below(ROWS));
        size_t size = rows * LEANREC_COLUMNS;
        leanrec_cell *cells = memcpy((leanrec_cell *)cells_end - size, accepted, size * sizeof *cells);
        cells[below(size)] = random_cell();
        size_t items = 0;
        for (size_t at = 0; at < size; at++) items += cells[at].size < 200 ? cells[at].size + !!cells[at].size : 0;
        size_t enough = LEANREC_SCRATCH_SIZE(rows, items);
        size_t given = below(2) ? enough : below(enough);
        char *scratch = below(4) ? scratch_end - given : first;
        double *scores = (double *)out_end - rows * LEANREC_OUTPUTS;
        leanrec_error error;
        int code = leanrec_predict(model, cells, rows, scores, scratch, given, &error);
        CHECK(code >= 0 && code < 6 && (given < enough || code != LEANREC_TOO_LITTLE_MEMORY));
        codes[code]++;
        if (code == LEANREC_OK) {
            memcpy(accepted, cells, size * sizeof *cells);
            double alone[LEANREC_OUTPUTS];
            size_t row = below(rows);
            cells += row * LEANREC_COLUMNS;
            CHECK(leanrec_predict(model, cells, 1, alone, first, most, NULL) == LEANREC_OK);
            for (int output = 0; output < LEANREC_OUTPUTS; output++)
                CHECK(alone[output] == scores[row * LEANREC_OUTPUTS + output]);
        } else if (code != LEANREC_TOO_LITTLE_MEMORY) {
            CHECK((size_t)error.row < rows && (size_t)error.column < LEANREC_COLUMNS);
        }
#if LEANREC_ITEMS
        leanrec_cell parts[4] = {{0}};
        for (int at = 0; at < 4; at++)
            if (below(2)) parts[at] = random_cell();
        leanrec_request *request = memcpy((leanrec_request *)cells_end - 1, parts, sizeof parts);
        size_t k = below(8) ? below(20) : SIZE_MAX >> below(40);
        size_t kept = k < LEANREC_ITEMS ? k : LEANREC_ITEMS;
        enough = LEANREC_SCRATCH_SIZE(1, kept + (parts[1].size < 200 ? parts[1].size : 0));
        given = below(2) ? enough : below(enough);
        leanrec_result *results = (leanrec_result *)out_end - kept;
        int32_t found = 0;
        code = (below(3) ? leanrec_recommend : leanrec_similar)(
            model, request, k, results, &found, scratch_end - given, given, below(2) ? &error : NULL);
        CHECK(code >= 0 && code < 6 && (given < enough || code != LEANREC_TOO_LITTLE_MEMORY));
        CHECK((size_t)found <= kept);
        for (int at = 1; at < found; at++) CHECK(results[at].score <= results[at - 1].score);
        codes[code]++;
#endif
    }
    for (int code = 0; code < 6; code++) printf("%ld ", codes[code]);
    return 0;
}
