"""Puts operators on a model for the user's own calls, and takes them off again."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from spherical_steering.errors import SteeringError
from spherical_steering.geometry.operator import Operators
from spherical_steering.geometry.site import Site
from spherical_steering.models import caches
from spherical_steering.models.patching import patched
from spherical_steering.models.positions import BY_KIND, channels, of_kind
from spherical_steering.models.schedule import Forwarding, Generating, Schedule
from spherical_steering.models.sites import check_width, interception
from spherical_steering.models.structure import CACHE_NAMES, Structure, cache_in
from spherical_steering.models.trace import Trace

_locks: WeakKeyDictionary[nn.Module, threading.Lock] = WeakKeyDictionary()
_holders: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def refuse_if_attached(model: nn.Module) -> None:
    if _holders.get(model) == threading.get_ident():
        raise SteeringError(
            "This model is already inside a steer block. Close that block first; "
            "score, generate and evaluate take the steering as an argument."
        )


@contextmanager
def exclusively(model: nn.Module) -> Iterator[None]:
    """Blocks on one model take turns, so that a thread started inside one needs no state."""
    refuse_if_attached(model)
    with _locks.setdefault(model, threading.Lock()):
        _holders[model] = threading.get_ident()
        try:
            yield
        finally:
            del _holders[model]


class Attachment:
    """Operators at a model's sites. `name` tells caches filled under other operators apart."""

    def __init__(
        self,
        structure: Structure,
        operators: Operators,
        name: str,
        schedule: Schedule,
        trace: Trace | None = None,
    ) -> None:
        self.structure = structure
        self.operators = structure.placed(operators)
        self.name, self.schedule, self.trace = name, schedule, trace
        self.forwarding = Forwarding(schedule, structure.device)
        if "image" in channels(schedule.positions) and structure.image_token is None:
            raise SteeringError("This model has no image tokens to steer. Use other positions.")
        by_kind = not BY_KIND.isdisjoint(channels(schedule.positions))
        self.by_kind = by_kind and structure.image_token is not None
        self.bare_filling = self._filling(schedule)
        signature = inspect.signature(type(structure.decoder).forward)
        self.argument_names = list(signature.parameters)[1:]
        # Several threads may call the model inside one block, as streaming does.
        self.call = threading.local()
        self.running: set[Future] = set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        model = self.structure.model
        with exclusively(model), ExitStack() as undo:
            undo.enter_context(patched(model, "generate", self._generate))
            undo.enter_context(patched(model, "init_continuous_batching", _refuse_continuous))
            undo.enter_context(patched(self.structure.decoder, "forward", self._decode))
            if self.structure.image_token is not None:
                undo.enter_context(patched(model, "forward", self._note_inputs))
            for site in self.operators:
                edit = partial(self._edit, site)
                undo.enter_context(patched(*interception(self.structure, site, edit)))
            yield
            # Leaving now would let another thread's answer go on unsteered.
            wait(self.running.copy())

    def _generate(self, generate: Callable, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.call, "generating", None) is not None:
            return generate(*args, **kwargs)  # The model is drafting for itself.
        named = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
        option = partial(self.structure.generation_option, named)
        self._check_options(option)
        mask, prompt_tokens = _prompt_mask(named)
        generating = Generating(self.schedule, mask, self.structure.device)
        filling = self._filling(generating.schedule)
        if (cache := cache_in(named)) is not None:
            caches.drop_stale_tokens(cache, filling, prompt_tokens)
        if self.trace is not None or self.schedule.is_newest:
            kwargs["disable_compile"] = True
        running: Future = Future()
        self.running.add(running)
        self.call.generating, self.call.edited = generating, False
        try:
            output = generate(*args, **kwargs)
        finally:
            self.call.generating = None
            self.running.discard(running)
            running.set_result(None)
            if cache is not None:
                caches.mark(cache, filling, 0)
        self._check_edited()
        if isinstance(output, Mapping) and (returned := cache_in(output)) is not None:
            caches.mark(returned, filling, 0)
        if self.trace is not None:
            sequences = output if isinstance(output, Tensor) else output.sequences
            given = next((named[key].shape[1] for key in _ID_NAMES if key in named), 0)
            stops = self.structure.stop_tokens(named)
            self.trace.finish(_ended(sequences[:, given:], mask.shape[1], stops))
        return output

    def _check_options(self, option: Callable[[str], Any]) -> None:
        if option("guidance_scale") not in (None, 1):
            raise SteeringError("Steering cannot follow guidance_scale's second prompt. Drop it.")
        if self.trace is not None and (option("num_beams") or 1) > 1:
            raise SteeringError("Beams swap rows, so they cannot be traced. Use num_beams=1.")
        drafts = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")
        if self.schedule.is_newest and any(option(name) for name in drafts):
            raise SteeringError(
                "Assisted decoding checks several tokens in a pass, and positions='newest' "
                "steers one. Use positions='response', or decode without an assistant."
            )

    def _note_inputs(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        """A vision-language model's decoder gets only embeddings and a prepared mask, which show
        neither the image's tokens nor the padding."""
        self.call.outer = dict(zip(["input_ids"], args, strict=False)) | kwargs
        try:
            return forward(*args, **kwargs)
        finally:
            self.call.outer = {}

    def _decode(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.argument_names, args, strict=False)) | kwargs
        tokens = named.get("input_ids")
        tokens = named["inputs_embeds"] if tokens is None else tokens
        cache, outer = cache_in(named), getattr(self.call, "outer", {})
        past = caches.cached_tokens(cache)
        generating, filling = getattr(self.call, "generating", None), caches.Filling()
        if generating is not None:
            strengths = generating.strengths(len(tokens), past, tokens.shape[1])
        else:
            mask, position_ids = (outer or named).get("attention_mask"), named.get("position_ids")
            strengths = self.forwarding.strengths(
                len(tokens), past, tokens.shape[1], mask, position_ids
            )
            if not torch.compiler.is_compiling():
                filling = self.bare_filling
                if cache is not None and caches.stale_tokens(cache, filling):
                    raise caches.stale_cache_error()
        if self.by_kind and strengths is not None:
            if (ids := outer.get("input_ids")) is None:
                raise SteeringError("These positions need input_ids, to tell image from text.")
            is_image = ids == self.structure.image_token
            kinds = torch.stack(of_kind(is_image, self.schedule.positions), dim=-1)
            strengths = strengths * kinds.to(strengths.device)
        if self.trace is not None:
            self.call.first_column = int(past)
            if strengths is None:
                strengths = torch.zeros_like(self.forwarding.row_strengths[:1])
        if self.schedule.is_newest:
            output = self._newest(forward, named, strengths)
        else:
            output = self._pass(partial(forward, *args, **kwargs), strengths)
        filled = cache_in(output) if isinstance(output, Mapping) else cache
        if filled is not None and not torch.compiler.is_compiling():
            caches.mark(filled, filling, tokens.shape[1])
        return output

    def _newest(self, forward: Callable, named: dict[str, Any], strengths: Tensor | None) -> Any:
        """The steered pass gives the output, and a second, clean one fills the cache."""
        scratch = {key: caches.scratch_copy(named[key]) for key in CACHE_NAMES if key in named}
        output = self._pass(partial(forward, **named | scratch), strengths)
        if cache_in(named) is not None or cache_in(output) is not None:
            clean = self._pass(partial(forward, **named), None)
            for key in CACHE_NAMES:
                if key in clean:
                    output[key] = clean[key]
        return output

    def _pass(self, forward: Callable, strengths: Tensor | None) -> Any:
        self.call.strengths, self.call.edited, self.call.inside = strengths, False, True
        try:
            output = forward()
        finally:
            self.call.inside = False
        self._check_edited()
        return output

    def _edit(self, site: Site, hidden: Tensor) -> Tensor:
        if not getattr(self.call, "inside", False):
            raise SteeringError(
                f"Block {site.layer} ran outside the model's forward pass, where its positions are "
                "unknown. Call the model itself, with gradient checkpointing off."
            )
        self.call.edited = True
        if self.call.strengths is None:
            return hidden
        operator, strengths = self.operators[site], self.call.strengths.to(hidden.device)
        check_width(site, operator, hidden)
        if self.trace is not None:
            self.trace.record(site, self.call.first_column, operator.effect(hidden, strengths))
        return operator(hidden, strengths)

    def _check_edited(self) -> None:
        if not self.call.edited:
            raise SteeringError(
                "The model ran without passing through the steered blocks. Name the list of "
                "blocks that it uses with the blocks option."
            )

    def _filling(self, schedule: Schedule) -> caches.Filling:
        if not schedule.needs_prompts:
            schedule = Schedule(schedule.strengths, schedule.positions)
        return caches.Filling((self.name, schedule), schedule.first_in_history)


_ID_NAMES = ("inputs", "input_ids")


def _prompt_mask(named: dict[str, Any]) -> tuple[Tensor, int]:
    """The mask of a generate call, and how many tokens it was given."""
    given = [named[key] for key in ("inputs_embeds", *_ID_NAMES) if named.get(key) is not None]
    shape = given[0].shape[:2] if given else (1, 1)
    mask = named.get("attention_mask")
    return torch.ones(shape, dtype=torch.long) if mask is None else mask.long(), shape[1]


def _ended(new_tokens: Tensor, prompt_columns: int, stops: list[int]) -> Tensor:
    """For each input column, whether its row had produced an end token by then."""
    ends = torch.tensor(stops).to(new_tokens)
    after = torch.isin(new_tokens[:, :-1], ends).cumsum(-1) > 0
    return nn.functional.pad(after, (prompt_columns, 0))


def _refuse_continuous(*_: Any, **__: Any) -> None:
    raise SteeringError(
        "Continuous batching packs requests where steer cannot tell them apart. "
        "Use model.generate with a padded batch, or `steer serve`."
    )
