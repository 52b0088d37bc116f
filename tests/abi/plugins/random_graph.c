/* A seeded tangle of the patterns that fusion looks for, with their insides reused at random, so
 * that a value which is absorbed or overwritten while something still needs it shows. */
#include <ferrule/plugin.h>

enum { WIDTH = 32, HEAD = 8, VOCABULARY = 50, MOST_VALUES = 512, ROUNDS = 24 };

typedef struct tangle {
    fr_graph *g;
    uint64_t state;
    int32_t names;
    int32_t count;
    fr_value attention;           /* the latest that has a cache */
    fr_value values[MOST_VALUES]; /* all WIDTH wide */
} tangle;

static int32_t below(tangle *t, int32_t limit) {
    t->state = t->state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (int32_t)(t->state >> 33) % limit;
}

static fr_value keep(tangle *t, fr_value value) {
    if (t->count < MOST_VALUES) {
        t->values[t->count++] = value;
    }
    return value;
}

static fr_value sometimes_keep(tangle *t, fr_value value) {
    return below(t, 5) == 0 ? keep(t, value) : value;
}

static fr_value recent(tangle *t) {
    return t->values[t->count - 1 - below(t, t->count < 4 ? t->count : 4)];
}

static fr_value product(tangle *t, fr_value x, int32_t outputs) {
    fr_enter(t->g, "%d", t->names++);
    fr_value y = fr_linear(t->g, x, "linear", outputs, below(t, 2));
    fr_leave(t->g);
    return outputs == WIDTH ? sometimes_keep(t, y) : y;
}

static fr_value normed(tangle *t, fr_value x, int32_t size) {
    fr_enter(t->g, "%d", t->names++);
    fr_value gain = fr_vector(t->g, "gain", below(t, 4) ? size : WIDTH);
    fr_leave(t->g);
    fr_norm_desc desc = {.size = size, .epsilon = 0.1F, .centred = !below(t, 6), .gain = gain};
    return sometimes_keep(t, fr_norm(t->g, x, desc));
}

/* Products of x, or of another value, or slices of one joined product. */
static void products(tangle *t, fr_value x, fr_value *parts, int32_t count) {
    fr_value joined = below(t, 3) ? (fr_value){0} : product(t, x, count * WIDTH);
    for (int32_t i = 0; i < count; i++) {
        parts[i] = joined.id ? sometimes_keep(t, fr_slice(t->g, joined, (int64_t)i * WIDTH, WIDTH))
                             : product(t, below(t, 6) ? x : recent(t), WIDTH);
    }
}

static fr_value attention_branch(tangle *t, fr_value x) {
    static const float frequencies[] = {0.9F, 0.2F, 0.03F};
    fr_value parts[3];
    products(t, x, parts, 3);
    for (int32_t i = 0; i < 3; i++) {
        fr_rope_desc rope = {.head_size = HEAD, .frequencies = fr_constant(t->g, frequencies, 3)};
        parts[i] = below(t, 8) ? parts[i] : recent(t);
        parts[i] = below(t, 2) ? parts[i] : normed(t, parts[i], HEAD);
        parts[i] = below(t, 2) ? parts[i] : sometimes_keep(t, fr_rope(t->g, parts[i], rope));
    }
    if (t->attention.id && below(t, 3) == 0) {
        return fr_shared_attention(t->g, parts[0], t->attention);
    }
    fr_attention_desc desc = {.head_size = HEAD, .scale = 0.1F, .window = below(t, 2) * 5};
    t->attention = fr_attention(t->g, parts[0], parts[1], parts[below(t, 6) ? 2 : 1], desc);
    return t->attention;
}

static fr_value mlp_branch(tangle *t, fr_value x) {
    fr_value parts[2];
    products(t, x, parts, 2);
    fr_value gate = sometimes_keep(t, fr_unary(t->g, FR_TANH, parts[0], 0));
    return below(t, 3) ? fr_multiply(t->g, gate, parts[1]) : gate;
}

