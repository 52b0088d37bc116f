"""vLLM's own schedulers, with one step added for --enable-lora: a request gets its adapter as it
arrives. Only here can its blocks be keyed on the weights, and can it fail without the engine."""

from typing import Any

import msgspec
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from ferrule._errors import Error
from ferrule.vllm import adapters

_logger = init_logger("vllm.ferrule")


class ChosenLoRA(LoRARequest):
    choice: Any = None  # an adapters.Choice, for the worker


class AdapterScheduler(Scheduler):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._adapters = adapters.OF_ENGINE[self.vllm_config.instance_id]
        self._refused: list[tuple[Any, str]] = []

    def _give_adapter(self, request: Any) -> None:
        choice = self._adapters.choose(request.lora_request, list(request.prompt_token_ids))
        fields = msgspec.structs.asdict(request.lora_request)
        request.lora_request = ChosenLoRA(**fields | {"choice": choice})
        # vLLM's keys tell neither new weights from old, nor where an aLoRA starts.
        request.cache_salt = f"{choice.cache_key}:{request.cache_salt or ''}"
        request.block_hashes.clear()
        request.update_block_hashes()

    def add_request(self, request: Any) -> None:
        try:
            if request.lora_request and request.request_id not in self.requests:
                self._give_adapter(request)
        except Error as error:
            _logger.error("Request %s fails: %s", request.request_id, error)
            self._refused.append((request, str(error)))
            super().add_request(request)
            self.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        else:
            super().add_request(request)

    def update_from_output(self, *arguments: Any, **named: Any) -> Any:
        by_client = super().update_from_output(*arguments, **named)
        while self._refused:
            request, why = self._refused.pop()
            end = EngineCoreOutput(
                request.request_id, [], finish_reason=FinishReason.ERROR, stop_reason=why
            )
            by_client.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(end)
        return by_client


class AsyncAdapterScheduler(AdapterScheduler, AsyncScheduler):
    pass
