"""Prometheus metrics. They are recorded per batch, which keeps them off each request's path."""

import functools
from collections.abc import Iterable

import msgspec
from prometheus_client import CollectorRegistry, Counter, Enum, Gauge, Histogram, Metric
from prometheus_client.registry import Collector

from abreast_server.workers.messages import Outcome

SUBMITTED = "(submitted)"  # one label for all programs, whose digests are without number

_SIZES = [2**power for power in range(17)]
_SECONDS = [0.0005 * 4**power for power in range(10)]
_TIERS = ["plan", "vmap", "loop"]


class Family(msgspec.Struct, array_like=True):
    """One metric's values in one process, to be sent to another."""

    name: str
    documentation: str
    type: str
    samples: list[tuple[str, dict[str, str], float]]


class Metrics:
    def __init__(self) -> None:
        self._own = registry = CollectorRegistry()
        self.registry: Collector = registry  # what /metrics shows
        by = ["function"]
        histogram = functools.partial(Histogram, labelnames=by, registry=registry)
        histograms = (
            histogram("abreast_batch_size", "Examples per batch", buckets=_SIZES),
            histogram("abreast_run_seconds", "Time per batch", buckets=_SECONDS),
            histogram("abreast_queue_seconds", "Wait of a batch's oldest request", buckets=_SECONDS),
        )
        self._histograms = functools.cache(lambda function: [each.labels(function) for each in histograms])
        self._tier = Enum("abreast_tier", "How a function runs", by, registry=registry, states=_TIERS)
        self.errors = Counter("abreast_errors", "Failures", [*by, "code"], registry=registry)
        self.restarts = Counter(
            "abreast_worker_restarts", "Workers replaced", ["pool", *by], registry=registry
        )
        self.queued = Gauge("abreast_queued_requests", "Requests waiting", ["pool"], registry=registry)
        self.workers = Gauge("abreast_workers", "Workers that are up", ["pool"], registry=registry)

    def set_tier(self, function: str, tier: str) -> None:
        self._histograms(function)  # so that a function is listed before its first batch
        self._tier.labels(function).state(tier)

    def record(self, function: str, outcome: Outcome, waited: float | None, ran: float) -> None:
        if outcome.examples:
            size, run, wait = self._histograms(function)
            size.observe(outcome.examples)
            run.observe(ran)
            if waited is not None:
                wait.observe(waited)
        for code, count in outcome.errors.items():
            self.errors.labels(function, code).inc(count)

    def snapshot(self) -> list[Family]:
        return [
            Family(each.name, each.documentation, each.type, [sample[:3] for sample in each.samples])
            for each in self._own.collect()
        ]


class Totals(Collector):
    """The sum of several processes' snapshots."""

    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        metrics = {each.name: Metric(each.name, each.documentation, each.type) for each in self._families}
        values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
        for family in self._families:
            for name, labels, value in family.samples:
                values.setdefault((family.name, name, tuple(labels.items())), []).append(value)
        for (metric, name, pairs), each in values.items():
            metrics[metric].add_sample(
                name, dict(pairs), min(each) if name.endswith("_created") else sum(each)
            )
        return metrics.values()
