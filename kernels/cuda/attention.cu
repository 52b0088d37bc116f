// Dividing a step's attention among the kernels and their blocks.
#include "attention.cuh"

namespace {

// Below this, merging costs more than splitting saves.
int32_t shortest_piece(int32_t head_size) { return head_size <= 128 ? 256 : 64; }

enum class prefill_kernel { none, faithful, portable, warpgroup };

prefill_kernel choose_prefill(const frk_device *device, const frk_cache_group &group) {
    if (!runs_on_tensor_cores(device, group)) {
        return prefill_kernel::none;
    }
    if (has_fixed_split(device, group)) {
        return suits_faithful_prefill(device, group) ? prefill_kernel::faithful
                                                     : prefill_kernel::none;
    }
    if (!prefill_fits(device, group.head_size)) {
        return prefill_kernel::none;
    }
    return device->has_warpgroups ? prefill_kernel::warpgroup : prefill_kernel::portable;
}

// The items with the most keys go first, so that the last to start are short.
int32_t write_prefill_items(const frk_cache_group &group, const frk_row *rows, int32_t count,
                            int32_t tile_pairs, const group_data &work) {
    int32_t group_heads = group.heads / group.kv_heads;
    prefill_item *end = work.prefill_items;
    for_each_run(rows, count, [&](int32_t first, int32_t length) {
        for (int32_t pair = 0; length > max_decode_run && pair < length * group_heads;
             pair += tile_pairs) {
            *end++ = {first, length, rows[first].position, work.table_starts[first], pair};
        }
    });
    auto reach = [&](const prefill_item &item) {
        return (int64_t)item.first_position * group_heads + item.first_pair;
    };
    std::sort(work.prefill_items, end,
              [&](const prefill_item &a, const prefill_item &b) { return reach(a) > reach(b); });
    return (int32_t)(end - work.prefill_items);
}

// Looks no further than it must.
bool is_in_short_run(const frk_row *rows, int32_t count, int32_t row) {
    int32_t first = row;
    int32_t end = row + 1;
    while (end - first <= max_decode_run && first > 0 && frk_continues_run(rows, first)) {
        first--;
    }
    while (end - first <= max_decode_run && end < count && frk_continues_run(rows, end)) {
        end++;
    }
    return end - first <= max_decode_run;
}

class decode_planner {
  public:
    decode_planner(const frk_device *device, const frk_cache_group &group, const group_data &work)
        : device(device), group(group), work(work), fixed(has_fixed_split(device, group)) {}

    // Every row is counted before any is added.
    void count(int32_t position) {
        total_keys += position + 1 - first_key(position);
        rows++;
    }

    void add(int32_t row, int32_t twin, int32_t position) {
        decode_item whole = {row,
                             work.table_starts[row],
                             first_key(position),
                             position + 1,
                             fixed ? group.split_tokens : never_split,
                             0,
                             0,
                             1,
                             twin};
        // One block takes fixed pieces in turn, to the same bits, if that is not far over its share
        // of the work or if there is no room for partial results.
        int32_t length = piece_length(whole.end - whole.begin);
        int32_t origin = fixed ? whole.begin / length * length : whole.begin / 16 * 16;
        int32_t pieces = divide_up(whole.end - origin, length);
        int32_t results = twin < 0 ? pieces : 2 * pieces;
        bool is_fair = fixed && 2 * (whole.end - whole.begin) <= 5 * fair_share();
        if (pieces == 1 || is_fair || partials + results > max_attention_partials) {
            work.decode_items[items++] = whole;
            return;
        }
        for (int32_t i = 0; i < pieces; i++) {
            work.decode_items[items++] = {row,
                                          whole.table_start,
                                          std::max(whole.begin, origin + i * length),
                                          std::min(whole.end, origin + (i + 1) * length),
                                          whole.split,
                                          partials,
                                          i,
                                          pieces,
                                          twin};
        }
        partials += results;
    }

    int32_t items = 0;

  private:
    int32_t first_key(int32_t position) const { return frk_first_visible(group.window, position); }

    // The keys of each block, if all the work made one wave of equal ones.
    int64_t fair_share() const {
        return total_keys * (group.heads / group.heads_per_task) / decode_wave(device, group, rows);
    }

