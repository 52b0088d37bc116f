"""Audio for a model whose plugin rewrites prompts. vLLM's front end reads the clips, and this
processor gives it back plain token ids, so neither its scheduler nor the worker sees any audio."""

import functools
import os
from typing import Any, ClassVar

from vllm.exceptions import VLLMValidationError
from vllm.inputs import tokens_input
from vllm.multimodal.parse import AudioProcessorItems, MultiModalDataItems, MultiModalDataParser
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
)

from ferrule import _audio
from ferrule._errors import Error
from ferrule._recogniser import TransformersRecogniser
from ferrule._steps import OpenModel
from ferrule.vllm import model_files

_UNSTATED_RATE = 16_000  # vLLM takes bare samples to be at the recogniser's rate


class _Parser(MultiModalDataParser):
    def parse_mm_data(self, mm_data: Any) -> Any:
        """Leaves the clips as they are, since the plugin resamples them."""
        for modality in mm_data.keys() - {"audio"}:
            raise VLLMValidationError(f"this model takes no {modality}", parameter=modality)
        given = mm_data.get("audio", [])
        clips = [
            clip if isinstance(clip, tuple) else (clip, _UNSTATED_RATE)
            for clip in (given if isinstance(given, list) else [given])
        ]
        return MultiModalDataItems({"audio": AudioProcessorItems(clips)} if clips else {})


class Info(BaseProcessingInfo):
    marker: ClassVar[str] = ""  # vLLM asks a class for it, just after it has asked this for limits

    def get_supported_mm_limits(self) -> dict[str, int]:
        audio = self.ctx.model_config.hf_config.audio
        Info.marker = audio["marker"]
        return {"audio": audio["max_clips"]}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: object) -> dict[str, int]:
        return {"audio": 1}  # for an encoder's budget, which nothing draws on

    def get_data_parser(self) -> Any:
        return _Parser()


class NoDummies(BaseDummyInputsBuilder):
    def get_dummy_text(self, *arguments: object, **named: object) -> str:
        return ""

    def get_dummy_mm_data(self, *arguments: object, **named: object) -> dict[str, Any]:
        return {}


class Processor(BaseMultiModalProcessor):
    requires_tokenizer = False

    @functools.cached_property
    def _model(self) -> OpenModel:
        return model_files.open_unloaded(self.info.ctx.model_config)

    @functools.cached_property
    def _recogniser(self) -> _audio.Recogniser:
        wishes = self.info.ctx.model_config.hf_config.audio["recogniser"]
        return TransformersRecogniser(os.fsencode(self._model.folder), wishes)

    def apply(self, inputs: Any, timing_ctx: object = None) -> Any:
        if "audio" not in inputs.mm_data_items:
            return tokens_input(list(inputs.prompt))
        if inputs.hf_processor_mm_kwargs:
            raise VLLMValidationError(
                "Ferrule cannot honour mm_processor_kwargs: the model's config sets the recogniser",
                parameter="mm_processor_kwargs",
            )
        clips = inputs.mm_data_items["audio"].data
        try:
            return tokens_input(self._model.rewrite_prompt(inputs.prompt, clips, self._recogniser))
        except Error as error:
            raise VLLMValidationError(str(error), parameter="audio") from None

    def _get_mm_fields_config(self, *arguments: object, **named: object) -> dict[str, Any]:
        return {}

    def _get_prompt_updates(self, *arguments: object, **named: object) -> list[Any]:
        return []
