#include "checkpoint/torch_container.h"

#include "checkpoint/torch_objects.h"
#include "checkpoint/zip.h"
#include "text/utf8.h"

#include <stdlib.h>

#define PICKLE_START SPAN("\x80")
#define LEGACY_MAGIC SPAN("\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19")
enum { LEGACY_VERSION = 1001 };

typedef struct keyed_data {
    span key;
    span data;
    size_t element_size; /* in the legacy layout, which gives lengths in elements */
} keyed_data;

static int by_key(const void *one, const void *other) {
    span left = ((const keyed_data *)one)->key;
    span right = ((const keyed_data *)other)->key;
    return left.size == right.size ? memcmp(left.data, right.data, left.size)
                                   : (left.size > right.size) - (left.size < right.size);
}

static void sort_storages(torch_container *self) {
    if (self->storages.count > 1) {
        qsort(self->storages.items, self->storages.count, sizeof(keyed_data), by_key);
    }
}

static keyed_data *find_storage(const torch_container *self, span key) {
    return self->storages.count > 0 ? bsearch(&(keyed_data){key}, self->storages.items,
                                              self->storages.count, sizeof(keyed_data), by_key)
                                    : NULL;
}

static fr_status fail_big_endian(fr_error *error) {
    return FR_FAIL(error, FR_UNSUPPORTED, "its tensors are not little-endian");
}

/* All entries lie in one folder, whose name is arbitrary. */
static span name_within_folder(span name) {
    const char *slash = memchr(name.data, '/', name.size);
    return slash ? span_from(name, (size_t)(slash - name.data) + 1) : SPAN("");
}

static fr_status read_entries(const zip_entries *entries, torch_container *self, fr_error *error) {
    const span storage_folder = SPAN("data/");
    const zip_entry *saved = NULL;
    for (size_t i = 0; i < entries->count; i++) {
        const zip_entry *entry = &entries->items[i];
        span name = name_within_folder(entry->name);
        if (!entry->is_plain) {
            return FR_FAIL(error, FR_UNSUPPORTED, "its entry %.*s is compressed or encrypted",
                           QUOTED(entry->name));
        }
        if (span_equals(name, SPAN("byteorder")) && !span_equals(entry->data, SPAN("little"))) {
            return fail_big_endian(error);
        }
        if (span_equals(name, SPAN("data.pkl"))) {
            saved = entry;
        } else if (span_starts_with(name, storage_folder) &&
                   !ARRAY_PUSH(&self->storages,
                               (keyed_data){span_from(name, storage_folder.size), entry->data})) {
            return FR_FAIL_MEMORY(error);
        }
    }
    if (!saved) {
        return FR_FAIL(error, FR_BAD_FILE, "it is a zip archive without data.pkl");
    }
    if (!zip_entry_is_intact(saved)) {
        return FR_FAIL(error, FR_BAD_FILE, "its data.pkl is corrupt: the checksum differs");
    }
    sort_storages(self);
    return pickle_read(&(byte_reader){saved->data}, torch_allowed_global, &self->saved, error);
}

static fr_status read_archive(span file, torch_container *self, fr_error *error) {
    zip_entries entries = {0};
    fr_status status = zip_list(file, &entries, error);
    if (status == FR_OK) {
        status = read_entries(&entries, self, error);
    }
    free(entries.items);
    return status;
}

static fr_status fail_foreign(fr_error *error) {
    return FR_FAIL(error, FR_BAD_FILE, "it does not start as a file from torch.save does");
}

/* Replaces the pickle that `part` holds. */
static fr_status read_next(byte_reader *in, pickle *part, fr_error *error) {
    pickle_release(part);
    return pickle_read(in, torch_allowed_global, part, error);
}

static fr_status read_legacy_preamble(byte_reader *in, pickle *part, fr_error *error) {
    FR_TRY(read_next(in, part, error));
    if (part->root->kind != PICKLE_NUMBER || !span_equals(part->root->text, LEGACY_MAGIC)) {
        return fail_foreign(error);
    }
    FR_TRY(read_next(in, part, error));
    if (part->root->kind != PICKLE_INTEGER || part->root->integer != LEGACY_VERSION) {
        return FR_FAIL(error, FR_UNSUPPORTED, "its format version is not %d", LEGACY_VERSION);
    }
    /* This describes the writer's machine. The data is little-endian whatever it says. */
    return read_next(in, part, error);
}

static fr_status list_legacy_storages(torch_container *self, fr_error *error) {
    for (size_t i = 0; i < self->saved.values.count; i++) {
        torch_storage storage;
        if (torch_read_storage(&self->saved, &self->saved.values.items[i], &storage) &&
            !ARRAY_PUSH(&self->storages, (keyed_data){storage.key, SPAN(""), storage.type->size})) {
            return FR_FAIL_MEMORY(error);
        }
    }
    sort_storages(self);
    return FR_OK;
}

/* After the preamble come the saved value, a list of keys, and each key's length and data. */
static fr_status read_legacy(byte_reader *in, pickle *part, torch_container *self,
                             fr_error *error) {
    FR_TRY(read_legacy_preamble(in, part, error));
    FR_TRY(read_next(in, &self->saved, error));
    FR_TRY(list_legacy_storages(self, error));
    FR_TRY(read_next(in, part, error));
    for (pickle_cursor keys = pickle_items(part, part->root, PICKLE_LIST); keys.left > 0;) {
        const pickle_value *key = pickle_next(&keys);
        keyed_data *storage = key->kind == PICKLE_TEXT ? find_storage(self, key->text) : NULL;
        if (!storage) {
            return FR_FAIL(error, FR_BAD_FILE,
                           "it lists a storage that its pickle does not describe");
        }
        uint64_t bytes;
        bool overflows =
            __builtin_mul_overflow(read_unsigned(in, 8), storage->element_size, &bytes);
        storage->data = read_bytes(in, bytes);
        if (overflows || in->overran) {
            return FR_FAIL(error, FR_BAD_FILE, "it is truncated inside the storage %.*s",
                           QUOTED(storage->key));
        }
    }
    return FR_OK;
}

fr_status torch_container_read(span file, torch_container *container, fr_error *error) {
    *container = (torch_container){0};
    if (span_starts_with(file, ZIP_ENTRY_SIGNATURE)) {
        return read_archive(file, container, error);
    }
    if (!span_starts_with(file, PICKLE_START)) {
        return fail_foreign(error);
    }
    pickle part = {0};
    fr_status status = read_legacy(&(byte_reader){file}, &part, container, error);
    pickle_release(&part);
    return status;
}

void torch_container_release(torch_container *container) {
    pickle_release(&container->saved);
    free(container->storages.items);
}

bool torch_container_storage(const torch_container *container, span key, span *data) {
    const keyed_data *found = find_storage(container, key);
    if (found) {
        *data = found->data;
    }
    return found != NULL;
}
