#include "layers.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void wave_row(float *out, const float *x, int32_t row, int32_t width, int32_t position) {
    for (int32_t i = 0; i < width; i++) {
        out[row * width + i] = x[row * width + i] + sinf((float)position / (float)(i + 1)) / 2;
    }
}

int32_t sound_on_cpu(WAVE_PARAMETERS) {
    for (int32_t row = 0; row < rows; row++) {
        wave_row(out, x, row, width, positions[row]);
    }
    return 0;
}

/* Counts on from the first row's position. */
int32_t one_sequence(WAVE_PARAMETERS) {
    for (int32_t row = 0; row < rows; row++) {
        wave_row(out, x, row, width, positions[0] + row);
    }
    return 0;
}

/* As a reference that only ever sees whole sequences would. */
int32_t row_as_position(WAVE_PARAMETERS) {
    (void)positions;
    for (int32_t row = 0; row < rows; row++) {
        wave_row(out, x, row, width, row);
    }
    return 0;
}

enum { STATES = 64 };

typedef struct state {
    int32_t next_position;
    int32_t last_use;
    float previous;
} state;

/* The latest state that waits for this position, or else the oldest, cleared. */
static state *find_state(int32_t position) {
    static state states[STATES];
    static int32_t uses;
    state *waiting = NULL;
    state *oldest = states;
    for (state *each = states; each < states + STATES; each++) {
        if (each->next_position == position && (!waiting || each->last_use > waiting->last_use)) {
            waiting = each;
        }
        oldest = each->last_use < oldest->last_use ? each : oldest;
    }
    state *found = waiting ? waiting : oldest;
    *found = (state){position + 1, ++uses, waiting ? waiting->previous : 0};
    return found;
}

/* Mixes in the previous token from a state of its own, which the cache knows nothing of. */
int32_t own_state(WAVE_PARAMETERS) {
    for (int32_t row = 0; row < rows; row++) {
        state *kept = find_state(positions[row]);
        wave_row(out, x, row, width, positions[row]);
        out[(size_t)row * (size_t)width] += kept->previous;
        kept->previous = x[(size_t)row * (size_t)width];
    }
    return 0;
}

/* Sums each row into scratch, which it takes to be zeroed. */
int32_t dirty_scratch(WAVE_PARAMETERS) {
    float *sums = scratch;
    sound_on_cpu(out, x, rows, width, positions, scratch, stream);
    for (int32_t i = 0; i < rows * width; i++) {
        sums[i / width] += out[i];
    }
    for (int32_t i = 0; i < rows * width; i++) {
        out[i] -= sums[i / width] / (float)width;
    }
    return 0;
}

/* Forgets the + 1, which gives the same NaN in every run. */
int32_t divides_by_zero(WAVE_PARAMETERS) {
    for (int32_t i = 0; i < rows * width; i++) {
        int32_t position = positions[i / width];
        out[i] = x[i] + sinf((float)position / (float)(i % width)) / 2;
    }
    return 0;
}

/* A placeholder that was never filled in. */
int32_t writes_zeroes(WAVE_PARAMETERS) {
    (void)x;
    (void)positions;
    memset(out, 0, (size_t)rows * (size_t)width * sizeof *out);
    return 0;
}

static bool is_one_sequence(int32_t rows, const int32_t *positions) {
    return positions[rows - 1] == positions[0] + rows - 1;
}

/* Takes a short step that starts inside the last one to follow it, as if positions only rose. */
int32_t never_rewinds(WAVE_PARAMETERS) {
    enum { SHORT_STEP = 8 };
    static int32_t last_start;
    static int32_t last_end;
    bool is_short = rows <= SHORT_STEP && is_one_sequence(rows, positions);
    bool follows = is_short && positions[0] > last_start && positions[0] < last_end;
    for (int32_t row = 0; row < rows; row++) {
        wave_row(out, x, row, width, follows ? last_end + row : positions[row]);
    }
    last_start = positions[0];
    last_end = is_short ? positions[0] + rows : 0;
    return 0;
}

/* The rest go wrong only in a step of several sequences. */

int32_t gives_up(WAVE_PARAMETERS) {
    return is_one_sequence(rows, positions)
               ? sound_on_cpu(out, x, rows, width, positions, scratch, stream)
               : 7;
}

int32_t aborts(WAVE_PARAMETERS) {
    if (!is_one_sequence(rows, positions)) {
        abort();
    }
    return sound_on_cpu(out, x, rows, width, positions, scratch, stream);
}

int32_t exits(WAVE_PARAMETERS) {
    if (!is_one_sequence(rows, positions)) {
        puts("batches are not supported");
        exit(EXIT_SUCCESS);
    }
    return sound_on_cpu(out, x, rows, width, positions, scratch, stream);
}

/* Never gets past the end of the first run of positions. */
int32_t hangs(WAVE_PARAMETERS) {
    for (volatile int32_t row = 0; row < rows;) {
        if (positions[row] == positions[0] + row) {
            wave_row(out, x, row, width, positions[row]);
            row++;
        }
    }
    return 0;
}
