/* PEFT folders for the models of tiny_model.h. */
#ifndef FERRULE_TESTS_TINY_ADAPTER_H
#define FERRULE_TESTS_TINY_ADAPTER_H

typedef struct tiny_adapter {
    char folder[32];
} tiny_adapter;

/* For one square matrix, such as "model.layers.0.self_attn.o_proj". Each seed gives other values.
 */
tiny_adapter tiny_adapter_write(const char *module, int seed);
void tiny_adapter_remove(const tiny_adapter *adapter);

#endif
