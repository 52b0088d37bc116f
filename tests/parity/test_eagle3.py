"""Eagle3's draft logits against the speculators package. Any drafter gives the right text."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import eagle3_heads
import ferrule
import oracle

speculators = pytest.importorskip("speculators")

VOCABULARY, WIDTH, LAYERS = 311, 96, 7
TOKENS = sorted(set(oracle.random_ids(150, VOCABULARY)))
IDS = oracle.random_ids(90, VOCABULARY)
TINY = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 200}
TINY |= {"num_hidden_layers": LAYERS, "num_attention_heads": 6, "num_key_value_heads": 2}
TINY |= {"max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}


class Target:
    def __init__(self, folder):
        self.folder = folder
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.config = self.model.config.get_text_config()

    @torch.no_grad()
    def taps(self, ids, layers=None):
        count = self.config.num_hidden_layers
        states = self.model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        return torch.cat([states[j] for j in layers or (2, count // 2, count - 3)], -1)


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    import gemma_models

    folders = {name: tmp_path_factory.mktemp(name) for name in ("llama", "qwen3", "gemma4")}
    oracle.random_model("llama", **TINY).save_pretrained(folders["llama"])
    oracle.random_model("qwen3", **TINY, head_dim=16).save_pretrained(folders["qwen3"])
    gemma_models.save("e2b", folders["gemma4"])
    return {name: Target(folder) for name, folder in folders.items()}


def random_head(target, layer=(), tokens=TOKENS, **flags):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    vocabulary = target.config.vocab_size
    tokens = [token for token in tokens or range(vocabulary) if token < vocabulary]
    settings = eagle3_heads.layer_config(target.config.hidden_size, vocabulary, **dict(layer))
    layer_config = transformers.AutoConfig.for_model(**settings, attn_implementation="eager")
    method = speculators.SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=5)],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=str(target.folder), architectures=[]),
    )
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=layer_config,
        speculators_config=method,
        draft_vocab_size=len(tokens),
        **flags,
    )
    torch.manual_seed(1)
    head = Eagle3DraftModel(config).eval()
    with torch.no_grad():
        for weight in head.parameters():
            weight.normal_(*(0, weight.shape[1] ** -0.5) if weight.ndim == 2 else (1, 0.3))
        if len(tokens) < vocabulary:
            head.d2t.copy_(torch.tensor(tokens) - torch.arange(len(tokens)))
            head.t2d.copy_(torch.isin(torch.arange(vocabulary), torch.tensor(tokens)))
    return head, tokens


@torch.no_grad()
def head_inputs_and_logits(head, taps, ids, steps):
    """Teacher-forced, for each step: row i reads token i + 1 + step."""
    seen = []
    hook = head.lm_head.register_forward_hook(lambda _, x, y: seen.append((x[0][0], y[0])))
    shifted = torch.tensor([ids[1:]])
    padded = torch.nn.functional.pad(taps, (0, 0, 0, shifted.shape[1] - taps.shape[1]))
    with torch.compiler.set_stance("force_eager"):
        head(padded, shifted, torch.zeros_like(shifted), ttt_steps=steps)
    hook.remove()
    return seen


def reference(head, tokens, target, history, steps=3):
    """The drafts and their logits, with each draft fed back."""
    taps = target.taps(history[:-1], head.config.eagle_aux_hidden_state_layer_ids)
    drafts, logits = [], []
    for step in range(steps):
        rows = head_inputs_and_logits(head, taps, history + drafts, step + 1)[step][1]
        logits.append(rows[len(history) - 2].numpy())
        drafts.append(tokens[logits[-1].argmax()])
    return drafts, np.array(logits)


def assert_same_drafts(ours, expected):
    assert ours[0] == expected[0]
    for step, row in enumerate(expected[1]):
        oracle.assert_float32_parity(ours[1][step], row)


HEADS = {
    "plain": ("llama", {}),
    "norm_before_residual": ("llama", {"norm_before_residual": True}),
    "norm_before_fc": ("llama", {"norm_before_fc": True}),
    "fc_norm": ("llama", {"fc_norm": True, "norm_output": True}),
    "norm_output": ("llama", {"norm_output": True}),
    "named taps": ("llama", {"eagle_aux_hidden_state_layer_ids": [0, 6]}),
    "whole vocabulary": ("llama", {"tokens": None}),
    "two layers": ("llama", {"layer": {"num_hidden_layers": 2, "attention_bias": True}}),
    "qwen3": ("qwen3", {"layer": {"model_type": "qwen3"}}),
    "gemma4": (
        "gemma4",
        {"norm_before_residual": True, "layer": {"hidden_act": "gelu_pytorch_tanh"}},
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_draft_logits(targets, tmp_path, name):
    target = targets[HEADS[name][0]]
    head, tokens = random_head(target, **HEADS[name][1])
    head.save_pretrained(tmp_path)
    ids = [token % target.config.vocab_size for token in IDS]
    with eagle3_heads.Drafting(target.folder, tmp_path) as ours:
        assert ours.description["warnings"] == []
        ours.run(ids[:50], 0, ids[:51], wanted=0)
        assert_same_drafts(
            ours.run(ids[50:80], 50, ids[:81]), reference(head, tokens, target, ids[:81])
        )
        # One draft is accepted and two are not, so the head catches up over its own guesses.
        verified = ours.run([*ids[80:82], 7, 9], 80, ids[:83])
        assert_same_drafts(verified, reference(head, tokens, target, ids[:83]))


def test_a_sliding_layer(targets, tmp_path):
    """Only the first draft: in later ones, speculators' training mask does not move its window."""
    layer = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 20}
    head, tokens = random_head(targets["qwen3"], layer | {"layer_types": ["sliding_attention"]})
    head.save_pretrained(tmp_path)
    with eagle3_heads.Drafting(targets["qwen3"].folder, tmp_path) as ours:
        expected = reference(head, tokens, targets["qwen3"], IDS, steps=1)
        assert_same_drafts(ours.run(IDS[:-1], 0, IDS, wanted=1), expected)


