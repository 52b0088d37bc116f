#include "hub/repository.h"

#include "command.h"
#include "hub/blob.h"
#include "hub/files.h"
#include "terminal.h"
#include "tree.h"

#include <ferrule/kit/error.h>
#include <fts.h>
#include <stdlib.h>
#include <string.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

enum { HTTP_OK = 200, HTTP_NOT_FOUND = 404, MAX_LISTING_BYTES = 64 << 20 };

static bool is_name(const char *text) {
    return text[0] && text[0] != '.' && text[0] != '-' && !text[strspn(text, NAME_CHARACTERS)] &&
           !strstr(text, "--") && !strstr(text, "..");
}

static bool is_commit(const char *text) {
    return strlen(text) == COMMIT_LENGTH && strspn(text, "0123456789abcdef") == COMMIT_LENGTH;
}

bool repository_parse(repository *self, const char *model) {
    size_t size = strcspn(model, ":@");
    const char *tag = model + size + (model[size] == ':');
    size_t tag_size = strcspn(tag, "@");
    const char *revision = tag[tag_size] ? tag + tag_size + 1 : "main";
    if (size >= sizeof self->name || tag_size >= sizeof self->tag ||
        (model[size] == ':' && tag_size == 0) || strlen(revision) >= sizeof self->revision ||
        !is_inner_path(revision)) {
        return false;
    }
    (void)snprintf(self->tag, sizeof self->tag, "%.*s", (int)tag_size, tag);
    (void)snprintf(self->name, sizeof self->name, "%.*s", (int)size, model);
    (void)snprintf(self->revision, sizeof self->revision, "%s", revision);

    char parts[sizeof self->name];
    memcpy(parts, self->name, sizeof parts);
    char *second = parts;
    const char *first = strsep(&second, "/");
    (void)snprintf(self->folder_name, sizeof self->folder_name, "models--%s%s%s", first,
                   second ? "--" : "", second ? second : "");
    return is_name(first) && (!second || is_name(second));
}

static fr_status cache_path(const repository *self, const char *part, const char *key,
                            const char *file, char path[PATH_MAX], fr_error *error) {
    return format_path(path, error, "%s/%s/%s/%s%s%s", self->settings->cache, self->folder_name,
                       part, key, file[0] ? "/" : "", file);
}

fr_status repository_path(const repository *self, const char *file, char path[PATH_MAX],
                          fr_error *error) {
    return cache_path(self, "snapshots", self->commit, file, path, error);
}

static fr_status file_url(const repository *self, const char *revision, const char *file,
                          char url[PATH_MAX], fr_error *error) {
    char *escaped_revision = http_escape(revision, "-._");
    char *escaped_file = http_escape(file, "-._/");
    fr_status status = format_path(url, error, "%s/%s/resolve/%s/%s", self->settings->endpoint,
                                   self->name, escaped_revision, escaped_file);
    free(escaped_revision);
    free(escaped_file);
    return status;
}

/* The hub answers for a large file with a redirect to its storage. */
static bool describes_file(const http_reply *reply) {
    return reply->status == HTTP_OK || http_is_redirect(reply);
}

static fr_status ask_for_commit(repository *self, fr_error *error) {
    char url[PATH_MAX];
    http_reply reply;
    FR_TRY(file_url(self, self->revision, "config.json", url, error));
    FR_TRY(http_head(self->client, url, &reply, error));
    /* Some repositories have no config at their root. The hub names the commit all the same. */
    bool lacks_config = reply.status == HTTP_NOT_FOUND && is_commit(reply.commit);
    if (!describes_file(&reply) && !lacks_config) {
        return http_refusal(&reply, url, error);
    }
    if (!is_commit(reply.commit)) {
        return FR_FAIL(error, FR_BAD_FILE, "the reply for %s names no commit, as a hub's would",
                       url);
    }
    memcpy(self->commit, reply.commit, sizeof self->commit);
    return FR_OK;
}

static void read_saved_commit(const repository *self, char path[PATH_MAX], char *commit,
                              int capacity) {
    commit[0] = '\0';
    if (cache_path(self, "refs", self->revision, "", path, NULL) == FR_OK) {
        read_first_line(path, commit, capacity);
    }
}

fr_status repository_find_commit(repository *self, fr_error *error) {
    if (is_commit(self->revision)) {
        memcpy(self->commit, self->revision, sizeof self->commit);
        return FR_OK;
    }
    if (self->client) {
        return ask_for_commit(self, error);
    }
    char path[PATH_MAX];
    char saved[2 * COMMIT_LENGTH];
    read_saved_commit(self, path, saved, sizeof saved);
    if (!is_commit(saved)) {
        return FR_FAIL(error, FR_NOT_FOUND, "it is not in the cache at %s", self->settings->cache);
    }
    memcpy(self->commit, saved, sizeof self->commit);
    return FR_OK;
}

void repository_save_commit(const repository *self, bool replace) {
    char path[PATH_MAX];
    char saved[2 * COMMIT_LENGTH];
    read_saved_commit(self, path, saved, sizeof saved);
    if (!is_commit(self->revision) && strcmp(saved, self->commit) != 0 &&
        (replace || !is_commit(saved))) {
        /* A read-only cache that has the files is still usable. */
        (void)replace_with_text(path, self->commit, NULL);
    }
}

const char *repository_copy_name(const repository *self) {
    return self->client ? "the hub's copy" : "the cached copy";
}

