"""Runs in vLLM's environment: requests through its own `LLM` class, one round after another."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace


def interpret_triton():
    """Model runner V2 needs Triton, whose interpreter runs anywhere. vLLM asks for a backend."""
    sys.path.append(f"{sys.prefix}/triton")
    from triton.backends import backends

    driver = SimpleNamespace(is_active=lambda: False)
    compiler = SimpleNamespace(supports_target=lambda _: False)
    backends["cpu"] = SimpleNamespace(driver=driver, compiler=compiler)


def main(job):
    if os.environ.get("TRITON_INTERPRET"):
        interpret_triton()
    from vllm import LLM, SamplingParams

    if job.get("deaf"):  # As a release would be that renamed what the worker follows.
        from spherical_steering.serving.vllm import worker

        worker.follow = lambda runner, mixer: None
    llm, rounds = LLM(**job["options"]), []
    for requests in job["rounds"]:
        params = [
            SamplingParams(temperature=0, max_tokens=job["tokens"], extra_args=extra)
            for _, extra in requests
        ]
        outputs = llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
        rounds.append([[list(e.outputs[0].token_ids), e.num_cached_tokens] for e in outputs])
    return rounds


if __name__ == "__main__":
    job = Path(sys.argv[1])
    job.with_suffix(".out").write_text(json.dumps(main(json.loads(job.read_text()))))
