// Attention for one query row. A block takes one item for the heads of one task. Its warps take
// turns at the tiles of 16 keys in a piece, and each streams its own; their
// results merge into the piece's, and the pieces' fold together in order.
//
// In a step with shadow rows, an item can have two rows, which share each read of the cache. With a
// fixed split, each gets the bits that it would get alone.
#include "attention_stream.cuh"

namespace {

// The heads of one job: its row's in the task, and then its twin's.
template <bool twins>
struct job_heads {
    const attention_arguments &a;
    const decode_item &item;

    __device__ int32_t count() const {
        return (twins && item.twin >= 0 ? 2 : 1) * a.heads_per_task;
    }
    __device__ bool is_twins(int head) const { return twins && head >= a.heads_per_task; }
    __device__ int32_t row_of(int head) const { return is_twins(head) ? item.twin : item.row; }
    __device__ int in_task(int head) const {
        return is_twins(head) ? head - a.heads_per_task : head;
    }
};

// A weighted sum of values, with weights relative to the highest score.
template <int size>
struct head_state {
    float values[size / 32]; // elements lane, lane + 32, ...
    float highest;
    float weight;

    __device__ static head_state empty() { return {{}, no_score, 0}; }

    __device__ static head_state load(const float *from, int32_t head_size) {
        head_state state = {{}, from[head_size], from[head_size + 1]};
#pragma unroll
        for (int i = 0; i < size / 32; i++) {
            int element = i * 32 + threadIdx.x % 32;
            state.values[i] = element < head_size ? from[element] : 0;
        }
        return state;
    }

    template <typename Store>
    __device__ void for_each_value(int32_t head_size, Store store) const {
#pragma unroll
        for (int i = 0; i < size / 32; i++) {
            int element = i * 32 + threadIdx.x % 32;
            if (element < head_size) {
                store(element, values[i]);
            }
        }
    }

    __device__ void save(float *to, int32_t head_size) const {
        for_each_value(head_size, [&](int element, float value) { to[element] = value; });
        if (threadIdx.x % 32 == 0) {
            to[head_size] = highest;
            to[head_size + 1] = weight;
        }
    }

    __device__ void finish(char *row, fr_dtype type, int32_t first, int32_t head_size) const {
        float scale = 1 / weight;
        if (type == FR_FLOAT32) {
            float *to = reinterpret_cast<float *>(row) + first;
            for_each_value(head_size,
                           [&](int element, float value) { to[element] = value * scale; });
        } else {
            auto *to = reinterpret_cast<__nv_bfloat16 *>(row) + first;
            for_each_value(head_size,
                           [&](int element, float value) { to[element] = value * scale; });
        }
    }

