// Choosing how a product runs, and the kernels before and after one that is not fused.
#include "blas.cuh"
#include "linear_epilogue.cuh"
#include "packed_steps.cuh"

#include <numeric>

namespace {

constexpr int finishing_rows = 32;
constexpr int32_t max_splits = 8;
constexpr int32_t least_plain_start = 1024; // rows, which must repay a second read of the weights
constexpr int32_t exact_processors = 128; // in place of the real number, on which no bit may depend
constexpr size_t most_partial_bytes = size_t{512} << 20;
// Past this many rows, packed matrices are expanded for cuBLASLt, in parts of about this size.
constexpr int32_t most_packed_rows = 512;
constexpr size_t expansion_bytes = size_t{64} << 20;

// Takes the input's sum of squares and, times the gain, its bfloat16 form. Either may be unwanted.
__global__ __launch_bounds__(staging_threads) void stage_input_kernel(view in, const float *gain,
                                                                      uint16_t *staged,
                                                                      float *square_sums) {
    let_next_kernel_start();
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        prefetch_to_l2(gain, in.width * sizeof(float));
    }
    wait_for_earlier_kernels();
    const char *from = in.row(blockIdx.x);
    float squares = 0;
#pragma unroll 4
    for (int32_t i = 4 * threadIdx.x; i < in.width; i += 4 * staging_threads) {
        float4 x = load_four(from, in.type, i, in.width - i);
        squares += sum_of_squares(x);
        if (staged) {
            store_four(staged + (size_t)blockIdx.x * in.width, FR_BFLOAT16, i, 4,
                       gain ? x * load_four(gain, FR_FLOAT32, i, 4) : x);
        }
    }
    squares = block_reduce<staging_threads>(squares, add());
    if (square_sums && threadIdx.x == 0) {
        square_sums[blockIdx.x] = squares;
    }
}

// With `beside_last`, the kernel before it is no source of its sums, and it need not wait for that.
template <bool adapted>
__global__ __launch_bounds__(linear_threads, adapted ? 3 : 4) void finish_kernel(
    const __grid_constant__ linear_arguments a, int32_t first_row, bool beside_last) {
    __shared__ __align__(16) float sums[sum_capacity];
    __shared__ row_facts facts[tile_rows];
    __shared__ delta_plan plan;
    let_next_kernel_start();
    first_row += blockIdx.y * finishing_rows;
    work_unit unit = find_unit(a, blockIdx.x, first_row, finishing_rows);
    find_row_places(a, unit, facts);
    bool has_deltas = adapted && plan_deltas(a.deltas, a.first_row + first_row, plan);
    if (has_deltas) {
        claim_job(a.deltas, plan.job);
    }
    if (!beside_last || (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1)) {
        wait_for_earlier_kernels();
    }
    if (has_deltas) {
        run_jobs<uint16_t, 3>(a.deltas, plan.job, sums);
    }
    compute_row_scales(a, unit, facts);
    finish_unit<4, 1>(a, unit, sums, facts, false, nullptr, has_deltas ? &plan : nullptr);
}

bool is_packed(const frk_linear &op) { return frk_is_packed(op.segments[0].weight.type); }

bool runs_on_tensor_cores(const frk_device *device, const frk_linear &op) {
    auto suits = [&](const frk_segment &s) {
        return is_packed(op)
                   ? frk_is_packed(s.weight.type) && has_room_for_product(device, s.weight.type)
                   : s.weight.type == FR_BFLOAT16 && starts_on_16_bytes(s.weight.data);
    };
    return device->settings.compute == FR_BFLOAT16 && op.in.width % 8 == 0 &&
           std::all_of(op.segments, op.segments + op.segment_count, suits);
}

bool suits_blas(const frk_device *device, const frk_linear &op, int32_t rows) {
    bool is_long =
        is_packed(op) ? rows > most_packed_rows : rows > tile_rows && !device->has_warpgroups;
    return runs_on_tensor_cores(device, op) && may_use_blas(device) && is_long;
}

