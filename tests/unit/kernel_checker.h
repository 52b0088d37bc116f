/* What the references of all operations share: reading a step's results, and comparing them. */
#ifndef FERRULE_TESTS_KERNEL_CHECKER_H
#define FERRULE_TESTS_KERNEL_CHECKER_H

#include "kernel_reference.h"

enum { MAX_WIDTH = 1 << 14 };

typedef struct checker {
    kernel_rig *rig;
    char *actual[RIG_MAX_BUFFERS];   /* downloaded after the step */
    char *accepted[RIG_MAX_BUFFERS]; /* the host copies, with the outputs that have passed */
    const frk_op *op;
    int32_t row;
    double in[MAX_WIDTH];
    double out[FRK_MAX_SEGMENTS][MAX_WIDTH];
} checker;

char *within(const checker *check, char *const *copies, const void *device);
const void *actual(const checker *check, const void *device);
const frk_row *current_row(const checker *check);
char *row_of(const checker *check, const frk_view *view);
void read_row(const checker *check, const frk_view *view, double *values);
void accept_bytes(const checker *check, const void *device, size_t bytes);
void expect(const checker *check, const char *device, fr_dtype type, const double *values,
            int32_t count);
void expect_row(const checker *check, const frk_view *view, const double *values);
void normalise(const checker *check, const frk_norm *norm, double *values, int32_t width);
void rotate(const checker *check, const frk_rope *rope, double *head);
double dot(const double *values, const void *stored, fr_dtype type, int32_t count);
/* With a row of a matrix in any format. */
double row_dot(const checker *check, const double *values, const frk_matrix *matrix, int32_t row);

/* Each checks the current row of one kind of operation. */
void check_bidirectional(checker *check, const frk_bidirectional *op);
void check_pool(checker *check, const frk_pool *op);
void check_embed_by_count(checker *check, const frk_embed *op);
void check_latent_store(checker *check, const frk_latent_store *op);
void check_latent_attention(checker *check, const frk_latent_attention *op);
void check_route(checker *check, const frk_route *op);
void check_experts(checker *check, const frk_experts *op);
/* Checks a whole run and its snapshots, at its first row. */
void check_mamba2(checker *check, const frk_mamba2 *op);

#endif
