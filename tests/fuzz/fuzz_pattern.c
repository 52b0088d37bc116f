/* The input is a pattern of kit/pattern.h, a NUL and a name. */
#include "harness.h"

#include <ferrule/kit/pattern.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    span rest = {(const char *)data, size};
    span first = next_part(&rest);
    char *text = strndup(first.data, first.size);
    char *name = strndup(rest.data, rest.size);
    fr_kit_pattern pattern;
    if (text && name && fr_kit_read_pattern(&pattern, text)) {
        int32_t whole = fr_kit_pattern_matches(&pattern, name, 0);
        REQUIRE(whole <= fr_kit_pattern_matches(&pattern, name, 1));
    }
    free(text);
    free(name);
    return 0;
}
