/* fr_model_describe and fr_model_statistics. docs/options.md lists their keys. */
#include "checkpoint/quantisation.h"
#include "step/model.h"
#include "support/boundary.h"

static const char *capture_name(fr_graph_capture capture) {
    static const char *const names[] = {"", "always", "uniform_decode", "never"};
    return names[capture];
}

static void report_sizes(report *out, const fr_model *model) {
    size_t parameters = 0;
    size_t bytes = 0;
    size_t by_format[FRK_FORMAT_COUNT] = {0};
    for (size_t i = 0; i < model->table.tensors.count; i++) {
        const tensor *each = &model->table.tensors.items[i];
        frk_format format = frk_is_packed(each->type) ? each->type : each->stored_type;
        if (each->kind == TENSOR_WEIGHT && !each->scales.kind) {
            parameters += tensor_elements(each);
            by_format[format] += tensor_elements(each);
            bytes += tensor_rows(each) * frk_row_bytes(format, each->columns);
        }
    }
    report_open_map(out, "weight_formats");
    for (frk_format format = FR_FLOAT32; format < FRK_FORMAT_COUNT; format++) {
        if (by_format[format]) {
            report_integer(out, format_name(format), (int64_t)by_format[format]);
        }
    }
    report_close(out);
    weight_traffic traffic = graph_traffic(&model->graph, false);
    const char *source = model->files.files.count ? "files" : "absent";
    report_string(out, "weights", model->settings.dummy_weights ? "dummy" : source);
    report_integer(out, "parameters", (int64_t)parameters);
    report_integer(out, "weight_bytes", (int64_t)bytes);
    report_integer(out, "decode_bytes", (int64_t)(traffic.shared + traffic.experts_of_row));
    report_integer(out, "expert_bytes_per_row", (int64_t)traffic.experts_of_row);
}

/* The shortest decimal that gives this float, so that 0.6 does not show as 0.60000002. */
static void report_float(report *out, const char *key, float value) {
    double shortest = value;
    for (int digits = 8; digits >= 0; digits--) {
        double rounded = round(value * pow(10, digits)) / pow(10, digits);
        shortest = (float)rounded == value ? rounded : shortest;
    }
    report_real(out, key, shortest);
}

static void report_generation(report *out, const generation_defaults *generation) {
    report_open_list(out, "end_tokens");
    for (size_t i = 0; i < generation->end_tokens.count; i++) {
        report_integer(out, NULL, generation->end_tokens.items[i]);
    }
    report_close(out);
    report_open_map(out, "sampling");
    report_float(out, "temperature", generation->sampling.temperature);
    report_integer(out, "top_k", generation->sampling.top_k);
    report_float(out, "top_p", generation->sampling.top_p);
    report_float(out, "min_p", generation->sampling.min_p);
    report_float(out, "repetition_penalty", generation->sampling.repetition_penalty);
    report_close(out);
}

static void report_refused_tokens(report *out, const graph *g) {
    report_open_list(out, "refused_tokens");
    for (size_t i = 0; i < g->refused_tokens.count; i++) {
        report_open_map(out, NULL);
        report_integer(out, "id", g->refused_tokens.items[i].id);
        report_string(out, "reason", g->refused_tokens.items[i].reason);
        report_close(out);
    }
    report_close(out);
}

static void report_overrides(report *out, const fr_group_override *changes) {
    const struct {
        const char *key;
        int32_t value;
    } settings[] = {{"block_size", changes->block_size},
                    {"dtype", changes->cache_dtype},
                    {"split_tokens", changes->split_tokens},
                    {"heads_per_task", changes->heads_per_task},
                    {"graph_capture", changes->graph_capture}};
    report_open_list(out, "overrides");
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        if (settings[i].value) {
            report_string(out, NULL, settings[i].key);
        }
    }
    report_close(out);
}

static const char *kind_name(const frk_cache_group *shape) {
    if (shape->state_floats || shape->latent_size) {
        return shape->state_floats ? "recurrent" : "latent";
    }
    return shape->window ? "window" : "full";
}

