/* Canonical decomposition, which another normalizer needs too. */
#ifndef FERRULE_TEXT_NORMAL_FORM_H
#define FERRULE_TEXT_NORMAL_FORM_H

#include "text/pipeline.h"

/* Writes the NFD of the piece to an empty buffer. */
fr_status decompose_piece(piece in, piece_buffer *out, fr_error *error);

#endif