@pytest.mark.parametrize(
    ("changes", "taps"),
    [
        ({}, None),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 4]}}, [1, 4, 5]),
        ({"eagle_aux_hidden_state_layer_ids": [0, 3, 4]}, [0, 3, 4]),
    ],
)
@pytest.mark.filterwarnings("ignore:--target-layer-ids")
def test_the_eagle_layout_through_speculators_converter(targets, tmp_path, changes, taps):
    from speculators.convert.eagle.eagle3_converter import Eagle3Converter
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    target, converted = targets["llama"], tmp_path / "converted"
    folder = eagle3_heads.write_head(
        tmp_path / "head", WIDTH, VOCABULARY, TOKENS, num_hidden_layers=1, **changes
    )
    Eagle3Converter().convert(
        folder, converted, str(target.folder), False, eagle_aux_hidden_state_layer_ids=taps
    )
    config = Eagle3SpeculatorConfig.from_pretrained(converted)
    config.transformer_layer_config._attn_implementation = "eager"
    head = Eagle3DraftModel.from_pretrained(converted, config=config).float()
    # The converted head has an embedding of its own, though the original uses the target's.
    head.embed_tokens = target.model.get_input_embeddings()
    with eagle3_heads.Drafting(target.folder, folder) as ours:
        assert_same_drafts(ours.run(IDS[:-1], 0, IDS), reference(head, TOKENS, target, IDS))


def test_a_head_fitted_to_its_targets_text_has_every_draft_accepted(targets, tmp_path):
    target, prompt, rounds = targets["llama"], IDS[:10], 6
    with ferrule.load(target.folder, "cpu") as plain:
        text = plain.generate(prompt, 1 + 4 * rounds, temperature=0, ignore_eos=True).token_ids
    ids = prompt + text
    head, _ = random_head(target, tokens=None)
    steps = head_inputs_and_logits(head, target.taps(ids[:-1]), ids, 3)
    rows = range(len(prompt) - 1, len(ids) - 4)
    states = torch.cat([steps[step][0][rows] for step in range(3)]).double()
    wanted = torch.tensor([ids[row + 2 + step] for step in range(3) for row in rows])
    fit = torch.linalg.pinv(states) @ torch.nn.functional.one_hot(wanted, VOCABULARY).double()
    head.lm_head.weight.data = fit.T.float().contiguous()
    head.save_pretrained(tmp_path)
    with ferrule.load(target.folder, "cpu", draft=tmp_path, draft_tokens=3) as model:
        result = model.generate(prompt, len(text), temperature=0, ignore_eos=True)
        assert (result.token_ids, result.accepted_drafts) == (text, 3 * rounds)
        statistics = model.statistics()
        assert statistics["verified_drafts"] == statistics["accepted_drafts"] == [rounds] * 3
    assert ferrule.inspect(target.folder, draft=tmp_path)["drafter"]["max_drafts"] == 5


