/* AddressSanitizer does not watch mappings, so this tells it where each file ends. */
#include "../wrap.h"
#include "support/file.h"

#include <sanitizer/asan_interface.h>
#include <unistd.h>

static size_t rest_of_page(const mapped_file *file) {
    return -file->size % (size_t)sysconf(_SC_PAGESIZE);
}

WRAP(fr_status, file_map, const char *path, mapped_file *file, fr_error *error) {
    fr_status status = real_file_map(path, file, error);
    if (status == FR_OK) {
        __asan_poison_memory_region(file->data + file->size, rest_of_page(file));
    }
    return status;
}

WRAP(void, file_unmap, mapped_file *file) {
    if (file->data) {
        __asan_unpoison_memory_region(file->data + file->size, rest_of_page(file));
    }
    real_file_unmap(file);
}
