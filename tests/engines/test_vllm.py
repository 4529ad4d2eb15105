"""The plugin in a real vLLM: behind `steer serve`, in its own server, and through its own class."""

import json
import os
import subprocess
from pathlib import Path

import openai
import pytest

from tests.serving import shop
from tests.serving.running import QUIET, VLLM_ON_CPU, client_of, free_port, launched
from tests.serving.shop import LONG, NEW_TOKENS, TOKENIZER, ask, owed
from tests.serving.soak import soak

WITHOUT = ["heads"]
SMALL = {"dtype": "float32", "kv_cache_memory_bytes": 2**26, "max_num_batched_tokens": 256}
SMALL |= {"max_num_seqs": 32}
SERVE = ["--engine", "vllm", "--dtype", "float32", "--cache-gb", 0.07, "--port", 0]
SERVE += ["--vllm", "enforce_eager=true", "--vllm", "max_num_batched_tokens=256"]


def test_steer_serve(vllm_bin, tmp_path):
    files = shop.write(tmp_path, without=WITHOUT)
    command = [vllm_bin / "steer", "serve", *files, *SERVE, "--strength-range", -1, 1]
    with launched(command, tmp_path / "log") as (url, process):
        client = client_of(url)
        shop.check_mixed_batch(client, WITHOUT)
        shop.check_nothing_leaks(client)
        whole = owed("turn", "Is ice hot?")
        assert ask(client, "turn", "Is ice hot?", stop=whole[4]) == whole.partition(whole[4])[0]
        first, again = (ask(client, "turn", "a", temperature=1, seed=1) for _ in range(2))
        assert first == again != owed("turn", "a")
        with pytest.raises(openai.BadRequestError, match="no trace"):
            ask(client, "turn", "a", extra={"trace": True})
        assert soak(url, 150, WITHOUT)["wrong"] == 0
    assert process.returncode == 0


def test_vllms_own_server_takes_extra_arguments_and_refuses_bad_ones(vllm_bin, tmp_path):
    files, port = shop.write(tmp_path, without=WITHOUT), free_port()
    config = json.dumps({"spherical_steering": {"files": files}})
    command = [vllm_bin / "python", "-m", "vllm.entrypoints.openai.api_server", "--enforce-eager"]
    command += ["--model", tmp_path / "model", "--served-model-name", "model"]
    command += ["--host", "127.0.0.1", "--port", port, "--additional-config", config]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    with launched(command, tmp_path / "log", ready="(Application startup complete)"):
        client = client_of(f"http://127.0.0.1:{port}")

        def steered(**arguments):
            body = {"model": "model", "prompt": LONG, "temperature": 0, "max_tokens": NEW_TOKENS}
            extra = {"vllm_xargs": arguments, "return_token_ids": True}
            (choice,) = client.completions.create(**body, extra_body=extra).choices
            return TOKENIZER.decode(choice.token_ids, True)

        assert steered(steering="every") == owed("every", LONG)
        assert steered(steering="add+mood", target=["", "sad"]) == owed("add+mood", LONG, 1, "sad")
        assert steered(spherical_steering=[0, 9]) == owed("model", LONG)
        for arguments, words in (({"steering": "gone"}, "Unknown"), ({"strength": 1}, "plain")):
            with pytest.raises(openai.BadRequestError, match=words):
                steered(**arguments)
        with pytest.raises(openai.BadRequestError, match="outside what turn allows"):
            steered(steering="turn", strength=2)
        beams = {"use_beam_search": True, "vllm_xargs": {"steering": "turn"}}
        with pytest.raises(openai.BadRequestError, match="Beam search"):
            client.completions.create(model="model", prompt="a", extra_body=beams)


def offline(vllm_bin, folder, rounds, family="llama", environment=None, deaf=False, **options):
    files = options.pop("files", None) or shop.write(folder, family, WITHOUT)
    ours = {"files": files, "strength_range": [-1, 1]}
    options = {"model": str(folder / "model"), "enforce_eager": True} | SMALL | options
    options["additional_config"] = {"spherical_steering": ours}
    job = {"options": options, "rounds": rounds, "tokens": NEW_TOKENS, "deaf": deaf}
    (folder / "job.json").write_text(json.dumps(job))
    done = subprocess.run(
        [vllm_bin / "python", Path(__file__).with_name("offline_vllm.py"), folder / "job.json"],
        env=os.environ
        | QUIET
        | VLLM_ON_CPU
        | {"VLLM_CACHE_ROOT": str(folder)}
        | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    (folder / "log").write_text(done.stdout)
    return done.stdout if done.returncode else json.loads((folder / "job.out").read_text())


def request(name, prompt, strength=None, target=None):
    extra = {"steering": name, "strength": strength, "target": target}
    return {"prompt_token_ids": TOKENIZER(prompt).input_ids}, None if name == "model" else extra


IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
INSIDE = {"environment": IN_PROCESS, "distributed_executor_backend": "uni"}
SHARING_CORES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
# On a CPU, vLLM sets up a pipeline's buffers only in the warm-up of a compiled model.
WARMED_UP = SHARING_CORES | {"VLLM_CPU_CI_ENV": "0"}
SECOND_RUNNER = IN_PROCESS | {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
MODES = {
    "runner V2": INSIDE | {"environment": SECOND_RUNNER},
    "one stream": {"family": "gpt2"} | INSIDE,
    "transformers' blocks": {"model_impl": "transformers"} | INSIDE,
    "tensor parallel": {"tensor_parallel_size": 2, "environment": SHARING_CORES},
    "compiled pipeline": {
        "pipeline_parallel_size": 2,
        "enforce_eager": False,
        "environment": WARMED_UP,
    },
}


@pytest.mark.parametrize("mode", MODES)
def test_a_mixed_batch_and_the_blocks_that_it_shares(vllm_bin, tmp_path, mode):
    rows = [row for row in shop.mixed(WITHOUT) if isinstance(row[1], str)]
    later = [(name, f"Shared? {LONG}") for name in ("turn", "model", "every", "every", "add")]
    rounds = [[request(*row) for row in rows], *([request(*row)] for row in later)]
    results = offline(vllm_bin, tmp_path, rounds, **MODES[mode])
    assert isinstance(results, list), results[-8000:]
    assert ("Using V2 Model Runner" in (tmp_path / "log").read_text()) == (mode == "runner V2")
    tokens, cached = zip(*(each for own in results for each in own), strict=True)
    family = MODES[mode].get("family", "llama")
    wanted = [owed(*row, family=family) for row in rows + later]
    assert [TOKENIZER.decode(each, True) for each in tokens] == wanted
    assert [count > 0 for count in cached[-5:]] == [False, True, False, True, True]


def test_it_refuses_to_start_where_steering_has_no_effect(vllm_bin, tmp_path):
    assert "turn changed nothing" in offline(vllm_bin, tmp_path, [], deaf=True, **INSIDE)


def test_another_model_and_a_site_inside_a_block_are_refused(vllm_bin, tmp_path):
    files = shop.write(tmp_path)
    assert "embedded engine" in offline(vllm_bin, tmp_path, [], files=files)
    shop.make_model(seed=1, hidden_size=128).save_pretrained(tmp_path / "model")
    assert "other weights" in offline(vllm_bin, tmp_path, [], files=files[:1])