int32_t features_expanded_at_once(const frk_matrix &matrix) {
    size_t features = expansion_bytes / (matrix.columns * sizeof(uint16_t));
    int32_t parts = divide_up(matrix.rows, (int32_t)std::max<size_t>(features, 1));
    return (int32_t)frk_round_up(divide_up(matrix.rows, parts), tile_features);
}

// The tensor cores take an input as it is only if it is plain, aligned bfloat16.
bool needs_staging(const frk_device *device, const frk_linear &op) {
    const frk_view &in = op.in;
    return runs_on_tensor_cores(device, op) &&
           (in.type != FR_BFLOAT16 || in.gathered || op.norm.size || !starts_on_16_bytes(in.data) ||
            in.stride % 16 != 0 || in.stride == 0);
}

// The operation that leaves this one its input staged, if any does. Crosses of that input may stand
// between two products, as they stage the rows that they change in the same way.
const frk_op *stager_of(const frk_device *device, const frk_program &program, int32_t index) {
    if (index < 1 || index >= program.op_count || program.ops[index].kind != FRK_OP_LINEAR) {
        return nullptr;
    }
    const frk_op &op = program.ops[index];
    const frk_view &in = op.linear.in;
    if (in.gathered || !needs_staging(device, op.linear)) {
        return nullptr;
    }
    auto makes_input = [&](const frk_op *maker, const frk_view &made) {
        return maker->rows == op.rows && made.data == in.data && made.width == in.width &&
               made.stride == in.stride;
    };
    const frk_op *before = &op - 1;
    if (!op.linear.norm.size) {
        bool is_norm = before->kind == FRK_OP_NORMALISE;
        return is_norm && makes_input(before, before->normalise.out) ? before : nullptr;
    }
    if (before->kind == FRK_OP_ADD_NORM) {
        return makes_input(before, before->add_norm.out) ? before : nullptr;
    }
    while (before > program.ops && before->kind == FRK_OP_CROSS &&
           makes_input(before, before->cross.value)) {
        before--;
    }
    bool is_product = before->kind == FRK_OP_LINEAR && before->linear.epilogue == FRK_RESIDUAL;
    return is_product && makes_input(before, before->linear.segments[0].out) ? before : nullptr;
}

// Whether an operation may stand between two products that share their staged input.
bool leaves_alone(const frk_op &op, const frk_view &in) {
    const frk_view &out = op.kind == FRK_OP_ROUTE ? op.route.out : op.experts.out;
    return (op.kind == FRK_OP_ROUTE || op.kind == FRK_OP_EXPERTS) &&
           (in.data < out.data || in.data >= out.data + out.stride);
}

// The earliest product whose staged input this one can use as it is; perhaps itself.
int32_t first_sharer(const frk_device *device, const frk_program &program, int32_t index) {
    const frk_linear &mine = program.ops[index].linear;
    int32_t before = index - 1;
    while (before >= 0 && leaves_alone(program.ops[before], mine.in)) {
        before--;
    }
    if (before < 0 || program.ops[before].kind != FRK_OP_LINEAR ||
        program.ops[before].rows != program.ops[index].rows) {
        return index;
    }
    const frk_linear &theirs = program.ops[before].linear;
    bool same = mine.norm.size && mine.norm.size == theirs.norm.size &&
                mine.norm.gain == theirs.norm.gain && mine.in.data == theirs.in.data &&
                mine.in.gathered == theirs.in.gathered && runs_on_tensor_cores(device, mine) &&
                runs_on_tensor_cores(device, theirs);
    return same ? first_sharer(device, program, before) : index;
}

// A split has to be worth its start and its partial sums.
int32_t least_steps_per_split(int32_t steps) { return std::max(4, divide_up(steps, max_splits)); }

