// One forward pass being enqueued: where its data lies on the device, and launching its kernels.
#ifndef FERRULE_CUDA_PASS_CUH
#define FERRULE_CUDA_PASS_CUH

#include "device.cuh"
#include "primitives.cuh"

// One query row against the keys [begin, end), which it takes in pieces cut at multiples of split.
// If other items share the row, this one is `index` of `count` and leaves a partial result.
struct decode_item {
    int32_t row, table_start;
    int32_t begin, end, split;
    int32_t first_partial, index, count;
    int32_t twin; // a second row with the same keys, or -1; its partial results follow the first's
};

// Some of the (row, query head) pairs of a run of one sequence's rows, numbered row by row.
struct prefill_item {
    int32_t first_row, row_count;
    int32_t first_position, table_start;
    int32_t first_pair;
};

// What a step needs of a recurrent group. There is room for a run and a target for each row.
struct state_data {
    fr_run *runs;
    float **targets;
};

// What the rows of one set need of a group of attention layers.
struct group_data {
    int32_t *table_starts; // by row
    int32_t *decode_count;
    decode_item *decode_items;
    prefill_item *prefill_items;
};

constexpr int32_t delta_window = 64;
constexpr int delta_tile_rows = 16;
constexpr uint8_t no_row = 255;

// Rows of one window that have the same adapter, and are all shadows or all not.
struct delta_tile {
    const frk_delta *deltas;
    int32_t first_row; // of the window
    bool shadow;
    uint8_t rows[delta_tile_rows]; // counted from it, in order; then no_row
};

// Of one operation's jobs. The step's data brings it as zeroes.
struct delta_progress {
    int32_t claimed, done;
};

struct adapted_rows {
    int32_t *first_tiles; // for each window, and then the number of tiles
    delta_tile *tiles;
    const frk_delta **adapters; // [window][delta_window]: each of the window's once, and then null
    uint8_t *adapter_of_row;    // for whole windows: its index among those, or no_row
    int32_t *bases; // a shadow row's twin, and -1 for other rows; only in a shadowed step
};

// A step's data, in the staging buffer or on the device. Where each part lies depends on the step's
// shape alone, so a captured graph finds it again.
struct step_data {
    int32_t rows[FRK_ROW_SET_COUNT];
    step_kind kind;
    int32_t *tokens;                       // below zero: -1 - an index into the sampled tokens
    int32_t *positions[FRK_ROW_SET_COUNT]; // -1 for padding
    int32_t *sources;                      // of the output rows
    const float **states;                  // null for padding; only with a drafter
    int32_t *lengths;     // for each of all rows, of its sequence; only with whole sequences
    int32_t *pool_starts; // for each output row; likewise
    int32_t *cache_positions[FRK_ROW_SET_COUNT]; // -1 for shadow rows too
    adapted_rows adapted[FRK_ROW_SET_COUNT];     // these two are not in a plain step
    delta_progress *progress;                    // by operation
    int32_t state_groups;                        // which come first
    state_data recurrent;                        // of those, end to end
    char *groups;
    size_t group_bytes[FRK_ROW_SET_COUNT];
    int32_t *blocks;
    size_t bytes_before_blocks;
};

step_data lay_out_step(const frk_program &program, char *base, const step_shape &shape);
state_data states_in_step(const step_data &step, int32_t group);
group_data group_in_step(const frk_program &program, const step_data &step, int32_t group,
                         frk_row_set set);

// The host's copy of how much attention there is to launch.
struct attention_load {
    int32_t decode_items;
    int32_t prefill_items;
};

constexpr int32_t any_decode_items = -1; // in a graph, which must serve every step of its size

struct pass {
    frk_device *device;
    int32_t slot;
    step_data data;
    const attention_load *loads; // [group][row set]
    frk_row_set set;             // of the operation being enqueued
    int parity;                  // which staged input the latest product reads
    bool follows_kernel;
    cudaError_t failure;

    int32_t rows() const { return data.rows[set]; }
    const int32_t *positions() const { return data.positions[set]; }

    int32_t runs() const { return std::min(device->run_count, rows()); }

    bool has_adapted_rows() const {
        return data.kind != plain_step && device->first_adapted_rows[set] < rows();
    }

    view resolve(const frk_view &v) const {
        return {v.data ? frk_view_data(&v, slot) : nullptr, v.stride,
                v.gathered ? data.sources : nullptr, v.width, v.type};
    }

    // The first failure sticks.
    template <typename Kernel, typename... Arguments>
    void launch(Kernel kernel, dim3 grid, int threads, size_t shared_bytes,
                Arguments... arguments) {
        launch_in_clusters(0, kernel, grid, threads, shared_bytes, arguments...);
    }

    // A cluster of 0 blocks is none.
    template <typename... Parameters, typename... Arguments>
    void launch_in_clusters(dim3 cluster, void (*kernel)(Parameters...), dim3 grid, int threads,
                            size_t shared_bytes, Arguments... arguments) {
        cudaLaunchAttribute attributes[2] = {};
        cudaLaunchConfig_t config = {grid, dim3(threads), shared_bytes, device->stream, attributes};
        if (follows_kernel && device->kernel_generation >= 90) {
            cudaLaunchAttribute &overlap = attributes[config.numAttrs++];
            overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
            overlap.val.programmaticStreamSerializationAllowed = 1;
        }
        if (cluster.x > 0) {
            cudaLaunchAttribute &shape = attributes[config.numAttrs++];
            shape.id = cudaLaunchAttributeClusterDimension;
            shape.val.clusterDim = {cluster.x, cluster.y, cluster.z};
        }
        if (failure == cudaSuccess) {
            failure = cudaLaunchKernelEx(&config, kernel, arguments...);
        }
        follows_kernel = true;
    }
};

// Lets a kernel use this much dynamic shared memory. Kernels that are to overlap on a
// multiprocessor must also agree on how it divides its memory, so all ask for the most.
template <typename Kernel>
cudaError_t allow_shared(Kernel *kernel, size_t bytes) {
    cudaError_t result =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes);
    return result != cudaSuccess
               ? result
               : cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      cudaSharedmemCarveoutMaxShared);
}

// The slot's pass, on the step whose data is on the device.
fr_status enqueue_pass(frk_device *device, int32_t slot, const step_shape &shape, fr_error *error);

void enqueue_rowwise(pass &p, const frk_op &op);

#endif
