#include "hub/blob.h"

#include "hub/files.h"
#include "progress.h"
#include "terminal.h"

#include <errno.h>
#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

enum { MAX_FRUITLESS_TRIES = 3, FIRST_PAUSE_MICROSECONDS = 250 * 1000 };

typedef struct transfer {
    const blob *wanted;
    char path[PATH_MAX];
    int descriptor;
    int64_t done;
    bool body_started;
    progress bar;
} transfer;

static fr_status start_over(transfer *self, fr_error *error) {
    self->done = 0;
    return ftruncate(self->descriptor, 0) == 0 ? FR_OK
                                               : fail_with_errno("write", self->path, error);
}

/* A server may ignore the range and send the whole file. */
static fr_status check_start(transfer *self, const http_reply *reply, fr_error *error) {
    enum { PARTIAL_CONTENT = 206 };
    if (reply->status != PARTIAL_CONTENT) {
        return start_over(self, error);
    }
    char expected[32];
    int size = snprintf(expected, sizeof expected, "bytes %" PRId64 "-", self->done);
    if (strncmp(reply->range, expected, (size_t)size) != 0) {
        return FR_FAIL(error, FR_BAD_FILE, "the hub sent \"%s\" of %s when asked for \"%s\"",
                       reply->range, self->wanted->name, expected);
    }
    return FR_OK;
}

static fr_status store(void *context, const http_reply *reply, const char *data, size_t size,
                       fr_error *error) {
    transfer *self = context;
    if (!self->body_started) {
        self->body_started = true;
        FR_TRY(check_start(self, reply, error));
    }
    if (self->wanted->size >= 0 && (int64_t)size > self->wanted->size - self->done) {
        FR_TRY(start_over(self, error));
        return FR_FAIL(error, FR_BAD_FILE, "the hub sent more than the %" PRId64 " bytes of %s",
                       self->wanted->size, self->wanted->name);
    }
    /* Writing at an offset keeps the file right even where a network file system ignores locks. */
    while (size > 0) {
        ssize_t written = pwrite(self->descriptor, data, size, self->done);
        if (written < 0) {
            return fail_with_errno("write", self->path, error);
        }
        data += written;
        size -= (size_t)written;
        self->done += written;
    }
    progress_update(&self->bar, self->done);
    return FR_OK;
}

static fr_status request_rest(http_client *client, transfer *self, fr_error *error) {
    const blob *wanted = self->wanted;
    if (self->done == wanted->size) {
        return FR_OK;
    }
    http_reply reply;
    self->body_started = false;
    FR_TRY(http_get(client, wanted->url, self->done, store, self, &reply, error));
    if (reply.status / 100 != 2) {
        return http_refusal(&reply, wanted->url, error);
    }
    if (self->done < wanted->size) {
        return FR_FAIL(error, FR_TIMEOUT, "the hub sent %" PRId64 " of the %" PRId64 " bytes of %s",
                       self->done, wanted->size, wanted->name);
    }
    return FR_OK;
}

static fr_status request_with_retries(http_client *client, transfer *self, fr_error *error) {
    int64_t furthest = self->done;
    for (int fruitless = 0;;) {
        fr_status status = request_rest(client, self, error);
        fruitless = self->done > furthest ? 0 : fruitless + 1;
        furthest = self->done > furthest ? self->done : furthest;
        if ((status != FR_TIMEOUT && status != FR_BUSY) || fruitless == MAX_FRUITLESS_TRIES) {
            return status;
        }
        usleep((useconds_t)FIRST_PAUSE_MICROSECONDS << fruitless);
    }
}

static fr_status complete(http_client *client, transfer *self, fr_error *error) {
    const blob *wanted = self->wanted;
    self->done = lseek(self->descriptor, 0, SEEK_END);
    if (self->done < 0 || self->done > wanted->size) {
        FR_TRY(start_over(self, error));
    }
    self->bar = progress_start_download(wanted->name, self->done, wanted->size);
    fr_status status = request_with_retries(client, self, error);
    progress_finish(&self->bar, self->done);
    FR_TRY(status);
    if (fsync(self->descriptor) != 0 || rename(self->path, wanted->path) != 0) {
        return fail_with_errno("write", wanted->path, error);
    }
    return FR_OK;
}

static fr_status download(http_client *client, const blob *wanted, fr_error *error) {
    transfer self = {.wanted = wanted};
    FR_TRY(format_path(self.path, error, "%s.incomplete", wanted->path));
    FR_TRY(open_or_create(self.path, &self.descriptor, error));
    fr_status status = complete(client, &self, error);
    close(self.descriptor);
    return status;
}

fr_status blob_fetch(http_client *client, const blob *wanted, fr_error *error) {
    if (path_exists(wanted->path)) {
        return FR_OK;
    }
    int lock;
    FR_TRY(open_or_create(wanted->lock, &lock, error));
    if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        print_notice("waiting for another process that is downloading %s", wanted->name);
        flock(lock, LOCK_EX);
    }
    fr_status status = path_exists(wanted->path) ? FR_OK : download(client, wanted, error);
    close(lock);
    return status;
}