// All that follows from the matrices alone.
linear_arguments divide_work(const frk_device *device, const frk_linear &op) {
    linear_arguments a = {};
    a.in.width = op.in.width;
    a.epilogue = op.epilogue;
    a.segment_count = op.segment_count;
    a.partial_type = FR_FLOAT32;
    a.unit_features = op.epilogue == FRK_HEADS
                          ? std::lcm(op.segments[0].heads.head_size, tile_features)
                          : tile_features;
    a.sum_rows = sum_capacity / (a.unit_features + sum_padding);
    for (int32_t s = 0; s < op.segment_count; s++) {
        const frk_segment &segment = op.segments[s];
        a.segments[s] = {segment.weight, segment.bias, a.partial_stride, a.units};
        a.units += divide_up(segment.weight.rows, a.unit_features);
        a.partial_stride += (int32_t)frk_round_up(segment.weight.rows, 8);
    }
    if (op.epilogue == FRK_GATED) {
        a.units = divide_up(op.segments[0].weight.rows, tile_features / 2);
    }
    int32_t tiles = a.units * (a.unit_features / tile_features);
    bool on_tensor_cores = runs_on_tensor_cores(device, op);
    int32_t steps = divide_up(op.in.width, on_tensor_cores && is_packed(op) ? packed_step_columns
                                                                            : step_columns);
    int32_t processors =
        device->settings.exact ? exact_processors : device->properties.multiProcessorCount;
    if (on_tensor_cores) {
        // A round number of blocks more often ends their stretches where tiles end.
        int32_t blocks = std::max(processors / 8 * 8, 1) * blocks_per_processor;
        a.steps_per_tile = steps;
        a.steps_per_block =
            std::max(divide_up(tiles * steps, blocks), least_steps_per_split(steps));
        a.splits = divide_up(steps - 1, a.steps_per_block) + 1;
    } else {
        int32_t wanted = std::max(processors / tiles, 1);
        a.split_columns =
            std::max(divide_up(steps, wanted), least_steps_per_split(steps)) * step_columns;
        a.splits = divide_up(op.in.width, a.split_columns);
    }
    return a;
}

void bind_epilogue(const pass &p, int32_t index, linear_arguments &a) {
    const frk_linear &op = p.device->program->ops[index].linear;
    a.activation = op.activation;
    a.residual = p.resolve(op.residual);
    a.scale = op.scale;
    for (int32_t s = 0; s < op.segment_count; s++) {
        a.segments[s].out = p.resolve(op.segments[s].out);
        if (op.epilogue == FRK_HEADS) {
            a.segments[s].heads = resolve_head_steps(p, op.segments[s].heads);
        }
    }
    a.next = handover_from(p, index);
}

void bind_input(pass &p, int32_t index, linear_arguments &a) {
    const frk_linear &op = p.device->program->ops[index].linear;
    a.in = p.resolve(op.in);
    a.gain = op.norm.size ? op.norm.gain : nullptr;
    a.epsilon = op.norm.epsilon;
    int32_t first = first_sharer(p.device, *p.device->program, index);
    p.parity ^= first == index;
    uint16_t *staged =
        needs_staging(p.device, op) ? p.device->workspace.staged_inputs[p.parity] : nullptr;
    float *square_sums = op.norm.size ? p.device->workspace.square_sums[p.parity] : nullptr;
    a.square_sums = square_sums;
    a.sums_per_row = 1;
    if (const frk_op *stager = stager_of(p.device, *p.device->program, first)) {
        bool by_tile = stager->kind == FRK_OP_LINEAR;
        a.sums_per_row = by_tile ? divide_up(a.in.width, tile_features) : 1;
    } else if ((staged || square_sums) && first == index) {
        p.launch(stage_input_kernel, p.rows(), staging_threads, 0, a.in, a.gain, staged,
                 square_sums);
    }
    if (staged) {
        a.in = {reinterpret_cast<char *>(staged), a.in.width * sizeof *staged, nullptr, a.in.width,
                FR_BFLOAT16};
        a.gain = nullptr;
    }
}