    __device__ void fold(const head_state &next) {
        fold_factors factors(highest, next.highest);
#pragma unroll
        for (int i = 0; i < size / 32; i++) {
            values[i] = factors.of(values[i], next.values[i]);
        }
        weight = factors.of(weight, next.weight);
        highest = factors.top;
    }
};

template <int size, int heads>
struct head_states {
    head_state<size> of[heads];
};

template <int heads>
struct first_pieces {
    const float *of[heads];
};

// Folds each head's saved states in order, with many to one trip to memory. Lane i fetches the two
// scalars of the i-th. Inlined, its offsets would be computed early and crowd out the main loop.
template <int size, int heads>
__device__ __noinline__ head_states<size, heads>
fold_pieces(first_pieces<heads> firsts, int32_t stride, int32_t count, int32_t head_size) {
    constexpr int together = (size <= 128 ? 16 : size == 256 ? 12 : 6) / heads;
    int lane = threadIdx.x % 32;
    head_states<size, heads> totals;
#pragma unroll
    for (int h = 0; h < heads; h++) {
        totals.of[h] = head_state<size>::empty();
    }
#pragma unroll 1
    for (int32_t done = 0; done < count; done += together) {
        float2 scalars[heads];
        head_state<size> pieces[heads][together];
#pragma unroll
        for (int h = 0; h < heads; h++) {
            const float *from = firsts.of[h] + min(done + lane, count - 1) * stride + head_size;
            scalars[h] = {from[0], from[1]};
#pragma unroll
            for (int i = 0; i < together * size / 32; i++) {
                int piece = i / (size / 32), part = i % (size / 32);
                pieces[h][piece].values[part] = firsts.of[h][min(done + piece, count - 1) * stride +
                                                             min(part * 32 + lane, head_size - 1)];
            }
        }
#pragma unroll
        for (int i = 0; i < together * heads; i++) {
            head_state<size> &next = pieces[i % heads][i / heads];
            next.highest = __shfl_sync(whole_warp, scalars[i % heads].x, i / heads);
            next.weight = __shfl_sync(whole_warp, scalars[i % heads].y, i / heads);
            if (done + i / heads < count) {
                totals.of[i % heads].fold(next);
            }
        }
    }
    return totals;
}

// A warp's part of shared memory, which holds its ring and then its results.
__host__ __device__ inline int warp_bytes(int ring_bytes, int32_t heads, int32_t head_size) {
    int results = (int)frk_round_up(heads * (head_size + partial_extra) * sizeof(float), 16);
    return results > ring_bytes ? results : ring_bytes;
}

// Scores are Q K^T with the heads as rows, which leaves the weights laid out as the right operand
// of V^T P^T. A dot product does not care about the order of its terms, so each lane loads 16
// adjacent bytes and they count as whichever columns the instruction expects of it. The heads
// come in one or two octets.
template <int size, int warps, int octets, bool twins>
__device__ void attend_on_tensor_cores(const attention_arguments &a, const key_range &range,
                                       tile_stream<size, warps> &stream, const uint4 *queries,
                                       const job_heads<twins> &heads, float *results) {
    constexpr int span = tile_stream<size, warps>::span;
    int g = threadIdx.x % 32 / 4;
    int t = threadIdx.x % 4;
    float sums[octets][size / 16][4] = {};
    float highest[2] = {no_score, no_score};
    float weight[octets] = {};
    for (; stream.tile < range.end; stream.advance()) {
        float scores[2][4] = {};
#pragma unroll
        for (int first = 0; first < size; first += span) {
            uint4 keys[span / 16];
            stream.take(first / span, keys);
#pragma unroll
            for (int i = 0; i < span / 16; i++) {
                uint32_t entry = (first / 32 + i / 2) * 32 + threadIdx.x % 32;
                uint4 q = queries[entry];
                uint4 lower = octets > 1 ? queries[size + entry] : uint4{};
                uint4 k = keys[i];
                multiply_add(scores[i % 2], {q.x, lower.x, q.y, lower.y}, k.x, k.y);
                multiply_add(scores[i % 2], {q.z, lower.z, q.w, lower.w}, k.z, k.w);
            }
        }

        uint32_t near[octets];
        uint32_t far[octets];
        float decays[octets][2];
#pragma unroll
        for (int r = 0; r < octets; r++) {
            float p[] = {scores[0][2 * r], scores[0][2 * r + 1], scores[1][2 * r],
                         scores[1][2 * r + 1]};
            a.turn_into_scores(p);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int32_t key = stream.tile + 2 * t + i % 2 + i / 2 * 8;
                p[i] = key >= range.begin && key < range.end ? p[i] : -INFINITY;
            }
            float decay = weigh_four(p, highest[r], weight[r]);
            near[r] = pack_bfloat16(p[0], p[1]);
            far[r] = pack_bfloat16(p[2], p[3]);
            decays[r][0] = __shfl_sync(whole_warp, decay, 8 * t);
            decays[r][1] = __shfl_sync(whole_warp, decay, 8 * t + 4);
        }
#pragma unroll
        for (int first = 0; first < size; first += span) {
            uint4 values[span / 16];
            stream.take((size + first) / span, values);
#pragma unroll
            for (int i = 0; i < span / 16; i++) {
                auto word = [&](int key) {
                    const uint4 &v = values[i / 4 * 4 + key];
                    return i % 4 == 0 ? v.x : i % 4 == 1 ? v.y : i % 4 == 2 ? v.z : v.w;
                };
                uint4 transposed = {
                    __byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
                    __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
#pragma unroll
                for (int r = 0; r < octets; r++) {
                    float(&sum)[4] = sums[r][first / 16 + i];
#pragma unroll
                    for (int j = 0; j < 4; j++) {
                        sum[j] *= decays[r][j % 2];
                    }
                    multiply_add(sum, transposed, near[r], far[r]);
                }
            }
        }
    }

    __syncwarp();
    int32_t stride = a.head_size + partial_extra;
#pragma unroll
    for (int r = 0; r < octets; r++, results += 8 * stride) {
        weight[r] = warp_reduce<4>(weight[r], add());
        if (t == 0 && 8 * r + g < heads.count()) {
            results[g * stride + a.head_size] = highest[r];
            results[g * stride + a.head_size + 1] = weight[r];
        }
#pragma unroll
        for (int i = 0; i < size / 16; i++) {
            int element = i / 4 * 64 + g * 8 + i % 4 * 2;
#pragma unroll
            for (int h = 0; h < 2; h++) {
                if (element < a.head_size && 8 * r + 2 * t + h < heads.count()) {
                    *reinterpret_cast<float2 *>(results + (2 * t + h) * stride +
                                                element) = {sums[r][i][h], sums[r][i][h + 2]};
                }
            }
        }
    }
}

// In float32, for any type of cache.
template <int size, int warps>
__device__ void attend_in_float32(const attention_arguments &a, const key_range &range, int32_t row,
                                  int32_t first_head, float *results) {
    auto element_of = [&](const char *vector, fr_dtype type, int i) {
        int element = i * 32 + threadIdx.x % 32;
        return element < a.head_size ? frk_load(vector, type, element) : 0;
    };
    for (int32_t h = 0; h < a.heads_per_task; h++) {
        const char *query_row =
            a.queries.row(row) + (first_head + h) * a.head_size * frk_type_size(a.queries.type);
        float query[size / 32];
#pragma unroll
        for (int i = 0; i < size / 32; i++) {
            query[i] = element_of(query_row, a.queries.type, i);
        }
        auto state = head_state<size>::empty();
        for (int32_t key = range.begin + threadIdx.x / 32; key < range.end; key += warps) {
            const char *stored = range.head + a.keys.offset(range.table_start, key);
            head_state<size> one = {{}, 0, 1};
#pragma unroll
            for (int i = 0; i < size / 32; i++) {
                one.highest = fmaf(query[i], element_of(stored, a.keys.type, i), one.highest);
                one.values[i] = element_of(stored + a.to_values, a.keys.type, i);
            }
            one.highest = a.score(warp_reduce(one.highest, add()));
            state.fold(one);
        }
        state.save(results + h * (a.head_size + partial_extra), a.head_size);
    }
}

// Entry [octet][element / 32][lane] holds what that lane multiplies; heads past the job's are zero.
template <int size, int threads, int octets, bool twins>
__device__ void stage_queries(const attention_arguments &a, const job_heads<twins> &heads,
                              int32_t first_head, uint4 *queries) {
#pragma unroll
    for (int i = threadIdx.x; i < octets * size; i += threads) {
        int octet = octets > 1 ? i / size : 0;
        int head = octet * 8 + i % 32 / 4;
        int element = i / 32 * 32 + i % 4 * 8 - octet * size;
        queries[i] =
            head < heads.count() && element < a.head_size
                ? load_query_chunk(a.queries, heads.row_of(head),
                                   (first_head + heads.in_task(head)) * a.head_size + element)
                : uint4{};
    }
}

// Older keys do not depend on the kernel before, so they can be on their way while it finishes.
template <int threads>
__device__ void prefetch_first_keys(const attention_arguments &a, const key_range &range) {
    int32_t key = range.begin + threadIdx.x;
    if (key < range.end) {
        const char *stored = range.head + a.keys.offset(range.table_start, key);
        for (int32_t line = 0; line < a.keys.token_bytes; line += 128) {
            prefetch_line(stored + line);
            prefetch_line(stored + a.to_values + line);
        }
    }
}

__host__ __device__ constexpr int resident_blocks(int size, int warps) {
    return decode_blocks_per_processor * decode_warps(size) / warps;
}

template <int size, int warps, bool on_tensor_cores, bool twins = false, int octets = 1>
__global__ __launch_bounds__(warps * 32, resident_blocks(size, warps)) void decode_kernel(
    const __grid_constant__ attention_arguments a) {
    using state = head_state<size>;
    constexpr int heads_per_warp = octets * FRK_MAX_HEADS_PER_TASK / warps;
    extern __shared__ __align__(128) char shared[];
    __shared__ uint4 queries[octets * size];

    int warp = threadIdx.x / 32;
    int32_t stride = a.head_size + partial_extra;
    int32_t tasks = a.heads / a.heads_per_task;
    for_each_decode_job(a.work, tasks, [&](decode_item item, int32_t job, int32_t jobs) {
        int32_t first_head = job % tasks * a.heads_per_task;
        job_heads<twins> heads = {a, item};
        auto for_each_of_my_heads = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < heads_per_warp; i++) {
                if (i * warps + warp < heads.count()) {
                    visit(i, i * warps + warp);
                }
            }
        };
        key_range range = {a.keys.first_head + first_head / a.group_heads * a.keys.head_bytes,
                           item.table_start, item.begin, item.end};
        // A full first wave's hints would hold up the kernel before it.
        if (2 * jobs < a.wave || job >= a.wave) {
            prefetch_first_keys<warps * 32>(a, range);
        }
        int part = warp_bytes(on_tensor_cores ? tile_stream<size, warps>::ring_bytes : 0,
                              heads.count(), a.head_size);
        auto results = [&](int of_warp) {
            return reinterpret_cast<float *>(shared + of_warp * part);
        };
        state total[heads_per_warp];
        for_each_of_my_heads([&](int i, int) { total[i] = state::empty(); });
        for (; range.begin < item.end; range.begin = range.end) {
            range.end = min(item.end, (range.begin / item.split + 1) * item.split);
            __syncthreads();
            if constexpr (on_tensor_cores) {
                tile_stream<size, warps> stream(a, range, shared + warp * part);
                wait_for_earlier_kernels();
                stream.start();
                if (range.begin == item.begin) {
                    stage_queries<size, warps * 32, octets>(a, heads, first_head, queries);
                    __syncthreads();
                }
                attend_on_tensor_cores<size, warps, octets>(a, range, stream, queries, heads,
                                                            results(warp));
            } else {
                wait_for_earlier_kernels();
                attend_in_float32<size, warps>(a, range, item.row, first_head, results(warp));
            }
            __syncthreads();
            for_each_of_my_heads([&](int i, int head) {
                state piece = state::load(results(0) + head * stride, a.head_size);
#pragma unroll
                for (int other = 1; other < warps; other++) {
                    piece.fold(state::load(results(other) + head * stride, a.head_size));
                }
                total[i].fold(piece);
            });
            if (warps < decode_warps(size)) { // no item has a second piece
                break;
            }
        }
        if (item.count > 1) {
            auto partial = [&](int32_t index, int head) {
                index += heads.is_twins(head) ? item.count : 0;
                return a.partials + ((size_t)(item.first_partial + index) * a.heads + first_head +
                                     heads.in_task(head)) *
                                        stride;
            };
            for_each_of_my_heads(
                [&](int i, int head) { total[i].save(partial(item.index, head), a.head_size); });
            if (!arrives_last(a.counters + item.first_partial * tasks + job % tasks, 1,
                              item.count)) {
                return;
            }
            first_pieces<heads_per_warp> firsts;
#pragma unroll
            for (int i = 0; i < heads_per_warp; i++) {
                firsts.of[i] = partial(0, min(i * warps + warp, heads.count() - 1));
            }
            if (warp < heads.count()) {
                auto folded = fold_pieces<size>(firsts, a.heads * stride, item.count, a.head_size);
                for_each_of_my_heads([&](int i, int) { total[i] = folded.of[i]; });
            }
        }
        for_each_of_my_heads([&](int i, int head) {
            total[i].finish(a.out.row(heads.row_of(head)), a.out.type,
                            (first_head + heads.in_task(head)) * a.head_size, a.head_size);
        });
    });
}

