/* A small host for the checks. It drives the step API with seeded tokens and shuffled blocks, and
 * keeps the logits. Errors go to the outcome. */
#ifndef FERRULE_CLI_VALIDATE_RIG_H
#define FERRULE_CLI_VALIDATE_RIG_H

#include "validate/subject.h"

enum {
    RIG_SEQUENCES = 16,    /* in one step */
    RIG_SHORT_LENGTH = 48, /* the cache holds that many of this length, and two long ones */
    RIG_WATCHED = 40,      /* the last positions of a sequence, whose logits are compared */
    RIG_EAGER_TOKENS = 9,  /* a sequence with this many new tokens keeps its step out of graphs */
    RIG_OVERHANG = FR_MAX_DRAFTS,   /* positions past a sequence's end that guesses may take */
    RIG_STATES = 3 * RIG_SEQUENCES, /* for each: a kept one, the current one and the next */
};

typedef struct draft_result {
    int32_t count;
    int32_t tokens[FR_MAX_DRAFTS];
    float *logits; /* of the last draft; NULL unless a network made it */
} draft_result;

typedef struct sequence {
    int32_t length;
    int32_t computed; /* positions in the cache */
    int32_t *tokens;  /* and one more, which follows the last position */
    /* [group][column]; 0 until it is needed. A recurrent group has a column for each length. */
    int32_t *blocks;
    bool *keeps_state;    /* by length; set it beforehand where a hit or a rewind is to start */
    float **logits;       /* by position; NULL where they were not asked for */
    draft_result drafted; /* after its latest step */
    struct sequence *older;
} sequence;

/* A sequence's share of a step: its next tokens, and how many of the last need logits. */
typedef struct piece {
    sequence *of;
    int32_t count;
    int32_t outputs;
    int32_t rejected; /* wrong tokens that follow, each with logits, and are then rolled back */
} piece;

/* A cache group, in an arena of its own. */
typedef struct rig_group {
    int32_t window;
    int32_t block_size;
    int32_t *deck; /* the block ids, shuffled */
    int32_t deck_size;
    int32_t dealt;
} rig_group;

typedef struct rig {
    const subject *tested;
    outcome *out;
    session opened;
    bool without_drafter;     /* set before rig_open, to leave out the one that was asked for */
    bool drafts;              /* set to draft after each step, for pieces that have outputs */
    const char *nan_cause;    /* set where a NaN has a likelier cause than usual */
    int32_t max_drafts;       /* 0 without a drafter */
    int32_t draft_vocabulary; /* 0 unless it is a network */
    int32_t vocabulary;
    int32_t width; /* of the logits, or of the embedding that stands in for them */
    bool whole_sequences;
    int32_t *switches; /* the tokens that the model's router does something with */
    int32_t switch_count;
    int32_t window_length; /* well past every window, as far as the context allows */
    int32_t long_length;   /* also past the first split of attention; rig_open only raises it */
    int32_t group_count;
    int32_t state_groups; /* the recurrent ones, which come first */
    rig_group *groups;
    int32_t columns;
    uint64_t shuffle_state;
    sequence *newest;
} rig;

/* Start with `tested` and `out` set, and call rig_end whatever happens. Opens the model with
 * graphs off. */
fr_status rig_open(rig *self);

/* Loads the model anew, with opened.model_options as they now are, and an empty cache. Earlier
 * sequences keep their logits, but cannot be continued. */
fr_status rig_load(rig *self);

void rig_end(rig *self);

/* The same seed gives the same tokens. It lives as long as the rig. */
sequence *rig_sequence(rig *self, uint64_t seed, int32_t length);

/* A new sequence with the same tokens. */
sequence *rig_twin(rig *self, const sequence *original);

/* The next tokens, at most `most`, with the logits of those that are watched. */
piece next_piece(sequence *of, int32_t most);

/* Fails if a logit is NaN or +infinity, or a row has no finite one. */
fr_status rig_step(rig *self, const piece *pieces, int32_t count);

/* One step of next_piece alone. */
fr_status rig_advance(rig *self, sequence *of, int32_t most);

/* One step of all their tokens, with an output for each one's last. It frees every block first. */
fr_status rig_run_whole(rig *self, sequence *const *sequences, int32_t count);

/* Whether loading with the option "graphs" can make steps replay them. */
bool rig_has_graphs(const rig *self);

/* A figure of fr_model_statistics. */
fr_status rig_statistic(rig *self, const char *key, int64_t *value);

/* From 0 to limit - 1. */
int32_t draw_below(uint64_t *state, int32_t limit);

#endif
