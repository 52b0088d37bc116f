// What comes before and after the experts' products, and the workspace that they share.
#include "experts.cuh"

namespace {

constexpr int threads = 256;
constexpr int warps = threads / 32;
constexpr int32_t least_part_rows = 64;
constexpr int32_t most_part_rows = 8192;
constexpr size_t most_part_bytes = size_t{512} << 20;

// The rows of a step that go through the experts at once.
struct expert_part {
    int32_t first_row, rows;
    int32_t experts, chosen;
    int32_t tile_count, tile_rows;
    view routing;
    const int32_t *positions;

    // In the workspace.
    expert_tile *tiles;
    int32_t *places;  // for each choice of each row; -1 for padding, or if it names no expert
    int32_t *sources; // for each place, its row of `staged`
    view staged;      // the part's inputs after the norm
    view hidden;      // these two have a row for each place
    view results;

    __device__ const float *routing_of(int32_t row) const {
        return reinterpret_cast<const float *>(routing.row(first_row + row));
    }

    __device__ bool is_padding(int32_t row) const { return positions[first_row + row] < 0; }
};

// Each warp walks its own stretch of the choices in order, and all its lanes call
// visit(choice, expert, exists) together. The expert is -1 if there is none.
template <typename Visit>
__device__ void for_each_choice(const expert_part &part, Visit visit) {
    constexpr int together = 4; // so that the loads overlap
    int32_t choices = part.rows * part.chosen;
    int32_t stretch = divide_up(choices, threads) * 32;
    int32_t begin = threadIdx.x / 32 * stretch;
    int32_t end = min(begin + stretch, choices);
    int lane = threadIdx.x % 32;
    for (int32_t start = begin; start < end; start += together * 32) {
        float ids[together];
        bool padding[together];
#pragma unroll
        for (int i = 0; i < together; i++) {
            int32_t choice = min(start + i * 32 + lane, end - 1);
            ids[i] = part.routing_of(choice / part.chosen)[choice % part.chosen];
            padding[i] = part.is_padding(choice / part.chosen);
        }
#pragma unroll
        for (int i = 0; i < together; i++) {
            int32_t choice = start + i * 32 + lane;
            bool exists = choice < end;
            if (start + i * 32 < end) {
                visit(choice, exists && !padding[i] ? frk_expert_named(ids[i], part.experts) : -1,
                      exists);
            }
        }
    }
}

__device__ int32_t sum_over_earlier_threads(int32_t value) {
    __shared__ int32_t of_warp[warps];
    int lane = threadIdx.x % 32;
    int32_t sum = value;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int32_t earlier = __shfl_up_sync(whole_warp, sum, distance);
        sum += lane >= distance ? earlier : 0;
    }
    __syncthreads();
    if (lane == 31) {
        of_warp[threadIdx.x / 32] = sum;
    }
    __syncthreads();
    for (int warp = 0; warp < (int)threadIdx.x / 32; warp++) {
        sum += of_warp[warp];
    }
    return sum - value;
}

// Turns each warp's count for each expert into its first place, and writes the tiles.
__device__ void assign_places(const expert_part &part, int32_t (*counts)[FRK_MAX_EXPERTS]) {
    int32_t begin = threadIdx.x * divide_up(part.experts, threads);
    int32_t end = min(begin + divide_up(part.experts, threads), part.experts);
    int32_t my_places = 0;
    int32_t my_tiles = 0;
    for (int32_t e = begin; e < end; e++) {
        int32_t count = 0;
        for (int warp = 0; warp < warps; warp++) {
            count += counts[warp][e];
        }
        my_places += count;
        my_tiles += divide_up(count, part.tile_rows);
    }
    int32_t place = sum_over_earlier_threads(my_places);
    int32_t tile = sum_over_earlier_threads(my_tiles);
    for (int32_t e = begin; e < end; e++) {
        int32_t first = place;
        for (int warp = 0; warp < warps; warp++) {
            int32_t count = counts[warp][e];
            counts[warp][e] = place;
            place += count;
        }
        for (; first < place; first += part.tile_rows) {
            part.tiles[tile++] = {e, first, min(part.tile_rows, place - first)};
        }
    }
}

