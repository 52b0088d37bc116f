"""Run language models through Ferrule's C runtime.

with ferrule.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    print(model.generate("The capital of France is", temperature=0).text)
"""

from ferrule._compare import Comparison, compare
from ferrule._dump import dump
from ferrule._errors import Error
from ferrule._model import Model, inspect, load
from ferrule._result import Result
from ferrule._settings import Settings
from ferrule._stream import Stream
from ferrule._tokenizer import StreamDecoder, Tokenizer

__all__ = [
    "Comparison",
    "Error",
    "Model",
    "Result",
    "Settings",
    "Stream",
    "StreamDecoder",
    "Tokenizer",
    "compare",
    "dump",
    "inspect",
    "load",
]
