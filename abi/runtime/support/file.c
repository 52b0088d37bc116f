#include "support/file.h"

#include <fcntl.h>
#include <ferrule/kit/error.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static fr_status map_descriptor(int descriptor, const char *path, mapped_file *file,
                                fr_error *error) {
    struct stat status;
    if (fstat(descriptor, &status) != 0) {
        return path_fail(path, error);
    }
    if (!S_ISREG(status.st_mode)) {
        return FR_FAIL(error, FR_BAD_FILE, "%s is not a regular file", path);
    }
    if (status.st_size == 0) {
        return FR_FAIL(error, FR_BAD_FILE, "%s is empty", path);
    }
    void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) {
        return path_fail(path, error);
    }
    *file = (mapped_file){data, (size_t)status.st_size};
    return FR_OK;
}

fr_status file_map(const char *path, mapped_file *file, fr_error *error) {
    /* Without O_NONBLOCK, a FIFO in a model's folder would hang the host. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) {
        return path_fail(path, error);
    }
    fr_status status = map_descriptor(descriptor, path, file, error);
    close(descriptor);
    return status;
}

void file_unmap(mapped_file *file) {
    if (file->data) {
        munmap((void *)file->data, file->size);
    }
    *file = (mapped_file){0};
}

void file_drop_pages(const char *data, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t lead = (page - (uintptr_t)data % page) % page;
    if (size >= lead + page) {
        madvise((void *)(data + lead), (size - lead) / page * page, MADV_DONTNEED);
    }
}

fr_status blame_file(const char *path, fr_status status, fr_error *error) {
    if (status == FR_OK || !error) {
        return status;
    }
    fr_error cause = *error;
    return FR_FAIL(error, status, "%s: %s", path, cause.message);
}