bool has_sites(const frk_linear &op) {
    return std::any_of(op.segments, op.segments + op.segment_count,
                       [](const frk_segment &s) { return s.site != 0; });
}

// Deltas take the input as the product does, so the norm's scale comes after them too.
void bind_deltas(const pass &p, int32_t index, linear_arguments &a) {
    const frk_linear &op = p.device->program->ops[index].linear;
    if (!p.has_adapted_rows() || !has_sites(op)) {
        return;
    }
    delta_arguments &d = a.deltas = deltas_of(p, index, a.in, op.segment_count);
    d.gain = a.gain;
    d.on_tensor_cores = runs_on_tensor_cores(p.device, op);
    for (int32_t s = 0; s < op.segment_count; s++) {
        d.sites[s] = op.segments[s].site;
        d.outputs[s] = op.segments[s].weight.rows;
    }
}

fr_status run_blas_into(pass &p, const linear_arguments &a, const frk_matrix &matrix,
                        int32_t first_partial, fr_error *error) {
    blas_product product = {matrix,
                            a.in.data + a.first_row * a.in.stride,
                            (int64_t)(a.in.stride / sizeof(uint16_t)),
                            a.row_count,
                            static_cast<char *>(a.partials) +
                                first_partial * frk_type_size(a.partial_type),
                            a.partial_stride,
                            a.partial_type};
    p.follows_kernel = false;
    return run_blas(p.device, product, error);
}

fr_status expand_and_multiply(pass &p, const linear_arguments &a, const frk_matrix &matrix,
                              int32_t first_partial, fr_error *error) {
    int32_t at_once = features_expanded_at_once(matrix);
    for (int32_t first = 0; first < matrix.rows; first += at_once) {
        frk_matrix part = {matrix_row(matrix, first), std::min(at_once, matrix.rows - first),
                           matrix.columns, matrix.type};
        launch_expansion(p, part, p.device->workspace.expanded);
        part = {p.device->workspace.expanded, part.rows, part.columns, FR_BFLOAT16};
        FR_TRY(run_blas_into(p, a, part, first_partial + first, error));
    }
    return FR_OK;
}

// One call for each run of plain matrices that lie end to end.
fr_status multiply_with_blas(pass &p, const linear_arguments &a, fr_error *error) {
    for (int32_t s = 0; s < a.segment_count;) {
        const segment_arguments &first = a.segments[s++];
        frk_matrix joined = first.weight;
        if (frk_is_packed(joined.type)) {
            FR_TRY(expand_and_multiply(p, a, joined, first.first_partial, error));
            continue;
        }
        while (s < a.segment_count && joined.rows % 8 == 0 &&
               a.segments[s].weight.data == matrix_row(joined, joined.rows)) {
            joined.rows += a.segments[s++].weight.rows;
        }
        FR_TRY(run_blas_into(p, a, joined, first.first_partial, error));
    }
    return FR_OK;
}

size_t partial_bytes_per_row(const linear_arguments &a) {
    return (size_t)a.splits * a.partial_stride * frk_type_size(a.partial_type);
}

// A result that is about to be rounded anyway can travel in half the bytes.
bool ends_as_bfloat16(const linear_arguments &a) {
    const segment_arguments *end = a.segments + (a.epilogue == FRK_HEADS ? a.segment_count : 1);
    return std::all_of(a.segments, end, [](const segment_arguments &s) {
        return (s.heads.table_starts ? s.heads.cache.type : s.out.type) == FR_BFLOAT16;
    });
}

// Calls run(arguments) for about equal parts of the rows, each with room for its partial sums.
template <typename Run>
fr_status for_each_launch(const pass &p, linear_arguments a, Run run) {
    int32_t tiles = divide_up(a.row_count, tile_rows);
    size_t room = p.device->workspace.partial_bytes / partial_bytes_per_row(a) / tile_rows;
    int32_t parts = divide_up(tiles, (int32_t)std::min<size_t>(room, tiles));
    for (int32_t end = a.first_row + a.row_count; a.first_row < end; a.first_row += a.row_count) {
        a.row_count = std::min(end - a.first_row, divide_up(tiles, parts) * tile_rows);
        FR_TRY(run(a));
    }
    return FR_OK;
}

