/* The slots for mixtures of experts. */
#include "graph/builder.h"

static void check_groups(graph *g, fr_route_desc *desc, int32_t count) {
    desc->groups = desc->groups ? desc->groups : 1;
    desc->kept_groups = desc->kept_groups ? desc->kept_groups : 1;
    int32_t size = desc->groups > 0 && count % desc->groups == 0 ? count / desc->groups : 0;
    if (desc->groups > FRK_MAX_EXPERT_GROUPS || desc->kept_groups > desc->groups ||
        (size < 2 && desc->groups != 1) || (int64_t)desc->kept_groups * size < desc->chosen) {
        builder_fail(g, FR_BAD_FILE,
                     "cannot choose %d of %d experts from %d of %d equal groups; there may be up "
                     "to %d groups, each of two or more",
                     desc->chosen, count, desc->kept_groups, desc->groups, FRK_MAX_EXPERT_GROUPS);
    }
    desc->groups = desc->kept_groups == desc->groups ? 0 : desc->groups;
}

static fr_value route(fr_graph *handle, fr_value scores, const fr_route_desc *theirs) {
    graph *g = graph_of(handle);
    fr_route_desc desc;
    int32_t count = builder_operand(g, scores, "fr_route");
    if (!builder_import(g, &desc, sizeof desc, theirs, "fr_route_desc")) {
        return (fr_value){0};
    }
    if (count > FRK_MAX_EXPERTS || desc.chosen < 1 || desc.chosen > count ||
        desc.chosen > FRK_MAX_CHOSEN_EXPERTS) {
        return builder_fail(g, FR_UNSUPPORTED,
                            "cannot choose %d of %d experts; the limits are %d and %d", desc.chosen,
                            count, FRK_MAX_CHOSEN_EXPERTS, FRK_MAX_EXPERTS);
    }
    tensor *scales = desc.expert_scales.id
                         ? builder_vector(g, desc.expert_scales, count, "expert_scales")
                         : NULL;
    if (scales) {
        scales->is_gain = true;
    }
    if (desc.choice_bias.id) {
        builder_vector(g, desc.choice_bias, count, "choice_bias");
    }
    if (!desc.sigmoid && (desc.choice_bias.id || desc.groups > 1)) {
        builder_fail(g, FR_PLUGIN_ERROR, "a choice_bias or groups need routing by sigmoid");
    }
    if (!is_non_negative(desc.factor)) {
        builder_fail(g, FR_BAD_FILE, "the experts' weights have the factor %g",
                     (double)desc.factor);
    }
    check_groups(g, &desc, count);
    return builder_name_after_scope(
        g, builder_add(g, (node){NODE_ROUTE, 2 * desc.chosen, 1, {scores.id}, .route = desc}));
}

static void check_stack(graph *g, fr_value value, int32_t count, int32_t rows, int32_t columns) {
    const tensor *given = builder_stack(g, value, "the experts' gate or up matrices");
    if (given && (given->stacked != count || given->rows != rows || given->columns != columns)) {
        builder_fail(g, FR_PLUGIN_ERROR, "%s is [%d, %d, %d], but these experts need [%d, %d, %d]",
                     given->name, given->stacked, given->rows, given->columns, count, rows,
                     columns);
    }
}

static void check_routing(graph *g, const node *routing, int32_t count) {
    if (routing->width % 2 != 0 || routing->width > 2 * FRK_MAX_CHOSEN_EXPERTS) {
        builder_fail(g, FR_PLUGIN_ERROR,
                     "a routing has up to %d ids and as many weights, not %d elements",
                     FRK_MAX_CHOSEN_EXPERTS, routing->width);
    } else if (routing->kind == NODE_ROUTE && graph_node(g, routing->inputs[0])->width != count) {
        builder_fail(g, FR_PLUGIN_ERROR, "the routing is among %d experts, but there are %d",
                     graph_node(g, routing->inputs[0])->width, count);
    }
}

static fr_value experts(fr_graph *handle, fr_value x, fr_value routing,
                        const fr_experts_desc *theirs) {
    graph *g = graph_of(handle);
    fr_experts_desc desc;
    int32_t width = builder_operand(g, x, "fr_experts");
    if (!builder_operand(g, routing, "fr_experts") ||
        !builder_import(g, &desc, sizeof desc, theirs, "fr_experts_desc")) {
        return (fr_value){0};
    }
    const tensor *down = builder_stack(g, desc.down, "the experts' down matrices");
    if (!down) {
        return (fr_value){0};
    }
    bool joined = desc.gate_up.id != 0;
    if (joined && (desc.gate.id || desc.up.id)) {
        return builder_fail(g, FR_PLUGIN_ERROR, "experts with gate_up take no gate or up");
    }
    if (desc.activation < FR_IDENTITY || desc.activation > FR_RSQRT) {
        return builder_fail(g, FR_PLUGIN_ERROR, "experts cannot have the activation %d",
                            desc.activation);
    }
    fr_value gate = joined ? desc.gate_up : desc.gate;
    fr_value up = joined ? desc.gate_up : desc.up;
    int32_t rows = joined ? 2 * down->columns : down->columns;
    check_stack(g, up, down->stacked, rows, width);
    check_stack(g, gate.id ? gate : up, down->stacked, rows, width);
    check_routing(g, graph_node(g, routing.id), down->stacked);
    node added = {NODE_EXPERTS,
                  down->rows,
                  2,
                  {x.id, routing.id},
                  .experts = {gate.id, up.id, desc.down.id, joined, desc.activation}};
    return builder_name_after_scope(g, builder_add(g, added));
}

void add_expert_slots(fr_graph_api *api) {
    api->route = route;
    api->experts = experts;
}
