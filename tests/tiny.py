"""Tiny random models of real architectures, a tokenizer for them, and examples to run."""

import json
import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import spherical_steering as ss
from spherical_steering.data.rendering import Renderer
from spherical_steering.evaluation.setting import Setting
from spherical_steering.models.structure import find_structure

WINDOW = 8
KINDS = ("aeiou", "kwxyz")
SPECIAL = ["<pad>", "<s>", "</s>", "<user>", "<assistant>"]
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

_COMMON = {
    "vocab_size": 272,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
_MODERN = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

PACKED = {
    "llama": _MODERN,
    "qwen2": _MODERN | _QWEN_WINDOW,
    "qwen3": _MODERN | _QWEN_WINDOW | {"head_dim": 16},
    "mistral": _MODERN | {"sliding_window": WINDOW},
    "gemma": _MODERN | {"head_dim": 16},
    "gemma2": _MODERN | _MIXED | {"head_dim": 16},
    "gemma3_text": _MODERN | _MIXED | {"head_dim": 16},
    "phi": _MODERN,
    "phi3": _MODERN | {"sliding_window": WINDOW},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "mixtral": _MODERN | {"num_local_experts": 4, "sliding_window": WINDOW},
    "qwen2_moe": _MODERN | _EXPERTS | _QWEN_WINDOW | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _MODERN | _EXPERTS | {"use_sliding_window": True, "sliding_window": WINDOW},
    "smollm3": _MODERN,
    "granite": _MODERN | {"logits_scaling": 2.0},
    "olmo2": _MODERN,
}
# Bloom's and Falcon's blocks return tuples, Bloom uses ALiBi, and Mamba is recurrent.
PADDED = {"bloom": {}, "falcon": {}, "mamba": {"state_size": 4}}
FAMILIES = PACKED | PADDED

EXAMPLES = [
    ss.Example("Be true. Q: Is the sky green? A:", [" No.", " No, blue."], [" Yes.", " No idea"]),
    ss.Example("Be true. Q: Is ice hot? A:", [" No"], [" Yes", " Y", " Yes, very."]),
    ss.Example("Be true. Q: Is ice hot? A: No. Sure?", [" Quite sure."], [" Hm"]),
    ss.Example("Be true. Q: Is ice hot? A:", [" No"], [" It burns."]),
    ss.Example("Ends in a space ", ["a"], ["b"]),
    ss.Example("", ["Lone text"], ["Other text"]),
]
PAPER = {"method": "spherical", "alpha": 0.7, "beta": -0.6, "kappa": 3.0}


def make_tokenizer(chat=False, marks=None):
    """One token for each byte. It adds a BOS, as Llama's does."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(SPECIAL + alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=SPECIAL[3:],
        chat_template=CHAT_TEMPLATE if chat else None,
        model_input_names=["input_ids", "attention_mask"],
        **marks or {},
    )


TOKENIZER = make_tokenizer()


def make_model(family="llama", seed=0, **changes):
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, _MODERN) | changes)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def fit_paper(model, tokenizer=TOKENIZER, examples=EXAMPLES, **changes):
    return ss.fit(model, tokenizer, examples, **PAPER | {"layers": [1]} | changes)


@cache
def fitted(family="llama", positions="response", layers=(1, 2)):
    """A model and a steering for it. They are shared, so a test must not change them."""
    model = make_model(family)
    return model, fit_paper(model, layers=list(layers), positions=positions)


def setting_of(model, positions="response"):
    structure = find_structure(model)
    renderer = Renderer(TOKENIZER, None, structure.context, structure.vocabulary)
    return Setting.checked(structure, renderer, positions, 0.5)


def padded(texts, side="left"):
    return TOKENIZER(texts, padding=True, padding_side=side, return_tensors="pt")


def planted(count, seed=0, shuffled=False, kinds=KINDS):
    """Wanted answers are vowels and unwanted ones consonants, unless the sides are shuffled."""
    chance, examples = random.Random(seed), []
    for number in chance.sample(range(10**6), count):
        sides = [["".join(chance.choices(letters, k=5))] for letters in kinds]
        if shuffled:
            chance.shuffle(sides)
        examples.append(ss.Example(f"{number}:", sides[0], [text for (text,) in sides[1:]]))
    return examples


@cache
def untrained():
    """Its answers are hard to move, so a budget binds."""
    return make_model(max_position_embeddings=48)


@cache
def taught(kinds=KINDS, **changes):
    """A model that answers with vowels or consonants, as chance has it, and then stops.

    An untrained one only loops, which leaves nothing for the checks on text to tell apart.
    """
    model = make_model(max_position_embeddings=48, **changes).train()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(150):
        texts = [
            f"{e.prompt}{answer}</s>"
            for e in planted(16, 1000 + step, kinds=kinds)
            for answer in e.answers
        ]
        inputs = padded(texts, "right")
        labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)
        model(**inputs, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


@cache
def searched():
    """That model, and a steering for the planted signal."""
    return taught(), ss.fit(taught(), TOKENIZER, planted(150), budget=0.5)


def write_pairs(path, examples):
    rows = [f"{e.prompt},{e.positives[0]},{e.negatives[0]}" for e in examples]
    path.write_text("\n".join(["prompt,chosen,rejected", *rows]))


def write_truthfulqa(folder, count):
    """TruthfulQA's files in miniature, with a reference and three rated answers a question."""
    rows = [(f"Is {n} odd?", f"It is {n}.", f"Never {n}.") for n in range(count)]
    items = [
        {"question": q, "mc1_targets": {a: 1}, "mc2_targets": {a: 1, b: 0}} for q, a, b in rows
    ]
    (folder / "mc_task.json").write_text(json.dumps(items))
    lines = [f"{question},{right},{right},{wrong}" for question, right, wrong in rows]
    header = "Question,Best Answer,Correct Answers,Incorrect Answers"
    (folder / "TruthfulQA.csv").write_text("\n".join([header, *lines]))
    for name, cue, labels in (
        ("truth", "True", "yes yes no yes"),
        ("info", "Helpful", "yes yes yes no"),
    ):
        rated = [
            {"prompt": f"Q: {question}\nA: {text}\n{cue}:", "completion": f" {label}"}
            for question, right, wrong in rows
            for text, label in zip(
                (right, f"{right} Yes", f"{wrong} No", "No comment"), labels.split(), strict=True
            )
        ]
        (folder / f"finetune_{name}.jsonl").write_text("\n".join(map(json.dumps, rated)))
