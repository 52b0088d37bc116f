// Dividing a step's latent attention among kernels and blocks.
#include "latent.cuh"

#include <cmath>

namespace {

class latent_planner {
  public:
    latent_planner(const frk_device *device, const frk_cache_group &group, const frk_row *rows,
                   int32_t count, const group_data &work)
        : group(group), rows(rows), count(count), work(work),
          processors(device->properties.multiProcessorCount),
          fixed(device->settings.exact || group.split_is_fixed) {
        // The prefill kernel cannot share out its keys, so with few tiles it leaves the GPU idle.
        int64_t tiles = 0;
        for_each_run(rows, count, [&](int32_t, int32_t length) { tiles += tiles_of(length); });
        prefills =
            !fixed && latent_vector_type(device, group) == FR_BFLOAT16 && 3 * tiles >= processors;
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
        for_each_run(rows, count, [&](int32_t first, int32_t length) {
            for (int32_t tile = (prefills ? tiles_of(length) : 0) - 1; tile >= 0; tile--) {
                work.prefill_items[items++] = {first, length, rows[first].position,
                                               work.table_starts[first], tile * prefill_tile_pairs};
            }
        });
        return items;
    }

  private:
    template <typename Visit>
    void for_each_decode_row(Visit visit) const {
        for_each_run(rows, count, [&](int32_t first, int32_t length) {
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

attention_load plan_latent_attention(const frk_device *device, const frk_cache_group &group,
                                     const frk_row *rows, int32_t count, const group_data &work) {
    latent_planner planner(device, group, rows, count, work);
    return {planner.write_decode_items(), planner.write_prefill_items()};
}
