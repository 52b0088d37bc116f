// Latent attention, without ever expanding the cache. Each query is absorbed: taken through its
// head's key rows into the latent's space. All heads then attend to the one cached vector a token,
// and each blend of latents is expanded through its head's value rows.
#ifndef FERRULE_CUDA_LATENT_CUH
#define FERRULE_CUDA_LATENT_CUH

#include "attention.cuh"

constexpr int latent_tile_keys = 32;
constexpr int latent_blocks_per_processor = 2; // of the decode kernel
constexpr int latent_partial_extra = 4;        // the highest score, the sum of weights, and padding

struct latent_arguments {
    view queries;
    view out;
    head_steps rotation;
    frk_matrix expansion;
    int32_t rows;
    int32_t heads;
    int32_t heads_per_task;
    int32_t key_size;
    int32_t value_size;
    int32_t latent_size;
    int32_t entry_size; // of the cache
    float scale;        // gives the base-2 logarithm of a weight
    cache_view cache;
    group_data work;
    // [row][head][entry_size]: the absorbed queries, which their blends then replace. They are
    // bfloat16 if attention runs on tensor cores.
    char *vectors;
    fr_dtype vector_type;
    float *partials;

    __device__ char *vector(int32_t row, int32_t head) const {
        return vectors + ((size_t)row * heads + head) * entry_size * frk_type_size(vector_type);
    }

    __device__ float *partial(int32_t index, int32_t head) const {
        return partials + ((size_t)index * heads + head) * (latent_size + latent_partial_extra);
    }
};

inline fr_dtype latent_vector_type(const frk_device *device, const frk_cache_group &group) {
    bool on_tensor_cores = device->settings.compute == FR_BFLOAT16 && group.type == FR_BFLOAT16;
    return on_tensor_cores ? FR_BFLOAT16 : FR_FLOAT32;
}

void add_latent_needs(const frk_device *device, const frk_program &program, workspace_needs &needs);
cudaError_t configure_latent_kernels();

// As plan_attention. The first piece of every decoded row comes before all later pieces.
attention_load plan_latent_attention(const frk_device *device, const frk_cache_group &group,
                                     const frk_row *rows, int32_t count, const group_data &work);
void enqueue_latent_store(pass &p, const frk_latent_store &op);
void enqueue_latent_attention(pass &p, const frk_latent_attention &op);

cudaError_t configure_latent_products();
void launch_absorb(pass &p, const latent_arguments &arguments);
void launch_expand(pass &p, const latent_arguments &arguments);

cudaError_t configure_latent_attend();
void launch_latent_attend(pass &p, const latent_arguments &arguments, attention_load load);

#endif
