// Attention for long runs on sm_90. Each block works through its share of the jobs, a job being
// some (row, query head) pairs of one key head. One warpgroup gathers queries, keys and values into
// shared memory. The other two take turns at the tensor cores, so one's softmax hides behind the
// other's products.
//
// Where the cache's blocks allow, the copy engine brings whole tiles of keys, and the two blocks of
// a cluster take neighbouring pairs and each fetch half of such a tile for both.
#include "attention_prefill.cuh"
#include "warpgroup.cuh"

namespace {

using registers = register_shares<40>;

constexpr int box_keys = 16;

struct key_boxes {
    CUtensorMap map;        // [block of the cache][keys and values of each head in turn]
    int32_t cluster_blocks; // 1 if there are no boxes

    // Tiles start where boxes do.
    __device__ static int32_t first_tile(const prefill_job &job) {
        return job.begin / box_keys * box_keys;
    }

    // The others reach keys that may never have been written, and are gathered row by row.
    template <typename Tiling>
    __device__ bool cover(const prefill_job &job, int32_t tile) const {
        return cluster_blocks > 1 && tile >= job.begin && tile + Tiling::tile_keys <= job.end;
    }
};

// The two warpgroups share out the pairs or, where a head's sums would not fit, its elements.
template <int size_, int tile_keys_, int slots_>
struct tiling {
    static constexpr int size = size_;
    static constexpr int tile_keys = tile_keys_;
    static constexpr int slots = slots_; // each holds a tile's keys, or its values
    static constexpr bool shares_elements = size > 256;
    static constexpr int pairs = shares_elements ? warpgroup_rows : 2 * warpgroup_rows;
    static constexpr int value_size = shares_elements ? size / 2 : size;
    static constexpr int query_panel = pairs * panel_row_bytes;
    static constexpr int key_panel = tile_keys * panel_row_bytes;
    static constexpr int query_bytes = size / panel_columns * query_panel;
    static constexpr int slot_bytes = size / panel_columns * key_panel;
    static constexpr int barriers = query_bytes + slots * slot_bytes;
    static constexpr int shared_bytes = barriers + (slots + 1) * slot_ring<1>::barrier_bytes;
};

template <typename Tiling>
struct channels {
    uint32_t queries;
    slot_ring<1> query_ring;
    slot_ring<Tiling::slots> ring;

    __device__ explicit channels(uint32_t shared)
        : queries(shared), query_ring(shared + Tiling::barriers),
          ring(shared + Tiling::barriers + slot_ring<1>::barrier_bytes) {}

    __device__ uint32_t slot() const {
        return queries + Tiling::query_bytes + ring.slot * Tiling::slot_bytes;
    }
};

// The longest jobs come first, so the clusters take every other round in reverse.
template <typename Tiling, typename Visit>
__device__ void for_each_job(const attention_arguments &a, int32_t jobs, int32_t cluster_blocks,
                             Visit visit) {
    int32_t clusters = gridDim.x / cluster_blocks;
#pragma unroll 1
    for (int32_t first = 0, turn = blockIdx.x / cluster_blocks; first + turn < jobs;
         first += clusters, turn = clusters - 1 - turn) {
        visit(prefill_job(a, first + turn, cluster_blocks * Tiling::pairs,
                          blockIdx.x % cluster_blocks * Tiling::pairs));
    }
}

// Eight lanes fetch a row of a panel. A warp takes a quarter of the rows, whose starts its lanes
// find together.
template <typename Tiling>
class job_fetcher {
  public:
    __device__ job_fetcher(const attention_arguments &a, const key_boxes &boxes,
                           const prefill_job &job, channels<Tiling> &to)
        : a(a), boxes(boxes), job(job), to(to) {}

    __device__ void run() {
        int32_t tile = boxes.first_tile(job);
        int32_t block = find_block(tile);
        fetch_tile(tile, block, false);
        fetch_queries();
#pragma unroll 1
        for (; tile < job.end; tile += Tiling::tile_keys) {
            int32_t next = tile + Tiling::tile_keys;
            int32_t next_block = find_block(next);
            if (next < job.end) {
                fetch_tile(next, next_block, false);
            }
            fetch_tile(tile, block, true);
            block = next_block;
        }
    }

