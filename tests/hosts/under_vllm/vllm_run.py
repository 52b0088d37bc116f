"""Running the same requests under vLLM and in Ferrule's engine."""

import math
import os
import random

GREEDY = {"temperature": 0, "ignore_eos": True}
TEXT = """Rivers carry sand from the mountains to the sea, and the sea gives it back as beaches. A
baker who rises at four has sold most of her bread by nine. The first trains frightened horses, but
within twenty years every town wanted a station. To find the area of a triangle, multiply its base
by its height and halve the result. My grandfather kept bees, and said that they knew his voice. In
winter the lake freezes so hard that trucks can cross it. She opened the letter twice before she
understood what it asked of her. Copper conducts heat well, which is why cooks still prize it."""


def assert_same(result, reference):
    output = result.outputs[0]
    assert list(output.token_ids) == reference.token_ids
    logprobs = [{id: got.logprob for id, got in row.items()} for row in output.logprobs]
    assert logprobs == reference.logprobs


class Run:
    """One model under vLLM and in Ferrule's engine, and a record of what vLLM scheduled."""

    def __init__(self, llm, engine, scheduled, material):
        self.llm, self.engine, self.scheduled, self.material = llm, engine, scheduled, material

    def prompt(self, length, seed):
        first = random.Random(seed).randrange(len(self.material) - length)
        return self.material[first : first + length]

    def generate(self, prompts, max_tokens, loras=None, **settings):
        """Checks every token, and the bits of its log-probability."""
        import vllm

        settings = GREEDY | {"logprobs": 0, "max_tokens": max_tokens} | settings
        self.scheduled.clear()
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        params = vllm.SamplingParams(**settings)
        results = self.llm.generate(inputs, params, lora_request=loras, use_tqdm=False)
        if loras:
            settings["adapter"] = [each and each.lora_name for each in loras]
            for each in {*loras} - {None}:
                self.engine.load_adapter(each.lora_name, each.lora_path)
        for result, reference in zip(results, self.reference(prompts, **settings), strict=True):
            assert_same(result, reference)
        return results

    def reference(self, prompts, **settings):
        """What the engine gives for vLLM's settings."""
        if allowed := settings.pop("allowed_token_ids", None):
            others = {*range(self.engine.description["vocabulary"])} - {*allowed}
            settings["logit_bias"] = dict.fromkeys(others, -math.inf)
        return self.engine.generate(prompts, top_k=0, top_p=1, **settings)

    def metric(self, name):
        return sum(each.value for each in self.llm.get_metrics() if each.name == f"vllm:{name}")

    def preemptions(self):
        return self.metric("num_preemptions")

    def dialects_of_resuming(self):
        admitted = [new.req_id for step in self.scheduled for new in step.scheduled_new_reqs]
        seen = {"as new"} if len(admitted) > len(set(admitted)) else set()
        for step in self.scheduled:
            if getattr(step.scheduled_cached_reqs, "resumed_req_ids", None):
                seen.add("as resumed")
        return seen

    def expected_dialect(self):
        """A release that has two runners chooses by the model and its drafts, unless it is told."""
        chose_v2 = getattr(self.llm.llm_engine.vllm_config, "use_v2_model_runner", True)
        told = os.environ.get("VLLM_USE_V2_MODEL_RUNNER")
        is_v2 = told == "1" if told else chose_v2
        return "as new" if is_v2 else "as resumed"
