/* Requests to the hub. The token goes only to the endpoint's own scheme, host and port. */
#ifndef FERRULE_CLI_HUB_HTTP_H
#define FERRULE_CLI_HUB_HTTP_H

#include "hub/settings.h"

typedef struct http_client http_client;

/* The status, and the headers that the hub's protocol uses; a missing one is empty. */
typedef struct http_reply {
    long status;
    char commit[64];
    char etag[160];
    char linked_etag[160]; /* of the file that a redirect leads to */
    char length[32];
    char linked_length[32];
    char range[96];
    char error_code[64];
    char error_message[512];
} http_reply;

/* Takes a piece of the body of a successful reply. A failure ends the request. */
typedef fr_status http_sink(void *context, const http_reply *reply, const char *data, size_t size,
                            fr_error *error);

/* The settings must outlive the client. */
http_client *http_open(const hub_settings *settings);
void http_close(http_client *client);

/* Percent-encodes all but letters, digits and the characters in keep. The caller frees it. */
char *http_escape(const char *text, const char *keep);

/* Both return FR_OK for any reply, whatever its status, and FR_TIMEOUT if the network fails. */

/* Follows redirects, except the one from the hub to its storage: that one describes the file. */
fr_status http_head(http_client *client, const char *url, http_reply *reply, fr_error *error);

/* Asks for the bytes from offset on, and follows all redirects. */
fr_status http_get(http_client *client, const char *url, int64_t offset, http_sink *sink,
                   void *context, http_reply *reply, fr_error *error);

bool http_is_redirect(const http_reply *reply);

/* Fails with what the reply says: FR_BUSY if a retry may help, or else FR_NOT_FOUND. */
fr_status http_refusal(const http_reply *reply, const char *url, fr_error *error);

#endif
