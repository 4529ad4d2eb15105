"""Puts the five multiple-choice benchmarks besides TruthfulQA into words."""

from pathlib import Path

from spherical_steering.benchmarks.sources import Item, read_source
from spherical_steering.benchmarks.task import Part, Selection, Task, checksum
from spherical_steering.benchmarks.wording import Wording
from spherical_steering.data.examples import Example
from spherical_steering.data.splits import in_turns
from spherical_steering.errors import SteeringError

SHOTS = 5


def load_choices(name: str, folder: Path | None, wording: Wording, selection: Selection) -> Task:
    source = read_source(name, folder)

    def asked(item: Item) -> str:
        numbered = {str(number): text for number, text in enumerate(item.options, 1)}
        return wording.fill(name, item.slots | numbered)

    def bare(item: Item) -> str:
        if name == "boolq":
            return asked(item)
        text, kind = next(iter(item.slots.values())), item.slots.get("cause|effect")
        return f"Q: {text} {wording.texts[f'copa_fit_{kind}']} A:" if kind else f"Q: {text} A:"

    # MMLU lists some questions twice.
    tested = set(map(asked, source.test))
    training = [item for item in source.training if asked(item) not in tested]
    # The right answer's place takes turns, or the examples would teach one label.
    shots = in_turns(training, lambda item: item.right)[: SHOTS * selection.few_shot]
    before = "".join(f"{asked(item)} {item.options[item.right]}\n\n" for item in shots)
    training = [item for item in training if item not in shots]
    if not training or not source.test:
        raise SteeringError(f"The data of {name} is too short to fit and test on. Use all of it.")
    part = Part(
        0,
        [_example(before + asked(item), item) for item in training],
        [_example(bare(item), item) for item in training],
        [_example(before + asked(item), item) for item in source.test[: selection.limit]],
    )
    every = [_example(repr(item.slots), item) for item in (*source.training, *source.test)]
    return Task(
        name,
        [selection.cut(part)],
        checksum(every),
        source.differences + selection.differences,
        name == "mmlu",
    )


def _example(prompt: str, item: Item) -> Example:
    """An option that repeats the right one would tie with it, and a tie is a loss."""
    right = item.options[item.right]
    wrong = [f" {option}" for option in item.options if option != right]
    return Example(prompt, [f" {right}"], wrong, source=item.where)
