"""Prometheus metrics. They are recorded per batch, which keeps them off each request's path."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from abreast_server.workers.messages import Outcome

SUBMITTED = "(submitted)"  # one label for all programs, whose digests are without number

_SIZES = [2**power for power in range(17)]
_SECONDS = [0.0005 * 4**power for power in range(10)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        by = ["function"]
        self._size = Histogram(
            "abreast_batch_size", "Examples per batch", by, registry=registry, buckets=_SIZES
        )
        self._run = Histogram(
            "abreast_run_seconds", "Time per batch", by, registry=registry, buckets=_SECONDS
        )
        self._wait = Histogram(
            "abreast_queue_seconds",
            "Wait of a batch's oldest request",
            by,
            registry=registry,
            buckets=_SECONDS,
        )
        self.errors = Counter("abreast_errors", "Failures in workers", [*by, "code"], registry=registry)
        self.restarts = Counter("abreast_worker_restarts", "Workers replaced", ["pool"], registry=registry)
        self.queued = Gauge("abreast_queued_requests", "Requests waiting", ["pool"], registry=registry)

    def record(self, function: str, outcome: Outcome, waited: float, ran: float) -> None:
        if outcome.examples:
            self._size.labels(function).observe(outcome.examples)
            self._run.labels(function).observe(ran)
            self._wait.labels(function).observe(waited)
        for code, count in outcome.errors.items():
            self.errors.labels(function, code).inc(count)
