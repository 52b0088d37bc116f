#include "validate/linkage.h"

#include "hub/files.h"
#include "terminal.h"

#include <elf.h>
#include <fcntl.h>
#include <ferrule/kit/error.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct span {
    const char *data;
    uint64_t size;
} span;

static bool cut(span whole, uint64_t offset, uint64_t size, span *part) {
    if (offset > whole.size || size > whole.size - offset) {
        return false;
    }
    *part = (span){whole.data + offset, size};
    return true;
}

/* By copying, because a damaged file need not align its tables. */
static bool read_entry(span table, uint64_t index, void *entry, size_t size) {
    span bytes;
    return cut(table, index * size, size, &bytes) && memcpy(entry, bytes.data, size);
}

static bool add_name(json_object *list, span names, uint64_t offset) {
    if (offset >= names.size || !memchr(names.data + offset, '\0', names.size - offset)) {
        return false;
    }
    tree_append(list, allocated(json_object_new_string(names.data + offset)));
    return true;
}

static bool read_symbols(span table, span names, linkage *found) {
    Elf64_Sym symbol;
    for (uint64_t i = 1; read_entry(table, i, &symbol, sizeof symbol); i++) {
        /* An absolute symbol here is the name of a version. */
        if (ELF64_ST_BIND(symbol.st_info) == STB_LOCAL || symbol.st_shndx == SHN_ABS) {
            continue;
        }
        json_object *list = symbol.st_shndx == SHN_UNDEF ? found->imports : found->exports;
        if (!add_name(list, names, symbol.st_name)) {
            return false;
        }
    }
    return true;
}

static bool read_libraries(span table, span names, linkage *found) {
    Elf64_Dyn entry;
    for (uint64_t i = 0; read_entry(table, i, &entry, sizeof entry) && entry.d_tag != DT_NULL;
         i++) {
        if (entry.d_tag == DT_NEEDED && !add_name(found->libraries, names, entry.d_un.d_val)) {
            return false;
        }
    }
    return true;
}

static bool read_sections(span file, const Elf64_Ehdr *header, linkage *found) {
    span sections;
    if (!cut(file, header->e_shoff, header->e_shnum * sizeof(Elf64_Shdr), &sections)) {
        return false;
    }
    bool has_symbols = false;
    Elf64_Shdr section;
    for (uint64_t i = 0; read_entry(sections, i, &section, sizeof section); i++) {
        bool is_symbols = section.sh_type == SHT_DYNSYM;
        if (!is_symbols && section.sh_type != SHT_DYNAMIC) {
            continue;
        }
        Elf64_Shdr strings;
        span table;
        span names;
        if (!read_entry(sections, section.sh_link, &strings, sizeof strings) ||
            !cut(file, section.sh_offset, section.sh_size, &table) ||
            !cut(file, strings.sh_offset, strings.sh_size, &names) ||
            !(is_symbols ? read_symbols : read_libraries)(table, names, found)) {
            return false;
        }
        has_symbols |= is_symbols;
    }
    return has_symbols;
}

static fr_status read_library(const char *path, span file, linkage *found, fr_error *error) {
    Elf64_Ehdr header;
    if (!read_entry(file, 0, &header, sizeof header) ||
        memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
        header.e_type != ET_DYN) {
        return FR_FAIL(error, FR_BAD_FILE, "%s is not a 64-bit shared library", path);
    }
    if (!read_sections(file, &header, found)) {
        return FR_FAIL(error, FR_BAD_FILE,
                       "cannot read the symbols of %s: it is damaged, or has no section table",
                       path);
    }
    return FR_OK;
}

fr_status linkage_read(const char *path, linkage *found, fr_error *error) {
    *found = (linkage){tree_new_list(), tree_new_list(), tree_new_list()};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return fail_with_errno("open", path, error);
    }
    struct stat about;
    size_t size = fstat(descriptor, &about) == 0 ? (size_t)about.st_size : 0;
    void *data = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
    fr_status status = data == MAP_FAILED ? fail_with_errno("map", path, error)
                                          : read_library(path, (span){data, size}, found, error);
    if (data && data != MAP_FAILED) {
        munmap(data, size);
    }
    close(descriptor);
    return status;
}

void linkage_release(linkage *found) {
    json_object_put(found->exports);
    json_object_put(found->imports);
    json_object_put(found->libraries);
}
