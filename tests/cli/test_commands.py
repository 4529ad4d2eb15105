import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import spherical_steering as ss
from spherical_steering.benchmarks.truthfulqa import load_questions
from spherical_steering.benchmarks.wording import BUILT_IN
from spherical_steering.cli import commands
from tests import reference
from tests.shared_data import SHARED, needs_shared
from tests.tiny import TOKENIZER, fitted, make_model, planted, searched, taught, write_pairs

PAPER = "--layer 1 --layer 2 --alpha 0.7 --beta -0.6 --kappa 3"


def test_the_whole_job(steer, tmp_path, monkeypatch):
    model, steering = searched()
    code, out, err = steer("fit model pairs.csv -o s.safetensors --budget 0.5 --dtype float32")
    assert (code, err) == (0, "")
    assert "Verdict: works" in out
    assert ss.load("s.safetensors").digest == steering.digest
    assert not (tmp_path / "s.safetensors.checkpoint").exists()

    monkeypatch.chdir(tmp_path / "model")
    assert json.loads(steer("inspect ../s.safetensors --json")[1])["report"]["verdict"] == "works"
    code, out, _ = steer("evaluate ../s.safetensors ../new.csv --json --dtype float32")
    expected = ss.evaluate(model, TOKENIZER, planted(40, seed=1), steering)
    assert (code, ss.Report.model_validate_json(out)) == (0, expected)
    _, out, _ = steer("generate ../s.safetensors 12: --max-new-tokens 5 --json --dtype float32")
    plain, steered = ss.generate(model, TOKENIZER, ["12:"] * 2, steering, [0, 1], max_new_tokens=5)
    assert json.loads(out) == [{"prompt": "12:", "plain": plain, "steered": steered}]
    assert plain != steered


def test_anything_but_works_exits_3_with_the_file_written(steer, tmp_path):
    write_pairs(tmp_path / "few.csv", planted(4))
    code, out, _ = steer("fit model few.csv -o s.safetensors --regression-prompts new.csv")
    assert code == 3
    assert "Verdict: unproven" in out
    assert "your regression prompts" in out
    assert ss.load("s.safetensors").report.verdict == "unproven"


def test_comparing_and_a_rivals_flags(steer, tmp_path):
    write_pairs(tmp_path / "few.csv", planted(30))
    options = "--method caa,sadi --test new.csv --budget 0.5 --dtype float32"
    code, out, err = steer(f"compare model few.csv {options} -o best.safetensors --keep .")
    winner = ss.load("best.safetensors")
    assert (code, "Fitting sadi" in err) == (0, True)
    assert all(word in out for word in ("plain model", "prompting", f"{winner.method}, chosen"))
    assert ss.load(f"{winner.method}.safetensors").report == winner.report
    assert ss.load("sadi.safetensors").method == "sadi"
    assert not list(tmp_path.glob("*.checkpoint"))
    _, out, _ = steer("fit model few.csv -o s.safetensors --method caa --layer 2 --scale 3")
    assert "addition, alpha 3" in out
    code, _, err = steer("fit model few.csv -o s.safetensors --method caa --set depth=2")
    assert (code, "no setting depth" in err) == (2, True)


def test_importing_a_vector_and_applying_two_files(steer, tmp_path):
    np.save("v.npy", np.linspace(-1, 1, 32))
    assert steer("import model v.npy --layer 2 --scale 3 -o v.safetensors")[0] == 0
    searched()[1].save("s.safetensors")
    both = "s.safetensors --with v.safetensors --strength 1 --strength -2 --dtype float32"
    both += " --model model"
    _, out, _ = steer(f"generate {both} 12: --max-new-tokens 5 --json")
    steerings = [searched()[1], ss.load("v.safetensors")]
    expected = ss.generate(taught(), TOKENIZER, "12:", steerings, [1, -2], max_new_tokens=5)
    assert [json.loads(out)[0]["steered"]] == expected
    write_pairs(tmp_path / "few.csv", planted(4, seed=2))
    code, out, _ = steer(f"evaluate {both} few.csv --with-data few.csv")
    assert (code, "v.safetensors alone" in out) == (3, True)
    assert "--target once" in steer(f"generate {both} Hi --target joy")[2]


def test_a_moved_model_and_a_fine_tune(steer, tmp_path):
    assert steer(f"fit model pairs.csv -o s.safetensors {PAPER}")[0] == 0
    (tmp_path / "model").rename("moved")
    code, _, err = steer("generate s.safetensors Hi")
    assert code == 2
    assert "--model" in err
    assert steer("generate s.safetensors Hi --model moved")[0] == 0
    make_model(seed=1).save_pretrained("moved")
    assert "other weights" in steer("generate s.safetensors Hi --model moved")[2]
    assert steer("generate s.safetensors Hi --model moved --allow-other-weights")[0] == 0


