/* match_patterns NAME... reads a pattern from each line. It prints "refused", or a digit for each
 * name: in how many of kit/pattern.h's two ways the pattern matches it. */
#include <ferrule/kit/pattern.h>
#include <stdio.h>

int main(int argc, char **argv) {
    char line[2 * FR_KIT_MAX_PATTERN];
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        fr_kit_pattern pattern;
        if (!fr_kit_read_pattern(&pattern, line)) {
            puts("refused");
            continue;
        }
        for (int i = 1; i < argc; i++) {
            printf("%d", fr_kit_pattern_matches(&pattern, argv[i], 0) +
                             fr_kit_pattern_matches(&pattern, argv[i], 1));
        }
        putchar('\n');
    }
    return 0;
}
