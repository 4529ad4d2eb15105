"""Faster CPU kernels for a twin, where torch's own choice is a slow one."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

PRODUCT_ATTENTION = "spherical_steering_products"
# A call to oneDNN takes tens of microseconds to start, which a small product does not win back.
SMALLEST_FOR_ONEDNN = 2**14


def suits_onednn(module: nn.Module) -> bool:
    """torch sends float32 products to MKL, which on AMD processors leaves AVX-512 unused and is
    then half as fast as oneDNN. With AVX2 alone it is the faster."""
    return (
        type(module) in (nn.Linear, Conv1D)
        and type(module.weight) is nn.Parameter
        and module.weight.is_cpu
        and module.weight.numel() >= SMALLEST_FOR_ONEDNN
        and module.weight.dtype == torch.float32
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def onednn_forward(module: Any, inputs: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return type(module).forward(module, inputs)
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    if inputs.requires_grad:
        return _FrozenLinear.apply(inputs, weight, module.bias)
    return _onednn_linear(inputs, weight, module.bias)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """The oneDNN product has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _onednn_linear(gradients[0], ctx.weight.T, None), None, None


def use_product_attention(blocks: list[nn.Module]) -> None:
    """For bfloat16 trees. The fused CPU kernel gains nothing from bfloat16 and takes far longer."""
    AttentionInterface.register(PRODUCT_ATTENTION, _product_attention)
    for module in (module for block in blocks for module in block.modules()):
        attention: Any = module
        if hasattr(attention, "is_causal") and attention.config._attn_implementation == "sdpa":
            attention.config = copy.copy(attention.config)
            attention.config._attn_implementation = PRODUCT_ATTENTION


def _product_attention(
    _: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scaling: float,
    **__: Any,
) -> tuple[Tensor, None]:
    """Two matrix products, with the queries that share a key head stacked."""
    rows, heads, tokens, size = queries.shape
    # Softmax ignores what all keys share, which in some models would swamp bfloat16.
    keys = keys - keys.detach().mean(-2, keepdim=True)
    scores = (queries * scaling).reshape(rows, keys.shape[1], -1, size) @ keys.mT
    weights = scores.view(rows, heads, tokens, -1).add_(mask).softmax(-1)
    mixed = weights.view(scores.shape) @ values
    return mixed.view(rows, heads, tokens, -1).transpose(1, 2).contiguous(), None
