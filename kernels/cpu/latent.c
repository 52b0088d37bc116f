#include "device.h"
size_t cpu_latent_scratch(const frk_program *program, const frk_op *op) {
    (void)program;
    (void)op;
    return 0;
}
size_t cpu_latent_space_bytes(const frk_program *program, const frk_op *op) {
    (void)program;
    (void)op;
    return 0;
}
void cpu_latent(const cpu_run *run) { (void)run; }
