// Laying out a step's data and writing it to the staging buffer.
#include "attention.cuh"
#include "latent.cuh"
#include "step_data.cuh"

namespace {

group_data carve_group(carver &block, const frk_program &program, int32_t rows) {
    int32_t most_pairs = 0;
    for (int32_t g = 0; g < program.group_count; g++) {
        const frk_cache_group &group = program.groups[g];
        most_pairs = std::max(most_pairs, group.state_floats ? 0 : group.heads / group.kv_heads);
    }
    // A run that goes to the prefill kernel is longer than max_decode_run, and may end in a part
    // tile.
    size_t prefill_items =
        (size_t)rows * most_pairs / prefill_tile_pairs + rows / max_decode_run + 1;
    return {block.take<int32_t>(rows), block.take<int32_t>(1),
            block.take<decode_item>(rows + max_attention_partials),
            block.take<prefill_item>(prefill_items)};
}

void write_rows(const frk_device *device, const frk_step &step, const step_data &to) {
    int32_t first_sampled = step.previous_slot * device->program->max_rows[FRK_OUTPUT_ROWS];
    for (int32_t i = 0; i < to.rows[FRK_ALL_ROWS]; i++) {
        int32_t token = i < step.row_counts[FRK_ALL_ROWS] ? step.tokens[i] : 0;
        to.tokens[i] = token >= 0 ? token : -1 - (first_sampled + FR_PREVIOUS_TOKEN(token));
        if (step.states) {
            to.states[i] = i < step.row_counts[FRK_ALL_ROWS] ? step.states[i] : nullptr;
        }
    }
    for (int set = 0; set < FRK_ROW_SET_COUNT; set++) {
        for (int32_t i = 0; i < to.rows[set]; i++) {
            frk_row row = i < step.row_counts[set] ? step.rows[set][i] : frk_row{0, -1, 0};
            to.positions[set][i] = row.position;
            if (set == FRK_OUTPUT_ROWS) {
                to.sources[i] = row.source;
            }
        }
    }
}

void write_sequences(const frk_step &step, const step_data &to) {
    for (int32_t s = 0, row = 0; s < step.sequence_count; s++) {
        int32_t length = frk_sequence_length(&step, s);
        std::fill_n(to.lengths + row, length, length);
        to.pool_starts[s] = step.pool_starts ? step.pool_starts[s] : 0;
        row += length;
    }
}

// Returns the end of the window's tiles.
delta_tile *write_window(const frk_row *rows, int32_t first, int32_t count, delta_tile *tiles) {
    delta_tile *end = tiles;
    for (int32_t i = 0; i < count; i++) {
        const frk_row &row = rows[first + i];
        if (!row.deltas) {
            continue;
        }
        delta_tile *tile = std::find_if(tiles, end, [&](const delta_tile &each) {
            return each.deltas == row.deltas && each.shadow == row.shadow &&
                   each.rows[delta_tile_rows - 1] == no_row;
        });
        if (tile == end) {
            *end++ = {row.deltas, first, row.shadow};
            std::fill_n(tile->rows, delta_tile_rows, no_row);
        }
        *std::find(tile->rows, tile->rows + delta_tile_rows, no_row) = (uint8_t)i;
    }
    return end;
}

void write_adapters(const frk_row *rows, int32_t first, int32_t count, const adapted_rows &to) {
    const frk_delta **begin = to.adapters + first;
    const frk_delta **end = begin;
    std::fill_n(begin, delta_window, nullptr);
    std::fill_n(to.adapter_of_row + first, delta_window, no_row);
    for (int32_t i = first; i < first + count; i++) {
        if (rows[i].deltas) {
            const frk_delta **found = std::find(begin, end, rows[i].deltas);
            *found = rows[i].deltas;
            end += found == end;
            to.adapter_of_row[i] = (uint8_t)(found - begin);
        }
    }
}

void write_adapted_rows(const frk_step &step, frk_row_set set, const step_data &to) {
    const adapted_rows &adapted = to.adapted[set];
    const frk_row *rows = step.rows[set];
    int32_t count = step.row_counts[set];
    delta_tile *end = adapted.tiles;
    adapted.first_tiles[0] = 0;
    for (int32_t first = 0; first < to.rows[set]; first += delta_window) {
        int32_t in_window = std::min(delta_window, count - first);
        end = write_window(rows, first, in_window, end);
        write_adapters(rows, first, in_window, adapted);
        adapted.first_tiles[first / delta_window + 1] = (int32_t)(end - adapted.tiles);
    }
    for (int32_t i = 0; to.kind == shadowed_step && i < to.rows[set]; i++) {
        bool shadow = i < count && rows[i].shadow;
        adapted.bases[i] = shadow ? rows[i].twin - 1 : -1;
        to.cache_positions[set][i] = shadow ? -1 : to.positions[set][i];
    }
}

void write_adaptation(frk_device *device, const frk_step &step, const step_data &to) {
    std::fill_n(to.progress, device->program->op_count, delta_progress{});
    for (frk_row_set set : {FRK_ALL_ROWS, FRK_OUTPUT_ROWS}) {
        write_adapted_rows(step, set, to);
        const frk_row *rows = step.rows[set];
        const frk_row *first = std::find_if(rows, rows + step.row_counts[set],
                                            [](const frk_row &r) { return r.deltas || r.shadow; });
        device->first_adapted_rows[set] = (int32_t)(first - rows);
    }
}

// Padding has empty runs and no targets, so it reads and writes no state.
void write_states(frk_device *device, const frk_step &step, int32_t group, const step_data &to) {
    state_data states = states_in_step(to, group);
    std::fill_n(states.runs, to.rows[FRK_ALL_ROWS], fr_run{});
    std::fill_n(states.targets, to.rows[FRK_ALL_ROWS], nullptr);
    frk_list_runs(device->program, &step, group, states.runs, states.targets);
    device->run_count = step.sequence_count;
    device->longest_run = 0;
    for (int32_t s = 0; s < step.sequence_count; s++) {
        device->longest_run = std::max(device->longest_run, states.runs[s].row_count);
    }
}

void carve_adaptation(carver &block, const frk_program &program, step_data &step) {
    step.progress = block.take<delta_progress>(program.op_count);
    for (int set = 0; set < FRK_ROW_SET_COUNT; set++) {
        int32_t rows = step.rows[set];
        step.adapted[set].first_tiles = block.take<int32_t>(divide_up(rows, delta_window) + 1);
        step.adapted[set].tiles = block.take<delta_tile>(rows);
        step.adapted[set].adapters =
            block.take<const frk_delta *>(frk_round_up(rows, delta_window));
        step.adapted[set].adapter_of_row = block.take<uint8_t>(frk_round_up(rows, delta_window));
        if (step.kind == shadowed_step) {
            step.adapted[set].bases = block.take<int32_t>(rows);
            step.cache_positions[set] = block.take<int32_t>(rows);
        }
    }
}

} // namespace