using decode_function = void (*)(attention_arguments);

struct variant {
    decode_function kernels[2];   // in float32, and on tensor cores
    decode_function for_twins[2]; // by octets; only small heads leave the registers for two
    decode_function slim;         // with half the warps; it gains nothing for large heads
    int size;
    int warps;
    int ring_bytes;

    size_t most_shared_bytes(int octets) const {
        return warps * warp_bytes(ring_bytes, octets * FRK_MAX_HEADS_PER_TASK, size);
    }
};

template <int size, int warps = decode_warps(size)>
constexpr variant make_variant() {
    variant made = {{decode_kernel<size, warps, false>, decode_kernel<size, warps, true>},
                    {decode_kernel<size, warps, true, true>},
                    nullptr,
                    size,
                    warps,
                    tile_stream<size, warps>::ring_bytes};
    if constexpr (size == 64) {
        made.for_twins[1] = decode_kernel<size, warps, true, true, 2>;
    }
    if constexpr (size <= 128) {
        made.slim = decode_kernel<size, warps / 2, true>;
    }
    return made;
}

const variant variants[] = {make_variant<64>(), make_variant<128>(), make_variant<256>(),
                            make_variant<512>()};

// Null if twins go apart. Two octets save reads but take about 4 us longer, which a few rows lose
// by. The count may be real or padded, since padding takes none from 4 rows or fewer to more.
decode_function kernel_for_twins(const frk_device *device, const frk_cache_group &group,
                                 int32_t rows) {
    bool two_octets = 2 * group.heads_per_task > 8;
    bool suits = runs_on_tensor_cores(device, group) && (!two_octets || rows > 4);
    return suits ? variants[size_class(group.head_size)].for_twins[two_octets] : nullptr;
}