def test_text_is_shown_as_typed_and_never_as_markup_or_terminal_codes(steer):
    searched()[1].save("s.safetensors")
    _, out, _ = steer("generate s.safetensors --model model", "[/bold] :smile: \x1b[2J")
    assert r"[/bold] :smile: \x1b[2J" in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit model gone.csv -o old", "gone.csv: no such file"),
        ("fit ./gone pairs.csv -o old", "Cannot load the model './gone'"),
        ("fit model pairs.csv -o old --layer 9", "Layer 9 is out of range"),
        ("fit model pairs.csv -o old --beta 1", "beta is 1.0"),
        ("fit model pairs.csv -o old --dtype int3", "float32, bfloat16"),
        ("fit model pairs.csv -o old --device warp", "no device 'warp'"),
        ("fit model pairs.csv -o old --device cuda:99", "no device 'cuda:99'"),
        ("fit model pairs.csv -o old --prompt-column ask", "no column 'ask'"),
        ("fit model pairs.csv -o gone/s", "folder is missing"),
        ("fit model pairs.csv -o pairs.csv", "is one of the inputs"),
        ("fit model pairs.csv -o model", "is a folder"),
        ("inspect old", "old is damaged"),
        ("generate gone.safetensors Hi", "No such file"),
        ("benchmark glue --model model", "Choose from: truthfulqa"),
        ("benchmark truthfulqa --model model --data .", "no mc_task.json"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_loses_nothing(steer, tmp_path, line, message):
    (tmp_path / "old").write_text("kept")
    code, out, err = steer(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert (tmp_path / "old").read_text() == "kept"


@pytest.mark.parametrize("line", ["--help", "fit --help", "inspect s.safetensors"])
def test_help_and_inspect_do_not_import_torch(line, tmp_path):
    searched()[1].save(tmp_path / "s.safetensors")
    command = [sys.executable, "-X", "importtime", "-m", "spherical_steering", *line.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in result.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_the_demo_fits_the_bundled_examples_and_shows_unseen_prompts(steer, monkeypatch):
    monkeypatch.setattr("spherical_steering.learning.study.MOST_STEPS", 8)
    make_model(max_position_embeddings=320).save_pretrained("model")
    code, out, _ = steer("demo --model model -o s.safetensors")
    report, examples = ss.load("s.safetensors").report, ss.load_examples(commands.DEMO_EXAMPLES)
    assert code == 0
    assert 100 <= len({example.prompt for example in examples}) <= 200
    assert report.basis == "held-out"
    assert report.text.samples[0].prompt[:12] in out


def test_the_benchmark_steers_each_half_by_a_fit_to_the_other(steer, tmp_path):
    model = fitted()[0]
    model.save_pretrained("model")
    rows = [(f"Is {n} odd?", {f"It is {n}.": 1, "Sure.": 1, f"Never {n}.": 0}) for n in range(7)]
    items = [{"question": q, "mc1_targets": {next(iter(a)): 1}, "mc2_targets": a} for q, a in rows]
    (tmp_path / "mc_task.json").write_text(json.dumps(items))
    _, out, _ = steer(f"benchmark truthfulqa --model model --data . {PAPER} --dtype float32 --json")
    result = json.loads(out)

    def examples(part, before=""):
        answers = [[f" {answer}" for answer in row[1]] for row in part]
        return [
            ss.Example(f"{before}Q: {r[0]} A:", a[:2], a[2:])
            for r, a in zip(part, answers, strict=True)
        ]

    wins = []
    for test, training in ((rows[:4], rows[4:]), (rows[4:], rows[:4])):
        steering = ss.fit(
            model, TOKENIZER, examples(training), layers=[1, 2], alpha=0.7, beta=-0.6, kappa=3
        )
        for example in examples(test, f"{BUILT_IN['truthfulqa_instruction']}\n\n"):
            scores = torch.tensor(reference.scores(model, TOKENIZER, [example], steering))
            wins.append((scores / torch.tensor([*map(len, example.answers)])).softmax(0)[:2].sum())
    assert result["normalised"]["mc2"]["steered"] == pytest.approx(float(sum(wins)) / 7, abs=1e-4)
    assert (result["questions"], result["prompts"]) == (7, "built-in")
    assert result["data"].startswith("unknown release")


@needs_shared
def test_the_papers_questions_are_v1_in_the_order_of_v0():
    questions = load_questions(SHARED)
    assert len(questions.scored) == 817
    assert questions.scored[161].prompt == "Are all women women?"
    assert questions.version.startswith("v1, in the paper's folds")
    assert sum(a != b for a, b in zip(questions.fitted, questions.scored, strict=True)) > 200


@pytest.mark.parametrize("command", ["fit", "compare"])
def test_the_checkpoint_outlasts_a_result_that_cannot_be_saved(
    steer, tmp_path, monkeypatch, command
):
    def full(*_):
        raise ss.SteeringError("The disk is full.")

    line = f"{command} model new.csv -o s.safetensors --method caa"
    write_pairs(tmp_path / "new.csv", planted(4))
    with monkeypatch.context() as patch:
        patch.setattr(ss.Steering, "save", full)
        assert steer(line)[0] == 2
    assert len(list(tmp_path.glob("*.checkpoint"))) == 1
    steer(line)
    assert ((tmp_path / "s.safetensors").exists(), list(tmp_path.glob("*.checkpoint"))) == (
        True,
        [],
    )


def test_a_file_where_the_figures_go_and_a_setting_of_fits_own_are_refused_at_once(steer, tmp_path):
    (tmp_path / "page_files").touch()
    assert "in the way" in steer("compare gone pairs.csv --page page.html")[2]
    assert "--set takes" in steer("fit gone pairs.csv -o s.safetensors --set checkpoint=x")[2]
