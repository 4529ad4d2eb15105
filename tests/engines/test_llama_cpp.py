"""Exported vectors in the real llama.cpp."""

from contextlib import suppress
from functools import partial

import gguf
import pytest
import torch
import urllib3

import spherical_steering as ss
from tests.serving.running import fetch, free_port, launched, wait_for
from tests.tiny import SPECIAL, TOKENIZER, fit_paper, make_model, planted, taught

PROMPTS = ["123456:", "9:"]
NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def write_model(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    known = TOKENIZER.convert_ids_to_tokens(range(len(TOKENIZER)))
    spare = [f"<spare {n}>" for n in range(config.vocab_size - len(known))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(known + spare)
    writer.add_token_types(
        [3] * len(SPECIAL) + [1] * (len(known) - len(SPECIAL)) + [3] * len(spare)
    )
    writer.add_token_merges(["Ā Ā"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    whole = {"token_embd": model.model.embed_tokens, "output_norm": model.model.norm}
    weights = {name: part.weight for name, part in (whole | {"output": model.lm_head}).items()}
    for layer, block in enumerate(model.model.layers):
        for own, name in NAMES.items():
            weight = block.get_submodule(own).weight
            if name in ("attn_q", "attn_k"):  # llama.cpp rotates neighbours, and not halves.
                halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
                weight = halves.transpose(1, 2).reshape(weight.shape)
            weights[f"blk.{layer}.{name}"] = weight
    for name, weight in weights.items():
        writer.add_tensor(f"{name}.weight", weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def is_healthy(url):
    with suppress(urllib3.exceptions.HTTPError):
        return fetch("GET", f"{url}/health").status == 200


def complete(url, prompt):
    body = {"prompt": prompt, "n_predict": 8, "temperature": 0, "return_tokens": True}
    reply = fetch("POST", f"{url}/completion", json=body)
    assert reply.status == 200, reply.data
    return TOKENIZER.decode(reply.json()["tokens"], True)


@pytest.fixture
def written(llama_bin, tmp_path):
    """Through the server: on a busy machine `llama-completion` exits before it has printed."""

    def run(model, *options, prompts=PROMPTS):
        write_model(model, tmp_path / "model.gguf")
        command = [llama_bin / "llama-server", "-m", tmp_path / "model.gguf", *options]
        command += ["--host", "127.0.0.1", "--port", port := free_port(), "--offline", "-t", 1]
        command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        with launched(command, tmp_path / "log", "(.)"):
            wait_for(partial(is_healthy, url := f"http://127.0.0.1:{port}"), 300)
            return [complete(url, prompt) for prompt in prompts]

    return run


def ours(model, steering=None):
    return ss.generate(model, TOKENIZER, PROMPTS, steering, max_new_tokens=8, do_sample=False)


def test_an_exact_export_writes_what_the_steering_does(written, tmp_path):
    model = make_model()
    # The server refuses an answer that is not UTF-8, so only printable ASCII can win.
    model.lm_head.weight.data[TOKENIZER.convert_tokens_to_ids("~") + 1 :] = 0
    vectors = dict(zip((1, 3), torch.randn(2, 32), strict=True))
    steering = ss.from_vector(model, vectors, scale=3)
    assert ss.export_gguf(steering, tmp_path / "v.gguf").exact
    assert written(model) == ours(model)
    assert written(model, "--control-vector", tmp_path / "v.gguf") == ours(model, steering)
    assert ours(model, steering) != ours(model)


def test_an_approximate_export_was_judged_as_llama_cpp_runs_it(written, tmp_path):
    model, examples = taught(), planted(12, seed=3)
    steering = fit_paper(model, examples=planted(20), layers=[2], alpha=0.4)
    result = ss.export_gguf(steering, tmp_path / "v.gguf", model, TOKENIZER, examples)
    samples = result.report.text.samples[:2]
    assert any(each.plain != each.steered for each in samples)
    prompts = [each.prompt for each in samples]
    texts = written(model, "--control-vector", tmp_path / "v.gguf", prompts=prompts)
    assert texts == [each.steered[:8] for each in samples]