  private:
    static constexpr int panels = Tiling::size / panel_columns;
    static constexpr int boxes_per_warp = Tiling::tile_keys / box_keys * panels / 4;

    template <int rows>
    __device__ static int row_of_lane() {
        return threadIdx.x / 32 % 4 * (rows / 4) + threadIdx.x % (rows / 4);
    }

    __device__ static int box_of_lane() {
        return threadIdx.x / 32 % 4 * boxes_per_warp + threadIdx.x % boxes_per_warp;
    }

    __device__ int32_t key_of_lane(int32_t tile) const {
        return boxes.cover<Tiling>(job, tile)
                   ? tile + box_of_lane() / panels * box_keys
                   : job.nearest_key(tile + row_of_lane<Tiling::tile_keys>());
    }

    __device__ int32_t find_block(int32_t tile) const {
        return a.keys.block_of(job.item.table_start, key_of_lane(tile));
    }

    __device__ void copy_boxes(int32_t key, int32_t block, bool values) const {
        int lane = threadIdx.x % 32;
        int box = box_of_lane();
        int32_t head = job.kv_head + (values ? a.heads / a.group_heads : 0);
        int32_t row = head * a.keys.block_size + key % a.keys.block_size;
        uint32_t at = to.slot() + box % panels * Tiling::key_panel +
                      box / panels * box_keys * panel_row_bytes;
        shared_barrier filled = to.ring.filled();
        if (lane == 0) {
            filled.arrive_expecting(Tiling::slot_bytes / 4);
            filled.arrive_as(31);
        }
        if (lane < boxes_per_warp && lane % 2 == blockIdx.x % 2) {
            copy_box_to_pair(at, boxes.map, box % panels * panel_columns, row, block, filled);
        }
        __syncwarp();
    }

    template <int rows>
    __device__ void copy_rows(uint32_t first_panel, const char *of_lane) const {
        int chunk = threadIdx.x % 8;
#pragma unroll
        for (int sweep = 0; sweep < rows / 4; sweep += 4) {
            int in_warp = sweep + threadIdx.x % 32 / 8;
            auto from = (const char *)__shfl_sync(whole_warp, (uintptr_t)of_lane, in_warp);
            uint32_t row = first_panel + threadIdx.x / 32 % 4 * (rows / 4) * panel_row_bytes +
                           offset_in_panel(in_warp, chunk);
#pragma unroll
            for (int panel = 0; panel < panels; panel++) {
                int element = panel * panel_columns + chunk * 8;
                copy_async(row + panel * rows * panel_row_bytes, from + element * 2,
                           element < a.head_size);
            }
        }
    }

    __device__ void fetch_tile(int32_t tile, int32_t block, bool values) {
        int32_t key = key_of_lane(tile);
        to.ring.await_emptied();
        if (boxes.cover<Tiling>(job, tile)) {
            copy_boxes(key, block, values);
        } else {
            copy_rows<Tiling::tile_keys>(to.slot(), job.head() + a.keys.offset_in(block, key) +
                                                        (values ? a.to_values : 0));
            to.ring.filled().arrive_after_copies();
        }
        to.ring.advance();
    }

    __device__ void convert_queries() const {
        constexpr int row_chunks = Tiling::size / 8;
#pragma unroll 1
        for (int i = threadIdx.x % warpgroup_threads; i < Tiling::pairs * row_chunks;
             i += warpgroup_threads) {
            uint32_t at = to.queries + i % row_chunks / 8 * Tiling::query_panel +
                          offset_in_panel(i / row_chunks, i % 8);
            *static_cast<uint4 *>(__cvta_shared_to_generic(at)) =
                job.query_chunk(i / row_chunks, i % row_chunks * 8);
        }
    }

    __device__ void fetch_queries() {
        int32_t pair = job.pair_at(row_of_lane<Tiling::pairs>());
        const char *of_lane = a.queries.row(job.row_of(pair)) + job.start_in_row(pair) * 2;
        to.query_ring.await_emptied();
        if (has_bfloat16_chunks(a.queries)) {
            copy_rows<Tiling::pairs>(to.queries, of_lane);
            to.query_ring.filled().arrive_after_copies();
        } else {
            convert_queries();
            to.query_ring.filled().arrive();
        }
        to.query_ring.advance();
    }

