/* The entries of a zip or zip64 archive in memory. Nothing is inflated. */
#ifndef FERRULE_CHECKPOINT_ZIP_H
#define FERRULE_CHECKPOINT_ZIP_H

#include "text/span.h"

#define ZIP_ENTRY_SIGNATURE SPAN("PK\3\4")

/* The spans point into the archive. */
typedef struct zip_entry {
    span name;
    span data;
    uint32_t checksum;
    bool is_plain; /* neither compressed nor encrypted */
} zip_entry;

typedef ARRAY(zip_entry) zip_entries;

/* Lists them in the directory's order. Free the list even after a failure. */
fr_status zip_list(span archive, zip_entries *entries, fr_error *error);

/* Whether a plain entry has its checksum. A writer may leave that out, as zero. */
bool zip_entry_is_intact(const zip_entry *entry);

#endif
