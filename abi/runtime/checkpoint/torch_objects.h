/* What the values of a pickle from torch.save stand for: storages, and tensors that view them. */
#ifndef FERRULE_CHECKPOINT_TORCH_OBJECTS_H
#define FERRULE_CHECKPOINT_TORCH_OBJECTS_H

#include "checkpoint/element_type.h"
#include "checkpoint/pickle.h"
#include "checkpoint/strided.h"

typedef struct torch_storage {
    span key;
    const element_type *type;
    size_t bytes;
} torch_storage;

typedef struct torch_tensor {
    torch_storage storage;
    strided_view view;
} torch_tensor;

pickle_allow_list torch_allowed_global;

/* False if the value is not the persistent id of a whole storage. */
bool torch_read_storage(const pickle *source, const pickle_value *value, torch_storage *storage);

/* Reads a tensor or a parameter, and checks that it lies within its storage. */
fr_status torch_read_tensor(const pickle *source, const pickle_value *value, span name,
                            torch_tensor *tensor, fr_error *error);

#endif
