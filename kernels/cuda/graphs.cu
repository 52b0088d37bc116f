#include "attention.cuh"
#include "blas.cuh"
#include "graphs.cuh"
#include "linear.cuh"

namespace {

constexpr int32_t max_graph_rows = 512; // not counting shadows
constexpr int max_capture_failures = 3;

cudaGraphExec_t capture(frk_device *device, int32_t slot, const step_shape &shape) {
    if (shape.rows[FRK_ALL_ROWS] > tile_rows) {
        find_blas(device); // opening it does not belong in a capture
    }
    std::fill_n(device->attention_loads, device->program->group_count * FRK_ROW_SET_COUNT,
                attention_load{any_decode_items, 0});
    std::fill_n(device->first_adapted_rows, FRK_ROW_SET_COUNT, 0);
    device->run_count = device->program->max_sequences;
    device->longest_run = max_decode_run;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    if (cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
        fr_status status = enqueue_pass(device, slot, shape, nullptr);
        if (cudaStreamEndCapture(device->stream, &graph) != cudaSuccess || status != FR_OK ||
            cudaGraphInstantiateWithFlags(&executable, graph, 0) != cudaSuccess) {
            executable = nullptr;
        }
    }
    if (graph) {
        cudaGraphDestroy(graph);
    }
    cudaGetLastError(); // a fault that is not the capture's own will show again without it
    return executable;
}

// A graph that is still running is freed when it ends.
void discard(captured_graph &entry) {
    if (entry.executable) {
        cudaGraphExecDestroy(entry.executable);
    }
}

captured_graph *make_room(frk_device *device) {
    if (device->graph_count < max_graphs) {
        return &device->graphs[device->graph_count++];
    }
    captured_graph *oldest = std::min_element(
        device->graphs, device->graphs + max_graphs,
        [](const captured_graph &a, const captured_graph &b) { return a.last_use < b.last_use; });
    discard(*oldest);
    return oldest;
}

void capture_sizes(frk_device *device, step_kind kind) {
    const frk_program &program = *device->program;
    int32_t streams = kind == shadowed_step ? 2 : 1;
    int32_t most = std::min(streams * std::min(program.max_sequences, max_graph_rows),
                            program.max_rows[FRK_OUTPUT_ROWS]);
    for (int32_t rows = streams; rows <= most; rows = padded_rows(rows, most) + 1) {
        step_shape shape = {{padded_rows(rows, program.max_rows[FRK_ALL_ROWS]),
                             padded_rows(rows, program.max_rows[FRK_OUTPUT_ROWS])},
                            kind};
        for (int32_t slot = 0; slot < FRK_SLOTS; slot++) {
            find_graph(device, slot, shape);
        }
    }
}

} // namespace

bool suits_a_graph(const frk_step &step) {
    const frk_row *rows = step.rows[FRK_ALL_ROWS];
    int32_t count = step.row_counts[FRK_ALL_ROWS];
    for (int32_t i = 0, run = 0; step.may_capture && i < count; i++) {
        run = i > 0 && frk_continues_run(rows, i) ? run + 1 : 1;
        if (run > max_decode_run || (i >= max_graph_rows && !rows[i].shadow)) {
            return false;
        }
    }
    return step.may_capture;
}

// Few sizes, so few graphs; the steps are those at which the kernels' cost rises anyway.
int32_t padded_rows(int32_t rows, int32_t limit) {
    int32_t multiple = rows <= 2 ? 1 : rows <= 4 ? 4 : rows <= 64 ? 8 : rows <= 256 ? 32 : 64;
    return std::min(divide_up(rows, multiple) * multiple, limit);
}

cudaGraphExec_t find_graph(frk_device *device, int32_t slot, const step_shape &shape) {
    captured_graph *end = device->graphs + device->graph_count;
    captured_graph *entry = std::find_if(device->graphs, end, [&](const captured_graph &each) {
        return each.slot == slot && each.shape.kind == shape.kind &&
               std::equal(shape.rows, shape.rows + FRK_ROW_SET_COUNT, each.shape.rows);
    });
    if (entry == end) {
        entry = make_room(device);
        *entry = {slot, shape};
    }
    if (!entry->executable && entry->failures < max_capture_failures) {
        entry->executable = capture(device, slot, shape);
        entry->failures += !entry->executable;
    }
    entry->last_use = ++device->graph_uses;
    return entry->executable;
}

void capture_decode_graphs(frk_device *device) {
    const frk_program &program = *device->program;
    capture_sizes(device, plain_step);
    if (program.has_adapters || program.has_shadows) {
        capture_sizes(device, program.has_shadows ? shadowed_step : adapted_step);
    }
}

void forget_graphs(frk_device *device) {
    while (device->graph_count > 0) {
        discard(device->graphs[--device->graph_count]);
    }
}
