"""What /metrics shows."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ferrule._errors import Error
from ferrule.server.served import ServedModel

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)

# By their keys in Model.statistics().
_GAUGES = {
    "running": ("sequences_running", "Sequences that are being computed"),
    "waiting": ("sequences_waiting", "Sequences in the engine's queue"),
    "blocks_total": ("cache_blocks", "Blocks in the cache"),
    "blocks_used": ("cache_blocks_used", "Blocks that running sequences hold"),
    "blocks_cached": ("cache_blocks_cached", "Other blocks that keep a prefix"),
    "states_used": ("cache_states_used", "Recurrent states that running sequences hold"),
    "cache_bytes_used": ("cache_used_bytes", "The size of what running sequences hold"),
    "weights_asleep": ("weights_asleep", "1 while the weights sleep"),
    "cache_asleep": ("cache_asleep", "1 while the cache sleeps"),
}
_COUNTERS = {
    "steps": ("steps", "Forward passes"),
    "prompt_tokens": ("prompt_tokens", "Tokens in the prompts that have started"),
    "cached_tokens": ("cached_tokens", "Prompt tokens that came from the prefix cache"),
    "generated_tokens": ("generated_tokens", "Tokens generated"),
    "preemptions": ("preemptions", "Times that a sequence gave up its cache"),
    "verified_drafts": ("verified_drafts", "Drafts that were verified"),
    "accepted_drafts": ("accepted_drafts", "Drafts that were accepted"),
    "texts": ("embedded_texts", "Texts embedded"),
    "truncated_texts": ("truncated_texts", "Texts that were cut to the context"),
}


class _Statistics(Collector):
    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._models = models

    def _by_model(self) -> Iterator[tuple[str, dict[str, int | list[int]]]]:
        for served in self._models:
            try:
                yield served.name, served.model.statistics()
            except Error:
                continue  # it has just been unloaded

    def collect(self) -> Iterator[Metric]:
        by_model = dict(self._by_model())
        for table, family in (_GAUGES, GaugeMetricFamily), (_COUNTERS, CounterMetricFamily):
            for key, (name, meaning) in table.items():
                metric = family(f"ferrule_{name}", meaning, labels=["model"])
                for model, statistics in by_model.items():
                    if (value := statistics.get(key)) is not None:
                        metric.add_metric([model], sum(value) if isinstance(value, list) else value)
                yield metric


class Metrics:
    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_Statistics(models))
        self.admitted = Gauge(
            "ferrule_requests_admitted", "What counts against max_requests", registry=registry
        )
        self.requests = Counter(
            "ferrule_http_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "ferrule_http_request_seconds",
            "From a request's arrival to the end of its answer",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token_seconds = Histogram(
            "ferrule_first_token_seconds",
            "From a streamed request's arrival to its first chunk",
            buckets=_SECONDS,
            registry=registry,
        )

    def render(self) -> bytes:
        """It takes each engine's lock, so use a thread."""
        return generate_latest(self._registry)