// A stable counting sort, by one block.
__device__ void sort_by_expert(const expert_part &part) {
    __shared__ int32_t counts[warps][FRK_MAX_EXPERTS];
    int32_t *mine = counts[threadIdx.x / 32];
    int lane = threadIdx.x % 32;
    for (int32_t e = lane; e < part.experts; e += 32) {
        mine[e] = 0;
    }
    for (int32_t tile = threadIdx.x; tile < part.tile_count; tile += threads) {
        part.tiles[tile] = {};
    }
    __syncthreads();
    for_each_choice(part, [&](int32_t, int32_t expert, bool) {
        if (expert >= 0) {
            atomicAdd(&mine[expert], 1);
        }
    });
    __syncthreads();
    assign_places(part, counts);
    __syncthreads();
    for_each_choice(part, [&](int32_t choice, int32_t expert, bool exists) {
        unsigned alike = __match_any_sync(whole_warp, expert);
        int32_t place = expert < 0 ? -1 : mine[expert] + __popc(alike & ((1U << lane) - 1));
        __syncwarp();
        if (expert >= 0 && alike >> lane == 1) {
            mine[expert] = place + 1;
        }
        __syncwarp();
        if (exists) {
            part.places[choice] = place;
        }
        if (expert >= 0) {
            part.sources[place] = choice / part.chosen;
        }
    });
}

__device__ void stage_row(const expert_part &part, const view &in, const frk_norm &norm,
                          int32_t row) {
    const char *from = in.row(part.first_row + row);
    float scale = norm_scale<threads>(from, in, norm);
#pragma unroll 4
    for (int32_t i = 4 * threadIdx.x; i < in.width; i += 4 * threads) {
        store_four(part.staged.row(row), part.staged.type, i, in.width - i,
                   normalised_four(from, in, norm, scale, i));
    }
}

// The first block sorts, and each of the others stages a row.
__global__ __launch_bounds__(threads) void arrange_kernel(const __grid_constant__ expert_part part,
                                                          view in, frk_norm norm) {
    let_next_kernel_start();
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(norm.gain, norm.size * sizeof(float));
    }
    wait_for_earlier_kernels();
    if (blockIdx.x == 0) {
        sort_by_expert(part);
    } else {
        stage_row(part, in, norm, blockIdx.x - 1);
    }
}

template <bool narrow>
__global__ __launch_bounds__(threads) void mix_kernel(const __grid_constant__ expert_part part,
                                                      view residual, float scale, view out) {
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int32_t row = blockIdx.x;
    int32_t feature = 4 * (blockIdx.y * threads + threadIdx.x);
    if (feature >= out.width) {
        return;
    }
    const float *weights = part.routing_of(row) + part.chosen;
    int32_t terms = part.is_padding(row) ? 0 : part.chosen;
    float4 before = residual.width ? load_four(residual.row(part.first_row + row), FR_FLOAT32,
                                               feature, out.width - feature)
                                   : float4{};
    float4 sum = {};
#pragma unroll 8
    for (int32_t c = 0; c < terms; c++) {
        int32_t place = part.places[row * part.chosen + c];
        float weight = weights[c];
        const char *from = part.results.row(max(place, 0));
        float4 result = narrow ? unpack_bfloat16(reinterpret_cast<const uint2 *>(from)[feature / 4])
                               : reinterpret_cast<const float4 *>(from)[feature / 4];
        sum = sum + result * (place < 0 ? NAN : weight);
    }
    store_four(out.row(part.first_row + row), out.type, feature, out.width - feature,
               residual.width ? before + sum * scale : sum);
}

bool runs_on_tensor_cores(const frk_device *device, const frk_experts &op) {
    auto suits = [](const frk_stack &stack) {
        const frk_matrix &matrix = stack.first;
        bool is_aligned =
            matrix.columns % 8 == 0 && stack.stride % 16 == 0 && starts_on_16_bytes(matrix.data);
        return is_aligned && (matrix.type == FR_BFLOAT16 || frk_is_packed(matrix.type));
    };
    bool gate_suits =
        !op.gate.first.data ||
        (suits(op.gate) && frk_is_packed(op.gate.first.type) == frk_is_packed(op.up.first.type));
    return device->settings.compute == FR_BFLOAT16 && gate_suits && suits(op.up) && suits(op.down);
}

