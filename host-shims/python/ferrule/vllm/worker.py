"""The worker that vLLM's executor calls, method by method, to start a model and run it."""

import contextlib
import time
from typing import Any

from vllm.logger import init_logger
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from ferrule import _host_files
from ferrule._errors import Error
from ferrule._steps import OpenModel, StepModel, summary
from ferrule.vllm import adapters, flags, quantization, state_pages
from ferrule.vllm.cache import CachePlan
from ferrule.vllm.drafting import DraftingRunner
from ferrule.vllm.embedding import EmbeddingRunner
from ferrule.vllm.runner import Runner
from ferrule.vllm.weights import WeightLoader

_logger = init_logger("vllm.ferrule")  # under vLLM's name, for its handlers


class FerruleWorker(WorkerBase):
    _model: StepModel
    _plan: CachePlan
    _runner: Runner | EmbeddingRunner
    _adapters: adapters.Adapters
    _loader: WeightLoader
    _shares_memory = False

    def init_device(self) -> None:
        """Ferrule opens its device with the model."""

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        options = flags.model_options(self.vllm_config)
        options["dummy_weights"] = options["dummy_weights"] or load_dummy_weights
        hub_options = {
            "weights": not options["dummy_weights"],
            "token": self.model_config.hf_token,
            "cache_dir": self.load_config.download_dir,
        }
        folder = _host_files.fetch(
            self.model_config.model, revision=self.model_config.revision, **hub_options
        )
        if (drafter := self.speculative_config) and "draft" not in options:
            options["draft"] = _host_files.fetch(
                drafter.model, revision=drafter.revision, **hub_options
            )
        if self.model_config.hf_config.has_state:
            with contextlib.closing(OpenModel(folder, options)) as unsplit:
                groups = unsplit.describe()["cache_groups"]
            options["state_group_layers"] = state_pages.layers_per_group(groups, self.vllm_config)
        self._model = StepModel(folder, options)
        on_cpu = self._model.describe()["device"]["kind"] == "cpu"
        if on_cpu and options["memory_fraction"] and flags.memory_is_defaulted(self.vllm_config):
            # vLLM's default is meant for a GPU of its own, and would be nearly all of the machine.
            self._shares_memory = True
            self._model.close()
            self._model = StepModel(folder, options | {"memory_fraction": None})
        spare = self.lora_config.max_cpu_loras if self.lora_config else 1
        self._adapters = adapters.Adapters(self._model, spare)
        adapters.OF_ENGINE[self.vllm_config.instance_id] = self._adapters
        described = self._model.describe()
        quantization.check_checkpoint(self.model_config, described)
        self._plan = CachePlan(described["cache_groups"], self.vllm_config)
        _logger.info("%s", summary(described))
        if self.model_config.hf_config.has_state:
            _logger.info("Ferrule's cache has %s", self._plan.summary())
        if "drafter" in described:
            _logger.info("Ferrule drafts with %(name)s, which %(summary)s", described["drafter"])
        if (embedding := described.get("embedding")) and (
            prompt := embedding["prompts"].get(embedding["default_prompt"])
        ):
            _logger.warning("vLLM adds no default prompt, so start each text with %r", prompt)
        self._log_warnings()

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("embed",) if self.model_config.hf_config.embedding else ("generate",)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return self._plan.specs()

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return self._plan.layer_configs()

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]  # any would do, since vLLM never sees a page

    def determine_available_memory(self) -> int:
        budget: int = self.cache_config.kv_cache_memory_bytes or self._model.cache_budget()
        if self._shares_memory:
            limits = self.scheduler_config.max_num_seqs, self.model_config.max_model_len
            return min(budget, self._plan.bytes_for(*limits))
        return budget

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len  # only ever lower

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        placed = self._plan.placements(kv_cache_config.kv_cache_groups)
        self._model.allocate_cache(
            kv_cache_config.num_blocks,
            [place.arena for place in placed],
            [place.block_size for place in placed],
        )
        if self.model_config.hf_config.embedding:
            self._runner = EmbeddingRunner(self._model, placed)
        else:
            kind = DraftingRunner if self.speculative_config else Runner
            self._runner = kind(self._model, placed, self.model_config)
        self._loader = WeightLoader(self._model, self._runner.finish)

    def compile_or_warm_up_model(self) -> Any:
        started = time.perf_counter()
        self._model.warm_up()
        return CompilationTimes(time.perf_counter() - started, 0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        """Returning None has vLLM call sample_tokens next."""
        if isinstance(self._runner, EmbeddingRunner):
            return self._runner.run(scheduler_output)
        return None if self._runner.forward(scheduler_output) else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: Any) -> Any:
        assert isinstance(self._runner, Runner)
        return self._runner.sample(grammar_output)

    def take_draft_token_ids(self) -> Any:
        return self._runner.take_drafts() if isinstance(self._runner, DraftingRunner) else None

    def add_lora(self, lora_request: Any) -> bool:
        if not self.lora_config:
            raise Error("an adapter needs --enable-lora")
        self._adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self._adapters.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self._adapters.numbers()

    def synchronize_device(self) -> None:
        self._runner.finish()

    def sleep(self, level: int = 1) -> None:
        self._runner.finish()
        self._model.sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self._model.wake(tags or None)

    def get_model(self) -> WeightLoader:
        return self._loader

    def reload_weights(
        self,
        weights_iterator: Any = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format:
            raise Error("Ferrule takes weights only in a checkpoint's format, not in vLLM's own")
        if weights_iterator is not None:
            self._loader.load_weights(weights_iterator)
            return
        folder = _host_files.fetch(
            weights_path or self.model_config.model,
            weights=True,
            revision=None if weights_path else self.model_config.revision,
            token=self.model_config.hf_token,
            cache_dir=self.load_config.download_dir,
        )
        self._loader.reload(folder)
        self._log_warnings()

    def _log_warnings(self) -> None:
        for warning in self._model.describe()["warnings"]:
            _logger.warning("Ferrule: %s", warning)

    def reset_encoder_cache(self) -> None:
        """There is none."""

    def describe_ferrule(self) -> dict[str, Any]:
        """For collective_rpc: the model's description, and its statistics."""
        return self._model.describe() | {"statistics": self._model.statistics()}

    def shutdown(self) -> None:
        if hasattr(self, "_model"):
            self._model.close()