    const attention_arguments &a;
    const key_boxes &boxes;
    const prefill_job &job;
    channels<Tiling> &to;
};

__device__ void await_turn(int warpgroup) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(computing_threads) : "memory");
}

__device__ void pass_turn(int warpgroup) {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 - warpgroup), "n"(computing_threads) : "memory");
}

template <typename Tiling>
class job_computer {
  public:
    __device__ job_computer(const attention_arguments &a, const key_boxes &boxes,
                            const prefill_job &job, channels<Tiling> &from, int warpgroup)
        : a(a), boxes(boxes), job(job), from(from), warpgroup(warpgroup),
          first_pair(Tiling::shares_elements ? 0 : warpgroup * warpgroup_rows),
          first_element(Tiling::shares_elements ? warpgroup * Tiling::value_size : 0),
          softmax(job, first_pair + threadIdx.x / 32 % 4 * 16) {}

    // A tile's scores are computed beside the blend of the tile before it.
    __device__ __forceinline__ void run() {
        from.query_ring.await_filled();
        publish_to_products();
        int32_t tile = boxes.first_tile(job);
        shared_barrier keys = start_scores(tile);
        await_products<0>();
        weigh(tile, keys);
        round_weights();
#pragma unroll 1
        for (tile += Tiling::tile_keys; tile < job.end; tile += Tiling::tile_keys) {
            await_turn(warpgroup);
            keys = start_scores(tile);
            shared_barrier values = start_blend(tile - Tiling::tile_keys);
            pass_turn(warpgroup);
            await_products<1>();
            weigh(tile, keys);
            from.ring
                .await_filled(); // keeps the assembler from ending the blend before the weighing
            end_blend(values);
            softmax.rescale(sums);
            round_weights();
        }
        if (threadIdx.x % 32 == 0) {
            from.query_ring.emptied().arrive();
        }
        from.query_ring.advance();
        end_blend(start_blend(tile - Tiling::tile_keys));
        store();
    }

  private:
    __device__ uint32_t await_slot(int32_t tile) const {
        from.ring.await_filled();
        if (!boxes.cover<Tiling>(job, tile)) {
            publish_to_products();
        }
        return from.slot();
    }

    __device__ shared_barrier leave_slot() {
        commit_products();
        shared_barrier emptied = from.ring.emptied();
        from.ring.advance();
        return emptied;
    }

    __device__ __forceinline__ shared_barrier start_scores(int32_t tile) {
        uint64_t keys = describe_panel(await_slot(tile));
        uint64_t queries = describe_panel(from.queries + first_pair * panel_row_bytes);
        begin_products();
#pragma unroll
        for (int i = 0; i < Tiling::size / 16; i++) {
            start_product(scores, queries + (i / 4 * Tiling::query_panel + i % 4 * 32) / 16,
                          keys + (i / 4 * Tiling::key_panel + i % 4 * 32) / 16, i > 0);
        }
        return leave_slot();
    }

    __device__ __forceinline__ void weigh(int32_t tile, shared_barrier keys) {
        pin(scores);
        keys.arrive_in_all(boxes.cluster_blocks);
        softmax.weigh(scores, tile);
        pin(scores);
    }

    __device__ __forceinline__ void round_weights() {
#pragma unroll
        for (int i = 0; i < Tiling::tile_keys / 16; i++) {
            weights[i] = rounded_weights(scores + 8 * i);
        }
    }

    __device__ __forceinline__ shared_barrier start_blend(int32_t tile) {
        uint64_t values =
            describe_panel(await_slot(tile) + first_element / panel_columns * Tiling::key_panel,
                           Tiling::key_panel);
        pin(sums);
        begin_products();
#pragma unroll
        for (int i = 0; i < Tiling::tile_keys / 16; i++) {
            start_transposed_product(sums, weights[i], values + i * panel_row_bytes, true);
        }
        return leave_slot();
    }

    __device__ __forceinline__ void end_blend(shared_barrier values) {
        await_products<0>();
        pin(sums);
        values.arrive_in_all(boxes.cluster_blocks);
    }