static void report_group(report *out, const fr_model *model, size_t index) {
    const cache_group *group = &model->graph.groups.items[index];
    const frk_cache_group *shape = model->cache.ready ? &model->cache.groups[index] : &group->shape;
    report_open_map(out, NULL);
    report_string(out, "label", group->label);
    report_string(out, "kind", kind_name(shape));
    report_integer(out, "window", shape->window);
    report_bool(out, "drafter", group->of_drafter);
    report_integer(out, "layers", group->layer_count);
    report_integer(out, "heads", shape->heads);
    report_integer(out, "kv_heads", shape->kv_heads);
    report_integer(out, "head_size", shape->head_size);
    report_integer(out, "bytes_per_token", (int64_t)cache_group_token_bytes(group));
    report_integer(out, "state_bytes", (int64_t)cache_group_state_bytes(group));
    report_integer(out, "block_size", shape->block_size);
    report_string(out, "dtype", format_name(shape->type));
    report_integer(out, "split_tokens", shape->split_tokens);
    report_integer(out, "heads_per_task", shape->heads_per_task);
    report_string(out, "graph_capture", capture_name(group->graph_capture));
    report_overrides(out, &group->overrides);
    report_close(out);
}

static void report_operation(report *out, const frk_op *op, const node *origin) {
    static const char *const kinds[] = {
        [FRK_OP_EMBED] = "embed",
        [FRK_OP_HEADS] = "heads",
        [FRK_OP_ATTENTION] = "attention",
        [FRK_OP_NORMALISE] = "norm",
        [FRK_OP_UNARY] = "unary",
        [FRK_OP_BINARY] = "binary",
        [FRK_OP_REDUCE] = "reduce",
        [FRK_OP_STATE] = "state",
        [FRK_OP_ADD_NORM] = "norm+residual",
        [FRK_OP_ROUTE] = "route",
        [FRK_OP_CROSS] = "cross",
        [FRK_OP_MAMBA2] = "mamba2",
        [FRK_OP_BIDIRECTIONAL] = "bidirectional",
        [FRK_OP_POOL] = "pool",
        [FRK_OP_LATENT_STORE] = "latent_store",
        [FRK_OP_LATENT_ATTENTION] = "latent_attention",
    };
    static const char *const epilogues[] = {"", "+gate", "+residual", "+heads"};
    char kind[MAX_REGISTERED_NAME];
    if (op->kind == FRK_OP_LINEAR) {
        const frk_linear *linear = &op->linear;
        bool activates = linear->epilogue == FRK_PLAIN && linear->activation != FR_IDENTITY;
        (void)snprintf(kind, sizeof kind, "%slinear%s", linear->norm.size ? "norm+" : "",
                       activates ? "+activation" : epilogues[linear->epilogue]);
    } else if (op->kind == FRK_OP_EXPERTS) {
        (void)snprintf(kind, sizeof kind, "%sexperts%s", op->experts.norm.size ? "norm+" : "",
                       op->experts.residual.width ? "+residual" : "");
    } else {
        (void)snprintf(kind, sizeof kind, "%s",
                       op->kind == FRK_OP_CALL ? origin->call.layer->name : kinds[op->kind]);
    }
    report_open_map(out, NULL);
    report_string(out, "name", origin->scope);
    report_string(out, "kind", kind);
    report_string(out, "rows", op->rows == FRK_ALL_ROWS ? "all" : "output");
    report_close(out);
}

/* The architecture's alone: a pooler's or a drafter's have no row for each token. */
static void report_values(report *out, const graph *g) {
    report_open_list(out, "values");
    json_object_iter named;
    json_object_object_foreachC(g->values_by_name, named) {
        node_id id = json_object_get_int(named.val);
        if (id < g->own_node_count) {
            report_open_map(out, NULL);
            report_string(out, "name", named.key);
            report_integer(out, "width", graph_node(g, id)->width);
            report_integer(out, "order", id);
            report_close(out);
        }
    }
    report_close(out);
}

static void report_program(report *out, const fr_model *model) {
    const graph *g = &model->graph;
    report_open_list(out, "cache_groups");
    for (size_t i = 0; i < g->groups.count; i++) {
        report_group(out, model, i);
    }
    report_close(out);
    report_string(out, "graph_capture", capture_name(g->graph_capture));
    report_open_list(out, "operations");
    for (size_t i = 0; i < model->program.ops.count; i++) {
        report_operation(out, &model->program.ops.items[i],
                         graph_node(g, model->program.origins.items[i]));
    }
    report_close(out);
    report_open_list(out, "taps");
    for (size_t i = 0; i < g->taps.count; i++) {
        report_open_map(out, NULL);
        report_string(out, "name", g->taps.items[i].name);
        report_integer(out, "width", graph_node(g, g->taps.items[i].value)->width);
        report_close(out);
    }
    report_close(out);
}

static void report_warning(report *out, const char *opening, const char *detail) {
    char text[sizeof(fr_error) + 128];
    if (*detail) {
        (void)snprintf(text, sizeof text, "%s%s", opening, detail);
        report_string(out, NULL, text);
    }
}

