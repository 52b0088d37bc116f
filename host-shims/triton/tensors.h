/* The inputs and outputs, which are those of Triton's vLLM backend. */
#ifndef FERRULE_TRITON_TENSORS_H
#define FERRULE_TRITON_TENSORS_H

typedef enum input_id {
    TEXT_INPUT,
    SAMPLING_PARAMETERS,
    EMBEDDING_REQUEST,
    IMAGE,
    STREAM,
    EXCLUDE_INPUT_IN_OUTPUT,
    RETURN_FINISH_REASON,
    RETURN_CUMULATIVE_LOGPROB,
    RETURN_LOGPROBS,
    RETURN_NUM_INPUT_TOKENS,
    RETURN_NUM_OUTPUT_TOKENS,
    INPUT_COUNT,
} input_id;

typedef enum output_id {
    TEXT_OUTPUT,
    FINISH_REASON,
    CUMULATIVE_LOGPROB,
    LOGPROBS,
    NUM_INPUT_TOKENS,
    NUM_OUTPUT_TOKENS,
    OUTPUT_COUNT,
} output_id;

enum { ANY_LENGTH = -1 };

/* Each has rank 1. */
typedef struct tensor {
    const char *name;
    int type;
    int length;
    input_id asked_by; /* for an output other than text_output */
} tensor;

/* Each ends with an entry that has no name. */
extern const tensor input_tensors[INPUT_COUNT + 1];
extern const tensor output_tensors[OUTPUT_COUNT + 1];

/* The index of that name, or -1. */
int tensor_find(const tensor *tensors, const char *name);

#endif
