#include "checkpoint/zip.h"

#include "checkpoint/byte_reader.h"

#define DIRECTORY_SIGNATURE SPAN("PK\1\2")
#define END_SIGNATURE SPAN("PK\5\6")
#define ZIP64_END_SIGNATURE SPAN("PK\6\6")
#define ZIP64_LOCATOR_SIGNATURE SPAN("PK\6\7")

enum { END_BYTES = 22, ZIP64_LOCATOR_BYTES = 20, ZIP64_EXTRA_ID = 1, ENCRYPTED = 1 };

typedef struct directory {
    uint64_t count;
    uint64_t offset;
} directory;

static bool read_signature(byte_reader *in, span signature) {
    return span_equals(read_bytes(in, signature.size), signature);
}

/* Only a comment may follow the end record. */
static bool find_end(span archive, size_t *offset) {
    for (size_t comment = 0; comment <= UINT16_MAX && comment + END_BYTES <= archive.size;
         comment++) {
        *offset = archive.size - END_BYTES - comment;
        byte_reader comment_size = reader_at(archive, *offset + END_BYTES - 2);
        if (span_starts_with(span_from(archive, *offset), END_SIGNATURE) &&
            read_unsigned(&comment_size, 2) == comment) {
            return true;
        }
    }
    return false;
}

static fr_status read_zip64_end(span archive, byte_reader locator, directory *found,
                                fr_error *error) {
    read_bytes(&locator, 4); /* a disk */
    byte_reader in = reader_at(archive, read_unsigned(&locator, 8));
    bool is_record = read_signature(&in, ZIP64_END_SIGNATURE);
    read_bytes(&in, 28); /* its size, versions and disks */
    found->count = read_unsigned(&in, 8);
    read_bytes(&in, 8); /* the directory's size */
    found->offset = read_unsigned(&in, 8);
    return is_record && !in.overran
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "its zip64 end record is corrupt");
}

static fr_status find_directory(span archive, directory *found, fr_error *error) {
    size_t end;
    if (!find_end(archive, &end)) {
        return FR_FAIL(error, FR_BAD_FILE, "it is truncated: no zip directory ends it");
    }
    byte_reader locator =
        reader_at(archive, end >= ZIP64_LOCATOR_BYTES ? end - ZIP64_LOCATOR_BYTES : end);
    if (read_signature(&locator, ZIP64_LOCATOR_SIGNATURE)) {
        return read_zip64_end(archive, locator, found, error);
    }
    byte_reader in = reader_at(archive, end + 10); /* past the signature and disks */
    found->count = read_unsigned(&in, 2);
    read_bytes(&in, 4); /* the directory's size */
    found->offset = read_unsigned(&in, 4);
    return FR_OK;
}

static span find_zip64_extra(span extras) {
    for (byte_reader in = {extras}; !in.overran;) {
        uint64_t id = read_unsigned(&in, 2);
        span content = read_bytes(&in, read_unsigned(&in, 2));
        if (id == ZIP64_EXTRA_ID) {
            return content;
        }
    }
    return SPAN("");
}

/* The extra field holds only the values that did not fit in 32 bits. */
static uint64_t widen(uint64_t narrow, byte_reader *extra) {
    return narrow == UINT32_MAX ? read_unsigned(extra, 8) : narrow;
}

static bool find_data(span archive, uint64_t header_offset, uint64_t size, span *data) {
    byte_reader in = reader_at(archive, header_offset);
    bool is_header = read_signature(&in, ZIP_ENTRY_SIGNATURE);
    read_bytes(&in, 22); /* what the directory says too */
    uint64_t name_size = read_unsigned(&in, 2);
    read_bytes(&in, name_size + read_unsigned(&in, 2));
    *data = read_bytes(&in, size);
    return is_header && !in.overran;
}

static bool read_entry(span archive, byte_reader *in, zip_entry *entry) {
    bool is_record = read_signature(in, DIRECTORY_SIGNATURE);
    read_bytes(in, 4); /* versions */
    uint64_t flags = read_unsigned(in, 2);
    uint64_t method = read_unsigned(in, 2);
    entry->is_plain = method == 0 && !(flags & ENCRYPTED);
    read_bytes(in, 4); /* time and date */
    entry->checksum = (uint32_t)read_unsigned(in, 4);
    uint64_t stored_size = read_unsigned(in, 4);
    uint64_t full_size = read_unsigned(in, 4);
    uint64_t name_size = read_unsigned(in, 2);
    uint64_t extras_size = read_unsigned(in, 2);
    uint64_t comment_size = read_unsigned(in, 2);
    read_bytes(in, 8); /* a disk and attributes */
    uint64_t offset = read_unsigned(in, 4);
    entry->name = read_bytes(in, name_size);
    byte_reader extra = {find_zip64_extra(read_bytes(in, extras_size))};
    read_bytes(in, comment_size);
    full_size = widen(full_size, &extra);
    stored_size = widen(stored_size, &extra);
    offset = widen(offset, &extra);
    return is_record && !in->overran && !extra.overran &&
           (!entry->is_plain || stored_size == full_size) &&
           find_data(archive, offset, stored_size, &entry->data);
}

fr_status zip_list(span archive, zip_entries *entries, fr_error *error) {
    directory found;
    FR_TRY(find_directory(archive, &found, error));
    byte_reader in = reader_at(archive, found.offset);
    while (entries->count < found.count) {
        zip_entry entry;
        if (!read_entry(archive, &in, &entry)) {
            return FR_FAIL(error, FR_BAD_FILE, "entry %zu of its zip directory is corrupt",
                           entries->count);
        }
        if (!ARRAY_PUSH(entries, entry)) {
            return FR_FAIL_MEMORY(error);
        }
    }
    return FR_OK;
}

/* CRC-32 a bit at a time, which is enough for a small entry. */
bool zip_entry_is_intact(const zip_entry *entry) {
    uint32_t sum = UINT32_MAX;
    for (size_t i = 0; i < entry->data.size; i++) {
        sum ^= (uint8_t)entry->data.data[i];
        for (int bit = 0; bit < 8; bit++) {
            sum = sum >> 1 ^ (sum & 1 ? 0xEDB88320U : 0);
        }
    }
    return entry->checksum == 0 || entry->checksum == ~sum;
}