int32_t wave_of(const frk_device *device, bool slim) {
    return (slim ? 2 : 1) * decode_blocks_per_processor * device->properties.multiProcessorCount;
}

// Memory idles while a block starts and merges. So where there are jobs for more than a wave,
// twice as many blocks run at once, which seldom all do that together.
bool takes_slim_blocks(const frk_device *device, const frk_cache_group &group, int32_t rows) {
    int32_t jobs = rows * (group.heads / group.heads_per_task);
    return runs_on_tensor_cores(device, group) && !has_fixed_split(device, group) &&
           variants[size_class(group.head_size)].slim && 2 * jobs >= 3 * wave_of(device, false);
}

} // namespace

cudaError_t configure_decode_kernels() {
    cudaError_t result = cudaSuccess;
    for (const variant &each : variants) {
        size_t bytes = each.most_shared_bytes(1);
        for (auto kernel : each.kernels) {
            result = result == cudaSuccess ? allow_shared(kernel, bytes) : result;
        }
        result = result == cudaSuccess && each.slim ? allow_shared(each.slim, bytes) : result;
        for (int i = 0; i < 2 && each.for_twins[i]; i++) {
            bytes = each.most_shared_bytes(i + 1);
            result = result == cudaSuccess ? allow_shared(each.for_twins[i], bytes) : result;
        }
    }
    return result;
}

