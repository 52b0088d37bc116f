/* msgpack-c allocates for a count before it has seen the items, and takes too deep a value for a
 * lack of memory. So each buffer is walked here first. */
#ifndef FERRULE_SUPPORT_MSGPACK_EXTENT_H
#define FERRULE_SUPPORT_MSGPACK_EXTENT_H

#include <ferrule/host/buffer.h>

/* FR_INVALID_ARGUMENT unless the buffer holds all that its first value claims, within the limits.
 */
fr_status msgpack_check_extent(const fr_buffer *msgpack, fr_error *error);

#endif
