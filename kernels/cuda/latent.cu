// Writing the latent cache, and launching latent attention's kernels in their workspace.
#include "latent.cuh"

namespace {

constexpr int store_threads = FRK_MAX_HEAD_SIZE / 4;

__global__ __launch_bounds__(store_threads) void latent_store_kernel(view in, head_steps steps) {
    let_next_kernel_start();
    row_place place = steps.place_of(blockIdx.x);
    int32_t size = steps.norm.size;
    int32_t first = 4 * threadIdx.x;
    bool turns = (int32_t)threadIdx.x < steps.rope.pairs;
    float frequency = turns ? steps.rope.frequencies[threadIdx.x] : 0;
    float4 gain = steps.norm.gain ? load_four(steps.norm.gain, FR_FLOAT32, first, size - first)
                                  : float4{1, 1, 1, 1};
    wait_for_earlier_kernels();
    if (place.position < 0) {
        return;
    }
    const char *from = in.row(blockIdx.x);
    char *to = steps.destination({}, blockIdx.x, place, 0);
    float4 latent = load_four(from, in.type, first, size - first);
    if (turns) {
        int32_t one = size + (steps.rope.interleaved ? 2 : 1) * threadIdx.x;
        int32_t other = one + (steps.rope.interleaved ? 1 : steps.rope.pairs);
        float a = frk_load(from, in.type, one);
        float b = frk_load(from, in.type, other);
        steps.turn(a, b, place.position, frequency);
        frk_store(to, steps.cache.type, one, a);
        frk_store(to, steps.cache.type, other, b);
    }
    float squares = block_reduce<store_threads>(sum_of_squares(latent), add());
    store_four(to, steps.cache.type, first, size - first,
               latent * rsqrtf(squares / size + steps.norm.epsilon) * gain);
}

struct latent_space {
    float *partials;
    char *vectors;
};

latent_space carve_space(carver &block, const frk_device *device, const frk_cache_group &group,
                         int32_t rows) {
    size_t partial_floats = (size_t)group.heads * (group.latent_size + latent_partial_extra);
    size_t row_elements = (size_t)group.heads * group.head_size;
    return {
        block.take<float>(max_attention_partials * partial_floats),
        block.take<char>(rows * row_elements * frk_type_size(latent_vector_type(device, group)))};
}

} // namespace

void add_latent_needs(const frk_device *device, const frk_program &program,
                      workspace_needs &needs) {
    for (const frk_op *op = program.ops; op < program.ops + program.op_count; op++) {
        if (op->kind == FRK_OP_LATENT_ATTENTION) {
            carver sizing = {};
            carve_space(sizing, device, program.groups[op->latent_attention.cache.group],
                        program.max_rows[op->rows]);
            raise_to(needs.partial_bytes, sizing.used);
        }
    }
}

cudaError_t configure_latent_kernels() {
    cudaError_t result = allow_shared(latent_store_kernel, 0);
    result = result == cudaSuccess ? configure_latent_products() : result;
    return result == cudaSuccess ? configure_latent_attend() : result;
}

void enqueue_latent_store(pass &p, const frk_latent_store &op) {
    frk_head_steps steps = {op.in.width, op.norm, op.rope, FRK_TO_KEYS, op.cache};
    p.launch(latent_store_kernel, p.rows(), store_threads, 0, p.resolve(op.in),
             resolve_head_steps(p, steps));
}

void enqueue_latent_attention(pass &p, const frk_latent_attention &op) {
    const frk_program &program = *p.device->program;
    const frk_cache_group &group = program.groups[op.cache.group];
    carver block = {p.device->workspace.partials, 0};
    latent_space space = carve_space(block, p.device, group, p.rows());
    latent_arguments arguments = {p.resolve(op.queries),
                                  p.resolve(op.out),
                                  resolve_head_steps(p, {2 * op.rope.pairs, {}, op.rope}),
                                  op.expansion,
                                  p.rows(),
                                  group.heads,
                                  group.heads_per_task,
                                  op.key_size,
                                  op.value_size,
                                  group.latent_size,
                                  group.head_size,
                                  op.scale * (float)M_LOG2E,
                                  view_of_cache(p, op.cache, false),
                                  group_in_step(program, p.data, op.cache.group, p.set),
                                  space.vectors,
                                  latent_vector_type(p.device, group),
                                  space.partials};
    launch_absorb(p, arguments);
    launch_latent_attend(p, arguments, p.loads[op.cache.group * FRK_ROW_SET_COUNT + p.set]);
    launch_expand(p, arguments);
}