bool decodes_twins_together(const frk_device *device, const frk_cache_group &group, int32_t rows) {
    return kernel_for_twins(device, group, rows) != nullptr;
}

int32_t decode_wave(const frk_device *device, const frk_cache_group &group, int32_t rows) {
    return wave_of(device, takes_slim_blocks(device, group, rows));
}

void launch_decode(pass &p, const frk_cache_group &group, attention_arguments a, int32_t items) {
    const variant &chosen = variants[size_class(a.head_size)];
    decode_function for_twins =
        p.data.kind == shadowed_step ? kernel_for_twins(p.device, group, p.rows()) : nullptr;
    int32_t rows = items == any_decode_items ? p.rows() : std::min(items, p.rows());
    bool slim = !for_twins && takes_slim_blocks(p.device, group, rows);
    int warps = slim ? chosen.warps / 2 : chosen.warps;
    a.wave = wave_of(p.device, slim);
    // The blocks share out however many items the device finds. An idle block is not free: it
    // queues for a place behind the busy ones, and the next kernel cannot start before it has.
    int32_t tasks = a.heads / a.heads_per_task;
    int32_t blocks = items == any_decode_items
                         ? std::max(a.wave, p.rows() / (for_twins ? 2 : 1) * tasks)
                         : items * tasks;
    decode_function alone =
        slim ? chosen.slim : chosen.kernels[runs_on_tensor_cores(p.device, group)];
    int32_t heads = (for_twins ? 2 : 1) * a.heads_per_task;
    p.launch(for_twins ? for_twins : alone, blocks, warps * 32,
             warps * warp_bytes(chosen.ring_bytes, heads, a.head_size), a);
}
