#include "tensors.h"

#include "triton.h"

#include <string.h>

const tensor input_tensors[] = {
    [TEXT_INPUT] = {"text_input", TRITON_BYTES, 1},
    [SAMPLING_PARAMETERS] = {"sampling_parameters", TRITON_BYTES, 1},
    [EMBEDDING_REQUEST] = {"embedding_request", TRITON_BYTES, 1},
    [IMAGE] = {"image", TRITON_BYTES, ANY_LENGTH},
    [STREAM] = {"stream", TRITON_BOOL, 1},
    [EXCLUDE_INPUT_IN_OUTPUT] = {"exclude_input_in_output", TRITON_BOOL, 1},
    [RETURN_FINISH_REASON] = {"return_finish_reason", TRITON_BOOL, 1},
    [RETURN_CUMULATIVE_LOGPROB] = {"return_cumulative_logprob", TRITON_BOOL, 1},
    [RETURN_LOGPROBS] = {"return_logprobs", TRITON_BOOL, 1},
    [RETURN_NUM_INPUT_TOKENS] = {"return_num_input_tokens", TRITON_BOOL, 1},
    [RETURN_NUM_OUTPUT_TOKENS] = {"return_num_output_tokens", TRITON_BOOL, 1},
};

const tensor output_tensors[] = {
    [TEXT_OUTPUT] = {"text_output", TRITON_BYTES, ANY_LENGTH},
    [FINISH_REASON] = {"finish_reason", TRITON_BYTES, ANY_LENGTH, RETURN_FINISH_REASON},
    [CUMULATIVE_LOGPROB] = {"cumulative_logprob", TRITON_FP32, ANY_LENGTH,
                            RETURN_CUMULATIVE_LOGPROB},
    [LOGPROBS] = {"logprobs", TRITON_BYTES, ANY_LENGTH, RETURN_LOGPROBS},
    [NUM_INPUT_TOKENS] = {"num_input_tokens", TRITON_UINT32, 1, RETURN_NUM_INPUT_TOKENS},
    [NUM_OUTPUT_TOKENS] = {"num_output_tokens", TRITON_UINT32, ANY_LENGTH,
                           RETURN_NUM_OUTPUT_TOKENS},
};

int tensor_find(const tensor *tensors, const char *name) {
    for (int i = 0; tensors[i].name; i++) {
        if (strcmp(tensors[i].name, name) == 0) {
            return i;
        }
    }
    return -1;
}
