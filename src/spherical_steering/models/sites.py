"""Finds the module behind a site, and gets between it and the tensor that the site means."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Site
from spherical_steering.models.structure import Structure, hidden_of, with_hidden

ATTENTION = ("self_attn", "attn", "attention", "self_attention")
PROJECTION = ("o_proj", "c_proj", "dense", "out_proj")
MLP = ("mlp", "block_sparse_moe", "feed_forward", "ffn")
INPUTS = ("input", "heads", "middle")

Visit = Callable[[Tensor], Tensor]


def interception(structure: Structure, site: Site, visit: Visit) -> tuple[nn.Module, str, Callable]:
    """The arguments for `patch` that pass the site's hidden states through `visit`."""
    around: Callable = _on_input if site.kind in INPUTS else _on_output
    around = partial(_on_named, site.module) if site.module else around
    return locate(structure, site), "forward", partial(around, visit)


def locate(structure: Structure, site: Site) -> nn.Module:
    if site.module:
        return named_module(structure.model, site.module)
    block = structure.blocks[site.layer]
    module = block if site.kind in ("block", "input") else _inside(block, site)
    if module is None:
        raise SteeringError(
            f"This method needs {site}, which the {structure.config.model_type} architecture "
            "does not have. Use a method that edits block outputs, such as refined or caa."
        )
    return module


def width_at(structure: Structure, site: Site) -> int:
    """The heads together need not be as wide as the residual stream."""
    module: Any = locate(structure, site)
    if site.kind != "heads":
        return structure.width
    return module.nx if isinstance(module, Conv1D) else module.in_features


def named_module(model: Any, name: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise SteeringError(f"Expected a torch model, got {type(model).__name__}.")
    modules = {
        own.replace("_orig_mod.", ""): part
        for own, part in model.named_modules(remove_duplicate=False)
        if own and not isinstance(part, nn.ModuleList | nn.ModuleDict)
    }
    if not isinstance(name, str) or name not in modules:
        near = get_close_matches(str(name), modules, n=5, cutoff=0)
        raise SteeringError(
            f"{type(model).__name__} has no module {name!r} that runs. The nearest are: "
            f"{', '.join(near) or 'none'}."
        )
    return modules[name]


def check_width(site: Site, operator: Any, hidden: Tensor) -> None:
    """A named module's width is not known until it has run."""
    if site.module and hidden.shape[-1] != getattr(operator, "width", hidden.shape[-1]):
        raise SteeringError(
            f"{site} gives vectors of width {hidden.shape[-1]}, and the steering's have width "
            f"{operator.width}. Name another module, or check channels_first."
        )


def norms_what_it_adds(structure: Structure) -> bool:
    return _child(structure.blocks[0], "post_feedforward_layernorm") is not None


def _inside(block: nn.Module, site: Site) -> nn.Module | None:
    # A block with a norm after its MLP has one after attention too, and adds the normed outputs.
    # In other blocks, post_attention_layernorm is the norm before the MLP.
    after_mlp = _child(block, "post_feedforward_layernorm")
    after_attention = _child(block, "post_attention_layernorm")
    projection = _child(_child(block, *ATTENTION), *PROJECTION)
    match site.kind:
        case "heads":
            return projection
        case "attention":
            return after_attention if after_mlp else projection
        case "mlp":
            # Some MLPs add the residual stream themselves, after their last projection.
            mlp = _child(block, *MLP)
            return after_mlp or _child(mlp, "down_proj", "dense_4h_to_h") or mlp
        case "attention_norm":
            return _child(block, "input_layernorm", "ln_1")
        case _:
            named = _child(block, "pre_feedforward_layernorm", "ln_2")
            return named if named or after_mlp else after_attention


def _child(parent: nn.Module | None, *names: str) -> nn.Module | None:
    found = (getattr(parent, name, None) for name in names)
    return next((child for child in found if isinstance(child, nn.Module)), None)


def _on_output(visit: Visit, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    return with_hidden(output, visit(hidden_of(output)))


def _on_named(name: str, visit: Visit, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    return with_hidden(output, visit(hidden_of(output, name)))


def _on_input(visit: Visit, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    if args:
        return forward(visit(hidden_of(args[0])), *args[1:], **kwargs)
    return forward(**kwargs | {"hidden_states": visit(hidden_of(kwargs["hidden_states"]))})
