/* The tensors in a model's weight files, whatever their format and sharding. */
#ifndef FERRULE_CHECKPOINT_CHECKPOINT_H
#define FERRULE_CHECKPOINT_CHECKPOINT_H

#include "formats.h"
#include "support/array.h"
#include "support/file.h"

#include <ferrule/ext/gguf.h>

enum { MAX_TENSOR_RANK = 8 };

typedef struct stored_tensor {
    char *name;
    const char *type_name; /* its element_type's */
    frk_format type;       /* FR_DTYPE_DEFAULT for one that cannot be loaded by itself */
    bool is_integer;       /* I64 or I32 */
    int32_t rank;
    int64_t shape[MAX_TENSOR_RANK]; /* in elements; a packed row is whole blocks */
    const char *
        data; /* row-major, in one of the files; may be unaligned, and shared with another tensor */
    size_t bytes;
    bool is_borrowed;      /* data is in no file, so dropping its pages would lose them */
    fr_gguf_change change; /* that data still has; restore.h undoes it */
    int32_t head_rows;     /* for FR_GGUF_INTERLEAVED */
} stored_tensor;

typedef struct checkpoint {
    ARRAY(mapped_file)
    files; /* and copies of the tensors that were not stored in row-major order */
    ARRAY(stored_tensor) tensors; /* sorted by name */
} checkpoint;

/* Maps the files and reads their headers: safetensors, or if there are none pytorch_model.bin. A
 * folder without weights gives an empty checkpoint. Close it whether or not this succeeds. */
fr_status checkpoint_open(const char *folder, checkpoint *opened, fr_error *error);
/* Likewise, for one safetensors file. */
fr_status checkpoint_open_file(const char *folder, const char *name, checkpoint *opened,
                               fr_error *error);
/* Adds another folder's tensors, with a prefix on their names. Earlier ones may move. */
fr_status checkpoint_attach(checkpoint *into, const char *folder, const char *prefix,
                            fr_error *error);
void checkpoint_close(checkpoint *opened);

const stored_tensor *checkpoint_find(const checkpoint *opened, const char *name);

/* For the readers of formats. */
fr_status checkpoint_refuse_lfs_pointer(const char *path, mapped_file file, fr_error *error);
/* Maps a file, which the checkpoint then holds. */
fr_status checkpoint_map(checkpoint *into, const char *path, mapped_file *file, fr_error *error);
/* Of the tensors from `first` on, which it reorders. */
fr_status checkpoint_check_disjoint(const char *path, checkpoint *opened, size_t first,
                                    fr_error *error);
fr_status checkpoint_sort(checkpoint *opened, fr_error *error);

/* Appends the tensors of a file that the checkpoint already holds. */
typedef fr_status format_reader(const char *path, mapped_file file, checkpoint *into,
                                fr_error *error);
format_reader safetensors_read, torch_file_read;

#endif
