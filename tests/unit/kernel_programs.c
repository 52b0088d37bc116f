#include "kernel_programs.h"

const fr_dtype stored_types[3] = {FR_BFLOAT16, FR_FLOAT32, FR_FLOAT16};

static frk_segment make_segment(kernel_rig *rig, int32_t outputs, int32_t inputs, frk_format type) {
    frk_segment segment = {.weight = rig_matrix(rig, outputs, inputs, type)};
    segment.bias = rig_vector(rig, outputs, 0.0F);
    return segment;
}

frk_linear make_linear(kernel_rig *rig, frk_epilogue epilogue, frk_view in, int32_t outputs,
                       frk_format type) {
    frk_linear linear = {.in = in, .epilogue = epilogue};
    linear.segment_count = epilogue == FRK_GATED ? 2 : 1;
    for (int32_t i = 0; i < linear.segment_count; i++) {
        linear.segments[i] = make_segment(rig, outputs, in.width, type);
    }
    if (epilogue == FRK_RESIDUAL) {
        linear.residual = rig_input(rig, outputs, FR_FLOAT32);
        linear.scale = 0.75F;
    } else if (in.type == FR_FLOAT32) {
        linear.norm = rig_rms_norm(rig, in.width);
    }
    linear.activation = epilogue == FRK_GATED ? FR_SILU : FR_IDENTITY;
    linear.segments[0].out =
        rig_output(rig, outputs, epilogue == FRK_RESIDUAL ? FR_FLOAT32 : rig_narrow_type(rig));
    return linear;
}

frk_linear make_projections(kernel_rig *rig, frk_view in, frk_cache_layer cache, frk_format type) {
    const frk_cache_group *group = &rig->groups[cache.group];
    const frk_destination destinations[] = {FRK_TO_VIEW, FRK_TO_KEYS, FRK_TO_VALUES};
    int32_t size = group->head_size;
    frk_linear linear = {.in = in, .epilogue = FRK_HEADS, .segment_count = 3};
    linear.norm = rig_rms_norm(rig, in.width);
    frk_rope rope = rig_rope(rig, size / 2, false);
    for (int32_t i = 0; i < 3; i++) {
        frk_segment *segment = &linear.segments[i];
        *segment = make_segment(rig, size * (i ? group->kv_heads : group->heads), in.width, type);
        segment->heads =
            (frk_head_steps){.head_size = size, .destination = destinations[i], .cache = cache};
        if (destinations[i] != FRK_TO_VALUES) {
            segment->heads.norm = rig_rms_norm(rig, size);
            segment->heads.rope = rope;
        }
    }
    linear.segments[0].out = rig_output(rig, size * group->heads, rig_narrow_type(rig));
    return linear;
}

frk_view add_linear(kernel_rig *rig, frk_row_set rows, frk_linear linear) {
    rig_add(rig, (frk_op){FRK_OP_LINEAR, rows, .linear = linear});
    return linear.segments[0].out;
}

frk_view add_embedding(kernel_rig *rig, int32_t width) {
    frk_embed embed = {.table = rig_matrix(rig, RIG_VOCABULARY, width, FR_FLOAT32)};
    rig_fill(rig, (void *)embed.table.data, embed.table.type, RIG_VOCABULARY * (size_t)width, 2.0F);
    embed.out = rig_output(rig, width, FR_FLOAT32);
    rig_add(rig, (frk_op){FRK_OP_EMBED, FRK_ALL_ROWS, .embed = embed});
    return embed.out;
}

frk_stack make_stack(kernel_rig *rig, int32_t count, int32_t rows, int32_t columns,
                     frk_format type) {
    frk_stack stack = {.first = rig_matrix(rig, count * rows, columns, type)};
    stack.first.rows = rows;
    stack.stride = (size_t)rows * rig->backend->row_bytes(stack.first.type, columns);
    return stack;
}