// A long step may have a few adapted rows at its end. They take the longest, so they go first.
void launch_finish(pass &p, const linear_arguments &a) {
    int32_t blocks = divide_up(a.row_count, finishing_rows);
    int32_t plain_rows = std::max(a.deltas.first_row - a.first_row, 0);
    int32_t plain = a.deltas.progress ? std::min(plain_rows / finishing_rows, blocks) : blocks;
    bool beside_last = plain < blocks && !p.follows_kernel;
    if (plain < blocks) {
        p.launch(finish_kernel<true>, dim3(a.units, blocks - plain), linear_threads, 0, a,
                 plain * finishing_rows, false);
    }
    if (plain > 0) {
        p.launch(finish_kernel<false>, dim3(a.units, plain), linear_threads, 0, a, 0, beside_last);
    }
}

bool has_no_epilogue(const linear_arguments &a) {
    const segment_arguments &only = a.segments[0];
    return a.epilogue == FRK_PLAIN && a.activation == FR_IDENTITY && !only.bias && !a.square_sums &&
           !a.deltas.progress && starts_on_16_bytes(only.out.data) && only.out.stride % 16 == 0;
}

fr_status enqueue_with_blas(pass &p, linear_arguments whole, fr_error *error) {
    if (has_no_epilogue(whole)) {
        const view &out = whole.segments[0].out;
        whole.partials = out.data;
        whole.partial_type = out.type;
        whole.partial_stride = (int32_t)(out.stride / frk_type_size(out.type));
        return multiply_with_blas(p, whole, error);
    }
    whole.splits = 1;
    whole.steps_per_block = 0;
    whole.partial_type = ends_as_bfloat16(whole) ? FR_BFLOAT16 : FR_FLOAT32;
    return for_each_launch(p, whole, [&](const linear_arguments &a) -> fr_status {
        FR_TRY(multiply_with_blas(p, a, error));
        launch_finish(p, a);
        return FR_OK;
    });
}

// Exact mode adds deltas to each split's sums, which only the kernel for few rows does.
bool suits_wide_kernel(const pass &p, const frk_linear &op, const linear_arguments &a) {
    return p.device->has_warpgroups && runs_on_tensor_cores(p.device, op) && !is_packed(op) &&
           a.row_count > tile_rows && !(p.device->settings.exact && a.deltas.progress);
}

fr_status enqueue_wide(pass &p, linear_arguments whole) {
    whole.splits = 1;
    bool may_round = !p.device->settings.exact && ends_as_bfloat16(whole);
    whole.partial_type = may_round ? FR_BFLOAT16 : FR_FLOAT32;
    return for_each_launch(p, whole, [&](linear_arguments a) {
        if (!launch_wide_product(p, a)) {
            launch_finish(p, a);
        }
        return FR_OK;
    });
}

// Deltas cost the wide kernel a second one, which a long start without any is spared.
void enqueue_plain_start(pass &p, const frk_linear &op, linear_arguments &rest) {
    linear_arguments start = rest;
    start.row_count = rest.deltas.first_row / delta_window * delta_window;
    start.deltas = {};
    if (start.row_count >= least_plain_start && suits_wide_kernel(p, op, start)) {
        enqueue_wide(p, start);
        rest.first_row = start.row_count;
        rest.row_count -= start.row_count;
    }
}

bool suits_narrow_kernel(const pass &p, const frk_linear &op, const linear_arguments &a) {
    return p.device->has_warpgroups && runs_on_tensor_cores(p.device, op) &&
           p.rows() <= narrow_rows && !p.device->settings.exact && !a.deltas.progress;
}

} // namespace

