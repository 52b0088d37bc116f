// Mamba-2. One kernel takes a run token by token, convolution and norm included. Outside exact
// mode, long runs in bfloat16 go through a chunked scan on tensor cores instead, and many short
// ones through a kernel that takes a whole group.
#ifndef FERRULE_CUDA_MAMBA2_CUH
#define FERRULE_CUDA_MAMBA2_CUH

#include "attention.cuh"

__device__ inline float widen(float input) { return input; }
__device__ inline float widen(uint16_t input) { return frk_from_bfloat16(input); }

struct mamba2_arguments {
    frk_mamba2 op;
    view in, out;
    int32_t width, channels;
    state_data states;
    int32_t run_count, row_count;
    bool scans_long_runs;

    // In the workspace.
    float *outputs;     // [row][width], before the norm
    float *square_sums; // [row][block of the token kernel]
    uint16_t *mixed;    // [row][channels]: x, B and C after the convolution, for the scan
    float *steps;       // [row][head], likewise
    uint32_t *counters;

    __device__ bool is_scanned(const fr_run &run) const {
        return scans_long_runs && run.row_count > max_decode_run;
    }

    // z, then the channels, then dt.
    template <typename Input>
    __device__ const Input *input_row(int32_t row) const {
        return reinterpret_cast<const Input *>(in.data + row * in.stride);
    }

    // Where a head's group has its B among the channels. Its C follows all the groups' B.
    __device__ int32_t first_of_group(int32_t head) const {
        return width + head / (op.heads / op.groups) * op.state_size;
    }

    // In a state, the input of `age` tokens ago, from 1.
    __device__ int32_t window_index(int32_t channel, int32_t age) const {
        return op.state.offset + width * op.state_size + (op.taps - 1 - age) * channels + channel;
    }
};

// One channel of the convolution. Both arrays begin with the newest, and end in zeroes if there are
// fewer taps.
struct sliding_channel {
    float bias;
    float weights[FRK_MAX_TAPS];
    float window[FRK_MAX_TAPS - 1];

    __device__ void start(const mamba2_arguments &a, int32_t channel, const float *source) {
        const frk_mamba2 &op = a.op;
        bias = op.convolution_bias ? op.convolution_bias[channel] : 0;
#pragma unroll
        for (int age = 0; age < FRK_MAX_TAPS; age++) {
            weights[age] = age < op.taps ? op.convolution[(channel + 1) * op.taps - 1 - age] : 0;
        }
#pragma unroll
        for (int age = 1; age < FRK_MAX_TAPS; age++) {
            window[age - 1] = source && age < op.taps ? source[a.window_index(channel, age)] : 0;
        }
    }

    __device__ void push(float input) {
#pragma unroll
        for (int i = FRK_MAX_TAPS - 2; i > 0; i--) {
            window[i] = window[i - 1];
        }
        window[0] = input;
    }

    // Before the activation.
    __device__ float convolve(float input) {
        float sum = bias;
#pragma unroll
        for (int age = FRK_MAX_TAPS - 1; age > 0; age--) {
            sum = fmaf(weights[age], window[age - 1], sum);
        }
        push(input);
        return fmaf(weights[0], input, sum);
    }

    __device__ void save(const mamba2_arguments &a, int32_t channel, float *target) const {
#pragma unroll
        for (int age = 1; age < FRK_MAX_TAPS; age++) {
            if (age < a.op.taps) {
                target[a.window_index(channel, age)] = window[age - 1];
            }
        }
    }
};

// One token's change to four elements of a state's row. Returns `y` with their part added.
__device__ inline float advance_quad(float4 &s, float decay, float x, float4 b, float4 c, float y) {
    s = {fmaf(s.x, decay, x * b.x), fmaf(s.y, decay, x * b.y), fmaf(s.z, decay, x * b.z),
         fmaf(s.w, decay, x * b.w)};
    return fmaf(s.w, c.w, fmaf(s.z, c.z, fmaf(s.y, c.y, fmaf(s.x, c.x, y))));
}

void add_mamba2_needs(const frk_device *device, const frk_program &program, workspace_needs &needs);
cudaError_t configure_mamba2_kernels(const frk_device *device);
void enqueue_mamba2(pass &p, const frk_mamba2 &op);

cudaError_t configure_group_kernels();
// For the runs that are not scanned. False if that kernel does not suit the step.
bool try_group_kernel(pass &p, const mamba2_arguments &arguments);

bool suits_the_scan(const frk_device *device, const frk_mamba2 &op);
cudaError_t configure_scan_kernels(const frk_device *device);
// Leaves rubbish in the output rows of the other runs.
void launch_scan(pass &p, const mamba2_arguments &arguments);

#endif
