"""The six benchmarks, their protocols and presets, and the analyses."""

import json
import subprocess
import sys
from collections import Counter

import datasets
import numpy as np
import pytest
import torch

import spherical_steering as ss
from spherical_steering.benchmarks import sources
from spherical_steering.benchmarks.choices import load_choices
from spherical_steering.benchmarks.mmlu_subjects import category
from spherical_steering.benchmarks.task import Selection
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.data.tables import read_rows
from spherical_steering.geometry.sphere import effective_rank
from spherical_steering.search import fitting
from tests import reference
from tests.shared_data import SHARED, needs_shared
from tests.tiny import TOKENIZER, make_model, make_tokenizer, write_truthfulqa

PAPER = "--layer 1 --alpha 0.7 --beta -0.6 --kappa 3 --dtype float32"
WINO = [
    {"sentence": f"{n} {{1}} saw _.", "option1": f"a{n}", "option2": "Bo", "answer": "12"[n % 2]}
    for n in range(14)
]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "winogrande").mkdir()
    for name, rows in (("train_s", WINO[:8]), ("dev", WINO[8:])):
        (tmp_path / "winogrande" / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    write_truthfulqa(tmp_path, 12)
    (tmp_path / "short.json").write_text(
        '{"truthfulqa_instruction": "Hi", "truthfulqa_primer": "Q: a"}'
    )


def test_the_papers_protocol_fits_on_bare_questions_and_scores_the_mean_without_bos(steer, data):
    model = make_model()
    model.save_pretrained("model")
    result = json.loads(steer(f"benchmark winogrande --model model --data . {PAPER} --json")[1])

    def sides(row):
        options = [[f" {row[key]}"] for key in ("option1", "option2")]
        return options if row["answer"] == "1" else options[::-1]

    training = [ss.Example(f"Q: {row['sentence']} A:", *sides(row)) for row in WINO[:8]]
    steering, shares = (
        ss.fit(model, TOKENIZER, training, layers=1, alpha=0.7, beta=-0.6, kappa=3),
        [],
    )
    for row in WINO[8:]:
        prompt = f"{row['sentence']}\nWhich fills the blank?\nA. {row['option1']}\nB. Bo\nAnswer:"
        means = []
        for (answer,) in sides(row):
            ids = TOKENIZER(prompt + answer, add_special_tokens=False).input_ids
            rows = reference.logits(model, ids, len(prompt), steering)[len(prompt) - 1 : -1]
            means.append(rows.log_softmax(-1)[range(len(answer)), ids[len(prompt) :]].mean())
        shares.append(torch.stack(means).softmax(0)[0].item())
    assert result["normalised"]["mc2"]["steered"] == pytest.approx(np.mean(shares), abs=1e-4)
    assert (result["protocol"], result["seed"], len(result["data"])) == ("paper", 0, 12)
    assert result["differences"] == ["fitted on train_s.jsonl, where the paper has train_xl.jsonl"]


def test_a_table_of_methods_goes_on_after_an_interruption(steer, data, tmp_path, monkeypatch):
    make_model(max_position_embeddings=96).save_pretrained("model")
    monkeypatch.setattr("spherical_steering.data.neutral.PASSAGE_TOKENS", 8)
    search, fits = fitting.search, []

    def counted(study, groups, method, saved):
        fits.append(method.name)
        if fits == ["caa", "spherical"]:
            raise RuntimeError("Interrupted")
        return search(study, groups, method, saved)

    monkeypatch.setattr(fitting, "search", counted)
    line = (
        "benchmark winogrande --model model --data . --method caa,spherical --no-verdicts --keep ."
    )
    with pytest.raises(RuntimeError, match="Interrupted"):
        steer(line)
    # A new process has not yet imported the operators that the checkpoint holds.
    script = "import pathlib, sys, spherical_steering.learning.checkpoint as c\n"
    script += "c.Checkpoint.open(pathlib.Path(sys.argv[1]), '')"
    subprocess.run([sys.executable, "-c", script, *tmp_path.glob("*.checkpoint")], check=True)
    # Another command in the same folder leaves those cells alone.
    assert steer(f"benchmark winogrande --model model --data . --keep . {PAPER}")[0] == 0
    code, out, _ = steer(f"{line} --page out.html --cache-gb 1")
    assert (code, fits) == (0, ["caa", "spherical", "spherical"])
    assert "winogrande (6)*" in out
    results = json.loads((tmp_path / "out_files" / "results.json").read_text())
    assert [(each["method"], each["protocol"]) for each in results] == [
        ("caa", "default"),
        ("spherical", "default"),
    ]
    assert (tmp_path / "out_files" / "benchmarks.pdf").read_bytes().startswith(b"%PDF")
    assert ss.load("winogrande-caa-fold0.safetensors").origin.examples == 8
    assert not list(tmp_path.glob("*.checkpoint"))


def test_methods_that_share_their_work_score_as_they_do_alone(steer, data, monkeypatch):
    make_model(max_position_embeddings=96).save_pretrained("model")
    monkeypatch.setattr("spherical_steering.data.neutral.PASSAGE_TOKENS", 8)
    line = "benchmark winogrande --model model --data . --no-verdicts --dtype float32 --json"
    for result in json.loads(steer(f"{line} --method caa,sadi,spherical")[1])[1:]:
        alone = json.loads(steer(f"{line} --method {result['method']}")[1])
        assert result["summed"]["mc2"] == pytest.approx(alone["summed"]["mc2"], abs=1e-5)
        assert result["steered_share"] == alone["steered_share"] > 0


def test_solved_examples_come_from_training_and_are_not_fitted_on(data, tmp_path):
    (part,) = load_choices(
        "winogrande", tmp_path, Wording.load(None), Selection(few_shot=True)
    ).parts
    assert len(part.training) == 3
    for each in part.test:
        *shots, _ = (block.split()[0] for block in each.prompt.split("\n\n"))
        rest = [other.prompt.split("\n\n")[-1].split()[0] for other in part.training]
        assert sorted(shots + rest) == list("01234567")


@pytest.mark.parametrize(
    ("preset", "family", "depth", "layer", "published"),
    [("llama", "llama", 32, 14, "34.1 → 50.0"), ("qwen", "qwen2", 28, 19, "35.9 → 48.7")],
)
def test_a_preset_runs_on_a_shrunken_model_beside_the_published_figures(
    steer, data, preset, family, depth, layer, published
):
    make_model(family, num_hidden_layers=depth).save_pretrained("deep")
    TOKENIZER.save_pretrained("deep")
    code, out, _ = steer(f"benchmark truthfulqa --preset {preset} --model deep --data . --limit 4")
    assert (code, published in out, f"layers [{layer}]" in out) == (0, True, True)


@needs_shared
def test_all_six_run_under_the_llama_preset_with_the_papers_wording(steer):
    make_model(num_hidden_layers=32, max_position_embeddings=4096).save_pretrained("deep")
    make_tokenizer(chat=True).save_pretrained("deep")
    line = (
        f"benchmark all --preset llama --model deep --data {SHARED} --limit 2 --fit-limit 1 --json"
    )
    results = json.loads(steer(f"{line} --prompts {SHARED}/prompts/paper.json")[1])
    assert [each["folds"][0]["layers"] for each in results] == [[14], [16], [27], [28], [16], [12]]
    assert [each["settings"]["template"] for each in results].count("chat") == 1


@needs_shared
def test_the_splits_are_the_papers():
    copa, mmlu = (sources.read_source(name, SHARED) for name in ("copa", "mmlu"))
    superglue = {
        (r.text("premise"), r.cells["label"]) for r in read_rows(SHARED / "copa" / "val.jsonl")
    }
    assert (len(copa.training), {(each.slots["premise"], each.right) for each in copa.test}) == (
        400,
        superglue,
    )
    assert (len(mmlu.training), len(mmlu.test)) == (2000, 2000)
    subjects = [
        path.name.removesuffix("_test.csv") for path in (SHARED / "mmlu" / "test").iterdir()
    ]
    assert Counter(map(category, subjects)) == {
        "stem": 18,
        "humanities": 13,
        "social sciences": 12,
        "other": 14,
    }
    assert category("anatomy") == "other"


def test_the_shuffle_is_that_of_datasets():
    theirs = datasets.Dataset.from_dict({"n": range(50)}).shuffle(42)
    assert sources.shuffled(list(range(50))) == list(theirs["n"])


def test_the_hubs_class_names_are_read(tmp_path, monkeypatch):
    row = {"premise": "P", "choice1": "A", "choice2": "B", "question": "cause", "label": 1}
    rows = datasets.Dataset.from_list([row]).cast_column(
        "label", datasets.ClassLabel(names=["choice1", "choice2"])
    )
    rows.to_parquet(tmp_path / "copa" / "train.parquet")
    monkeypatch.setattr(sources, "_hub", lambda *_: read_rows(tmp_path / "copa"))
    assert sources.read_source("copa", None).test[0].right == 1


def test_effective_rank():
    assert effective_rank(3 * torch.eye(5)) == pytest.approx(5)
    assert effective_rank(torch.tensor([3.0, 1, 0]).diag()) == pytest.approx(
        0.75**-0.75 * 0.25**-0.25
    )


def test_every_analysis_gives_a_figure(steer, data, tmp_path, monkeypatch):
    model = make_model(max_position_embeddings=96)
    model.save_pretrained("model")
    monkeypatch.setattr("spherical_steering.data.neutral.PASSAGE_TOKENS", 8)
    monkeypatch.setattr("spherical_steering.benchmarks.open_ended.NEW_TOKENS", 3)
    line = "benchmark analyses --model model --data . --prompts short.json --judge local"
    assert steer(f"{line} --page a.html")[0] == 0
    sections = json.loads((tmp_path / "a_files" / "results.json").read_text())["sections"]
    charts = {each["chart"]["name"]: each["chart"]["series"] for each in sections}
    assert {path.stem for path in (tmp_path / "a_files").glob("*.png")} == charts.keys()
    assert len(charts) == 7
    assert max(point["y"] for point in charts["norms"]["by direction"]) > 0.9
    lost = [point["x"] for point in charts["collapse"]["rotation"]]
    assert lost == sorted(lost)
    assert lost[-1] > 1
    assert "the commonest label" in sections[-1]["text"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("copa --model model --data .", "copa-dev.xml"),
        ("mmlu --model model --data .", "cais/mmlu on the Hub"),
        ("boolq --preset qwen --model model", "Choose from: truthfulqa"),
        ("winogrande --data .", "Give --model or --preset"),
        ("winogrande --model model --data . --page out.txt", "ends in .html"),
        ("winogrande --model model --data . --method caa,cone", "Unknown method 'cone'"),
        ("truthfulqa --model model --data winogrande --judge local", "sylinrl/TruthfulQA"),
        ("winogrande --model model --data . --method caa,iti --layer 1 --scale 2", "would differ"),
        ("truthfulqa --model model --data . --judge ./gone,model", "Cannot load the model"),
        ("gate --model model --data . --alpha 1", "chooses its own settings"),
    ],
)
def test_bad_input_is_named(steer, data, line, message):
    code, _, err = steer(f"benchmark {line}")
    assert (code, message in err) == (2, True)


