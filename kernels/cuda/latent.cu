// Writing the latent cache, and dividing a step's latent attention among kernels and blocks.
#include "latent.cuh"

#include <cmath>

namespace {

constexpr int store_threads = FRK_MAX_HEAD_SIZE / 4;
constexpr int32_t never_split = 1 << 30;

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

fr_dtype vector_type(const frk_device *device, const frk_cache_group &group) {
    bool on_tensor_cores = device->settings.compute == FR_BFLOAT16 && group.type == FR_BFLOAT16;
    return on_tensor_cores ? FR_BFLOAT16 : FR_FLOAT32;
}

struct latent_space {
    float *partials;
    char *vectors;
};

latent_space carve_space(carver &block, const frk_device *device, const frk_cache_group &group,
                         int32_t rows) {
    size_t partial_floats = (size_t)group.heads * (group.latent_size + latent_partial_extra);
    size_t row_elements = (size_t)group.heads * group.head_size;
    return {block.take<float>(max_attention_partials * partial_floats),
            block.take<char>(rows * row_elements * frk_type_size(vector_type(device, group)))};
}

class latent_planner {
  public:
    latent_planner(const frk_device *device, const frk_cache_group &group, const frk_row *rows,
                   int32_t count, const group_data &work)
        : group(group), rows(rows), count(count), work(work),
          processors(device->properties.multiProcessorCount),
          fixed(device->settings.exact || group.split_is_fixed) {
        // The prefill kernel cannot share out its keys, so with few tiles it leaves the GPU idle.
        int64_t tiles = 0;
        for_each_run([&](int32_t, int32_t length) { tiles += tiles_of(length); });
        prefills = !fixed && vector_type(device, group) == FR_BFLOAT16 && 3 * tiles >= processors;
    }

    int32_t write_decode_items() const {
        int64_t total_keys = 0;
        int32_t items = 0;
        for_each_decode_row([&](int32_t row) {
            total_keys += rows[row].position + 1;
            items++;
        });
        decode_item *first_piece = work.decode_items;
        int32_t partials = 0;
        for_each_decode_row([&](int32_t row) {
            int32_t keys = rows[row].position + 1;
            int32_t length = fixed ? group.split_tokens : piece_length(keys, total_keys);
            // Without room for partial results, one block takes the pieces in turn, to the same
            // bits.
            length = partials + divide_up(keys, length) > max_attention_partials ? keys : length;
            decode_item item = {};
            item.row = row;
            item.table_start = work.table_starts[row];
            item.split = fixed ? group.split_tokens : never_split;
            item.first_partial = partials;
            item.count = divide_up(keys, length);
            for (; item.index < item.count; item.index++) {
                item.begin = item.index * length;
                item.end = std::min(keys, item.begin + length);
                (item.index == 0 ? *first_piece++ : work.decode_items[items++]) = item;
            }
            partials += item.count > 1 ? item.count : 0;
        });
        return *work.decode_count = items;
    }

    // The tiles with the most keys go first, so that the last blocks to start are short.
    int32_t write_prefill_items() const {
        int32_t items = 0;
        for_each_run([&](int32_t first, int32_t length) {
            for (int32_t tile = (prefills ? tiles_of(length) : 0) - 1; tile >= 0; tile--) {
                work.prefill_items[items++] = {first, length, rows[first].position,
                                               work.table_starts[first], tile * prefill_tile_pairs};
            }
        });
        return items;
    }

  private:
    template <typename Visit>
    void for_each_run(Visit visit) const {
        for (int32_t first = 0, end = 0; first < count; first = end) {
            do {
                end++;
            } while (end < count && frk_continues_run(rows, end));
            visit(first, end - first);
        }
    }

    template <typename Visit>
    void for_each_decode_row(Visit visit) const {
        for_each_run([&](int32_t first, int32_t length) {
            for (int32_t i = 0; (!prefills || tiles_of(length) == 0) && i < length; i++) {
                visit(first + i);
            }
        });
    }

    int32_t tiles_of(int32_t run) const {
        return run > max_decode_run ? divide_up(run * group.heads, prefill_tile_pairs) : 0;
    }

    // Aims at one wave of equal blocks. The square root balances a piece against the merging.
    int32_t piece_length(int32_t keys, int64_t total_keys) const {
        int64_t of_wave = total_keys * (group.heads / group.heads_per_task) /
                          (latent_blocks_per_processor * processors);
        int64_t share = std::max({of_wave, (int64_t)std::sqrt(2.0 * keys), int64_t{32}});
        int32_t pieces = (int32_t)std::max<int64_t>(1, keys / share);
        return (int32_t)frk_round_up(divide_up(keys, pieces), latent_tile_keys);
    }

    const frk_cache_group &group;
    const frk_row *rows;
    int32_t count;
    const group_data &work;
    int32_t processors;
    bool fixed;
    bool prefills;
};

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

attention_load plan_latent_attention(const frk_device *device, const frk_cache_group &group,
                                     const frk_row *rows, int32_t count, const group_data &work) {
    latent_planner planner(device, group, rows, count, work);
    return {planner.write_decode_items(), planner.write_prefill_items()};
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
                                  vector_type(p.device, group),
                                  space.partials};
    launch_absorb(p, arguments);
    launch_latent_attend(p, arguments, p.loads[op.cache.group * FRK_ROW_SET_COUNT + p.set]);
    launch_expand(p, arguments);
}
