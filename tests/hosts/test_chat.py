"""Chat templates against transformers, and choosing adapters by name."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers

import ferrule
from ferrule._chat_template import ChatTemplate
from granite_models import (
    compose_upstream,
    compose_upstream_with_tokenizer,
    random_base,
    save_adapter,
    save_tokenizer,
)
from switch_model import variant

SCORED = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 0, "max_tokens": 3}
QUESTION = [{"role": "user", "content": "Is {{ 1 + 1 }} two & «é»?\n<guardian>"}]
DIALOGUE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "<guardian> Hello"},
    {"role": "assistant", "content": " Hi. "},
    {"role": "user", "content": "One <guardian>, then:\n<guardian> two"},
]
TOOLS = [{"type": "function", "function": {"name": "a<b", "description": "é", "parameters": {}}}]


@pytest.fixture(scope="module")
def switch(switch_folder):
    with ferrule.load(switch_folder, device="cpu") as model:
        yield model


@pytest.fixture(scope="module")
def switch_tokenizer(switch_folder):
    return transformers.AutoTokenizer.from_pretrained(switch_folder)


def reference_ids(tokenizer, messages, **variables):
    variables.setdefault("add_generation_prompt", True)
    return tokenizer.apply_chat_template(messages, return_dict=False, **variables)


def test_smollm2(model, smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    expected = model.generate([reference_ids(tokenizer, m) for m in (QUESTION, DIALOGUE)], **SCORED)
    assert model.chat([QUESTION, DIALOGUE], **SCORED) == expected
    parts = [{"type": "text", "text": line} for line in QUESTION[0]["content"].split("\n")]
    assert model.chat([{"role": "user", "content": parts}], **SCORED) == expected[0]


@pytest.mark.parametrize("adapter", [None, "cite", "guard", "answer"])
def test_a_composed_template(switch, switch_tokenizer, adapter):
    parts = [
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("a", "<guardian>")]}
    ]
    for messages, variables in [
        (DIALOGUE, {}),
        (parts, {"documents": [{"doc_id": 1, "text": "<é>"}]}),
        (QUESTION, {"tools": TOOLS}),
    ]:
        ids = reference_ids(switch_tokenizer, messages, adapter_name=adapter, **variables)
        assert (f"<|{adapter}|>" in switch_tokenizer.decode(ids)) == (adapter is not None)
        expected = switch.generate(ids, **SCORED)
        assert switch.chat(messages, adapter, variables, **SCORED) == expected
    assert switch.chat(messages, None, variables | {"adapter_name": adapter}, **SCORED) == expected


def with_template(smollm2, folder, template):
    shutil.copytree(smollm2, folder, ignore=shutil.ignore_patterns("model.safetensors"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_the_dialect_and_a_single_start_token(smollm2, tmp_path):
    template = """{{ bos_token }}{{ strftime_now("%%") }}
    {% for message in messages %}
        {% if loop.index > 3 %}{% break %}{% endif %}
        {% generation %}{{ message | tojson(indent=1) }}{% endgeneration %}
    {% endfor %}{{ eos_token }}{{ mood }}{{ tools is none }}
    """
    folder = with_template(smollm2, tmp_path / "model", template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    ids = reference_ids(tokenizer, QUESTION + DIALOGUE, mood="calm")
    (folder / "model.safetensors").symlink_to(smollm2 / "model.safetensors")
    with ferrule.load(folder, device="cpu") as model:
        assert model.tokenize("a")[0] == ids[0] == tokenizer.bos_token_id != ids[1]
        replied = model.chat(QUESTION + DIALOGUE, None, {"mood": "calm"}, **SCORED)
        assert replied == model.generate(ids, **SCORED)


def test_a_tool_parameter_whose_type_is_a_list_or_missing(smollm2, tmp_path):
    template = """{% for name, field in tools[0].function.parameters.properties.items() %}
    {{ name }}: {{ field.type }} {{ field['type'] | upper }} {{ field | tojson }}{% endfor %}"""
    fields = {"either": {"type": ["string", "null"]}, "untyped": {"description": "é"}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": fields}}}]
    folder = with_template(smollm2, tmp_path / "model", template)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference.apply_chat_template(QUESTION, tools, tokenize=False)
    assert "['STRING', 'NULL']" in expected
    assert ChatTemplate(bytes(folder)).render(QUESTION, {"tools": tools}) == expected


def test_named_templates(tmp_path):
    named = [
        {"name": name, "template": name + "{{ eos_token }}"} for name in ("default", "tool_use")
    ]
    config = {"chat_template": named, "eos_token": {"content": "!"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    template = ChatTemplate(bytes(tmp_path))
    assert [template.render([], {"tools": t}) for t in (None, TOOLS)] == ["default!", "tool_use!"]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no default chat template"),
        ("{% if %}", "not valid Jinja"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_bad_templates(tmp_path, template, words):
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(ferrule.Error, match=words):
        ChatTemplate(bytes(tmp_path)).render(list(QUESTION), {})


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("messages", "arguments", "words"),
    [
        (QUESTION, {"adapter": "other"}, "unknown adapter 'other'.*'cite'"),
        (QUESTION, {"chat_template_kwargs": {"adapter_name": "other"}}, "unknown adapter"),
        (QUESTION, {"adapter": "cite", "chat_template_kwargs": {"adapter_name": "guard"}}, "but"),
        (QUESTION, {"chat_template_kwargs": {"continue_final_message": True}}, "cannot set"),
        (QUESTION, {"audio": "clip.wav"}, "input_audio"),
        (QUESTION, {"temprature": 0}, "unknown setting"),
        (saying({"type": "text", "text": "a"}), {"adapter": "guard"}, "invocation '<guardian>'"),
        (saying({"type": "audio_url", "audio_url": {"url": "clip.wav"}}), {}, "no URL is fetched"),
        (saying({"type": "input_audio", "input_audio": {"data": "é?"}}), {}, "not base64"),
        (saying({"type": "text", "text": "<|audio|>"}), {}, "marks an audio clip"),
        ("Hello", {}, "a list of dicts"),
        ([], {}, "no messages"),
        ([{"content": "Hello"}], {}, "a dict with a role"),
        ([{"role": "user"}], {}, "content must be"),
        ([{"role": "User", "content": "Hello"}], {}, "leaves out messages with the role 'User'"),
    ],
)
def test_bad_chats(switch, messages, arguments, words):
    with pytest.raises(ferrule.Error, match=words):
        switch.chat(messages, **arguments)


@pytest.mark.parametrize(
    ("messages", "variables"),
    [
        ([{"role": "system", "content": "<guardian>"}], {}),
        ([{"role": "user", "content": "a"}, {"role": "assistant", "content": "<guardian>"}], {}),
        ([], {"documents": [{"text": "<guardian>"}]}),
    ],
)
def test_an_invocation_that_no_user_wrote_is_refused(switch, messages, variables):
    with pytest.raises(ferrule.Error, match="belongs in a user's message"):
        switch.chat([*messages, {"role": "user", "content": "Hello"}], "guard", variables)


@pytest.mark.parametrize("composer", ["ours", "upstream"])
def test_an_invocation_may_overlap_the_header(cli, switch_folder, tmp_path, composer):
    base = random_base("dense", num_hidden_layers=2)
    base.save_pretrained(tmp_path / "base")
    template = (switch_folder.parent / "base" / "chat_template.jinja").read_text()
    tokenizer = save_tokenizer(tmp_path / "base", template)
    texts = {"inside": "assistant<|end_of_role|>", "before": "\n<|start_of_role|>assistant"}
    folders = [
        save_adapter(base, tmp_path / name, alora_invocation_tokens=tokenizer.encode(text))
        for name, text in texts.items()
    ]
    if composer == "ours":
        cli.output("compose", tmp_path / "base", *folders, "--output", tmp_path / "out")
    else:
        compose_upstream_with_tokenizer(tmp_path / "base", folders, tmp_path / "out")
    with ferrule.load(tmp_path / "out", device="cpu", prefix_cache=False) as model:
        for folder in folders:
            model.load_adapter("folder", folder)
            expected = model.chat(DIALOGUE, "folder", **SCORED)
            assert model.chat(DIALOGUE, folder.name, **SCORED) == expected
            assert model.chat(DIALOGUE, **SCORED) != expected


def test_a_transcript_is_tokenised_on_its_own(switch_folder):
    clip, words = (np.zeros(160, np.float32), 16000), "What is it?"
    turn = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    options = {"device": "cpu", "prefix_cache": False, "recogniser": lambda *_: words}
    with ferrule.load(switch_folder, **options) as model:
        for form, same in [(turn, True), ("Question: {}", False)]:
            heard = model.generate(form.format("<|audio|>"), audio=clip, **SCORED)
            assert (heard == model.generate(form.format(words), **SCORED)) == same


def test_importing_needs_no_extra():
    code = "import ferrule, sys; print({'jinja2', 'soundfile', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("adapter", ["cite", "guard", "answer"])
def test_a_name_starts_an_adapter_where_the_template_would(switch, switch_tokenizer, adapter):
    plain = reference_ids(switch_tokenizer, DIALOGUE)
    switched = switch.logits(reference_ids(switch_tokenizer, DIALOGUE, adapter_name=adapter))
    assert np.array_equal(switch.logits(plain, adapter), switched)
    assert not np.array_equal(switch.logits(plain), switched)


def test_lists_of_adapters(switch):
    prompt = QUESTION[0]["content"]
    names = ["cite", None, "guard"]
    results = switch.generate([prompt] * 3, adapter=names, **SCORED)
    assert results == [switch.generate(prompt, adapter=name, **SCORED) for name in names]
    assert len({str(result.logprobs) for result in results}) == 3
    stream = switch.stream(prompt, adapter="guard", **SCORED)
    assert ("".join(stream), stream.result) == (results[2].text, results[2])
    with pytest.raises(ferrule.Error, match="lacks the invocation '<guardian>'"):
        switch.generate("Hello", adapter="guard")


def test_without_the_template_only_a_lora_can_be_placed(switch, switch_folder, tmp_path):
    folder = variant(switch_folder, tmp_path / "model", ["chat_template.jinja"])
    with ferrule.load(folder, device="cpu") as model:
        assert np.array_equal(model.logits([1, 2], "cite"), switch.logits([1, 2], "cite"))
        with pytest.raises(ferrule.Error, match="put its control token"):
            model.generate("<guardian>", adapter="guard")


def test_shadow_residual_needs_no_side_files(tmp_path):
    base = random_base("dense", num_hidden_layers=1)
    base.save_pretrained(tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "shadow", cross_rank=4)
    folder = compose_upstream(tmp_path / "base", [adapter], tmp_path / "composed", [9], [1])
    with ferrule.load(folder, device="cpu") as model:
        assert np.array_equal(model.logits([1, 2, 3], "shadow"), model.logits([9, 2, 3]))
        assert not np.array_equal(model.logits([1, 2, 3]), model.logits([9, 2, 3]))


def test_a_shadow_residual_needs_no_generation_prompt(cli, switch_folder, tmp_path):
    base = random_base("dense", num_hidden_layers=1)
    base.save_pretrained(tmp_path / "base")
    template = (switch_folder.parent / "base" / "chat_template.jinja").read_text()
    tokenizer = save_tokenizer(tmp_path / "base", template)
    adapter = save_adapter(base, tmp_path / "shadow", cross_rank=4)
    cli.output("compose", tmp_path / "base", adapter, "--output", tmp_path / "out")
    bare = {"add_generation_prompt": False}
    with ferrule.load(tmp_path / "out", device="cpu", prefix_cache=False) as model:
        ids = reference_ids(tokenizer, QUESTION, **bare)
        expected = model.generate(ids, adapter="shadow", **SCORED)
        assert model.chat(QUESTION, "shadow", bare, **SCORED) == expected


def test_loading_and_unloading(switch_folder, switch_tokenizer):
    root = switch_folder.parent
    ids = reference_ids(switch_tokenizer, QUESTION)
    with ferrule.load(root / "base", device="cpu") as model:
        results = [model.chat(QUESTION, **SCORED)]
        for folder in ("cite", "guard"):
            model.load_adapter("mine", root / folder)
            results.append(model.chat(QUESTION, "mine", **SCORED))
            assert results[-1] == model.generate(ids, adapter="mine", **SCORED)
        assert len({str(result.logprobs) for result in results}) == 3
        with pytest.raises(ferrule.Error, match="missing: it is not a folder"):
            model.load_adapter("mine", root / "missing")
        assert [each["name"] for each in model.description["adapters"]] == ["mine"]
        model.unload_adapter("mine")
        for use in (model.unload_adapter, lambda name: model.logits(ids, name)):
            with pytest.raises(ferrule.Error, match="mine"):
                use("mine")