    __device__ __forceinline__ void store() {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            job.store(sums, softmax.mask.index_of(half), half, first_element,
                      softmax.final_scale(half));
        }
    }

    const attention_arguments &a;
    const key_boxes &boxes;
    const prefill_job &job;
    channels<Tiling> &from;
    int warpgroup, first_pair, first_element;
    running_softmax softmax;
    float scores[Tiling::tile_keys / 2];
    uint4 weights[Tiling::tile_keys / 16];
    float sums[Tiling::value_size / 2] = {};
};

template <typename Tiling>
__global__ __launch_bounds__(specialised_threads, 1) void warpgroup_attention_kernel(
    const __grid_constant__ attention_arguments a, const __grid_constant__ key_boxes boxes,
    int32_t jobs) {
    if (compiled_for_warpgroups) {
        extern __shared__ __align__(1024) char panels[];
        channels<Tiling> between(shared_address(panels));
        let_next_kernel_start();
        if (threadIdx.x == 0) {
            between.query_ring.initialise(warpgroup_threads, computing_threads / 32);
            between.ring.initialise(warpgroup_threads,
                                    boxes.cluster_blocks * computing_threads / 32);
        }
        await_barriers_of_cluster();
        wait_for_earlier_kernels();
        int warpgroup = warpgroup_index();
        if (warpgroup == 2) {
            registers::take_for_fetching();
            for_each_job<Tiling>(a, jobs, boxes.cluster_blocks, [&](const prefill_job &job) {
                job_fetcher<Tiling>(a, boxes, job, between).run();
            });
            between.ring.await_all_emptied();
        } else {
            registers::take_for_computing();
            if (warpgroup == 1) {
                pass_turn(warpgroup);
            }
            for_each_job<Tiling>(a, jobs, boxes.cluster_blocks, [&](const prefill_job &job) {
                job_computer<Tiling>(a, boxes, job, between, warpgroup).run();
            });
            if (warpgroup == 0) {
                await_turn(warpgroup);
            }
        }
    }
}

struct variant {
    void (*kernel)(attention_arguments, key_boxes, int32_t);
    int pairs;
    size_t shared_bytes;
};

template <typename Tiling>
constexpr variant variant_of = {warpgroup_attention_kernel<Tiling>, Tiling::pairs,
                                Tiling::shared_bytes};

const variant variants[] = {variant_of<tiling<64, 128, 8>>, variant_of<tiling<128, 128, 6>>,
                            variant_of<tiling<256, 64, 5>>, variant_of<tiling<512, 32, 5>>};

int32_t cluster_blocks_for(const frk_cache_group &group) {
    return group.block_size % box_keys == 0 ? 2 : 1;
}

} // namespace

cudaError_t configure_warpgroup_attention() {
    cudaError_t result = cudaSuccess;
    for (const variant &each : variants) {
        result = result == cudaSuccess ? allow_shared(each.kernel, each.shared_bytes) : result;
    }
    return result;
}

int32_t warpgroup_attention_pairs(const frk_cache_group &group) {
    return cluster_blocks_for(group) * variants[size_class(group.head_size)].pairs;
}

void launch_warpgroup_attention(pass &p, const frk_cache_group &group, const attention_arguments &a,
                                int32_t items) {
    const variant &chosen = variants[size_class(a.head_size)];
    key_boxes boxes = {{}, cluster_blocks_for(group)};
    if (boxes.cluster_blocks > 1) {
        frk_matrix page = {a.keys.first_head, 2 * group.kv_heads * group.block_size, a.head_size};
        boxes.map =
            map_matrices(p, page, a.keys.token_bytes, INT32_MAX, group.page_bytes, box_keys);
    }
    int32_t jobs = items * group.kv_heads;
    int32_t clusters = std::max(p.device->properties.multiProcessorCount / boxes.cluster_blocks, 1);
    p.launch_in_clusters(boxes.cluster_blocks, chosen.kernel,
                         std::min(jobs, clusters) * boxes.cluster_blocks, specialised_threads,
                         chosen.shared_bytes, a, boxes, jobs);
}