@pytest.fixture
def head(tmp_path):
    def write(width=WIDTH, vocabulary=VOCABULARY, tokens=TOKENS[:20], **changes):
        return eagle3_heads.write_head(tmp_path / "head", width, vocabulary, tokens, **changes)

    return write


@pytest.mark.parametrize(
    ("changes", "summary"),
    [
        ({}, "layers 2, 3, 4"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 7]}}, "layers 1, 3, 7"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "final hidden state"),
    ],
)
def test_the_taps_are_shown(targets, head, changes, summary):
    assert (
        summary
        in ferrule.inspect(targets["llama"].folder, draft=head(**changes))["drafter"]["summary"]
    )


def draft_logits(target, folder, **tensors):
    """After replacing the head's weights of these names, or with None removing them."""
    path = folder / "model.safetensors"
    weights = load_file(path) | {f"{name}.weight": each for name, each in tensors.items()}
    save_file({name: each.clone() for name, each in weights.items() if each is not None}, path)
    with eagle3_heads.Drafting(target.folder, folder) as ours:
        return ours.run(IDS[:-1], 0, IDS)[1]


def test_a_head_on_the_final_state_with_the_models_lm_head(targets, head):
    """speculators has neither, so the reference is a head that spells both out."""
    target, everything = targets["llama"], {"tokens": list(range(VOCABULARY))}
    everything["rms_norm_eps"] = target.config.rms_norm_eps
    short = head(eagle_config={"use_aux_hidden_state": False}, **everything)
    logits = draft_logits(target, short, fc=None, lm_head=None)
    spelled = {"fc": torch.eye(WIDTH), "lm_head": target.model.lm_head.weight.data}
    spelled["fc_norm.0"] = target.model.model.norm.weight.data
    long = head(fc_norm=True, eagle_aux_hidden_state_layer_ids=[LAYERS], **everything)
    oracle.assert_float32_parity(logits, draft_logits(target, long, **spelled))


def test_a_sliding_layer_in_the_eagle_layout(targets, head):
    def logits(**changes):
        return draft_logits(targets["llama"], head(layer_types=["sliding_attention"], **changes))

    full = logits(sliding_window=8)
    assert oracle.error(logits(sliding_window=8, use_sliding_window=True), full) > 0.01
    oracle.assert_float32_parity(logits(sliding_window=128, use_sliding_window=True), full)


def test_the_taps_can_be_overridden(targets, head):
    taps = {"eagle_aux_hidden_state_layer_ids": [5, 1, 0]}
    described = ferrule.inspect(targets["llama"].folder, draft=head(), draft_config=taps)
    assert "layers 5, 1, 0" in described["drafter"]["summary"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 64}, "model of width 64, but this one's is 96"),
        ({"vocabulary": 300}, "vocabulary of 300, but this model's is 311"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 8]}, "layer 8, but this model has 7 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4]}, r"draft.fc.weight has shape \[96, 288\]"),
        ({"tokens": [3, 311]}, "draft.d2t .* token 311"),
        ({"tokens": [3, -1]}, "draft.d2t .* token -1"),
        ({"norm_before_fc": True}, "missing .* draft.input_norm.weight"),
        ({"model_type": "mistral"}, "type mistral"),
    ],
)
def test_a_head_that_does_not_fit(targets, head, changes, message):
    with pytest.raises(ferrule.Error, match=message):
        ferrule.load(targets["llama"].folder, "cpu", draft=head(**changes))


def test_a_reduced_vocabulary_needs_its_map(targets, head):
    path = head() / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items() if name != "d2t"}, path)
    with pytest.raises(ferrule.Error, match=r"missing 1 tensor: draft\.d2t"):
        ferrule.load(targets["llama"].folder, "cpu", draft=path.parent)


def test_a_model_without_taps_and_a_folder_that_is_no_head(targets, head, build_dir, tmp_path):
    plugins = [build_dir / "lib" / "test-plugins" / f"{name}.so" for name in ("probe", "layers")]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "probe", "shift": 1}))
    with pytest.raises(ferrule.Error, match="does not offer hidden-state taps"):
        ferrule.inspect(tmp_path, plugins, draft=head())
    other = shutil.copytree(targets["llama"].folder, tmp_path / "other")
    with pytest.raises(ferrule.Error, match=r"not a checkpoint that any drafter .*eagle3"):
        ferrule.inspect(targets["llama"].folder, draft=other)