    int32_t piece_length(int32_t keys) const {
        if (fixed) {
            return group.split_tokens;
        }
        int64_t share = std::max<int64_t>(fair_share(), shortest_piece(group.head_size));
        int32_t pieces = (int32_t)std::max<int64_t>(1, (keys + share / 3) / share);
        return (int32_t)frk_round_up(divide_up(keys + 15, pieces), 16);
    }

    const frk_device *device;
    const frk_cache_group &group;
    const group_data &work;
    bool fixed;
    int32_t rows = 0;
    int64_t total_keys = 0;
    int32_t partials = 0;
};

} // namespace

attention_load plan_attention(const frk_device *device, const frk_cache_group &group,
                              const frk_row *rows, int32_t count, const group_data &work) {
    prefill_kernel prefill = choose_prefill(device, group);
    bool may_prefill = prefill != prefill_kernel::none;
    bool may_pair = decodes_twins_together(device, group, count);
    // Twins that are both decoded make one item, in the place of the first.
    auto for_each_decode_row = [&](auto visit) {
        for_each_run(rows, count, [&](int32_t first, int32_t length) {
            for (int32_t i = 0; (!may_prefill || length <= max_decode_run) && i < length; i++) {
                int32_t twin = rows[first + i].twin - 1;
                bool paired =
                    twin >= 0 && may_pair && (!may_prefill || is_in_short_run(rows, count, twin));
                if (!paired || twin > first + i) {
                    visit(first + i, paired ? twin : -1);
                }
            }
        });
    };
    decode_planner decodes(device, group, work);
    for_each_decode_row([&](int32_t row, int32_t) { decodes.count(rows[row].position); });
    for_each_decode_row(
        [&](int32_t row, int32_t twin) { decodes.add(row, twin, rows[row].position); });
    *work.decode_count = decodes.items;

    int32_t tile_pairs = prefill == prefill_kernel::warpgroup ? warpgroup_attention_pairs(group)
                                                              : prefill_tile_pairs;
    return {decodes.items,
            may_prefill ? write_prefill_items(group, rows, count, tile_pairs, work) : 0};
}

void add_attention_needs(const frk_program &program, workspace_needs &needs) {
    for (int32_t g = 0; g < program.group_count; g++) {
        const frk_cache_group &group = program.groups[g];
        size_t heads = (size_t)max_attention_partials * group.heads;
        raise_to(needs.counters, heads);
        raise_to(needs.partial_bytes, heads * (group.head_size + partial_extra) * sizeof(float));
    }
}

cudaError_t configure_attention_kernels(const frk_device *device) {
    cudaError_t result = configure_decode_kernels();
    if (result == cudaSuccess && device->has_warpgroups) {
        result = configure_warpgroup_attention();
    }
    result = result == cudaSuccess ? configure_faithful_kernels(device) : result;
    return result == cudaSuccess ? configure_prefill_kernels(device) : result;
}

void enqueue_attention(pass &p, const frk_attention &op) {
    const frk_program &program = *p.device->program;
    const frk_cache_group &group = program.groups[op.cache.group];
    cache_view keys = view_of_cache(p, op.cache, false);
    attention_arguments arguments = {p.resolve(op.queries),
                                     p.resolve(op.out),
                                     keys,
                                     group.kv_heads * keys.head_bytes,
                                     group.heads,
                                     group.heads / group.kv_heads,
                                     group.heads_per_task,
                                     group.head_size,
                                     group.window,
                                     group.split_tokens,
                                     op.scale,
                                     op.soft_cap,
                                     group_in_step(program, p.data, op.cache.group, p.set),
                                     reinterpret_cast<float *>(p.device->workspace.partials),
                                     p.device->workspace.counters};
    attention_load load = p.loads[op.cache.group * FRK_ROW_SET_COUNT + p.set];
    if (load.decode_items != 0) {
        launch_decode(p, group, arguments, load.decode_items);
    }
    prefill_kernel prefill = choose_prefill(p.device, group);
    if (load.prefill_items > 0 && prefill == prefill_kernel::warpgroup) {
        launch_warpgroup_attention(p, group, arguments, load.prefill_items);
    } else if (load.prefill_items > 0 && prefill == prefill_kernel::faithful) {
        launch_faithful_prefill(p, arguments, load.prefill_items);
    } else if (load.prefill_items > 0) {
        launch_prefill(p, arguments, load.prefill_items);
    }
}
