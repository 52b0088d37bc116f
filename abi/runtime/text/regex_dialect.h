/* tokenizer.json's regular expressions are Oniguruma's, in its Ruby syntax. PCRE2 compiles most of
 * them, but silently reads some in another way. So only constructs known to agree pass here. */
#ifndef FERRULE_TEXT_REGEX_DIALECT_H
#define FERRULE_TEXT_REGEX_DIALECT_H

#include "text/span.h"

/* Appends an expression that means the same to PCRE2, with PCRE2_UTF, PCRE2_MULTILINE and LF as the
 * newline. FR_UNSUPPORTED names any construct that has no such spelling here. */
fr_status regex_translate(span source, text_buffer *translated, fr_error *error);

#endif
