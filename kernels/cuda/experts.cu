// What comes before and after the experts' products, and the workspace that they share.
#include "packed.cuh"
#include "route.cuh"

#include <type_traits>

namespace {

constexpr int threads = 256;
constexpr int warps = threads / 32;
constexpr int32_t least_part_rows = 64;
constexpr int32_t most_part_rows = 16384;
constexpr int32_t choices_per_sorter = 1024;
constexpr int32_t most_sorters = 32;
constexpr size_t most_part_bytes = size_t{1} << 30;

// The rows of a step that go through the experts at once.
struct expert_part {
    int32_t first_row, rows;
    int32_t experts, chosen;
    int32_t tile_count, tile_rows;
    int32_t sorters; // blocks
    view routing;
    const int32_t *positions;

    // In the workspace.
    expert_tile *tiles;
    int32_t *claimed_jobs; // of each product
    int32_t *places;       // for each choice of each row; -1 for padding, or if it names no expert
    int32_t *sources;      // for each place, its row of `staged`
    view staged;           // the part's inputs after the norm
    view hidden;           // these two have a row for each place
    view results;

    __device__ const float *routing_of(int32_t row) const {
        return reinterpret_cast<const float *>(routing.row(first_row + row));
    }

    __device__ bool is_padding(int32_t row) const { return positions[first_row + row] < 0; }
};

// Each warp walks its own stretch of these choices in order, and all its lanes call
// visit(choice, expert, exists) together. The expert is -1 if there is none.
template <typename Visit>
__device__ void for_each_choice(const expert_part &part, int32_t first, int32_t last, Visit visit) {
    constexpr int together = 8; // so that the loads overlap
    int32_t stretch = divide_up(last - first, threads) * 32;
    int32_t begin = first + threadIdx.x / 32 * stretch;
    int32_t end = min(begin + stretch, last);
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

// A count for the choices before the block's, for each of its warps, and for those after.
constexpr int tallies = warps + 2;

// Turns each count for each expert into its first place. The first block writes the tiles.
__device__ void assign_places(const expert_part &part, int32_t (*counts)[FRK_MAX_EXPERTS]) {
    int32_t begin = threadIdx.x * divide_up(part.experts, threads);
    int32_t end = min(begin + divide_up(part.experts, threads), part.experts);
    int32_t my_places = 0;
    int32_t my_tiles = 0;
    for (int32_t e = begin; e < end; e++) {
        int32_t count = 0;
        for (int i = 0; i < tallies; i++) {
            count += counts[i][e];
        }
        my_places += count;
        my_tiles += divide_up(count, part.tile_rows);
    }
    int32_t place = sum_over_earlier_threads(my_places);
    int32_t tile = sum_over_earlier_threads(my_tiles);
    for (int32_t e = begin; e < end; e++) {
        int32_t first = place;
        for (int i = 0; i < tallies; i++) {
            int32_t count = counts[i][e];
            counts[i][e] = place;
            place += count;
        }
        for (; blockIdx.x == 0 && first < place; first += part.tile_rows) {
            part.tiles[tile++] = {e, first, min(part.tile_rows, place - first)};
        }
    }
}

// A stable counting sort. Each block counts all the choices, and places its own share of them.
__device__ void sort_by_expert(const expert_part &part) {
    __shared__ int32_t counts[tallies][FRK_MAX_EXPERTS];
    int32_t *mine = counts[1 + threadIdx.x / 32];
    int lane = threadIdx.x % 32;
    for (int32_t i = threadIdx.x; i < tallies * part.experts; i += threads) {
        counts[i % tallies][i / tallies] = 0;
    }
    for (int32_t tile = threadIdx.x; blockIdx.x == 0 && tile < part.tile_count; tile += threads) {
        part.tiles[tile] = {};
    }
    if (blockIdx.x == 0 && threadIdx.x < 2) {
        part.claimed_jobs[threadIdx.x] = 0;
    }
    __syncthreads();
    int32_t choices = part.rows * part.chosen;
    int32_t share = divide_up(choices, part.sorters);
    int32_t first = min((int32_t)blockIdx.x * share, choices);
    int32_t end = min(first + share, choices);
#pragma unroll 1
    for (int side = 0; side < 3; side++) {
        int32_t *tally = side == 0 ? counts[0] : side == 1 ? mine : counts[tallies - 1];
        for_each_choice(part,
                        side == 0   ? 0
                        : side == 1 ? first
                                    : end,
                        side == 0   ? first
                        : side == 1 ? end
                                    : choices,
                        [&](int32_t, int32_t expert, bool) {
                            if (expert >= 0) {
                                atomicAdd(&tally[expert], 1);
                            }
                        });
    }
    __syncthreads();
    assign_places(part, counts);
    __syncthreads();
    for_each_choice(part, first, end, [&](int32_t choice, int32_t expert, bool exists) {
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

__global__ __launch_bounds__(threads) void route_kernel(const __grid_constant__ route_arguments a) {
    let_next_kernel_start();
    route_row<threads>(a);
}

// The first blocks sort, and each of the others stages a row.
__global__ __launch_bounds__(threads) void arrange_kernel(const __grid_constant__ expert_part part,
                                                          view in, frk_norm norm) {
    let_next_kernel_start();
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(norm.gain, norm.size * sizeof(float));
    }
    wait_for_earlier_kernels();
    if (blockIdx.x < part.sorters) {
        sort_by_expert(part);
    } else {
        stage_row(part, in, norm, blockIdx.x - part.sorters);
    }
}

// A thread takes one choice. Places go in order of arrival, which changes no sum.
__device__ void group_few_choices(const expert_part &part) {
    __shared__ int32_t counts[FRK_MAX_EXPERTS], first_places[FRK_MAX_EXPERTS];
    __shared__ int32_t places_taken, tiles_taken;
    int32_t choice = threadIdx.x;
    int32_t row = choice / part.chosen;
    bool exists = row < part.rows;
    float id = exists ? part.routing_of(row)[choice % part.chosen] : 0;
    int32_t expert = exists && !part.is_padding(row) ? frk_expert_named(id, part.experts) : -1;
    if (expert >= 0) {
        counts[expert] = 0;
    }
    if (choice == 0) {
        places_taken = tiles_taken = 0;
    }
    __syncthreads();
    int32_t turn = expert >= 0 ? atomicAdd(&counts[expert], 1) : -1;
    __syncthreads();
    if (turn == 0) {
        first_places[expert] = atomicAdd(&places_taken, counts[expert]);
    }
    int32_t tile = turn % part.tile_rows == 0 ? atomicAdd(&tiles_taken, 1) : -1;
    __syncthreads();
    int32_t place = expert >= 0 ? first_places[expert] + turn : -1;
    if (tile >= 0) {
        part.tiles[tile] = {expert, place, min(part.tile_rows, counts[expert] - turn)};
    }
    if (choice >= tiles_taken && choice < part.tile_count) {
        part.tiles[choice] = {};
    }
    if (exists) {
        part.places[choice] = place;
    }
    if (expert >= 0) {
        part.sources[place] = row;
    }
}

// The start of the weights that the operation after the experts reads.
struct coming_weights {
    static constexpr int32_t blocks = 64, piece_bytes = 4096, most_pieces = 6144;
    const char *start;
    int32_t pieces;

    __device__ void prefetch(int32_t block) const {
        for (int32_t i = block * 32 + threadIdx.x; threadIdx.x < 32 && i < pieces;
             i += blocks * 32) {
            prefetch_to_l2(start + i * piece_bytes, piece_bytes);
        }
    }
};

// Both of those for a few rows. The last block to have routed groups all the choices. Memory would
// idle meanwhile, so any further blocks prefetch, which also has the L2 cache write back its lines.
__global__ __launch_bounds__(threads) void route_and_arrange_kernel(
    const __grid_constant__ route_arguments a, const __grid_constant__ expert_part part, view in,
    frk_norm norm, uint32_t *routed_rows, coming_weights coming) {
    let_next_kernel_start();
    if (blockIdx.x >= 2 * part.rows) {
        wait_for_earlier_kernels();
        return coming.prefetch(blockIdx.x - 2 * part.rows);
    }
    if (blockIdx.x >= part.rows) {
        bool is_first = blockIdx.x == part.rows && threadIdx.x == 0;
        prefetch_to_l2(is_first ? norm.gain : nullptr, norm.size * sizeof(float));
        wait_for_earlier_kernels();
        return stage_row(part, in, norm, blockIdx.x - part.rows);
    }
    int32_t expert = route_row<threads>(a);
    if (part.rows > 1) {
        if (arrives_last(routed_rows, 1, part.rows)) {
            group_few_choices(part);
        }
    } else if (int32_t choice = threadIdx.x; expert >= 0) { // each is a tile
        part.tiles[choice] = {expert, choice, 1};
        part.places[choice] = choice;
        part.sources[choice] = 0;
    }
}

__device__ float4 widened(uint2 quad) { return unpack_bfloat16(quad); }
__device__ float4 widened(float4 quad) { return quad; }

template <bool narrow>
__global__
__launch_bounds__(threads, narrow ? 6 : 4) void mix_kernel(const __grid_constant__ expert_part part,
                                                           view residual, float scale, view out) {
    constexpr int together = 8;
    let_next_kernel_start();
    int32_t row = blockIdx.x;
    int32_t feature = 4 * (blockIdx.y * threads + threadIdx.x);
    bool exists = feature < out.width;
    int lane = threadIdx.x % 32;
    int32_t terms = part.is_padding(row) ? 0 : part.chosen;
    int32_t my_place = lane < part.chosen ? __ldcg(part.places + row * part.chosen + lane) : 0;
    float my_weight = lane < part.chosen ? __ldcg(part.routing_of(row) + part.chosen + lane) : 0;
    wait_for_earlier_kernels();
    float4 before = residual.width && exists ? load_four(residual.row(part.first_row + row),
                                                         FR_FLOAT32, feature, out.width - feature)
                                             : float4{};
    float4 sum = {};
    for (int32_t first = 0; first < terms; first += together) {
        std::conditional_t<narrow, uint2, float4> results[together] = {};
#pragma unroll
        for (int i = 0; i < together; i++) {
            int32_t place = __shfl_sync(whole_warp, my_place, first + i);
            if (exists && first + i < terms) {
                results[i] = reinterpret_cast<decltype(&results[0])>(
                    part.results.row(max(place, 0)))[feature / 4];
            }
        }
#pragma unroll
        for (int i = 0; i < together; i++) {
            float weight = __shfl_sync(whole_warp, my_place < 0 ? NAN : my_weight, first + i);
            sum = sum + widened(results[i]) * weight;
        }
    }
    if (!exists) {
        return;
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

// Most experts should need only one tile, and short tiles read the weights fastest.
int32_t tile_rows_for(const frk_experts &op, int32_t rows, int32_t choices) {
    if (rows <= least_part_rows || choices <= op.count * (short_tile_rows / 2)) {
        return short_tile_rows;
    }
    if (frk_is_packed(op.up.first.type) || frk_is_packed(op.down.first.type)) {
        return tall_packed_tile_rows;
    }
    return choices <= op.count * (middle_tile_rows / 2) ? middle_tile_rows : tall_tile_rows;
}

// Fewer rows never take more room.
expert_part lay_out_part(const frk_device *device, const frk_experts &op, int32_t rows,
                         carver &block) {
    bool on_tensor_cores = runs_on_tensor_cores(device, op);
    fr_dtype input_type = on_tensor_cores ? FR_BFLOAT16 : FR_FLOAT32;
    expert_part part = {0, rows, op.count, op.routing.width / 2};
    int32_t choices = rows * part.chosen;
    part.tile_rows = on_tensor_cores ? tile_rows_for(op, rows, choices) : short_tile_rows;
    part.tile_count = most_tiles(choices, op.count, part.tile_rows);
    part.sorters = std::min(divide_up(choices, choices_per_sorter), most_sorters);
    part.tiles = block.take<expert_tile>(most_tiles(choices, op.count, short_tile_rows));
    part.claimed_jobs = block.take<int32_t>(2);
    part.places = block.take<int32_t>(choices);
    part.sources = block.take<int32_t>(choices);
    part.staged = take_rows(block, rows, op.in.width, input_type);
    part.hidden = take_rows(block, choices, op.up.first.rows, input_type);
    part.results =
        take_rows(block, choices, op.out.width, device->settings.exact ? FR_FLOAT32 : input_type);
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
    launch_expert_product(p,
                          {part.tiles, part.tile_count, part.tile_rows, gated ? op.gate : op.up,
                           gated ? op.up : frk_stack{}, op.activation, inputs, part.hidden,
                           part.claimed_jobs},
                          op.count);
    launch_expert_product(p,
                          {part.tiles, part.tile_count, part.tile_rows, op.down, frk_stack{},
                           FR_IDENTITY, part.hidden, part.results, part.claimed_jobs + 1, true},
                          op.count);
}

// Whether the operation is a route that the experts after it do for themselves.
bool is_routed_by_experts(const pass &p, int32_t index) {
    const frk_program &program = *p.device->program;
    if (p.rows() > least_part_rows || index < 0 || index + 1 >= program.op_count) {
        return false;
    }
    const frk_op &route = program.ops[index];
    const frk_op &next = program.ops[index + 1];
    return route.kind == FRK_OP_ROUTE && next.kind == FRK_OP_EXPERTS && route.rows == next.rows &&
           p.rows() * route.route.out.width / 2 <= threads &&
           next.experts.routing.data == route.route.out.data &&
           next.experts.routing.width == route.route.out.width &&
           next.experts.count == route.route.scores.width &&
           next.experts.in.data != route.route.out.data;
}

coming_weights weights_after(const pass &p, int32_t index) {
    const frk_program &program = *p.device->program;
    if (p.rows() == 1 || index + 1 == program.op_count ||
        program.ops[index + 1].kind != FRK_OP_LINEAR) {
        return {};
    }
    const frk_matrix &matrix = program.ops[index + 1].linear.segments[0].weight;
    size_t pieces =
        matrix.rows * device_row_bytes(matrix.type, matrix.columns) / coming_weights::piece_bytes;
    return {static_cast<const char *>(matrix.data),
            (int32_t)std::min<size_t>(pieces, coming_weights::most_pieces)};
}

route_arguments resolve_route(const pass &p, int32_t index) {
    const frk_route &op = p.device->program->ops[index].route;
    return {p.resolve(op.scores), p.resolve(op.out), op};
}

} // namespace

void enqueue_route(pass &p, int32_t op_index) {
    if (!is_routed_by_experts(p, op_index)) {
        p.launch(route_kernel, p.rows(), threads, 0, resolve_route(p, op_index));
    }
}

void add_expert_needs(const frk_device *device, const frk_program &program,
                      workspace_needs &needs) {
    for (int32_t i = 0; i < program.op_count; i++) {
        const frk_op &op = program.ops[i];
        if (op.kind == FRK_OP_EXPERTS) {
            int32_t rows = std::min(program.max_rows[op.rows], rows_at_once(device, op.experts));
            raise_to(needs.partial_bytes, part_bytes(device, op.experts, rows));
            raise_to(needs.counters, 1);
        }
    }
}

void enqueue_experts(pass &p, int32_t op_index) {
    const frk_experts &op = p.device->program->ops[op_index].experts;
    int32_t at_once = rows_at_once(p.device, op);
    for (int32_t first_row = 0; first_row < p.rows(); first_row += at_once) {
        carver block = {p.device->workspace.partials, 0};
        expert_part part =
            lay_out_part(p.device, op, std::min(at_once, p.rows() - first_row), block);
        part.first_row = first_row;
        part.routing = p.resolve(op.routing);
        part.positions = p.positions();
        if (is_routed_by_experts(p, op_index - 1)) {
            coming_weights coming = weights_after(p, op_index);
            p.launch(route_and_arrange_kernel, 2 * part.rows + (coming.pieces ? coming.blocks : 0),
                     threads, 0, resolve_route(p, op_index - 1), part, p.resolve(op.in), op.norm,
                     p.device->workspace.counters, coming);
        } else {
            p.launch(arrange_kernel, part.sorters + part.rows, threads, 0, part, p.resolve(op.in),
                     op.norm);
        }
        launch_products(p, op, part);
        p.launch(part.results.type == FR_BFLOAT16 ? mix_kernel<true> : mix_kernel<false>,
                 dim3(part.rows, divide_up(op.out.width, 4 * threads)), threads, 0, part,
                 p.resolve(op.residual), op.scale, p.resolve(op.out));
    }
}
