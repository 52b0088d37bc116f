"""The worker that vLLM's executor calls, method by method, to start a model and run it."""

import time
from typing import Any

from vllm.logger import init_logger
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from ferrule._steps import StepModel
from ferrule.vllm import flags, model_files
from ferrule.vllm.cache import CachePlan
from ferrule.vllm.runner import Runner

_logger = init_logger("vllm.ferrule")  # under vLLM's name, for its handlers


class FerruleWorker(WorkerBase):
    _model: StepModel
    _plan: CachePlan
    _runner: Runner
    _shares_memory = False

    def init_device(self) -> None:
        """Ferrule opens its device with the model."""

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        options = flags.model_options(self.vllm_config)
        options["dummy_weights"] = options["dummy_weights"] or load_dummy_weights
        folder = model_files.fetch(
            self.model_config.model,
            weights=not options["dummy_weights"],
            revision=self.model_config.revision,
            token=self.model_config.hf_token,
            cache_dir=self.load_config.download_dir,
        )
        self._model = StepModel(folder, options)
        on_cpu = self._model.describe()["device"]["kind"] == "cpu"
        if on_cpu and options["memory_fraction"] and flags.memory_is_defaulted(self.vllm_config):
            # vLLM's default is meant for a GPU of its own, and would be nearly all of the machine.
            self._shares_memory = True
            self._model.close()
            self._model = StepModel(folder, options | {"memory_fraction": None})
        described = self._model.describe()
        self._plan = CachePlan(described["cache_groups"], self.vllm_config)
        _logger.info(
            "Ferrule runs %s from %s, in %s on %s",
            described["model_type"],
            described["plugin_path"],
            described["dtype"],
            described["device"]["name"],
        )
        for warning in described["warnings"]:
            _logger.warning("Ferrule: %s", warning)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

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
        tables = [place.table for place in placed]
        self._runner = Runner(self._model, tables, self.model_config.seed)

    def compile_or_warm_up_model(self) -> Any:
        started = time.perf_counter()
        self._model.warm_up()
        return CompilationTimes(time.perf_counter() - started, 0.0)

    def execute_model(self, scheduler_output: Any) -> Any:
        """Returning None has vLLM call sample_tokens next."""
        return None if self._runner.forward(scheduler_output) else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._runner.sample(grammar_output)

    def synchronize_device(self) -> None:
        self._runner.finish()

    def reset_encoder_cache(self) -> None:
        """There is none."""

    def describe_ferrule(self) -> dict[str, Any]:
        """For collective_rpc: the model's description, and its statistics."""
        return self._model.describe() | {"statistics": self._model.statistics()}

    def shutdown(self) -> None:
        if hasattr(self, "_model"):
            self._model.close()