static void report_warnings(report *out, const fr_model *model) {
    report_open_list(out, "warnings");
    if (model->has_unread_quantisation) {
        report_string(out, NULL,
                      "the model has a quantization_config, but only the weights say which "
                      "matrices it covers: this is the model without it");
    }
    if (model->has_widened_gguf) {
        report_string(out, NULL,
                      "dummy weights do not take the GGUF file's types: this is the model as if "
                      "it were stored in float32");
    }
    report_warning(out, "these matrices are not quantised, as their width is not whole blocks: ",
                   model->left_plain.text);
    report_warning(out, "the model does not use these tensors of the checkpoint: ",
                   model->unused_tensors.text);
    report_warning(out,
                   "these keys of the GGUF file are not applied: ", model->unread_gguf_keys.text);
    report_warning(out, "these settings of generation_config.json are not applied: ",
                   model->generation.unsupported.text);
    for (size_t i = 0; i < model->runtime->skipped.count; i++) {
        report_warning(out, "a plugin file was skipped: ", model->runtime->skipped.items[i].reason);
    }
    for (size_t i = 0; i < model->graph.warnings.count; i++) {
        report_warning(out, "", model->graph.warnings.items[i]);
    }
    report_warning(out, "", model->rewriter.warning ? model->rewriter.warning : "");
    report_warning(out, "", model->device_warning);
    report_close(out);
}

static void report_device(report *out, const fr_model *model) {
    static const char *const classes[] = {"weight", "constant", "derived", "scratch", "cache"};
    report_open_map(out, "device");
    report_string(out, "kind", model->device.backend->name);
    report_string(out, "name", model->device_info.name);
    report_string(out, "kernels", model->device_info.kernels);
    report_integer(out, "threads", model->device_info.threads);
    report_integer(out, "total_bytes", (int64_t)model->device_info.total_bytes);
    report_close(out);
    report_open_map(out, "limits");
    report_integer(out, "max_batch_tokens", model->max_rows[FRK_ALL_ROWS]);
    report_integer(out, "max_sequences", model->max_sequences);
    report_integer(out, "max_outputs", model->max_rows[FRK_OUTPUT_ROWS]);
    if (model->settings.memory_fraction > 0) {
        report_real(out, "memory_fraction", model->settings.memory_fraction);
    }
    report_close(out);
    report_open_map(out, "memory");
    for (int kind = 0; kind < TENSOR_CLASS_COUNT; kind++) {
        size_t mapped = kind == TENSOR_WEIGHT ? model->table.mapped_bytes : 0;
        report_integer(out, classes[kind], (int64_t)(model->table.regions[kind].bytes + mapped));
    }
    report_integer(out, "adapters", (int64_t)adapters_bytes(model));
    report_close(out);
}

fr_status fr_model_describe(const fr_model *model, fr_buffer *description, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(description, error);
    report out;
    report_start(&out);
    report_string(&out, "model_type", model->architecture->model_type);
    report_string(&out, "plugin", model->plugin->entry.name);
    report_string(&out, "plugin_path", model->plugin->path);
    report_integer(&out, "vocabulary", model->vocabulary);
    report_integer(&out, "max_context", model->graph.context);
    report_string(&out, "dtype", format_name(model->settings.backend.compute));
    report_bool(&out, "exact", model->settings.backend.exact);
    report_capabilities(&out, &model->architecture->hooks);
    report_sizes(&out, model);
    report_pooler(&out, model);
    report_generation(&out, &model->generation);
    report_rewriter(&out, &model->rewriter);
    report_refused_tokens(&out, &model->graph);
    report_program(&out, model);
    report_values(&out, &model->graph);
    report_drafter(&out, model);
    report_adapters(&out, model);
    report_warnings(&out, model);
    if (model->device.handle) {
        report_device(&out, model);
    }
    return report_finish(&out, description, error);
}

fr_status fr_model_statistics(const fr_model *model, fr_buffer *statistics, fr_error *error) {
    REQUIRE_ARGUMENT(model, error);
    REQUIRE_ARGUMENT(statistics, error);
    report out;
    report_start(&out);
    report_integer(&out, "steps", model->step_count);
    report_integer(&out, "rows", model->row_totals[FRK_ALL_ROWS]);
    report_integer(&out, "output_rows", model->row_totals[FRK_OUTPUT_ROWS]);
    report_integer(&out, "shadow_rows", model->shadow_row_total);
    report_integer(&out, "repeated_steps", model->repeated_step_count);
    report_integer(&out, "graph_steps", model->graph_step_count);
    report_integer(&out, "draft_steps", model->draft_step_count);
    report_integer(&out, "draft_graph_steps", model->draft_graph_step_count);
    report_lifecycle(&out, model);
    return report_finish(&out, statistics, error);
}
