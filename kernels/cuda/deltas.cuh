// Low-rank deltas, which run inside the kernel that ends their operation.
//
// `down x` is cut into jobs, which the first blocks of the grid claim from a counter. Where the
// wave has room, those are spare blocks with no other work, so the jobs overlap the product. A
// block waits for the jobs before it applies `up`. A job waits for no block, and a block that takes
// jobs goes on until all are claimed, so the first block to start could do them all.
//
// A job's sums have one order, and each element of a result belongs to one thread, so a row's bits
// do not depend on its tile.
#ifndef FERRULE_CUDA_DELTAS_CUH
#define FERRULE_CUDA_DELTAS_CUH

#include "pass.cuh"

constexpr int delta_threads = 256;
constexpr int delta_warps = delta_threads / 32;

struct delta_arguments {
    const delta_tile *tiles;
    const int32_t *first_tiles;
    const int32_t *tile_count;
    const frk_delta *const *adapters;
    const uint8_t *adapter_of_row;
    delta_progress *progress; // null if the operation takes no deltas in this step
    int32_t first_row;        // the rows before it have none
    int32_t spare_blocks;
    int32_t rank_parts; // jobs for each tile and segment
    bool exact;

    view in;
    const float *gain;    // still to be applied to `in`
    bool on_tensor_cores; // then there is no gain, and rows are whole and aligned chunks of 8
    bool shadows_only;

    void *lowered; // scale * down x, as [row][segment][FRK_MAX_RANK]
    fr_dtype lowered_type;

    int32_t segment_count;
    int32_t sites[FRK_MAX_SEGMENTS];
    int32_t outputs[FRK_MAX_SEGMENTS];

    __device__ size_t lowered_start(int32_t row, int32_t segment) const {
        return ((size_t)row * segment_count + segment) * FRK_MAX_RANK;
    }

    __host__ __device__ bool is_long() const { return in.width * frk_type_size(in.type) > 8192; }

    __device__ int32_t job_count() const { return *tile_count * segment_count * rank_parts; }

    __device__ void await_jobs(int32_t jobs) const {
        while (load_acquiring(&progress->done) < jobs) {
        }
    }

    __device__ frk_delta find(const delta_tile &tile, int32_t segment) const {
        bool applies = sites[segment] != 0 && (tile.shadow || !shadows_only);
        return applies ? tile.deltas[sites[segment]] : frk_delta{};
    }
};

// All but the sites and the outputs.
inline delta_arguments deltas_of(const pass &p, int32_t op_index, view in, int32_t segment_count) {
    const adapted_rows &rows = p.data.adapted[p.set];
    delta_arguments d = {rows.tiles,
                         rows.first_tiles,
                         rows.first_tiles + divide_up(p.rows(), delta_window),
                         rows.adapters,
                         rows.adapter_of_row,
                         p.data.progress + op_index,
                         p.device->first_adapted_rows[p.set]};
    d.in = in;
    d.exact = p.device->settings.exact;
    d.rank_parts = d.is_long() && p.rows() - d.first_row <= delta_window ? 8 : 4;
    d.spare_blocks = std::min((p.rows() - d.first_row) * segment_count * d.rank_parts,
                              p.device->properties.multiProcessorCount);
    d.lowered = p.device->workspace.lowered;
    d.lowered_type = p.device->settings.compute;
    d.segment_count = segment_count;
    return d;
}

inline size_t lowered_bytes(const frk_device *device, int32_t rows, int32_t segment_count) {
    return (size_t)rows * segment_count * FRK_MAX_RANK * frk_type_size(device->settings.compute);
}

// Eight elements as bfloat16, or zeroes.
__device__ inline uint4 load_chunk(const uint16_t *from, bool exists) {
    return exists ? *reinterpret_cast<const uint4 *>(from) : uint4{};
}

__device__ inline uint4 load_chunk(const float *from, bool exists) {
    float4 low = exists ? *reinterpret_cast<const float4 *>(from) : float4{};
    float4 high = exists ? *reinterpret_cast<const float4 *>(from + 4) : float4{};
    return {pack_bfloat16(low.x, low.y), pack_bfloat16(low.z, low.w), pack_bfloat16(high.x, high.y),
            pack_bfloat16(high.z, high.w)};
}

// c[16 rows][8 outputs] += 32 columns. With g = lane / 4 and t = lane % 4, a lane brings chunk t of
// rows g and g + 8, and of output g's weights. Both sides permute the columns alike.
__device__ inline void multiply_chunks(float (&c)[4], uint4 low, uint4 high, uint4 weights) {
    multiply_add(c, {low.x, high.x, low.y, high.y}, weights.x, weights.y);
    multiply_add(c, {low.z, high.z, low.w, high.w}, weights.z, weights.w);
}

#endif
