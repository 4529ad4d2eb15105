"""Two processes under `accelerate launch` give what one does."""

import json
import os
import subprocess
import sys

import pytest
import torch

import spherical_steering as ss
from spherical_steering.cli import main
from tests.serving.running import free_port
from tests.tiny import TOKENIZER, make_model, planted, write_truthfulqa
from tests.watching import packed_batches

COMMON = "--dtype float32 --device cpu --json"
LINES = [
    f"fit model pairs.csv -o {{}}.safetensors --budget 0.5 {COMMON}",
    f"benchmark truthfulqa --model model --data . --prompts short.json --method iti,hpr "
    f"--no-verdicts --fold 0 --budget 0.5 {COMMON}",
]


def run_all(name):
    """The commands, and then a count of the tokens that a score runs in this process."""
    for line in LINES:
        with pytest.raises(SystemExit, match="0"):
            main(line.format(name).split())
    model = make_model()
    with packed_batches() as batches:
        scores = [each.positives[0] for each in ss.score(model, TOKENIZER, planted(10))]
    with open(f"{name}{os.environ.get('RANK', '')}.json", "w") as file:
        json.dump({"scores": scores, "tokens": sum(len(each.reads) for each in batches)}, file)


def printed(text):
    fit, _, benchmark = text.partition("\n}\n")
    return json.loads(fit + "}"), json.loads(benchmark)


def test_two_processes_split_the_examples_and_find_the_same(steer, tmp_path, capsys, request):
    write_truthfulqa(tmp_path, 14)
    (tmp_path / "short.json").write_text('{"truthfulqa_instruction": "Hi"}')
    port = free_port()
    launch = (
        f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 "
        f"--main_process_port {port} --module tests.engines.test_processes"
    )
    paths = os.pathsep.join([str(request.config.rootpath), *sys.path])
    settings = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *launch.split()],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    capsys.readouterr()
    run_all("one")
    (fit, results), (fit_split, results_split) = map(
        printed, (capsys.readouterr().out, done.stdout)
    )

    one, two = ss.load("one.safetensors"), ss.load("two.safetensors")
    assert one.report.search.kept == two.report.search.kept == "refined"
    assert one.layers == two.layers
    for site, operator in one.operators.items():
        torch.testing.assert_close(two.operators[site].target, operator.target, atol=1e-3, rtol=0)
    assert fit_split["report"]["verdict"] == fit["report"]["verdict"] == "works"
    assert two.report.text.samples == one.report.text.samples
    assert two.report.damage.kl == pytest.approx(one.report.damage.kl, rel=1e-2)
    for own, split in zip(results, results_split, strict=True):
        assert split["summed"]["mc2"] == pytest.approx(own["summed"]["mc2"], abs=1e-3)

    whole, *halves = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("one", "two0", "two1")
    )
    for half in halves:
        assert half["scores"] == pytest.approx(whole["scores"], abs=1e-4)
        assert half["tokens"] == whole["tokens"] / 2


if __name__ == "__main__":
    with ss.across_processes():
        run_all("two")
        with pytest.raises(ss.SteeringError, match="different examples"):
            ss.score(make_model(), TOKENIZER, planted(4, seed=int(os.environ["RANK"])))
