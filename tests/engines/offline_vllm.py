"""Runs in vLLM's environment: requests through its own `LLM` class, one round after another."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def main(job):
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
