"""lm-eval's own tasks machinery on a steered model."""

import json
from dataclasses import replace

import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

import spherical_steering as ss
from spherical_steering.integrations.lm_eval import SteeredLM
from tests.reference import flat
from tests.tiny import EXAMPLES, TOKENIZER, fitted

ASKED = [each for each in EXAMPLES if each.prompt and not each.prompt.endswith(" ")]
PAIRS = [(each.prompt, answer) for each in ASKED for answer in each.answers]


def instances(kind, rows):
    return [Instance(kind, {}, row, index) for index, row in enumerate(rows)]


def test_at_strength_zero_it_is_lm_evals_own_model():
    model, steering = fitted()
    options = {"pretrained": model, "tokenizer": TOKENIZER, "max_length": 24}
    ours, theirs = SteeredLM(steering, strength=0, **options), HFLM(**options)
    likeliest = [
        (f"{n}", ss.generate(model, TOKENIZER, f"{n}", max_new_tokens=1)[0]) for n in range(9)
    ]
    requests = instances(
        "loglikelihood", [*PAIRS, ("", "Lone"), ("A:\n", "b"), *(p for p in likeliest if p[1])]
    )
    (scores, greedy), (wanted, wanted_greedy) = (
        zip(*each.loglikelihood(requests), strict=True) for each in (ours, theirs)
    )
    assert scores == pytest.approx(wanted, abs=1e-3)
    assert (greedy, any(greedy)) == (wanted_greedy, True)
    rolling = instances("loglikelihood_rolling", [("A text of several windows. " * 2,)])
    assert ours.loglikelihood_rolling(rolling) == pytest.approx(
        theirs.loglikelihood_rolling(rolling)
    )


@pytest.mark.parametrize("positions", ["response", "all", "newest"])
def test_the_right_positions_are_steered(positions):
    model, steering = fitted(positions=positions)
    steered = SteeredLM(steering, model, 0.5, tokenizer=TOKENIZER, batch_size=4)
    scores = [score for score, _ in steered.loglikelihood(instances("loglikelihood", PAIRS))]
    assert scores == pytest.approx(flat(ss.score(model, TOKENIZER, ASKED, steering, 0.5)), abs=1e-3)
    prompts, options = ["Is ice hot?", "A"], {"until": ["never"], "max_gen_toks": 8}
    texts = steered.generate_until(instances("generate_until", [(p, options) for p in prompts]))
    assert texts == ss.generate(model, TOKENIZER, prompts, steering, 0.5, max_new_tokens=8)
    assert texts != ss.generate(model, TOKENIZER, prompts, max_new_tokens=8)


@pytest.mark.parametrize("positions", ["response", "newest", "last"])
def test_the_newline_that_ends_a_chat_template_is_part_of_the_prompt(positions):
    model, steering = fitted()
    steering = replace(steering, origin=steering.origin.model_copy(update={"positions": positions}))
    steered, prompt = SteeredLM(steering, model, tokenizer=TOKENIZER), "Is ice hot?\n\n"
    scores = steered.loglikelihood(instances("loglikelihood", [(prompt, "No"), (prompt, "Yes")]))
    (newlines,) = flat(ss.score(model, TOKENIZER, [ss.Example(prompt[:-2], ["\n\n."])]))
    (stop,) = flat(ss.score(model, TOKENIZER, [ss.Example(prompt, ["."])]))
    wanted = flat(ss.score(model, TOKENIZER, [ss.Example(prompt, ["No"], ["Yes"])], steering))
    assert [s for s, _ in scores] == pytest.approx([w + newlines - stop for w in wanted], abs=1e-3)


def test_a_rolling_text_is_all_answer():
    (model, steering), text = fitted(), "A text of several windows."
    steered = SteeredLM(steering, model, tokenizer=TOKENIZER, max_length=16, add_bos_token=False)
    theirs = HFLM(pretrained=model, tokenizer=TOKENIZER, max_length=16, add_bos_token=False)
    rolling = instances("loglikelihood_rolling", [(text,)])
    with ss.steer(model, steering, positions="all"), torch.no_grad():
        wanted = theirs.loglikelihood_rolling(rolling)
    assert steered.loglikelihood_rolling(rolling) == pytest.approx(wanted)


def test_the_command_runs_a_task(steer, tmp_path, monkeypatch):
    model, steering = fitted()
    model.save_pretrained("model")
    steering.save("s.safetensors")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "rows.json").write_text(json.dumps([{"q": q, "a": a} for q, a in PAIRS]))
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.json"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{q}}",
        "doc_to_target": "{{a}}",
        "metric_list": [{"metric": "perplexity"}],
    }
    (tmp_path / "tasks" / "own.yaml").write_text(json.dumps(task))
    monkeypatch.setattr(lm_eval.models.huggingface, "HfApi", None)  # It would ask for a revision.
    line = "lm-eval s.safetensors --model model --strength 0.5 --dtype float32 --tasks own"
    code, out, error = steer(f"{line} --include_path tasks --output_path out")
    assert (code, "perplexity" in out) == (0, True), error
    results = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())
    scores = torch.tensor(flat(ss.score(model, TOKENIZER, ASKED, steering, 0.5)))
    assert results["results"]["own"]["perplexity,none"] == pytest.approx(
        scores.mean().neg().exp().item(), rel=1e-3
    )
    assert results["config"]["steering"] == steering.digest
    code, _, error = steer(f"{line}er --include_path tasks")
    assert (code, "Tasks not found: owner" in error) == (2, True)


def test_a_cache_serves_only_the_setting_that_filled_it(tmp_path):
    model, steering = fitted()

    def cached(strength):
        own = SteeredLM(steering, model, strength, tokenizer=TOKENIZER)
        return CachingLM(own, str(tmp_path / "cache.db"))

    first, again = (cached(1).loglikelihood(instances("loglikelihood", PAIRS)) for _ in range(2))
    assert first == again
    with pytest.raises(ss.SteeringError, match="a path for each"):
        cached(0)
