"""Examples with images, on tiny random LLaVA and Gemma 3 models with their real processors."""

import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

import spherical_steering as ss
from spherical_steering.cli import main
from spherical_steering.data.splits import shuffled_groups
from tests import formulas
from tests.recipes import run_recipe
from tests.reference import flat
from tests.tiny import TOKENIZER, make_model, make_tokenizer

TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}<assistant>"
)
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
MARKS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}


@cache
def make(family):
    tokenizer = make_tokenizer(marks=MARKS)
    text = make_model(
        "llama" if family == "llava" else "gemma3_text", max_position_embeddings=56
    ).config
    if family == "llava":
        sizes = {"size": {"shortest_edge": 16}, "crop_size": 16}
        processor = transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(**sizes),
            tokenizer,
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=TEMPLATE.replace("MARK", "<image>"),
        )
        vision = transformers.CLIPVisionConfig(**VISION)
        config = transformers.LlavaConfig(
            vision_config=vision,
            text_config=text,
            image_token_index=tokenizer.image_token_id,
            vision_feature_layer=-1,
        )
    else:
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}),
            tokenizer,
            chat_template=TEMPLATE.replace("MARK", "<boi>"),
            image_seq_length=4,
        )
        ids = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in MARKS}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=VISION, mm_tokens_per_image=4, **ids
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.model.multi_modal_projector.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    model.generation_config.suppress_tokens = [tokenizer.image_token_id]
    return model, processor


def image(seed):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 255, (20, 24, 3), dtype=np.uint8)
    )


EXAMPLES = [
    ss.Example("What?", ["A cat"], ["Dog", "No"], image=image(0)),
    ss.Example("What?", ["Dog"], ["A cat"], image=image(1)),
    ss.Example("Text only", ["Yes"], ["No"]),
    ss.Example("And this one?", ["Sky"], ["Sea"], image=image(2)),
]


def own_inputs(processor, examples, answer=""):
    texts = []
    for each in examples:
        parts = [{"type": "image"}] * (each.image is not None) + [
            {"type": "text", "text": each.prompt}
        ]
        texts.append(processor.apply_chat_template([{"role": "user", "content": parts}]) + answer)
    images = [[each.image] for each in examples if each.image is not None] or None
    options = {"add_special_tokens": False, "padding": True, "padding_side": "left"}
    return processor(text=texts, images=images, return_tensors="pt", **options)


@torch.no_grad()
def slow_logits(model, processor, example, answer, steering):
    inputs = own_inputs(processor, [example], answer)
    is_image = inputs.input_ids[0] == model.config.image_token_id
    steered = {
        "response": torch.arange(len(is_image)) >= len(is_image) - len(answer) - 1,
        "image": is_image,
        "text": ~is_image,
        "all": is_image | True,
    }[steering.positions]
    operator = steering.operators[ss.Site(1)]

    def hook(_module, _inputs, hidden):
        rows = zip(hidden[0], steered, strict=True)
        return torch.stack([formulas.edited(operator, h, float(on)) for h, on in rows])[None]

    with model.model.language_model.layers[1].register_forward_hook(hook):
        return model(**inputs).logits[0].log_softmax(-1), inputs.input_ids[0]


