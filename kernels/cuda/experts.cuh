// A mixture of experts, in four kernels: sorting and staging, two products, and the weighted sum.
//
// Each choice of each row gets a place, beside the others of its expert, and an expert's places are
// cut into tiles. A block of a product takes one tile and some of the features, through all the
// columns in order. No sum is shared between warps, so the bits do not depend on the tiles or the
// batch.
#ifndef FERRULE_CUDA_EXPERTS_CUH
#define FERRULE_CUDA_EXPERTS_CUH

#include "pass.cuh"

constexpr int short_tile_rows = 16;
constexpr int middle_tile_rows = 32; // these two on tensor cores only
constexpr int tall_tile_rows = 128;
constexpr int tall_packed_tile_rows = 64; // if any matrix is packed

// A launch has as many as its rows could need. Those left over have no places.
struct __align__(16) expert_tile {
    int32_t expert, first_place, places;
};

// out = activation(first in), times `second in` if there is such a matrix.
struct expert_product {
    const expert_tile *tiles;
    int32_t tile_count;
    int32_t tile_rows;
    frk_stack first, second;
    fr_unary_function activation;
    view in, out;          // both by place
    int32_t *claimed_jobs; // for tall tiles, whose sorting zeroes it
    bool is_second;

    // The first product lets the next kernel start only once the arranging has ended. So the
    // second, and the weighted sum, may read what that wrote before they wait.
    __device__ void start() const {
        if (!is_second) {
            wait_for_earlier_kernels();
        }
        let_next_kernel_start();
    }

    // The first tile's blocks wait even if it is empty, since some block must.
    __device__ expert_tile start_tile(int32_t index) const {
        start();
        int4 words = __ldcg(reinterpret_cast<const int4 *>(tiles + index));
        if (index == 0 && words.z == 0) {
            wait_for_earlier_kernels();
        }
        return {words.x, words.y, words.z};
    }

    // With two matrices, a block takes half of its rows of weights from each.
    __host__ __device__ int32_t features_per_block(int weight_rows) const {
        return second.first.data ? weight_rows / 2 : weight_rows;
    }
};

void add_expert_needs(const frk_device *device, const frk_program &program, workspace_needs &needs);
cudaError_t configure_expert_kernels(const frk_device *device);
void enqueue_route(pass &p, int32_t op_index);
void enqueue_experts(pass &p, int32_t op_index);

// On tensor cores if the input is bfloat16. The matrices then are both that, in aligned rows, or
// both packed.
void launch_expert_product(pass &p, const expert_product &product, int32_t experts);

cudaError_t configure_wide_experts();
void launch_wide_experts(pass &p, const expert_product &product, int32_t experts);

#endif
