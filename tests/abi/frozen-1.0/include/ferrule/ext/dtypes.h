/* Allowed dtypes, for a model that gives wrong results in some. "auto" then picks an allowed one,
 * and a host that names another is refused. Register it as FR_REQUIRED. */
#ifndef FERRULE_EXT_DTYPES_H
#define FERRULE_EXT_DTYPES_H

#include <ferrule/plugin/graph_api.h>

#define FR_DTYPES_HOOK "dtypes/1"

typedef struct fr_dtypes_hook {
    uint32_t struct_size;
    uint32_t reserved; /* zero */
    /* [build] Whether the model may compute in this type. It may read the config. */
    int32_t (*allows)(fr_graph *graph, fr_dtype dtype);
} fr_dtypes_hook;

#endif
