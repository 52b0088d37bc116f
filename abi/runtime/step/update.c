/* Replacing a loaded model's weights by name. Every tensor is checked, and then each is written
 * through the loader's own tensor_fill, so whatever a load converts an update converts alike. */
#include "checkpoint/scales.h"
#include "step/model.h"
#include "support/boundary.h"

#include <fnmatch.h>
#include <stdlib.h>

enum { UNMAPPED_ALIGNMENT = 256 };

static int by_name(const void *one, const void *other) {
    return strcmp((*(const tensor *const *)one)->name, (*(const tensor *const *)other)->name);
}

static fr_status list_derived(model_lifecycle *life, const tensor_table *table, fr_error *error) {
    for (size_t i = 0; i < table->tensors.count; i++) {
        const tensor *each = &table->tensors.items[i];
        if (each->kind == TENSOR_DERIVED && !each->expands && !ARRAY_PUSH(&life->derived, each)) {
            return FR_FAIL_MEMORY(error);
        }
    }
    if (life->derived.count > 1) {
        qsort((void *)life->derived.items, life->derived.count, sizeof(tensor *), by_name);
    }
    return FR_OK;
}

static size_t first_derived_from(const model_lifecycle *life, const tensor *weight) {
    size_t first = 0;
    for (size_t end = life->derived.count; first < end;) {
        size_t middle = (first + end) / 2;
        if (by_name((const void *)&life->derived.items[middle], (const void *)&weight) < 0) {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    return first;
}

static fr_status prepare(fr_model *model, fr_error *error) {
    model_lifecycle *life = &model->lifecycle;
    const tensor_table *table = &model->table;
    FR_TRY(weight_names_list(&life->names, table, error));
    FR_TRY(missing_rows_init(&life->missing, table, error));
    FR_TRY(list_derived(life, table, error));
    life->unmapped_offsets = calloc(table->tensors.count + 1, sizeof(size_t));
    if (!life->unmapped_offsets) {
        return FR_FAIL_MEMORY(error);
    }
    size_t bytes = 0;
    for (size_t i = 0; i < table->tensors.count; i++) {
        const tensor *each = &table->tensors.items[i];
        life->unmapped_offsets[i] = bytes;
        bytes += each->mapped ? frk_round_up(each->stored->bytes, UNMAPPED_ALIGNMENT) : 0;
    }
    return tensor_table_resize(&life->unmapped, model->device, TENSOR_WEIGHT, bytes, error);
}

fr_status lifecycle_prepare(fr_model *model, fr_error *error) {
    fr_status status = model->lifecycle.is_prepared ? FR_OK : prepare(model, error);
    if (status != FR_OK) {
        lifecycle_unload(model);
    }
    model->lifecycle.is_prepared = status == FR_OK;
    return status;
}

void lifecycle_unload(fr_model *model) {
    model_lifecycle *life = &model->lifecycle;
    weight_names_release(&life->names);
    missing_rows_release(&life->missing);
    tensor_table_unload(&life->unmapped, model->device);
    free((void *)life->derived.items);
    memset(&life->derived, 0, sizeof life->derived);
    free(life->unmapped_offsets);
    life->unmapped_offsets = NULL;
    life->is_prepared = false;
}

static void leave_file(fr_model *model, size_t index, bool keeps_content) {
    model_lifecycle *life = &model->lifecycle;
    tensor *weight = &model->table.tensors.items[index];
    if (weight->mapped) {
        weight->data = life->unmapped.regions[TENSOR_WEIGHT].base + life->unmapped_offsets[index];
        if (keeps_content) {
            memcpy(weight->data, weight->stored->data, weight->stored->bytes);
        }
        file_drop_pages(weight->stored->data, weight->stored->bytes);
        weight->mapped = false;
        life->needs_binding = true;
    }
}

void lifecycle_forget_weights(fr_model *model) {
    missing_rows_set_all(&model->lifecycle.missing, &model->table);
    for (size_t i = 0; i < model->table.tensors.count; i++) {
        leave_file(model, i, false);
    }
}

/* The rows of one weight that a tensor brings: a run of them in each of some matrices. */
typedef struct placement {
    size_t index;
    tensor *weight;
    bool is_whole; /* then there is one run, of all rows */
    size_t runs, run_rows;
    size_t first_to, to_stride;     /* among the weight's rows */
    size_t first_from, from_stride; /* among the tensor's */
} placement;

static placement place(const fr_model *model, name_match match, size_t which) {
    const weight_alias *named = &match.names[which].place;
    tensor *weight = &model->table.tensors.items[named->tensor];
    if (match.piece < 0 && named->rows == weight->rows) {
        return (placement){named->tensor, weight, true, 1, tensor_rows(weight)};
    }
    size_t ours = (size_t)weight->rows;
    size_t theirs = (size_t)named->rows;
    size_t first_row = (size_t)named->first_row;
    size_t first_matrix = match.piece < 0 ? 0 : (size_t)match.piece;
    return (placement){named->tensor,
                       weight,
                       .runs = match.piece < 0 ? (size_t)weight->stacked : 1,
                       .run_rows = ours < theirs ? ours : theirs,
                       .first_to = first_matrix * ours + (theirs < ours ? first_row : 0),
                       .to_stride = ours,
                       .first_from = theirs < ours ? 0 : first_row,
                       .from_stride = theirs};
}

static void mark(missing_rows *missing, placement at, bool are_missing) {
    for (size_t run = 0; run < at.runs; run++) {
        missing_rows_set(missing, at.index, at.first_to + run * at.to_stride, at.run_rows,
                         are_missing);
    }
}

typedef struct update {
    fr_model *model;
    const incoming *tensors;
    size_t count;
    name_match *matches;
    size_t *bringers;       /* for each weight, 1 + the latest tensor that is all of it */
    name_list *unused;      /* NULL unless the tensors are a checkpoint */
    missing_rows uncovered; /* by that checkpoint */
    tensor_filler filler;
} update;

static fr_status check_offsets(const incoming *in, tensor target, tensor_filler *filler,
                               fr_error *error) {
    host_copy copy;
    target.data = NULL;
    fr_status status = incoming_to_host(in, filler->on, &copy, error);
    if (status == FR_OK) {
        status = incoming_fill(&copy.tensor, 0, in->stored.bytes, target, filler, error);
    }
    host_copy_release(&copy);
    return status;
}

/* A weight keeps the type that it was loaded in. Only a model that computes in bfloat16 rounds, and
 * only a weight that was quantised as it was loaded is quantised again. */
static fr_status check_values(update *work, const incoming *in, const tensor *weight,
                              fr_error *error) {
    if (weight->offsets_within) {
        return check_offsets(in, *weight, &work->filler, error);
    }
    frk_format given = in->stored.type;
    bool fits = weight->type == FR_FLOAT32 || weight->type == given ||
                frk_is_in_planes(weight->stored_type);
    if (!fits && frk_is_packed(weight->type)) {
        fits = !frk_is_packed(weight->stored_type) && !frk_is_packed(given);
    } else if (!fits && !frk_is_packed(given)) {
        fits = weight->type == work->model->settings.backend.compute;
        FR_TRY(fits ? FR_OK : incoming_equals(in, weight->type, in, work->filler.on, &fits, error));
    }
    return fits ? FR_OK
                : FR_FAIL(error, FR_BAD_FILE,
                          "the tensor %s is %s, but the model keeps it in %s, which cannot hold "
                          "its values",
                          in->stored.name, format_name(given), format_name(weight->type));
}

/* Two names for one weight, as a tied head and its embedding are, must agree. The second is then
 * not written. */
static fr_status check_tie(update *work, size_t index, size_t weight, fr_error *error) {
    const incoming *in = &work->tensors[index];
    const incoming *earlier =
        work->bringers[weight] ? &work->tensors[work->bringers[weight] - 1] : NULL;
    if (!earlier || strcmp(earlier->stored.name, in->stored.name) == 0 ||
        work->model->table.tensors.items[weight].offsets_within) {
        work->bringers[weight] = index + 1;
        return FR_OK;
    }
    bool equal = in->stored.data == earlier->stored.data && !in->is_strided &&
                 !earlier->is_strided && in->stored.type == earlier->stored.type;
    if (!equal) {
        FR_TRY(incoming_equals(in, FR_FLOAT32, earlier, work->model->device, &equal, error));
    }
    work->matches[index].count = 0;
    return equal ? FR_OK
                 : FR_FAIL(error, FR_BAD_FILE,
                           "the tensors %s and %s differ, but this model has one weight for both",
                           earlier->stored.name, in->stored.name);
}

/* A weight's zero point is passed over, which is right only if it is zero. */
static fr_status check_zero_point(const incoming *in, device on, fr_error *error) {
    if (fnmatch("*weight_zero_point", in->stored.name, 0) != 0) {
        return FR_OK;
    }
    host_copy copy;
    fr_status status = incoming_to_host(in, on, &copy, error);
    if (status == FR_OK && !stored_is_all_zeroes(&copy.tensor.stored)) {
        status = FR_FAIL(error, FR_UNSUPPORTED,
                         "the tensor %.500s cannot be applied, unless it is 0", in->stored.name);
    }
    host_copy_release(&copy);
    return status;
}

static fr_status check_tensor(update *work, size_t index, fr_error *error) {
    const fr_model *model = work->model;
    const incoming *in = &work->tensors[index];
    name_match match = work->matches[index] =
        weight_names_find(&model->lifecycle.names, &model->table, in->stored.name);
    if (!match.count && !tensor_table_ignores(&model->table, in->stored.name)) {
        if (!work->unused) {
            return FR_FAIL(error, FR_NOT_FOUND, "the model has no weight named %.500s",
                           in->stored.name);
        }
        name_list_add(work->unused, in->stored.name);
    }
    FR_TRY(match.count ? FR_OK : check_zero_point(in, model->device, error));
    for (size_t i = 0; i < match.count; i++) {
        placement at = place(model, match, i);
        tensor expected = *at.weight;
        expected.rows = match.names[i].place.rows;
        expected.stacked = match.piece < 0 ? expected.stacked : 0;
        expected.pieces = NULL;
        FR_TRY(tensor_check_stored(&expected, &in->stored, error));
        FR_TRY(check_values(work, in, at.weight, error));
        FR_TRY(at.is_whole && match.count == 1 ? check_tie(work, index, at.index, error) : FR_OK);
        if (work->unused) {
            mark(&work->uncovered, at, false);
        }
    }
    return FR_OK;
}

static fr_status check_all(update *work, fr_error *error) {
    const tensor_table *table = &work->model->table;
    if (work->unused) {
        FR_TRY(missing_rows_init(&work->uncovered, table, error));
        missing_rows_set_all(&work->uncovered, table);
    }
    for (size_t i = 0; i < work->count; i++) {
        fr_error cause;
        fr_status status = check_tensor(work, i, &cause);
        bool is_callers = !work->unused && (status == FR_BAD_FILE || status == FR_UNSUPPORTED);
        if (status != FR_OK) {
            return FR_FAIL(error, is_callers ? FR_INVALID_ARGUMENT : status, "%s", cause.message);
        }
    }
    if (work->uncovered.weights > 0) {
        name_list names = missing_rows_names(&work->uncovered, table);
        return FR_FAIL(error, FR_BAD_FILE, "the checkpoint is missing %d tensor%s: %s", names.count,
                       names.count == 1 ? "" : "s", names.text);
    }
    return FR_OK;
}

static fr_status write_derived(update *work, const incoming *in, const tensor *weight,
                               fr_error *error) {
    const model_lifecycle *life = &work->model->lifecycle;
    for (size_t i = first_derived_from(life, weight);
         i < life->derived.count && strcmp(life->derived.items[i]->name, weight->name) == 0; i++) {
        tensor derived = *life->derived.items[i];
        size_t offset = 0;
        size_t bytes = in->stored.bytes;
        if (derived.source_rows && !derived.transposed) { /* so that only its row is fetched */
            bytes /= (size_t)derived.source_rows;
            offset = (size_t)derived.source_row * bytes;
            derived.source_row = 0;
        }
        FR_TRY(incoming_fill(in, offset, bytes, derived, &work->filler, error));
    }
    return FR_OK;
}

static fr_status write_rows(update *work, const incoming *in, placement at, fr_error *error) {
    if (at.is_whole) {
        FR_TRY(write_derived(work, in, at.weight, error));
        return incoming_fill(in, 0, in->stored.bytes, *at.weight, &work->filler, error);
    }
    size_t from_bytes = in->stored.bytes / (at.runs * at.from_stride);
    for (size_t run = 0; run < at.runs; run++) {
        size_t row = at.first_to + run * at.to_stride;
        tensor part = *at.weight;
        part.stacked = 0;
        part.rows = (int32_t)at.run_rows;
        part.data = tensor_row_data(at.weight, row);
        part.zero_rows = part.zero_rows ? part.zero_rows + row : NULL;
        FR_TRY(incoming_fill(in, (at.first_from + run * at.from_stride) * from_bytes,
                             at.run_rows * from_bytes, part, &work->filler, error));
    }
    return FR_OK;
}

static fr_status write_tensor(update *work, const incoming *in, name_match match, fr_error *error) {
    fr_model *model = work->model;
    for (size_t i = 0; i < match.count; i++) {
        placement at = place(model, match, i);
        size_t owner = at.weight->scales.kind ? at.weight->scales.owner : at.index;
        mark(&model->lifecycle.missing, at, true);
        leave_file(model, at.index, !at.is_whole);
        FR_TRY(write_rows(work, in, at, error));
        FR_TRY(tensor_table_expand(&model->table, owner, model->device, error));
        mark(&model->lifecycle.missing, at, false);
    }
    return FR_OK;
}

static fr_status write_all(update *work, fr_error *error) {
    fr_model *model = work->model;
    FR_TRY(model_settle(model, error));
    if (work->unused) {
        lifecycle_forget_weights(model);
    }
    model->lifecycle.needs_binding |= model->graph.adapters.count > 0;
    for (size_t i = 0; i < work->count; i++) {
        const incoming *in = &work->tensors[i];
        host_copy copy = {.tensor = *in};
        bool gathers = (in->is_strided || in->stored.change) && work->matches[i].count;
        fr_status status = gathers ? incoming_to_host(in, model->device, &copy, error) : FR_OK;
        if (status == FR_OK) {
            status = write_tensor(work, &copy.tensor, work->matches[i], error);
        }
        host_copy_release(&copy);
        FR_TRY(status);
    }
    /* Only the CPU's weights move, and it has captured nothing. */
    if (model->lifecycle.needs_binding && model->device.backend->uses_host_memory) {
        FR_TRY(program_bind(&model->program, model->cache.ready ? model->program.scratch : NULL,
                            false, error));
    }
    FR_TRY(adapters_bind_built_in(model, error));
    model->lifecycle.needs_binding = false;
    model->lifecycle.update_count++;
    return FR_OK;
}

fr_status lifecycle_replace(fr_model *model, const incoming *tensors, size_t count,
                            name_list *unused, change_extent extent, fr_error *error) {
    FR_TRY(lifecycle_prepare(model, error));
    update work = {model,
                   tensors,
                   count,
                   calloc(count + 1, sizeof *work.matches),
                   calloc(model->table.tensors.count + 1, sizeof *work.bringers),
                   unused,
                   .filler = {model->device}};
    fr_status status =
        work.matches && work.bringers ? check_all(&work, error) : FR_FAIL_MEMORY(error);
    if (status == FR_OK && extent == CHECK_AND_CHANGE) {
        status = write_all(&work, error);
    }
    tensor_filler_release(&work.filler);
    missing_rows_release(&work.uncovered);
    free(work.bringers);
    free(work.matches);
    return status;
}

fr_status model_update(fr_model *model, const fr_tensor *const *tensors, int32_t count,
                       change_extent extent, fr_error *error) {
    FR_TRY(model_check_loaded(model, error));
    FR_TRY(model_check_awake(model, FR_WAKE_WEIGHTS, error));
    if (count < 0 || (count > 0 && !tensors)) {
        return FR_FAIL(error, FR_INVALID_ARGUMENT, "there is no list of %d tensors", count);
    }
    incoming *imported = calloc((size_t)count + 1, sizeof *imported);
    fr_status status = imported ? FR_OK : FR_FAIL_MEMORY(error);
    for (int32_t i = 0; status == FR_OK && i < count; i++) {
        status = incoming_import(&imported[i], tensors[i], model->device, error);
    }
    if (status == FR_OK) {
        status = lifecycle_replace(model, imported, (size_t)count, NULL, extent, error);
    }
    free(imported);
    return status;
}

fr_status fr_model_update_weights(fr_model *model, const fr_tensor *const *tensors, int32_t count,
                                  fr_error *error) {
    return model_update(model, tensors, count, CHECK_AND_CHANGE, error);
}
