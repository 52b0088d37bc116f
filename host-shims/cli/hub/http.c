#include "hub/http.h"

#include "terminal.h"

#include <ctype.h>
#include <curl/curl.h>
#include <ferrule/kit/error.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_REDIRECTS = 10 };

struct http_client {
    const hub_settings *settings;
    CURL *curl; /* one for all requests, so that connections are reused */
};

typedef struct exchange {
    http_reply *reply;
    int64_t offset;
    http_sink *sink; /* NULL for a HEAD request */
    void *context;
    fr_status sink_status;
    fr_error *error;
} exchange;

http_client *http_open(const hub_settings *settings) {
    http_client *client = allocated(malloc(sizeof *client));
    *client = (http_client){settings, allocated(curl_easy_init())};
    return client;
}

void http_close(http_client *client) {
    if (client) {
        curl_easy_cleanup(client->curl);
        curl_global_cleanup();
        free(client);
    }
}

char *http_escape(const char *text, const char *keep) {
    char *escaped = allocated(malloc(3 * strlen(text) + 1));
    char *out = escaped;
    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++) {
        out += isalnum(*byte) || strchr(keep, *byte) ? sprintf(out, "%c", *byte)
                                                     : sprintf(out, "%%%02X", *byte);
    }
    *out = '\0';
    return escaped;
}

static void keep_header(const char *line, size_t size, const char *name, char *value,
                        size_t capacity) {
    size_t start = strlen(name);
    if (size < start || strncasecmp(line, name, start) != 0) {
        return;
    }
    while (start < size && isspace((unsigned char)line[start])) {
        start++;
    }
    while (size > start && isspace((unsigned char)line[size - 1])) {
        size--;
    }
    (void)snprintf(value, capacity, "%.*s", (int)(size - start), line + start);
}

static size_t on_header(char *line, size_t unit, size_t count, void *context) {
    http_reply *reply = context;
    size_t size = unit * count;
    const char *space = memchr(line, ' ', size);
    if (space && size > 5 && strncmp(line, "HTTP/", 5) == 0) {
        /* What came before was from a proxy, or was an interim reply. */
        *reply = (http_reply){.status = strtol(space, NULL, 10)};
    }
#define KEEP(name, field) keep_header(line, size, name, reply->field, sizeof reply->field)
    KEEP("x-repo-commit:", commit);
    KEEP("etag:", etag);
    KEEP("x-linked-etag:", linked_etag);
    KEEP("content-length:", length);
    KEEP("x-linked-size:", linked_length);
    KEEP("content-range:", range);
    KEEP("x-error-code:", error_code);
    KEEP("x-error-message:", error_message);
#undef KEEP
    return size;
}

static size_t on_body(char *data, size_t unit, size_t count, void *context) {
    exchange *call = context;
    if (call->reply->status / 100 == 2) {
        call->sink_status = call->sink(call->context, call->reply, data, unit * count, call->error);
    }
    return call->sink_status == FR_OK ? unit * count : 0;
}

static bool same_part(CURLU *a, CURLU *b, CURLUPart part) {
    char *of_a = NULL;
    char *of_b = NULL;
    bool same = curl_url_get(a, part, &of_a, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                curl_url_get(b, part, &of_b, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                strcasecmp(of_a, of_b) == 0;
    curl_free(of_a);
    curl_free(of_b);
    return same;
}

static bool is_on_hub(const http_client *client, const char *url) {
    CURLU *hub = allocated(curl_url());
    CURLU *other = allocated(curl_url());
    bool same = curl_url_set(hub, CURLUPART_URL, client->settings->endpoint, 0) == CURLUE_OK &&
                curl_url_set(other, CURLUPART_URL, url, 0) == CURLUE_OK &&
                same_part(hub, other, CURLUPART_SCHEME) && same_part(hub, other, CURLUPART_HOST) &&
                same_part(hub, other, CURLUPART_PORT);
    curl_url_cleanup(hub);
    curl_url_cleanup(other);
    return same;
}

static void configure(const http_client *client, const char *url, exchange *call) {
    CURL *curl = client->curl;
    const hub_settings *settings = client->settings;
    long timeout = call->sink ? settings->download_timeout : settings->lookup_timeout;
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "ferrule/" FERRULE_VERSION);
    curl_easy_setopt(curl, CURLOPT_NOBODY, call->sink ? 0L : 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, timeout);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, timeout);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)CURL_MAX_READ_SIZE);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, call->reply);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, call);
    const char *certificates = getenv("SSL_CERT_FILE");
    if (certificates && *certificates) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    }
    if (call->offset > 0) {
        char range[32];
        (void)snprintf(range, sizeof range, "%" PRId64 "-", call->offset);
        curl_easy_setopt(curl, CURLOPT_RANGE, range);
    }
    if (settings->token[0] && is_on_hub(client, url)) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings->token);
    }
}

