// A fused product: norm, matrices and epilogue.
//
// The norm is split in two. Its gain goes onto the input, and its scale, one number a row, onto the
// result. So the product before can hand over both from its own epilogue, and no kernel is spent on
// it. In exact mode the columns are cut into splits by the matrix's shape alone, and their partial
// sums are added in order, so a row's bits do not depend on how many rows there are.
#ifndef FERRULE_CUDA_LINEAR_CUH
#define FERRULE_CUDA_LINEAR_CUH

#include "deltas.cuh"
#include "heads.cuh"

constexpr int linear_threads = 256;
constexpr int tile_features = 128;
constexpr int tile_rows = 64;
constexpr int narrow_rows = 8;
constexpr int step_columns = 64;
constexpr int blocks_per_processor = 2; // of the tensor-core kernel
static_assert(linear_threads == delta_threads && tile_rows == delta_window);

// For the kernels that stage a whole row. A tap can change which of them does, but not the bits.
constexpr int staging_threads = 512;

struct segment_arguments {
    frk_matrix weight;
    const float *bias;
    int32_t first_partial; // its column among the partial sums
    int32_t first_unit;
    head_steps heads;
    view out;
};

// Where the next product wants an operation's output, if it does.
struct handover {
    uint16_t *input;
    const float *gain;
    float *square_sums; // from a product, one for each tile of a row; otherwise one for each row
};

// A unit is the features that one block finishes: a tile, or enough tiles to make whole heads. With
// a gate it is half a tile of each segment.
struct linear_arguments {
    int32_t first_row; // of this launch; the partial sums count from it
    int32_t row_count;
    view in;
    const float *gain;      // still to be applied to `in`
    int32_t splits;         // the most that any tile has
    int32_t split_columns;  // of the general kernel
    int32_t steps_per_tile; // these two are the tensor-core kernel's, or 0
    int32_t steps_per_block;
    int32_t unit_features;
    int32_t units;
    int32_t sum_rows;         // how many rows of a unit fit in shared memory
    int32_t warp_stage_bytes; // of packed matrices

    void *partials; // [split][row][partial_stride]
    fr_dtype partial_type;
    int32_t partial_stride;
    uint32_t *counters;

    const float *square_sums; // [row][sums_per_row] of the input; null without a norm
    int32_t sums_per_row;
    float epsilon;

    frk_epilogue epilogue;
    fr_unary_function activation;
    view residual;
    float scale;

    handover next;

    int32_t segment_count;
    segment_arguments segments[FRK_MAX_SEGMENTS];

    delta_arguments deltas;
};

void add_linear_needs(const frk_device *device, const frk_program &program, workspace_needs &needs);
cudaError_t configure_linear_kernels(const frk_device *device);
fr_status enqueue_linear(pass &p, int32_t op_index, fr_error *error);
handover handover_from(const pass &p, int32_t op_index);
void enqueue_add_norm(pass &p, int32_t op_index);
// False for any other norm, or if its rows do not suit that kernel.
bool try_whole_rms_norm(pass &p, const frk_normalise &op, uint16_t *staged);
cudaError_t configure_cross_kernels(const frk_device *device);
void enqueue_cross(pass &p, int32_t op_index);
cudaError_t configure_cluster_cross_kernel(const frk_device *device);
// False if that kernel does not suit the step.
bool try_cluster_cross(pass &p, const frk_cross &op, const handover &next);

// The product and its epilogue in one kernel, for a bfloat16 input. The matrices are all bfloat16,
// or all packed.
cudaError_t configure_plain_products(const frk_device *device);
void launch_plain_product(pass &p, const linear_arguments &arguments);
bool has_room_for_product(const frk_device *device, frk_format packed); // in shared memory
cudaError_t configure_packed_products(const frk_device *device);
void launch_packed_product(pass &p, linear_arguments arguments);

// These two are for sm_90. The first is false if it does not suit the matrices. The second is false
// if it leaves partial sums, which the arguments then describe.
cudaError_t configure_narrow_products(const frk_device *device);
bool try_narrow_product(pass &p, const linear_arguments &arguments);
cudaError_t configure_wide_products();
bool launch_wide_product(pass &p, linear_arguments &arguments);

// Writes a dense bfloat16 copy.
void launch_expansion(pass &p, const frk_matrix &packed, void *to);

// For any types and shapes; leaves partial sums.
void launch_general_product(pass &p, const linear_arguments &arguments);

#endif