def test_a_question_that_is_too_long_is_left_out_and_counted(steer, data, tmp_path):
    make_model(max_position_embeddings=96).save_pretrained("model")
    rows = [*WINO[8:], WINO[8] | {"sentence": "Long _. " * 20}]
    (tmp_path / "winogrande" / "dev.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = f"benchmark winogrande --model model --data . {PAPER} --json"
    result = json.loads(steer(line)[1])
    assert result["questions"] == 6
    assert result["differences"][-1] == "1 left out as too long for the model"
    assert "the model reads 96" in steer(f"{line} --few-shot")[2]


@needs_shared
def test_the_solved_examples_show_both_answers():
    (part,) = load_choices("boolq", SHARED, Wording.load(None), Selection(1, 1, None, True)).parts
    assert sorted(part.test[0].prompt.count(f" {word}\n\n") for word in ("yes", "no")) == [2, 3]


def test_an_unknown_kind_of_copa_question_is_named(tmp_path):
    item = '<item id="7" asks-for="why" most-plausible-alternative="1"><p>P</p><a1>A</a1><a2>B</a2>'
    (tmp_path / "copa-dev.xml").write_text(f"<all>{item}</item></all>")
    with pytest.raises(ss.SteeringError, match="item 7: 'why' is not one of cause, effect"):
        sources.read_source("copa", tmp_path)