step_kind kind_of(const frk_step &step) {
    step_kind kind = plain_step;
    for (int32_t i = 0; i < step.row_counts[FRK_ALL_ROWS]; i++) {
        const frk_row &row = step.rows[FRK_ALL_ROWS][i];
        kind = std::max(kind, row.shadow ? shadowed_step : row.deltas ? adapted_step : plain_step);
    }
    return kind;
}

step_data lay_out_step(const frk_program &program, char *base, const step_shape &shape) {
    const int32_t *rows = shape.rows;
    step_data step = {};
    step.kind = shape.kind;
    carver block = {base, 0};
    step.tokens = block.take<int32_t>(rows[FRK_ALL_ROWS]);
    step.states = block.take<const float *>(program.drafter.op_count ? rows[FRK_ALL_ROWS] : 0);
    step.sources = block.take<int32_t>(rows[FRK_OUTPUT_ROWS]);
    step.lengths = block.take<int32_t>(program.whole_sequences ? rows[FRK_ALL_ROWS] : 0);
    step.pool_starts = block.take<int32_t>(program.whole_sequences ? rows[FRK_OUTPUT_ROWS] : 0);
    for (int set = 0; set < FRK_ROW_SET_COUNT; set++) {
        step.rows[set] = rows[set];
        step.positions[set] = step.cache_positions[set] = block.take<int32_t>(rows[set]);
        carver sizing = {};
        carve_group(sizing, program, rows[set]);
        step.group_bytes[set] = sizing.used;
    }
    if (step.kind != plain_step) {
        carve_adaptation(block, program, step);
    }
    while (step.state_groups < program.group_count &&
           program.groups[step.state_groups].state_floats) {
        step.state_groups++;
    }
    step.recurrent = {block.take<fr_run>((size_t)step.state_groups * rows[FRK_ALL_ROWS]),
                      block.take<float *>((size_t)step.state_groups * rows[FRK_ALL_ROWS])};
    step.groups =
        block.take<char>((program.group_count - step.state_groups) *
                         (step.group_bytes[FRK_ALL_ROWS] + step.group_bytes[FRK_OUTPUT_ROWS]));
    step.bytes_before_blocks = block.used;
    step.blocks = block.take<int32_t>(0);
    return step;
}

group_data group_in_step(const frk_program &program, const step_data &step, int32_t group,
                         frk_row_set set) {
    size_t first_of_set =
        set == FRK_ALL_ROWS ? 0 : (program.group_count - step.state_groups) * step.group_bytes[0];
    carver block = {step.groups,
                    first_of_set + (group - step.state_groups) * step.group_bytes[set]};
    return carve_group(block, program, step.rows[set]);
}

state_data states_in_step(const step_data &step, int32_t group) {
    size_t first = (size_t)group * step.rows[FRK_ALL_ROWS];
    return {step.recurrent.runs + first, step.recurrent.targets + first};
}

size_t most_step_bytes(const frk_program &program) {
    step_shape largest = {{program.max_rows[FRK_ALL_ROWS], program.max_rows[FRK_OUTPUT_ROWS]},
                          shadowed_step};
    return lay_out_step(program, nullptr, largest).bytes_before_blocks +
           program.max_blocks * sizeof(int32_t);
}

size_t write_step(frk_device *device, const frk_step &step, const step_data &to) {
    const frk_program &program = *device->program;
    write_rows(device, step, to);
    if (program.whole_sequences) {
        write_sequences(step, to);
    }
    if (to.kind != plain_step) {
        write_adaptation(device, step, to);
    }
    frk_pass part = frk_pass_in(&program, step.slot);
    for (int32_t g = part.first_group; g < part.end_group; g++) {
        if (g < to.state_groups) {
            write_states(device, step, g, to);
            continue;
        }
        const int32_t *starts = step.table_starts + g * step.sequence_count;
        for (frk_row_set set : {FRK_ALL_ROWS, FRK_OUTPUT_ROWS}) {
            group_data group = group_in_step(program, to, g, set);
            for (int32_t i = 0; i < to.rows[set]; i++) {
                group.table_starts[i] =
                    i < step.row_counts[set] ? starts[step.rows[set][i].sequence] : 0;
            }
            auto plan = program.groups[g].latent_size ? plan_latent_attention : plan_attention;
            device->attention_loads[g * FRK_ROW_SET_COUNT + set] =
                plan(device, program.groups[g], step.rows[set], step.row_counts[set], group);
        }
    }
    std::copy_n(step.blocks, step.block_count, to.blocks);
    return to.bytes_before_blocks + step.block_count * sizeof(int32_t);
}
