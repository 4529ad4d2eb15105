"""Puts the operators on a worker's blocks, and tells them whose tokens each pass holds."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.site import Site
from spherical_steering.models.patching import patch
from spherical_steering.serving.catalogue import Catalogue, Dose
from spherical_steering.serving.mixer import Mixer
from spherical_steering.serving.vllm.admission import dose_of
from spherical_steering.serving.vllm.settings import catalogue_of

# These return one stream, or two parts whose sum is the stream. Cohere's, for one, returns a pair
# that means something else, so a block has to be known.
FAMILIES = "Llama Mistral Mixtral Granite Gemma Gemma2 Gemma3 Qwen2 Qwen3 Qwen2Moe Qwen3Moe"
KNOWN_BLOCKS = {"GPT2Block", *(f"{family}DecoderLayer" for family in FAMILIES.split())}
ELSEWHERE = "PPMissingLayer"


def equipped(init_device: Callable, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    result = init_device(wrapper, *args, **kwargs)
    if (catalogue := catalogue_of(wrapper.worker.vllm_config)) is not None:
        # Loading comes before any compiling or capturing, so the operators are in every graph.
        patch(wrapper.worker, "load_model", partial(_load, wrapper.worker, catalogue))
    return result


def _load(worker: Any, catalogue: Catalogue, load: Callable, **kwargs: Any) -> None:
    load(**kwargs)
    config, runner = worker.vllm_config, worker.model_runner
    blocks = _blocks(runner.get_model(), config.model_config.hf_text_config.num_hidden_layers)
    sites = list(catalogue.composition.members)
    here = {s: worker.device for s in sites if type(blocks[s.layer]).__name__ != ELSEWHERE}
    if not here:
        return
    is_eager = config.model_config.enforce_eager and not config.compilation_config.mode
    tokens = max(runner.max_num_tokens, config.compilation_config.max_cudagraph_capture_size or 0)
    mixer = Mixer(catalogue, here, 0 if is_eager else tokens)
    for site in here:
        patch(blocks[site.layer], "forward", partial(_steered, mixer, site))
    follow(runner, mixer)


def follow(runner: Any, mixer: Mixer) -> None:
    """Prepares the mixer between a runner's own preparation and its pass."""
    doses: dict[str, Dose] = {}

    def note(update: Callable, scheduled: Any) -> Any:
        for name in scheduled.finished_req_ids:
            doses.pop(name, None)
        for new in scheduled.scheduled_new_reqs:
            doses[new.req_id] = dose_of(new.sampling_params)
        return update(scheduled)

    def fill(names: list[str], starts: Tensor, positions: Tensor) -> None:
        mixer.prepare([doses[name] for name in names], starts[1 : len(names) + 1], positions)

    def first(prepare: Callable, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(scheduled, *args, **kwargs)
        positions = runner.positions[: scheduled.total_num_scheduled_tokens]
        fill(runner.input_batch.req_ids, runner.query_start_loc.gpu, positions)
        return prepared

    def second(prepare: Callable, *args: Any, **kwargs: Any) -> Any:
        batch = prepare(*args, **kwargs)
        fill(batch.req_ids, batch.query_start_loc, batch.positions[: batch.num_tokens])
        return batch

    if hasattr(runner, "add_requests"):  # Model runner V2
        patch(runner, "add_requests", note)
        patch(runner, "prepare_inputs", second)
    else:
        patch(runner, "_update_states", note)
        patch(runner, "_prepare_inputs", first)


def _steered(mixer: Mixer, site: Site, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if site not in mixer.active:
        return output
    if isinstance(output, Tensor):
        return mixer.edit(site, output)
    hidden, residual = output
    stream = hidden.float() + residual
    # Only the change is added, so that a plain token is exactly as it was.
    return (hidden + (mixer.edit(site, stream) - stream)).to(hidden.dtype), residual


def _blocks(model: nn.Module, depth: int) -> nn.ModuleList:
    for part in model.modules():
        kinds = {type(block).__name__ for block in part.children()} - {ELSEWHERE}
        if isinstance(part, nn.ModuleList) and len(part) == depth and kinds <= KNOWN_BLOCKS:
            return part
    raise SteeringError(
        f"What the blocks of vLLM's {type(model).__name__} return is not known here, so they "
        "cannot be steered. Try the embedded engine."
    )