/* A query can hold a signature that grants access, so messages leave it out. */
static int length_before_query(const char *url) { return (int)strcspn(url, "?"); }

static fr_status perform(const http_client *client, const char *url, exchange *call) {
    char detail[CURL_ERROR_SIZE] = "";
    *call->reply = (http_reply){0};
    configure(client, url, call);
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, detail);
    CURLcode code = curl_easy_perform(client->curl);
    curl_easy_setopt(client->curl, CURLOPT_ERRORBUFFER, NULL);
    FR_TRY(call->sink_status);
    if (code != CURLE_OK) {
        return FR_FAIL(call->error, FR_TIMEOUT, "cannot fetch %.*s: %s", length_before_query(url),
                       url, detail[0] ? detail : curl_easy_strerror(code));
    }
    return FR_OK;
}

bool http_is_redirect(const http_reply *reply) { return reply->status / 100 == 3; }

/* Sets next to where the latest reply leads, or to NULL if the request ends with that reply. */
static fr_status find_redirect(const http_client *client, const exchange *call, char **next) {
    const char *target = NULL;
    curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &target);
    if (!http_is_redirect(call->reply) || !target) {
        return FR_OK;
    }
    if (!call->sink && call->reply->commit[0] && !is_on_hub(client, target)) {
        return FR_OK;
    }
    bool plain_hub = strncmp(client->settings->endpoint, "http://", 7) == 0;
    if (strncasecmp(target, "https://", 8) != 0 &&
        !(plain_hub && strncasecmp(target, "http://", 7) == 0)) {
        return FR_FAIL(call->error, FR_UNSUPPORTED, "the hub redirects to %.*s, which is not https",
                       length_before_query(target), target);
    }
    *next = allocated(strdup(target));
    return FR_OK;
}

/* Redirects are followed here and not by libcurl, to decide about the token at each hop. */
static fr_status follow(const http_client *client, const char *url, exchange *call) {
    char *current = allocated(strdup(url));
    fr_status status = FR_OK;
    for (int hops = 0; current; hops++) {
        char *next = NULL;
        status = hops <= MAX_REDIRECTS
                     ? perform(client, current, call)
                     : FR_FAIL(call->error, FR_UNSUPPORTED, "too many redirects from %s", url);
        if (status == FR_OK) {
            status = find_redirect(client, call, &next);
        }
        free(current);
        current = next;
    }
    return status;
}

fr_status http_head(http_client *client, const char *url, http_reply *reply, fr_error *error) {
    return follow(client, url, &(exchange){.reply = reply, .error = error});
}

fr_status http_get(http_client *client, const char *url, int64_t offset, http_sink *sink,
                   void *context, http_reply *reply, fr_error *error) {
    return follow(client, url, &(exchange){reply, offset, sink, context, FR_OK, error});
}

fr_status http_refusal(const http_reply *reply, const char *url, fr_error *error) {
    bool passing = reply->status >= 500 || reply->status == 408 || reply->status == 429;
    bool denied = reply->status == 401 || reply->status == 403;
    return FR_FAIL(error, passing ? FR_BUSY : FR_NOT_FOUND, "HTTP %ld for %s%s%s%s", reply->status,
                   url, reply->error_message[0] ? ": " : "", reply->error_message,
                   denied ? " (check the name; for a private or gated model, set HF_TOKEN to a "
                            "token that has access)"
                          : "");
}
