/* What a Granite Switch checkpoint is made from, and the stages that make it. */
#ifndef FERRULE_CLI_COMPOSE_COMPOSITION_H
#define FERRULE_CLI_COMPOSE_COMPOSITION_H

#include "compose/adapter.h"
#include "compose/tokens.h"

/* A control token stands in the place of another, its substitute. */
typedef struct control {
    const adapter *adapter; /* NULL for the return to the base */
    int32_t id;
    int32_t substitute;
    fr_buffer replaced;   /* the substitute's text */
    fr_buffer invocation; /* of an aLoRA, as text */
} control;

/* The sites that the checkpoint stores as one matrix. */
typedef struct site_group {
    const char *name; /* in lora_target_modules */
    const char *module;
    site first;
    site last;
} site_group;

enum { GROUP_COUNT = 5 };
extern const site_group site_groups[GROUP_COUNT];

typedef struct composition {
    const char *base_name;
    bool base_reset;
    bool audio;
    const char *asr_model; /* may be NULL */
    uint64_t shard_size;

    base_model base;
    token_set tokens;
    char *base_template;
    adapter *adapters;
    size_t adapter_count;
    control *controls;
    size_t control_count;
} composition;

/* controls.c: reads the base's template, adds the tokens, and finds what each one replaces. */
fr_status choose_controls(composition *self, fr_error *error);

/* The token that opens a turn. */
const char *role_marker(const composition *self);

/* template.c */
fr_status write_template(const composition *self, output *out, fr_error *error);

/* layout.c */
int64_t composed_vocabulary(const composition *self);
int32_t stacked_rank(const composition *self, bool cross);
bool is_adapted(const composition *self, const site_group *group);

/* side_files.c. The caller puts the index. */
json_object *describe_adapters(const composition *self);
fr_status write_side_files(const composition *self, output *out, fr_error *error);

#endif
