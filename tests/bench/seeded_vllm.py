"""Gives seeded_weights to vLLM. Its worker imports this, when told to use `Extension`."""

import math

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

import seeded_weights


@register_model_loader("seeded")
class Loader(DummyModelLoader):
    """For vLLM's own worker."""

    def load_weights(self, model, model_config):
        device = next(model.parameters()).device
        for parameter in model.parameters():
            parameter.data.fill_(math.nan)
        model.load_weights(seeded_weights.tensors(model_config.model, device))
        missing = [name for name, each in model.named_parameters() if each.isnan().any()]
        assert not missing, f"no weights for {missing}"


class Extension:
    """For Ferrule's worker, which starts with dummy weights."""

    def load_seeded_weights(self, device):
        seeded_weights.send(self.model_config.model, device, self.reload_weights)