// Every expert that is chosen may end in a tile with one place.
int32_t most_tiles(int32_t choices, int32_t experts, int32_t tile_rows) {
    return (choices + std::min(choices, experts) * (tile_rows - 1)) / tile_rows;
}

view take_rows(carver &block, size_t rows, int32_t width, fr_dtype type) {
    size_t stride = frk_round_up(width * frk_type_size(type), 16);
    return {block.take<char>(rows * stride), stride, nullptr, width, type};
}

// Fewer rows never take more room.
expert_part lay_out_part(const frk_device *device, const frk_experts &op, int32_t rows,
                         carver &block) {
    bool on_tensor_cores = runs_on_tensor_cores(device, op);
    fr_dtype input_type = on_tensor_cores ? FR_BFLOAT16 : FR_FLOAT32;
    expert_part part = {0, rows, op.count, op.routing.width / 2};
    int32_t choices = rows * part.chosen;
    bool crowded = rows > least_part_rows && choices > op.count * (short_tile_rows / 2);
    bool is_packed = frk_is_packed(op.up.first.type) || frk_is_packed(op.down.first.type);
    int32_t tall_rows = is_packed ? tall_packed_tile_rows : tall_tile_rows;
    part.tile_rows = on_tensor_cores && crowded ? tall_rows : short_tile_rows;
    part.tile_count = most_tiles(choices, op.count, part.tile_rows);
    part.tiles = block.take<expert_tile>(most_tiles(choices, op.count, short_tile_rows));
    part.places = block.take<int32_t>(choices);
    part.sources = block.take<int32_t>(choices);
    part.staged = take_rows(block, rows, op.in.width, input_type);
    part.hidden = take_rows(block, choices, op.up.first.rows, input_type);
    part.results = take_rows(block, choices, op.out.width, device->settings.exact ? FR_FLOAT32 : input_type);
    return part;
}

size_t part_bytes(const frk_device *device, const frk_experts &op, int32_t rows) {
    carver sizing = {};
    lay_out_part(device, op, rows, sizing);
    return sizing.used;
}

int32_t rows_at_once(const frk_device *device, const frk_experts &op) {
    int32_t rows = most_part_rows;
    while (rows > least_part_rows && part_bytes(device, op, rows) > most_part_bytes) {
        rows /= 2;
    }
    return rows;
}

void launch_products(pass &p, const frk_experts &op, const expert_part &part) {
    bool gated = op.gate.first.data != nullptr;
    view inputs = part.staged;
    inputs.gather = part.sources;
    launch_expert_product(p, {part.tiles, part.tile_count, part.tile_rows, gated ? op.gate : op.up,
                              gated ? op.up : frk_stack{}, op.activation, inputs, part.hidden}, op.count);
    launch_expert_product(p, {part.tiles, part.tile_count, part.tile_rows, op.down, frk_stack{},
                              FR_IDENTITY, part.hidden, part.results}, op.count);
}

} // namespace

void add_expert_needs(const frk_device *device, const frk_program &program,
                      workspace_needs &needs) {
    for (int32_t i = 0; i < program.op_count; i++) {
        const frk_op &op = program.ops[i];
        if (op.kind == FRK_OP_EXPERTS) {
            int32_t rows = std::min(program.max_rows[op.rows], rows_at_once(device, op.experts));
            raise_to(needs.partial_bytes, part_bytes(device, op.experts, rows));
        }
    }
}

void enqueue_experts(pass &p, const frk_experts &op) {
    int32_t at_once = rows_at_once(p.device, op);
    for (int32_t first_row = 0; first_row < p.rows(); first_row += at_once) {
        carver block = {p.device->workspace.partials, 0};
        expert_part part =
            lay_out_part(p.device, op, std::min(at_once, p.rows() - first_row), block);
        part.first_row = first_row;
        part.routing = p.resolve(op.routing);
        part.positions = p.positions();
        p.launch(arrange_kernel, 1 + part.rows, threads, 0, part, p.resolve(op.in), op.norm);
        launch_products(p, op, part);
        p.launch(part.results.type == FR_BFLOAT16 ? mix_kernel<true> : mix_kernel<false>, dim3(part.rows, divide_up(op.out.width, 4 * threads)), threads, 0,
                 part, p.resolve(op.residual), op.scale, p.resolve(op.out));
    }
}