frk_experts make_experts(kernel_rig *rig, frk_view in, frk_view routing, expert_shape shape) {
    frk_experts experts = {
        .in = in, .routing = routing, .count = shape.count, .activation = FR_GELU_TANH};
    experts.norm = rig_rms_norm(rig, in.width);
    experts.gate = make_stack(rig, shape.count, 2 * shape.width, in.width, shape.type);
    experts.gate.first.rows = shape.width;
    experts.up = experts.gate;
    experts.up.first.data = (const char *)experts.gate.first.data + experts.gate.stride / 2;
    experts.down = make_stack(rig, shape.count, shape.inputs, shape.width, shape.type);
    experts.out = rig_output(rig, shape.inputs, FR_FLOAT32);
    return experts;
}

frk_view add_experts(kernel_rig *rig, frk_row_set rows, frk_experts experts) {
    rig_add(rig, (frk_op){FRK_OP_EXPERTS, rows, .experts = experts});
    return experts.out;
}

frk_view add_route(kernel_rig *rig, frk_row_set rows, frk_view scores, int32_t chosen) {
    frk_route route = {.scores = scores, .renormalise = true};
    route.expert_scales = rig_vector(rig, scores.width, 1.0F);
    route.out = rig_output(rig, 2 * chosen, FR_FLOAT32);
    rig_add(rig, (frk_op){FRK_OP_ROUTE, rows, .route = route});
    return route.out;
}

frk_view add_post_norm(kernel_rig *rig, frk_row_set rows, frk_view residual, frk_view in) {
    frk_add_norm sum = {.in = in, .norm = rig_rms_norm(rig, in.width), .residual = residual};
    sum.scalar = rig_vector(rig, 1, 0.8F);
    sum.out = rig_output(rig, in.width, FR_FLOAT32);
    rig_add(rig, (frk_op){FRK_OP_ADD_NORM, rows, .add_norm = sum});
    return sum.out;
}

frk_view gathered(frk_view view) {
    view.gathered = true;
    return view;
}

static frk_view add_residual(kernel_rig *rig, frk_row_set rows, frk_view stream, frk_view in) {
    frk_linear linear = make_linear(rig, FRK_RESIDUAL, in, stream.width, FR_BFLOAT16);
    linear.residual = stream;
    return add_linear(rig, rows, linear);
}

static frk_view add_layer(kernel_rig *rig, frk_row_set rows, frk_view stream,
                          frk_cache_group geometry) {
    frk_attention attention = {.cache = {rig_group(rig, geometry), 1}};
    attention.queries =
        add_linear(rig, FRK_ALL_ROWS, make_projections(rig, stream, attention.cache, FR_BFLOAT16));
    attention.queries.gathered = stream.gathered = rows == FRK_OUTPUT_ROWS;
    attention.scale = 1.0F / sqrtf((float)geometry.head_size);
    attention.out = rig_output(rig, attention.queries.width, rig_narrow_type(rig));
    rig_add(rig, (frk_op){FRK_OP_ATTENTION, rows, .attention = attention});
    stream = add_residual(rig, rows, stream, attention.out);
    frk_linear gated = make_linear(rig, FRK_GATED, stream, 3 * stream.width, FR_BFLOAT16);
    return add_residual(rig, rows, stream, add_linear(rig, rows, gated));
}

void add_decoder(kernel_rig *rig, int32_t width, const frk_cache_group *geometries, int32_t count) {
    frk_view stream = add_embedding(rig, width);
    for (int32_t i = 0; i < count; i++) {
        stream =
            add_layer(rig, i + 1 < count ? FRK_ALL_ROWS : FRK_OUTPUT_ROWS, stream, geometries[i]);
    }
    frk_linear head = make_linear(rig, FRK_PLAIN, stream, RIG_VOCABULARY, FR_BFLOAT16);
    head.segments[0].out = rig_logits(rig, RIG_VOCABULARY);
    add_linear(rig, FRK_OUTPUT_ROWS, head);
}
