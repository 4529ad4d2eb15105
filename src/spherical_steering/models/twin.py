"""A private copy of a model that shares its weights.

Fitting, scoring and generation work on a twin. They can then cut it short, freeze it and swap
its kernels without touching the user's model, which other threads may be using.
"""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from spherical_steering.errors import SteeringError
from spherical_steering.models.attachment import refuse_if_attached
from spherical_steering.models.kernels import onednn_forward, suits_onednn
from spherical_steering.models.patching import unpatched
from spherical_steering.models.structure import Structure

# Compiled code is tied to the original modules.
COMPILED = ("_compiled_call", "_compiled_call_impl")
# With this, bitsandbytes rewrites a 4-bit weight in place, for a kernel that has no gradient.
REPACKS = "support_avx512bf16_for_cpu"


def make_twin(structure: Structure) -> Structure:
    """The same model in evaluation mode, with no weight copied and none needing a gradient."""
    model = structure.model
    refuse_if_attached(model)
    twins = {module: object.__new__(type(module)) for module in model.modules()}
    for module, twin in twins.items():
        state = vars(twin)
        for name, value in vars(module).copy().items():
            if name not in COMPILED:
                state[name] = _rebound(value, twins)
        state["training"] = False
        if REPACKS in state:
            state[REPACKS] = False
        state["_modules"] = {name: twins.get(part) for name, part in module._modules.items()}
        state["_parameters"] = {name: _frozen(part) for name, part in module._parameters.items()}
        if "forward" not in state and suits_onednn(twin):
            state["forward"] = partial(onednn_forward, twin)
    # torch.compile(block) puts the block in a wrapper whose forward is the original's.
    for twin in twins.values():
        if "_orig_mod" in twin._modules:
            twin.forward = twin._orig_mod.__call__
    # Given a strided input, matmul copies a frozen weight once for every row of the batch.
    head = twins[model.get_output_embeddings()]
    head.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(),))
    blocks = [twins[block] for block in structure.blocks]
    return Structure(twins[model], twins[structure.decoder], blocks)


def check_differentiable(model: nn.Module) -> None:
    if next(model.parameters()).is_inference():
        raise SteeringError(
            "The model was loaded inside torch.inference_mode, so no gradient can pass "
            "through it. Load it outside."
        )
    states = (getattr(each, "quant_state", None) for each in model.parameters())
    if any(getattr(each, "packing_format_for_cpu", False) for each in states):
        raise SteeringError(
            "bitsandbytes has repacked this model for inference, so no gradient can pass "
            "through it. Load it again, and fit before you run it."
        )


def _rebound(value: Any, twins: dict[nn.Module, nn.Module]) -> Any:
    """An attribute as the twin needs it. accelerate, for one, stores methods on instances."""
    if isinstance(value, dict | set):
        return value.copy()
    if isinstance(value, nn.Module) or not callable(value):
        return value
    value = unpatched(value)
    value = getattr(value, "_torchdynamo_orig_callable", value)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
        return MethodType(value.__func__, twins.get(value.__self__, value.__self__))
    if isinstance(value, partial):
        args = [twins.get(arg, arg) if isinstance(arg, nn.Module) else arg for arg in value.args]
        rebound = partial(value.func, *args, **value.keywords)
        vars(rebound).update(vars(value))
        return rebound
    return value


def _frozen(weight: nn.Parameter | None) -> nn.Parameter | None:
    if type(weight) is nn.Parameter and weight.requires_grad:
        return nn.Parameter(weight.detach(), requires_grad=False)
    return weight