/* Every expert is chosen, so that rounding cannot change which. */
static fr_value experts_branch(tangle *t, fr_value x) {
    fr_value routing =
        fr_route(t->g, product(t, below(t, 2) ? x : recent(t), 3), (fr_route_desc){.chosen = 3});
    fr_experts_desc desc = {.activation = FR_TANH,
                            .up = fr_stack(t->g, "up", 3, HEAD, WIDTH),
                            .down = fr_stack(t->g, "down", 3, WIDTH, HEAD)};
    return fr_experts(t->g, x, routing, desc);
}

static fr_value latent_branch(tangle *t, fr_value x) {
    static const float frequencies[] = {0.9F, 0.2F, 0.03F, 0.01F};
    enum { HEADS = WIDTH / (2 * HEAD), LATENT = WIDTH - HEAD, VALUES = WIDTH / HEADS };
    fr_value parts[2];
    products(t, x, parts, 2);
    fr_latent_attention_desc desc = {
        .key_size = HEAD,
        .value_size = VALUES,
        .expansion = fr_matrix(t->g, "expansion", (int64_t)HEADS * (HEAD + VALUES), LATENT),
        .gain = fr_vector(t->g, "latent_gain", LATENT),
        .epsilon = 0.1F,
        .frequencies = fr_constant(t->g, frequencies, HEAD / 2)};
    return fr_latent_attention(t->g, parts[below(t, 6) ? 0 : 1], parts[1], desc);
}

static fr_value branch(tangle *t, fr_value x) {
    int32_t kind = below(t, 7);
    if (kind == 0 || kind == 6) {
        return kind ? latent_branch(t, x) : experts_branch(t, x);
    }
    return kind < 3 ? attention_branch(t, x) : mlp_branch(t, x);
}

static void build(fr_graph *g, const void *data) {
    (void)data;
    tangle t = {g, (uint64_t)fr_config_size(g, "seed")};
    fr_set_context(g, 64);
    fr_value x = keep(&t, fr_embed(g, fr_matrix(g, "table", VOCABULARY, WIDTH), FR_BY_TOKEN));
    for (int32_t round = 0; round < ROUNDS; round++) {
        fr_value h = normed(&t, below(&t, 2) ? x : recent(&t), WIDTH);
        h = sometimes_keep(&t, branch(&t, h));
        h = below(&t, 4) ? product(&t, h, WIDTH) : sometimes_keep(&t, experts_branch(&t, h));
        h = below(&t, 2) ? h : sometimes_keep(&t, fr_scale(g, h, 0.5F));
        if (below(&t, 5) == 0) {
            fr_value tail = fr_slice(g, recent(&t), 1, WIDTH - 5);
            h = fr_concat(g, fr_slice(g, h, 2, 5), fr_unary(g, FR_TANH, tail, 0));
        }
        if (below(&t, 8) == 0) {
            fr_value gain = fr_vector(g, "gain", WIDTH);
            fr_call call = {.inputs = {below(&t, 3) ? recent(&t) : gain, gain},
                            .integers = {3},
                            .reals = {0.01F}};
            h = fr_add(g, h, fr_call_layer(g, "test.twist", call));
        }
        h = below(&t, 3) ? h : normed(&t, h, WIDTH);
        x = below(&t, 2) ? fr_add(g, x, h) : fr_add(g, h, x);
        x = keep(&t, below(&t, 3)
                         ? x
                         : fr_multiply(g, sometimes_keep(&t, x), fr_vector(g, "scalar", 1)));
        fr_enter(g, "round.%d", round);
        fr_name(g, recent(&t), "value");
        fr_leave(g);
    }
    fr_set_logits(g, product(&t, normed(&t, x, WIDTH), VOCABULARY));
}

static void register_all(fr_registry *registry) {
    fr_add_architecture(registry, (fr_architecture){.model_type = "random_graph", .build = build});
}

FR_PLUGIN("random_graph", "1", register_all)
