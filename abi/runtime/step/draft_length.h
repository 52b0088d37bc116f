/* How many drafts pay, judged from how many were lately accepted and from what a step reads. No
 * clock is consulted, so the same calls choose the same lengths. */
#ifndef FERRULE_STEP_DRAFT_LENGTH_H
#define FERRULE_STEP_DRAFT_LENGTH_H

#include <ferrule/host/step.h>

/* Bytes of weights. */
typedef struct draft_costs {
    double shared;         /* that a step of the model reads once, whatever its rows */
    double experts;        /* all of the model's */
    double experts_of_row; /* that one row chooses */
    double drafter;        /* that one step of the drafter reads */
    double balanced_rows;  /* how many rows take as long to compute as the weights take to read */
} draft_costs;

typedef struct draft_length {
    draft_costs costs;
    /* By position, fading: how often the drafts before it were accepted, and how often it was too.
     */
    double reached[FR_MAX_DRAFTS];
    double accepted[FR_MAX_DRAFTS];
    uint32_t rounds;
} draft_length;

void draft_length_note(draft_length *length, int32_t verified, int32_t accepted);

/* The drafts for each of this many sequences, from 0 to `most`. */
int32_t draft_length_choose(draft_length *length, int32_t sequences, int32_t most);

#endif
