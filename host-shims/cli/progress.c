#include "progress.h"

#include "clock.h"
#include "terminal.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

static void draw(progress *self, int64_t done) {
    static const char full[] = "########################";
    enum { WIDTH = sizeof full - 1 };
    self->drawn = monotonic_seconds();
    double share = self->total > 0 ? (double)done / (double)self->total : 0;
    double rate =
        fmax((double)(done - self->resumed_at), 0) / fmax(self->drawn - self->started, 1e-3);
    (void)fprintf(stderr, "\r  [%-*.*s] %3.0f%% %9s %9s/s", WIDTH, (int)(share * WIDTH), full,
                  floor(100 * share), format_bytes((double)done).text, format_bytes(rate).text);
    if (rate > 0 && done < self->total) {
        long left = lround((double)(self->total - done) / rate);
        (void)fprintf(stderr, "  %ld:%02ld left", left / 60, left % 60);
    }
    (void)fputs("\033[K", stderr);
}

progress progress_start(int64_t total) {
    return (progress){
        .total = total, .started = monotonic_seconds(), .has_bar = isatty(STDERR_FILENO)};
}

progress progress_start_download(const char *name, int64_t done, int64_t total) {
    const char *verb = done > 0 ? "resuming" : "downloading";
    print_notice("%s %s (%s)", verb, name,
                 total < 0 ? "size unknown" : format_bytes((double)total).text);
    enum { SMALL_FILE = 1000 * 1000 };
    return (progress){.total = total,
                      .resumed_at = done,
                      .started = monotonic_seconds(),
                      .has_bar = isatty(STDERR_FILENO) && (total < 0 || total > SMALL_FILE)};
}

void progress_update(progress *self, int64_t done) {
    if (self->has_bar && monotonic_seconds() - self->drawn > 0.1) {
        draw(self, done);
    }
}

void progress_finish(progress *self, int64_t done) {
    if (self->has_bar) {
        draw(self, done);
        (void)fputc('\n', stderr);
    }
}
