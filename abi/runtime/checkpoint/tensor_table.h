/* Every tensor that a model holds on its device, each with one owner and one class. A class is one
 * region of addresses, so loading it or giving it back is one walk over this table. */
#ifndef FERRULE_CHECKPOINT_TENSOR_TABLE_H
#define FERRULE_CHECKPOINT_TENSOR_TABLE_H

#include "backend.h"
#include "checkpoint/checkpoint.h"
#include "support/name_list.h"

typedef enum tensor_class {
    TENSOR_WEIGHT,   /* from the checkpoint */
    TENSOR_CONSTANT, /* computed by the plugin from the config */
    TENSOR_DERIVED,  /* computed from a weight as it arrives */
    TENSOR_SCRATCH,
    TENSOR_CACHE,
    TENSOR_CLASS_COUNT,
} tensor_class;

typedef struct block_shape {
    int32_t rows;
    int32_t columns;
} block_shape;

typedef enum scales_kind {
    NOT_SCALES,
    SCALES_FACTORS,
    SCALES_DIVISORS, /* the factors are their reciprocals */
    SCALES_OF_UNITS, /* bytes, which are kept as they are */
} scales_kind;

/* What makes a weight the scales of another, as scales.h describes. */
typedef struct weight_scales {
    scales_kind kind;
    size_t owner;
    int32_t rows; /* of each of the owner's matrices */
    int32_t columns;
    block_shape block; /* that one scale covers */
} weight_scales;

typedef struct tensor {
    char *name; /* of the weight that it is, or is derived from; NULL for a constant */
    tensor_class kind;
    int32_t rows; /* 0 for a vector */
    int32_t columns;
    bool transposed;    /* stored as [columns, rows], and turned as it arrives */
    bool needs_float32; /* as every vector does */
    bool is_gain;       /* so its dummy values lie near 1 */
    bool copied;        /* never used in place, so its file is free once it is loaded */
    int32_t stacked;    /* not 0 for that many matrices, end to end */
    float offset;       /* a derived tensor is (weight + offset) * factor */
    float factor;
    int32_t source_rows; /* not 0 for a vector that is derived from one row of a matrix */
    int32_t source_row;
    /* Not 0 for integers, each of which leads from its index to a token below this. They are kept
     * as float32, which holds them exactly. */
    int32_t offsets_within;
    float *elements;     /* of a constant */
    bool *zero_rows;     /* of a delta's factor: which rows arrived as all zeroes. Otherwise NULL */
    bool is_quantisable; /* by the host's option */
    size_t expands;      /* 1 + the packed weight whose device copy this is derived from, or 0 */
    bool is_expanded;    /* another does so from this one */
    weight_scales scales;

    frk_format stored_type;
    const stored_tensor *stored;  /* NULL for dummy weights */
    const stored_tensor **pieces; /* of a stack whose matrices are stored apart; or NULL */
    frk_format type;              /* on the device; a packed one is known before loading */
    size_t row_bytes;             /* on the device */
    char *data;                   /* on the device */
    bool mapped;                  /* data lies in its file */
} tensor;

typedef struct tensor_region {
    char *base;
    size_t bytes;
    bool asleep;  /* its addresses have no memory */
    void *backup; /* in host memory; kept for the next sleep, since pinning takes seconds */
} tensor_region;

/* In the terms of fr_alias_rows. */
typedef struct weight_alias {
    char *name;
    size_t tensor;
    int32_t rows;
    int32_t first_row;
} weight_alias;

/* A checkpoint may have `stored` where a name begins with `prefix`. */
typedef struct spelling {
    char *prefix;
    char *stored;
} spelling;

enum { MAX_STORED_NAME = 512 };

/* Writes a name, or a pattern, in that spelling. False if it does not apply. */
bool respell(const spelling *how, const char *name, char out[MAX_STORED_NAME]);

typedef struct tensor_table {
    ARRAY(tensor) tensors;
    ARRAY(char *) ignored_patterns;
    ARRAY(spelling) spellings;
    ARRAY(weight_alias) aliases;
    block_shape fp8_block;
    tensor_region regions[TENSOR_CLASS_COUNT];
    size_t mapped_bytes; /* of weights that are used where they lie in their file */
} tensor_table;

/* An open device, with the functions that drive it. */
typedef struct device {
    const frk_backend *backend;
    frk_device *handle;
} device;

size_t tensor_elements(const tensor *each);
/* Over all its matrices. A vector has one. */
size_t tensor_rows(const tensor *each);

/* Of one row, in the type that it is held in or else stored in, and in the stored layout. */
size_t tensor_nominal_row_bytes(const tensor *each);

/* Where a row starts on the device, or NULL before loading. For scales, the row is a matrix's
 * first, and this is the owner's. */
char *tensor_row_data(const tensor *each, size_t row);

bool tensor_may_be_packed(const tensor *each);

/* Its name, with an index in the place of a stack's "*". */
void tensor_piece_name(const tensor *each, size_t piece, char name[MAX_STORED_NAME]);

/* Checks the shape, and that the type is one that can be loaded. */
fr_status tensor_check_stored(const tensor *wanted, const stored_tensor *stored, fr_error *error);

bool tensor_table_ignores(const tensor_table *table, const char *name);

/* The checkpoint's tensor for a weight's full name, or its codes, or NULL. */
const stored_tensor *tensor_table_find_stored(const tensor_table *table, const checkpoint *files,
                                              const char *name);

/* Finds each weight in the checkpoint and checks its shape and type. `unused` lists the
 * checkpoint's other tensors, except those that the plugin said to ignore. */
fr_status tensor_table_match(tensor_table *table, const checkpoint *files, name_list *unused,
                             fr_error *error);

/* Allocates and fills the weights, constants and derived tensors. An unmatched weight is random. */
fr_status tensor_table_load(tensor_table *table, device on, fr_dtype compute, fr_error *error);

/* Replaces a class's region with one of this size, which may be 0. */
fr_status tensor_table_resize(tensor_table *table, device on, tensor_class kind, size_t bytes,
                              fr_error *error);

void tensor_region_drop_backup(tensor_region *region, device on);

/* For a table of copied tensors, before their checkpoint is closed. */
void tensor_table_forget_files(tensor_table *table);

/* Gives back every region. */
void tensor_table_unload(tensor_table *table, device on);
void tensor_table_release(tensor_table *table);

const char *format_name(frk_format format);

#endif
