// Preparing a program and running its steps, from captured graphs where a step allows.
#include "attention.cuh"
#include "bidirectional.cuh"
#include "blas.cuh"
#include "experts.cuh"
#include "graphs.cuh"
#include "latent.cuh"
#include "linear.cuh"
#include "mamba2.cuh"
#include "step_data.cuh"

#include <cstdlib>

namespace {

workspace_parts carve_workspace(const frk_device *device, const frk_program &program,
                                carver &block) {
    workspace_needs needs = {};
    add_linear_needs(device, program, needs);
    add_attention_needs(program, needs);
    add_expert_needs(device, program, needs);
    add_latent_needs(device, program, needs);
    add_mamba2_needs(device, program, needs);
    workspace_parts parts = {};
    parts.counters = block.take<uint32_t>(needs.counters);
    parts.sampled_tokens = block.take<int32_t>(FRK_ALL_SLOTS * program.max_rows[FRK_OUTPUT_ROWS]);
    parts.step_data = block.take<char>(most_step_bytes(program));
    parts.partials = block.take<char>(needs.partial_bytes);
    parts.partial_bytes = needs.partial_bytes;
    for (int parity = 0; parity < 2; parity++) {
        parts.staged_inputs[parity] = block.take<uint16_t>(needs.staged_elements);
        parts.square_sums[parity] = block.take<float>(needs.square_sums);
    }
    parts.lowered = block.take<char>(needs.lowered_bytes);
    parts.blas = needs.blas ? block.take<char>(blas_workspace_bytes) : nullptr;
    parts.expanded = block.take<uint16_t>(needs.expanded_elements);
    size_t samplers = std::min(program.max_rows[FRK_OUTPUT_ROWS], max_sampling_blocks);
    parts.adjusted_logits = block.take<float>(samplers * program.logits.width);
    parts.likeliest_tokens = block.take<unsigned long long>(max_sampling_blocks);
    return parts;
}

size_t workspace_bytes(frk_device *device, const frk_program *program) {
    carver sizing = {};
    carve_workspace(device, *program, sizing);
    return sizing.used;
}

fr_status reset_workspace(frk_device *device, fr_error *error) {
    context_scope scope(device);
    // The counters and the sampled tokens come first.
    char *start = reinterpret_cast<char *>(device->workspace.counters);
    CUDA_TRY(cudaMemsetAsync(start, 0, device->workspace.step_data - start, device->stream));
    return FR_OK;
}

fr_status prepare(frk_device *device, const frk_program *program, void *workspace,
                  fr_error *error) {
    context_scope scope(device);
    int most_runs = device->properties.maxGridSize[1];
    if (program->group_count && program->groups[0].state_floats &&
        program->max_sequences > most_runs) {
        return FR_FAIL(error, FR_UNSUPPORTED,
                       "max_sequences is %d, but with recurrent layers CUDA takes at most %d",
                       program->max_sequences, most_runs);
    }
    CUDA_TRY(cudaStreamSynchronize(device->stream));
    forget_program(device);
    device->program = program;
    carver block = {static_cast<char *>(workspace), 0};
    device->workspace = carve_workspace(device, *program, block);
    FR_TRY(reset_workspace(device, error));
    for (int slot = 0; slot < (program->drafter.op_count ? FRK_ALL_SLOTS : FRK_SLOTS); slot++) {
        CUDA_TRY(cudaMallocHost(&device->staging[slot], most_step_bytes(*program)));
    }
    device->attention_loads = static_cast<attention_load *>(
        calloc(program->group_count * FRK_ROW_SET_COUNT + 1, sizeof(attention_load)));
    if (!device->attention_loads) {
        return FR_FAIL_MEMORY(error);
    }
    CUDA_TRY(configure_linear_kernels(device));
    CUDA_TRY(configure_cross_kernels(device));
    CUDA_TRY(configure_attention_kernels(device));
    CUDA_TRY(configure_bidirectional_kernels(device));
    CUDA_TRY(configure_expert_kernels(device));
    CUDA_TRY(configure_latent_kernels());
    CUDA_TRY(configure_mamba2_kernels(device));
    return FR_OK;
}

fr_status forward(frk_device *device, const frk_step *step, bool *replayed_graph, fr_error *error) {
    context_scope scope(device);
    const frk_program &program = *device->program;
    bool use_graph = suits_a_graph(*step);
    step_shape shape = {{}, kind_of(*step)};
    for (int set = 0; set < FRK_ROW_SET_COUNT; set++) {
        int32_t real = step->row_counts[set];
        shape.rows[set] = use_graph ? padded_rows(real, program.max_rows[set]) : real;
    }
    cudaGraphExec_t graph = use_graph ? find_graph(device, step->slot, shape) : nullptr;

    char *staging = device->staging[step->slot];
    CUDA_TRY(cudaEventSynchronize(device->staging_free[step->slot]));
    size_t bytes = write_step(device, *step, lay_out_step(program, staging, shape));
    CUDA_TRY(cudaMemcpyAsync(device->workspace.step_data, staging, bytes, cudaMemcpyHostToDevice,
                             device->stream));
    CUDA_TRY(cudaEventRecord(device->staging_free[step->slot], device->stream));
    if (graph) {
        CUDA_TRY(cudaGraphLaunch(graph, device->stream));
    } else {
        FR_TRY(enqueue_pass(device, step->slot, shape, error));
    }
    *replayed_graph = graph != nullptr;
    if (step->results) {
        CUDA_TRY(cudaMemcpyAsync(step->results, frk_view_data(&program.logits, step->slot),
                                 step->row_counts[FRK_OUTPUT_ROWS] * program.logits.stride,
                                 cudaMemcpyDeviceToHost, device->stream));
    }
    CUDA_TRY(cudaEventRecord(device->finished[step->slot], device->stream));
    return FR_OK;
}

fr_status sample(frk_device *device, const frk_sampling *sampling, fr_error *error) {
    context_scope scope(device);
    FR_TRY(submit_sampling(device, sampling, error));
    CUDA_TRY(cudaEventRecord(device->finished[sampling->slot], device->stream));
    return FR_OK;
}

fr_status wait_for_slot(frk_device *device, int32_t slot, fr_error *error) {
    context_scope scope(device);
    CUDA_TRY(cudaEventSynchronize(device->finished[slot]));
    return FR_OK;
}

fr_status warm_up(frk_device *device, bool may_capture, fr_error *) {
    context_scope scope(device);
    find_blas(device);
    if (may_capture) {
        capture_decode_graphs(device);
    }
    return FR_OK;
}

fr_status enqueue_call(pass &p, const frk_call &call, fr_error *error) {
    frk_call_site site = {p.slot, p.rows(), p.positions(), p.device->stream};
    if (call.state.floats) {
        state_data states = states_in_step(p.data, call.state.group);
        site.runs = states.runs;
        site.run_count = p.runs();
        site.targets = states.targets;
    }
    return call.function(call.context, &site, error);
}

fr_status enqueue_operation(pass &p, int32_t index, fr_error *error) {
    const frk_op &op = p.device->program->ops[index];
    p.set = op.rows;
    if (p.rows() == 0) {
        return FR_OK;
    }
    if (op.kind == FRK_OP_LINEAR) {
        FR_TRY(enqueue_linear(p, index, error));
    } else if (op.kind == FRK_OP_ATTENTION) {
        enqueue_attention(p, op.attention);
    } else if (op.kind == FRK_OP_BIDIRECTIONAL) {
        enqueue_bidirectional(p, op.bidirectional);
    } else if (op.kind == FRK_OP_ADD_NORM) {
        enqueue_add_norm(p, index);
    } else if (op.kind == FRK_OP_CROSS) {
        enqueue_cross(p, index);
    } else if (op.kind == FRK_OP_ROUTE) {
        enqueue_route(p, index);
    } else if (op.kind == FRK_OP_EXPERTS) {
        enqueue_experts(p, index);
    } else if (op.kind == FRK_OP_LATENT_STORE) {
        enqueue_latent_store(p, op.latent_store);
    } else if (op.kind == FRK_OP_LATENT_ATTENTION) {
        enqueue_latent_attention(p, op.latent_attention);
    } else if (op.kind == FRK_OP_MAMBA2) {
        enqueue_mamba2(p, op.mamba2);
    } else if (op.kind == FRK_OP_CALL) {
        FR_TRY(enqueue_call(p, op.call, error));
    } else {
        enqueue_rowwise(p, op);
    }
    return check_cuda(p.failure, "a kernel's launch", error);
}

} // namespace

fr_status enqueue_pass(frk_device *device, int32_t slot, const step_shape &shape, fr_error *error) {
    const frk_program &program = *device->program;
    pass p = {device, slot, lay_out_step(program, device->workspace.step_data, shape),
              device->attention_loads};
    frk_pass part = frk_pass_in(&program, slot);
    for (int32_t i = part.first_op; i < part.end_op; i++) {
        FR_TRY(enqueue_operation(p, i, error));
    }
    return FR_OK;
}

void forget_program(frk_device *device) {
    forget_graphs(device);
    for (char *&staging : device->staging) {
        cudaFreeHost(staging);
        staging = nullptr;
    }
    free(device->attention_loads);
    device->attention_loads = nullptr;
}

void add_step_functions(frk_backend *backend) {
    backend->workspace_bytes = workspace_bytes;
    backend->prepare = prepare;
    backend->reset_workspace = reset_workspace;
    backend->warm_up = warm_up;
    backend->forward = forward;
    backend->sample = sample;
    backend->wait = wait_for_slot;
}
