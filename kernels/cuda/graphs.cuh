// CUDA graphs of a whole pass, one for each slot and shape of step.
#ifndef FERRULE_CUDA_GRAPHS_CUH
#define FERRULE_CUDA_GRAPHS_CUH

#include "device.cuh"

// Whether the step is small, and has only short runs of rows, which the decode kernel takes.
bool suits_a_graph(const frk_step &step);

int32_t padded_rows(int32_t rows, int32_t limit);

// Captures the graph if it is new. Null if that fails, as it can when the host synchronises the
// device meanwhile or memory is short; the step then launches its kernels one by one.
cudaGraphExec_t find_graph(frk_device *device, int32_t slot, const step_shape &shape);

void capture_decode_graphs(frk_device *device);
void forget_graphs(frk_device *device);

#endif
