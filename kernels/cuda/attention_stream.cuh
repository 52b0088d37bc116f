// How a warp of the decode kernel brings in its keys and values.
#ifndef FERRULE_CUDA_ATTENTION_STREAM_CUH
#define FERRULE_CUDA_ATTENTION_STREAM_CUH

#include "attention.cuh"

constexpr int tile_keys = 16;

struct key_range {
    const char *head; // in block 0
    int32_t table_start, begin, end;
};

// A warp's tiles, in chunks: a tile's keys span by span, and then its values. A chunk has
// 16 rows of 128 bytes for each 64 elements. Eight lanes copy one, since whole lines come fastest.
template <int size, int warps>
class tile_stream {
  public:
    static constexpr int span = size < 128 ? size : 128; // elements
    static constexpr int spans = size / span;
    static constexpr int loads = span / 16; // by a lane, for a chunk
    static constexpr int depth = spans > 1 ? 4 : 2;
    static constexpr int ring_bytes = depth * loads * 32 * 16;

    // Reads only the step's data.
    __device__ tile_stream(const attention_arguments &a, const key_range &range, char *ring)
        : tile(first_tile(range.begin / tile_keys)), a(a), range(range),
          ring(reinterpret_cast<uint4 *>(ring)), rows{find_row(0), find_row(1), find_row(2)} {}

    __device__ void start() const {
#pragma unroll
        for (int chunk = 0; chunk < depth; chunk++) {
            fetch(chunk);
        }
    }

    // For every chunk of a tile in order. Gives what the lane multiplies.
    __device__ __forceinline__ void take(int chunk, uint4 (&words)[loads]) const {
        int g = threadIdx.x % 32 / 4;
        int t = threadIdx.x % 4;
        await_copies<depth - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < loads; i++) {
            words[i] = has_values(chunk) ? *place(chunk, i / 4, 2 * t + i % 2 + i / 2 % 2 * 8, g)
                                         : *place(chunk, i / 4, g + i % 2 * 8, i / 2 % 2 * 4 + t);
        }
        __syncwarp();
        fetch(chunk + depth);
    }

    __device__ void advance() {
        tile += warps * tile_keys;
        rows[0] = rows[1];
        rows[1] = rows[2];
        rows[2] = find_row(2);
    }

    int32_t tile;

  private:
    __device__ static int32_t first_tile(int32_t earliest) {
        return (earliest + (threadIdx.x / 32 - earliest) % warps) * tile_keys;
    }

    // Keys outside the range stand in for the nearest one inside, so nothing else is read.
    __device__ const char *find_row(int tiles_ahead) const {
        int32_t key = tile + tiles_ahead * warps * tile_keys + threadIdx.x % tile_keys;
        return range.head +
               a.keys.offset(range.table_start, min(max(key, range.begin), range.end - 1));
    }

    __device__ static bool has_values(int chunk) { return chunk / spans % 2; }

    // Swizzled, so that what eight lanes take falls in different banks.
    __device__ uint4 *place(int chunk, int line, int key, int piece) const {
        return ring + chunk % depth * loads * 32 + (line * tile_keys + key) * 8 +
               (piece ^ (has_values(chunk) ? key & 6 : key % 2 * 4));
    }

    // Chunks past this tile's are the next one's.
    __device__ __forceinline__ void fetch(int chunk) const {
        int ahead = chunk / (2 * spans);
        int32_t first = chunk % spans * span + threadIdx.x % 8 * 8;
        size_t offset = first * 2 + (has_values(chunk) ? a.to_values : 0);
        if (tile + ahead * warps * tile_keys < range.end) {
#pragma unroll
            for (int sweep = 0; sweep < tile_keys; sweep += 4) {
                int key = sweep + threadIdx.x % 32 / 8;
                auto from = (const char *)__shfl_sync(whole_warp, (uintptr_t)rows[ahead], key);
#pragma unroll
                for (int line = 0; line < span / 64; line++) {
                    stream_async(shared_address(place(chunk, line, key, threadIdx.x % 8)),
                                 from + offset + line * 128, first + line * 64 < a.head_size,
                                 streaming_policy());
                }
            }
        }
        commit_copies();
    }

    const attention_arguments &a;
    const key_range &range;
    uint4 *ring;
    const char *rows[3]; // of the lane's key, in this tile and the next two
};

#endif