cudaError_t configure_linear_kernels(const frk_device *device) {
    cudaError_t result = configure_plain_products(device);
    result = result == cudaSuccess ? configure_packed_products(device) : result;
    if (device->has_warpgroups) {
        result = result == cudaSuccess ? configure_narrow_products(device) : result;
        result = result == cudaSuccess ? configure_wide_products() : result;
    }
    return result;
}

handover handover_from(const pass &p, int32_t op_index) {
    const frk_program &program = *p.device->program;
    int32_t next = op_index + 1;
    while (next < program.op_count && program.ops[next].kind == FRK_OP_CROSS) {
        next++;
    }
    if (!stager_of(p.device, program, next)) {
        return {};
    }
    return {p.device->workspace.staged_inputs[!p.parity], program.ops[next].linear.norm.gain,
            p.device->workspace.square_sums[!p.parity]};
}

void add_linear_needs(const frk_device *device, const frk_program &program,
                      workspace_needs &needs) {
    for (int32_t i = 0; i < program.op_count; i++) {
        int32_t most_rows = program.max_rows[program.ops[i].rows];
        if (program.ops[i].kind == FRK_OP_CROSS) {
            raise_to(needs.lowered_bytes, lowered_bytes(device, most_rows, 1));
        }
        if (program.ops[i].kind != FRK_OP_LINEAR) {
            continue;
        }
        const frk_linear &op = program.ops[i].linear;
        size_t rows = frk_round_up(most_rows, tile_rows);
        linear_arguments a = divide_work(device, op);
        needs.blas = needs.blas || suits_blas(device, op, most_rows);
        raise_to(needs.counters, a.units * (rows / tile_rows));
        raise_to(needs.partial_bytes, tile_rows * partial_bytes_per_row(a));
        raise_to(needs.partial_bytes,
                 std::min(rows * partial_bytes_per_row(a), most_partial_bytes));
        raise_to(needs.staged_elements, needs_staging(device, op) ? rows * op.in.width : 0);
        raise_to(needs.square_sums, rows * divide_up(op.in.width, tile_features));
        raise_to(needs.lowered_bytes,
                 lowered_bytes(device, most_rows, has_sites(op) ? op.segment_count : 0));
        for (int32_t s = 0;
             is_packed(op) && suits_blas(device, op, most_rows) && s < op.segment_count; s++) {
            raise_to(needs.expanded_elements,
                     (size_t)features_expanded_at_once(op.segments[s].weight) * op.in.width);
        }
    }
}

fr_status enqueue_linear(pass &p, int32_t op_index, fr_error *error) {
    const frk_linear &op = p.device->program->ops[op_index].linear;
    bool on_tensor_cores = runs_on_tensor_cores(p.device, op);
    linear_arguments whole = divide_work(p.device, op);
    bind_input(p, op_index, whole);
    bind_epilogue(p, op_index, whole);
    bind_deltas(p, op_index, whole);
    whole.partials = p.device->workspace.partials;
    whole.counters = p.device->workspace.counters;
    whole.row_count = p.rows();
    enqueue_plain_start(p, op, whole);
    if (suits_wide_kernel(p, op, whole)) {
        return enqueue_wide(p, whole);
    }
    if (suits_narrow_kernel(p, op, whole) && try_narrow_product(p, whole)) {
        return FR_OK;
    }
    if (suits_blas(p.device, op, p.rows()) && find_blas(p.device)) {
        fr_error cause;
        fr_status status = enqueue_with_blas(p, whole, &cause);
        if (status != FR_UNSUPPORTED) {
            return status == FR_OK ? status : FR_FAIL(error, status, "%s", cause.message);
        }
    }
    return for_each_launch(p, whole, [&](const linear_arguments &a) {
        if (on_tensor_cores && is_packed(op)) {
            launch_packed_product(p, a);
        } else if (on_tensor_cores) {
            launch_plain_product(p, a);
        } else {
            launch_general_product(p, a);
            launch_finish(p, a);
        }
        return FR_OK;
    });
}
