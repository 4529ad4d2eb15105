"""Works out where in a model an SAE was trained, from the names that each tool uses."""

import re
from pathlib import Path

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Kind, Site

HOOK = re.compile(r"blocks\.(\d{1,6})\.(.+)")
HOOKS: dict[str, Kind] = {
    "hook_resid_post": "block",
    "hook_resid_pre": "input",
    "attn.hook_z": "heads",
    "hook_attn_out": "attention",
    "hook_mlp_out": "mlp",
}
MODULE = re.compile(r"(?:\w+\.)*(?:layers|h)\.(\d{1,6})((?:\.\w+)*)")
MODULES: dict[str, Kind] = {
    "": "block",
    ".self_attn": "attention",
    ".attention": "attention",
    ".attn": "attention",
    ".mlp": "mlp",
}
OUTSIDE_BLOCKS = ("embed_tokens", "embed_in", "wte", "wpe", "norm", "final_layer_norm", "ln_f")
GEMMA_REPOSITORY = re.compile(r"gemma-scope-\w+-(?:pt|it)-(res|att|mlp|transcoders)\b")
GEMMA_KINDS: dict[str, Kind] = {"res": "block", "att": "heads", "mlp": "mlp"}

TRANSCODER = (
    "it is a transcoder, which reads one site and writes to another. "
    "Use an SAE that reconstructs its own input."
)


def site_of_hook(name: str) -> Site:
    """SAELens names a TransformerLens hook, or a module if it ran a transformers model."""
    hook = HOOK.fullmatch(name)
    if hook and hook[2] in HOOKS:
        layer, kind = int(hook[1]), HOOKS[hook[2]]
        return Site(layer - 1) if kind == "input" and layer > 0 else Site(layer, kind)
    module = MODULE.fullmatch(name)
    if module and module[2] in MODULES:
        return Site(int(module[1]), MODULES[module[2]])
    raise unsteerable(name)


def site_of_folder(folder: Path) -> Site | None:
    """sparsify names the folder after the module, and puts each of several seeds below it."""
    name = folder.parent.name if re.fullmatch(r"seed\d+", folder.name) else folder.name
    return site_of_hook(name) if MODULE.fullmatch(name) or name in OUTSIDE_BLOCKS else None


def site_of_gemma_scope(file: Path) -> Site | None:
    """The repository's name gives the kind, in the Hub's cache as in a clone."""
    *above, below = GEMMA_REPOSITORY.split(file.as_posix())
    if not above:
        return None
    if above[-1] == "transcoders":
        raise SteeringError(TRANSCODER)
    if "/embedding/" in below:
        raise unsteerable("the token embeddings")
    layer = re.search(r"/layer_(\d+)/", below)
    return Site(int(layer[1]), GEMMA_KINDS[above[-1]]) if layer else None


def unsteerable(name: str) -> SteeringError:
    return SteeringError(
        f"it was trained on {name}, which cannot be steered. Use an SAE for a block's output or "
        "input, for all its attention heads together, or for its attention or MLP output."
    )
