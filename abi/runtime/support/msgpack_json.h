/* msgpack is the format on the ABI; inside, the same data is a json-c tree. */
#ifndef FERRULE_SUPPORT_MSGPACK_JSON_H
#define FERRULE_SUPPORT_MSGPACK_JSON_H

#include "support/json.h"

#include <ferrule/host/buffer.h>

fr_status msgpack_encode(json_object *tree, fr_buffer *msgpack, fr_error *error);

/* The caller releases the tree with json_object_put. */
fr_status msgpack_decode(const fr_buffer *msgpack, json_object **tree, fr_error *error);

#endif
