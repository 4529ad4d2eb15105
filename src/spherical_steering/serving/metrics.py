"""What Prometheus reads."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "steer_requests", "Finished requests.", ["model", "outcome"], registry=registry
        )
        self.tokens = Counter("steer_tokens", "Tokens.", ["model", "kind"], registry=registry)
        self.active = Gauge("steer_active_requests", "Running or queued.", registry=registry)
        self.first_token = Histogram(
            "steer_first_token_seconds", "To the first token.", buckets=SECONDS, registry=registry
        )
        self.duration = Histogram(
            "steer_request_seconds", "To the last token.", buckets=SECONDS, registry=registry
        )
