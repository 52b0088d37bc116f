#include "attention.cuh"
#include "blas.cuh"
#include "graphs.cuh"
#include "linear.cuh"

namespace {

constexpr int32_t max_graph_rows = 512;
constexpr int max_capture_failures = 3;

cudaGraphExec_t capture(frk_device *device, int32_t slot, const int32_t *rows) {
    if (rows[FRK_ALL_ROWS] > tile_rows) {
        find_blas(device); // opening it does not belong in a capture
    }
    // A graph must serve every step of its size, so it launches all the decode kernels.
    std::fill_n(device->attention_loads, device->program->group_count * FRK_ROW_SET_COUNT,
                attention_load{true, 0});
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    if (cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
        fr_status status = enqueue_pass(device, slot, rows, nullptr);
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

} // namespace

bool suits_a_graph(const frk_step &step) {
    const frk_row *rows = step.rows[FRK_ALL_ROWS];
    int32_t count = step.row_counts[FRK_ALL_ROWS];
    if (!step.may_capture || count > max_graph_rows) {
        return false;
    }
    for (int32_t i = max_decode_run; i < count; i++) {
        if (rows[i].sequence == rows[i - max_decode_run].sequence) {
            return false;
        }
    }
    return true;
}

// Few sizes, so few graphs; the steps are those at which the kernels' cost rises anyway.
int32_t padded_rows(int32_t rows, int32_t limit) {
    int32_t multiple = rows <= 2 ? 1 : rows <= 4 ? 4 : rows <= 64 ? 8 : rows <= 256 ? 32 : 64;
    return std::min(divide_up(rows, multiple) * multiple, limit);
}

cudaGraphExec_t find_graph(frk_device *device, int32_t slot, const int32_t *rows) {
    captured_graph *end = device->graphs + device->graph_count;
    captured_graph *entry = std::find_if(device->graphs, end, [&](const captured_graph &each) {
        return each.slot == slot && std::equal(rows, rows + FRK_ROW_SET_COUNT, each.rows);
    });
    if (entry == end) {
        entry = make_room(device);
        *entry = {slot, {rows[FRK_ALL_ROWS], rows[FRK_OUTPUT_ROWS]}};
    }
    if (!entry->executable && entry->failures < max_capture_failures) {
        entry->executable = capture(device, slot, rows);
        entry->failures += !entry->executable;
    }
    entry->last_use = ++device->graph_uses;
    return entry->executable;
}

void capture_decode_graphs(frk_device *device) {
    const frk_program &program = *device->program;
    int32_t most =
        std::min({program.max_sequences, program.max_rows[FRK_OUTPUT_ROWS], max_graph_rows});
    for (int32_t batch = 1; batch <= most; batch = padded_rows(batch, most) + 1) {
        int32_t rows[] = {padded_rows(batch, program.max_rows[FRK_ALL_ROWS]),
                          padded_rows(batch, program.max_rows[FRK_OUTPUT_ROWS])};
        for (int32_t slot = 0; slot < FRK_SLOTS; slot++) {
            find_graph(device, slot, rows);
        }
    }
}

void forget_graphs(frk_device *device) {
    while (device->graph_count > 0) {
        discard(device->graphs[--device->graph_count]);
    }
}
