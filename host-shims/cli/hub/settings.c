#include "hub/settings.h"

#include "hub/files.h"

#include <ctype.h>
#include <ferrule/kit/error.h>
#include <math.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* NULL if it is unset or empty. */
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either_variable(const char *name, const char *older_name) {
    return variable(name) ? variable(name) : variable(older_name);
}

static bool is_true(const char *value) {
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

static long seconds(const char *name, long fallback) {
    enum { ONE_DAY = 86400 };
    const char *text = variable(name);
    double value = text ? strtod(text, NULL) : 0;
    return value > 0 ? (long)ceil(fmin(value, ONE_DAY)) : fallback;
}

/* Joins the two parts, and expands a leading ~. */
static fr_status expand(char path[PATH_MAX], const char *start, const char *rest, fr_error *error) {
    if (strcmp(start, "~") != 0 && strncmp(start, "~/", 2) != 0) {
        return format_path(path, error, "%s%s", start, rest);
    }
    const char *home = variable("HOME");
    if (!home) {
        const struct passwd *user = getpwuid(getuid());
        if (!user) {
            return FR_FAIL(error, FR_NOT_FOUND, "there is no home folder; set HF_HOME");
        }
        home = user->pw_dir;
    }
    return format_path(path, error, "%s%s%s", home, start + 1, rest);
}

/* The chosen path if there is one, or else a name in the Hugging Face home folder. */
static fr_status locate(char path[PATH_MAX], const char *chosen, const char *name,
                        fr_error *error) {
    if (chosen) {
        return expand(path, chosen, "", error);
    }
    char home[PATH_MAX];
    const char *own = variable("HF_HOME");
    const char *caches = variable("XDG_CACHE_HOME");
    FR_TRY(own ? expand(home, own, "", error)
               : expand(home, caches ? caches : "~/.cache", "/huggingface", error));
    return format_path(path, error, "%s/%s", home, name);
}

static fr_status read_token(hub_settings *settings, fr_error *error) {
    char stored[sizeof settings->token] = "";
    const char *token = either_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    char path[PATH_MAX];
    if (!token && locate(path, variable("HF_TOKEN_PATH"), "token", NULL) == FR_OK) {
        read_first_line(path, stored, sizeof stored);
    }
    token = token ? token : stored;
    token += strspn(token, " \t\r\n");
    size_t size = 0;
    while (isgraph((unsigned char)token[size])) {
        size++;
    }
    if (token[size + strspn(token + size, " \t\r\n")] || size >= sizeof settings->token) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT,
                       "the Hugging Face token, from HF_TOKEN or the stored file, is malformed");
    }
    memcpy(settings->token, token, size);
    settings->token[size] = '\0';
    return FR_OK;
}

static fr_status read_endpoint(hub_settings *settings, fr_error *error) {
    const char *endpoint = variable("HF_ENDPOINT");
    endpoint = endpoint ? endpoint : "https://huggingface.co";
    size_t size = strlen(endpoint);
    if ((strncmp(endpoint, "https://", 8) != 0 && strncmp(endpoint, "http://", 7) != 0) ||
        size >= sizeof settings->endpoint) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "HF_ENDPOINT is not an http or https URL: %s",
                       endpoint);
    }
    while (endpoint[size - 1] == '/') {
        size--;
    }
    (void)snprintf(settings->endpoint, sizeof settings->endpoint, "%.*s", (int)size, endpoint);
    return FR_OK;
}

fr_status hub_settings_read(hub_settings *settings, fr_error *error) {
    *settings = (hub_settings){
        .offline = is_true(either_variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")),
        .lookup_timeout = seconds("HF_HUB_ETAG_TIMEOUT", 10),
        .download_timeout = seconds("HF_HUB_DOWNLOAD_TIMEOUT", 10),
    };
    if (!is_true(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) {
        FR_TRY(read_token(settings, error));
    }
    FR_TRY(read_endpoint(settings, error));
    return locate(settings->cache, either_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub",
                  error);
}