static fr_status list_cached(const repository *self, json_object *files, fr_error *error) {
    char root[PATH_MAX];
    FR_TRY(repository_path(self, "", root, error));
    FTS *walk = allocated(fts_open((char *[]){root, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL));
    for (FTSENT *entry; (entry = fts_read(walk));) {
        if (entry->fts_info == FTS_F && entry->fts_level > 0) {
            tree_append(files,
                        allocated(json_object_new_string(entry->fts_path + strlen(root) + 1)));
        }
    }
    fts_close(walk);
    return FR_OK;
}

typedef struct listing {
    json_tokener *parser;
    json_object *content;
    size_t bytes;
} listing;

static fr_status parse_listing(void *context, const http_reply *reply, const char *data,
                               size_t size, fr_error *error) {
    (void)reply;
    listing *in = context;
    in->bytes += size;
    if (!in->content && in->bytes <= MAX_LISTING_BYTES) {
        in->content = json_tokener_parse_ex(in->parser, data, (int)size);
    }
    bool goes_on = json_tokener_get_error(in->parser) == json_tokener_continue;
    return (in->content || goes_on) && in->bytes <= MAX_LISTING_BYTES
               ? FR_OK
               : FR_FAIL(error, FR_BAD_FILE, "the hub's list of files is too long or is not JSON");
}

fr_status repository_list(const repository *self, json_object *files, fr_error *error) {
    if (!self->client) {
        return list_cached(self, files, error);
    }
    char url[PATH_MAX];
    FR_TRY(format_path(url, error, "%s/api/models/%s/revision/%s", self->settings->endpoint,
                       self->name, self->commit));
    listing in = {allocated(json_tokener_new())};
    http_reply reply;
    fr_status status = http_get(self->client, url, 0, parse_listing, &in, &reply, error);
    json_object *siblings = tree_get(in.content, "siblings");
    if (status == FR_OK && reply.status != HTTP_OK) {
        status = http_refusal(&reply, url, error);
    } else if (status == FR_OK && !json_object_is_type(siblings, json_type_array)) {
        status = FR_FAIL(error, FR_BAD_FILE, "the reply for %s lists no files", url);
    }
    for (size_t i = 0; status == FR_OK && i < tree_length(siblings); i++) {
        const char *name = tree_text(json_object_array_get_idx(siblings, i), "rfilename");
        tree_append(files, allocated(json_object_new_string(name)));
    }
    json_object_put(in.content);
    json_tokener_free(in.parser);
    return status;
}

/* The entity tag without its quotes, which names the blob. */
static fr_status blob_name(http_reply *reply, const char *file, const char **name,
                           fr_error *error) {
    char *tag = reply->linked_etag[0] ? reply->linked_etag : reply->etag;
    tag += strncmp(tag, "W/", 2) == 0 ? 2 : 0;
    tag += tag[0] == '"';
    tag[strcspn(tag, "\"")] = '\0';
    if (!is_name(tag)) {
        return FR_FAIL(error, FR_BAD_FILE, "the hub gives %s the unusable ETag \"%s\"", file, tag);
    }
    *name = tag;
    return FR_OK;
}

static int64_t blob_size(const http_reply *reply) {
    bool linked = reply->linked_length[0] || http_is_redirect(reply);
    uint64_t size;
    return parse_unsigned(linked ? reply->linked_length : reply->length, INT64_MAX, &size)
               ? (int64_t)size
               : -1;
}

/* The link is relative, so that the cache can be moved. */
static fr_status link_to_blob(const repository *self, const char *file, const char *name,
                              fr_error *error) {
    char target[PATH_MAX];
    char path[PATH_MAX];
    FR_TRY(format_path(target, error, "../../blobs/%s", name));
    for (const char *slash = strchr(file, '/'); slash; slash = strchr(slash + 1, '/')) {
        FR_TRY(format_path(path, error, "../%s", target));
        memcpy(target, path, sizeof target);
    }
    FR_TRY(repository_path(self, file, path, error));
    return replace_with_link(path, target, error);
}

static fr_status download_file(const repository *self, const char *file, const char *url,
                               http_reply *reply, fr_error *error) {
    const char *name = NULL;
    FR_TRY(blob_name(reply, file, &name, error));
    blob wanted = {.name = file, .url = url, .size = blob_size(reply)};
    FR_TRY(cache_path(self, "blobs", name, "", wanted.path, error));
    FR_TRY(format_path(wanted.lock, error, "%s/.locks/%s/%s.lock", self->settings->cache,
                       self->folder_name, name));
    FR_TRY(blob_fetch(self->client, &wanted, error));
    return link_to_blob(self, file, name, error);
}

fr_status repository_fetch(const repository *self, const char *file, bool *found, fr_error *error) {
    if (!is_inner_path(file)) {
        return FR_FAIL(error, FR_BAD_FILE, "the file name \"%s\" leads out of the model's folder",
                       file);
    }
    char path[PATH_MAX];
    char absence[PATH_MAX];
    FR_TRY(repository_path(self, file, path, error));
    FR_TRY(cache_path(self, ".no_exist", self->commit, file, absence, error));
    *found = path_exists(path);
    if (*found || !self->client || path_exists(absence)) {
        return FR_OK;
    }
    char url[PATH_MAX];
    http_reply reply;
    FR_TRY(file_url(self, self->commit, file, url, error));
    FR_TRY(http_head(self->client, url, &reply, error));
    if (reply.status == HTTP_NOT_FOUND) {
        /* Only on the hub's own word: a mirror's bare 404 may not last. */
        if (strcmp(reply.error_code, "EntryNotFound") == 0) {
            (void)replace_with_text(absence, "", NULL);
        }
        return FR_OK;
    }
    *found = true;
    return describes_file(&reply) ? download_file(self, file, url, &reply, error)
                                  : http_refusal(&reply, url, error);
}