@pytest.mark.parametrize("positions", ["response", "text", "image", "all"])
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_scores_and_generation_steer_the_right_tokens(family, positions):
    model, processor = make(family)
    steering = ss.fit(
        model, processor, EXAMPLES, layers=1, alpha=0.5, gate=False, positions=positions
    )
    expected = []
    for example, answer in ((each, text) for each in EXAMPLES for text in each.answers):
        logits, ids = slow_logits(model, processor, example, answer, steering)
        expected.append(
            logits[-len(answer) - 1 : -1].gather(1, ids[-len(answer) :, None]).sum().item()
        )
    assert flat(ss.score(model, processor, EXAMPLES, steering)) == pytest.approx(expected, abs=2e-3)
    assert flat(ss.score(model, processor, EXAMPLES)) != pytest.approx(expected, abs=0.01)

    shown, options = [EXAMPLES[0], EXAMPLES[3]], {"max_new_tokens": 3, "do_sample": False}
    with ss.steer(model, steering):
        output = model.generate(
            **own_inputs(processor, shown),
            **options,
            output_logits=True,
            return_dict_in_generate=True,
        )
    for example, logits in zip(shown, output.logits[0], strict=True):
        assert_close(
            logits.log_softmax(-1),
            slow_logits(model, processor, example, "", steering)[0][-1],
            atol=1e-3,
            rtol=0,
        )
    inputs = own_inputs(processor, shown)
    with ss.steer(model, steering, prompt_lengths=inputs.attention_mask.sum(-1)):
        assert_close(model(**inputs).logits[:, -1], output.logits[0], atol=1e-4, rtol=0)
    prompts, images = zip(*((each.prompt, each.image) for each in EXAMPLES), strict=True)
    texts = ss.generate(model, processor, prompts, steering, images=images, **options)
    assert texts[::3] == processor.batch_decode(output.sequences[:, -3:], skip_special_tokens=True)


def test_the_recipe_trains_on_image_tokens_within_a_budget_measured_on_images(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "spherical_steering.search.fitting.splits", lambda g: ("seen", [(g, g[:8])])
    )
    monkeypatch.setattr("spherical_steering.learning.study.MOST_STEPS", 8)
    rows = [(tmp_path / f"{n}.png", "ae", "kw") for n in range(24)]
    for number, row in enumerate(rows):
        image(number).save(row[0])
    model, processor = make("llava")
    report = run_recipe("extensions.md", "Images", model=model, processor=processor, rows=rows)[
        "steering"
    ].report
    assert report.damage.source == "answers about your images"
    assert 0 < report.damage.kl < 0.09
    assert report.steered_share > 0
    assert report.summed.mc2.gain > 0


def test_the_commands_read_a_column_of_images(tmp_path, monkeypatch, capsys):
    for part in make("gemma3"):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    image(0).save(tmp_path / "data" / "a.png")
    (tmp_path / "data" / "rows.csv").write_text(
        "prompt,chosen,rejected,photo\nWhat?,Cat,Dog,a.png\n"
    )
    monkeypatch.chdir(tmp_path)
    for line in (
        "fit model data/rows.csv --image-column photo -o s.safetensors "
        "--layer 1 --alpha 0.5 --no-gate",
        "generate s.safetensors What? --image data/a.png --max-new-tokens 4 --json --dtype float32",
    ):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
    expected = ss.generate(
        *make("gemma3"), "What?", ss.load("s.safetensors"), images=image(0), max_new_tokens=4
    )
    assert [json.loads(capsys.readouterr().out)[0]["steered"]] == expected


def test_iti_takes_examples_of_which_only_some_have_an_image():
    model, processor = make("llava")
    steering = ss.fit(model, processor, EXAMPLES, method="iti", heads=2, direction="mean")
    assert steering.report.steered_share > 0


def test_one_prompt_with_several_images_is_several_prompts():
    assert (
        len(shuffled_groups([*EXAMPLES, ss.Example("what?", ["a"], ["b"], image=image(0))], 0)) == 4
    )


def test_bad_images_are_named(tmp_path):
    (tmp_path / "text.png").write_text("Not an image")
    for source, message in [
        (tmp_path / "text.png", "Cannot read the image"),
        (tmp_path / "gone.png", "Cannot read the image"),
        (b"bytes", "Give a path or a PIL image"),
    ]:
        with pytest.raises(ss.SteeringError, match=message):
            ss.generate(*make("llava"), "What?", images=source)
    with pytest.raises(ss.SteeringError, match="give its processor"):
        ss.score(make_model(), TOKENIZER, EXAMPLES)
    with pytest.raises(ss.SteeringError, match="24 distinct images"):
        ss.fit(*make("llava"), EXAMPLES, positions="image")
