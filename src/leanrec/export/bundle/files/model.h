/* A leanrec bundle. No call allocates or keeps global state. Once a model is open, any number of
 * threads may use it at once, each with scratch memory of its own.
 *
 * The columns of a row, which leanrec_column also names:$column_list
 */
#ifndef LEANREC_MODEL_H
#define LEANREC_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LEANREC_COLUMNS $columns
#define LEANREC_OUTPUTS $outputs
#define LEANREC_ITEMS $items /* that it can recommend */
#define LEANREC_MODEL_SIZE $model_size
/* Enough for this many rows at once, whose lists hold this many items in all. A larger batch goes
 * through in parts. To recommend, count one row, and the history's items plus k. */
#define LEANREC_SCRATCH_SIZE(rows, items) ($fixed + $row * (size_t)(rows) + $item * (size_t)(items))
#define LEANREC_MOST_ITEMS $most_items /* in a list or a history */
#define LEANREC_MOST_BYTES $most_bytes /* in a text */
#define LEANREC_MOST_CHOICES $most_choices /* candidates, or excluded items */

enum { /* what a call returns */
    LEANREC_OK,
    LEANREC_BAD_ARGUMENT, /* a null pointer, a k of 0, or a model that is not open */
    LEANREC_TOO_LITTLE_MEMORY,
    LEANREC_BAD_VALUE, /* a cell that the bundle does not read */
    LEANREC_PAST_LIMIT,
    LEANREC_UNKNOWN_ITEM
};

enum { /* the kind of a cell */
    LEANREC_MISSING,
    LEANREC_TEXT, /* `size` bytes of UTF-8. An ID with a combining accent is refused. */
    LEANREC_INTEGER,
    LEANREC_NUMBER,  /* NaN is missing. As an ID it must be whole: give 2.5 as text. */
    LEANREC_LIST,    /* `size` cells */
    LEANREC_NFC_TEXT /* text that you have normalised to NFC, which may have any accents */
};

typedef struct leanrec_cell {
    int32_t kind;
    uint32_t size;
    union {
        const char *text;
        int64_t integer;
        double number;
        const struct leanrec_cell *items;
    };
} leanrec_cell;

/* Where a call failed, or -1. For a request: the place in a list, and the member's number. */
typedef struct {
    int64_t row, column;
} leanrec_error;

/* Unpacks the model into LEANREC_MODEL_SIZE bytes, which must then stay where they are. */
int leanrec_open(void *model, size_t size);
size_t leanrec_model_size(void);

/* Names, or NULL past the last. leanrec_about gives JSON, for bindings that read no header. */
const char *leanrec_column(const void *model, size_t number);
const char *leanrec_output(const void *model, size_t number);
const char *leanrec_about(const void *model);

/* From rows * LEANREC_COLUMNS cells to rows * LEANREC_OUTPUTS scores. `error` may be NULL. */
int leanrec_predict(const void *model, const leanrec_cell *cells, size_t rows, double *scores,
                    void *scratch, size_t scratch_size, leanrec_error *error);

#if LEANREC_ITEMS
/* `subject` is the user, or the item for leanrec_similar. The others are lists of items, with the
 * oldest of a history first. Leave a member as zeros to do without it. */
typedef struct {
    leanrec_cell subject, history, candidates, exclude;
} leanrec_request;

typedef struct {
    leanrec_cell item; /* an integer, or text that lies in the model and ends in no zero */
    double score;
} leanrec_result;

/* Each writes up to k results, the best first, and their number to `found`. */
int leanrec_recommend(const void *model, const leanrec_request *request, size_t k,
                      leanrec_result *results, int32_t *found, void *scratch, size_t scratch_size,
                      leanrec_error *error);
int leanrec_similar(const void *model, const leanrec_request *request, size_t k,
                    leanrec_result *results, int32_t *found, void *scratch, size_t scratch_size,
                    leanrec_error *error);
#endif

#ifdef __cplusplus
}
#endif
#endif
