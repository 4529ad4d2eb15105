"""Which side each labelled row is on."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from spherical_steering.data.rows import Row
from spherical_steering.errors import SteeringError, listing

_OBVIOUS = (
    ("1", "0"),
    ("1", "-1"),
    ("true", "false"),
    ("yes", "no"),
    ("y", "n"),
    ("positive", "negative"),
    ("pos", "neg"),
    ("good", "bad"),
    ("chosen", "rejected"),
)


def read_label(row: Row, column: str) -> str:
    """A row's label as text. Several labels are joined by commas."""
    cell = row.require(column)
    items = cell if isinstance(cell, list) else [cell]
    if row.is_blank(column) or not all(map(_is_label, items)):
        raise SteeringError(f"{row.where}: {cell!r:.60} is not a label. Give a word or a number.")
    return ",".join(map(_as_text, items))


def label_sides(
    labels: Sequence[str], positive: Any, negative: Any, name: str
) -> list[bool | None]:
    """True for each positive label, False for each negative one, None for neither or both."""
    classes = {label: _classes(label) for label in set(labels)}
    found = sorted(set().union(*classes.values()), key=lambda label: (len(label), label))
    wanted = _named(positive, "positive", found, name)
    unwanted = _named(negative, "negative", found, name)
    if wanted & unwanted:
        raise SteeringError(
            f"{name}: {listing(sorted(wanted & unwanted))} is named as both positive and "
            "negative. Put it on one side."
        )
    if not wanted and not unwanted:
        wanted = {_obvious_positive(found) or ""}

    def side(own: set[str]) -> bool | None:
        is_positive = bool(own & wanted) if wanted else not own & unwanted
        is_negative = bool(own & unwanted) if unwanted else not own & wanted
        return None if is_positive == is_negative else is_positive

    return [side(classes[label]) for label in labels]


def are_classes(labels: Sequence[str]) -> bool:
    """Whether the labels, left to themselves, are something other than two obvious sides."""
    return _obvious_positive(set().union(*map(_classes, set(labels)))) is None


def label_classes(labels: Sequence[str], classes: Any, name: str) -> list[str | None]:
    """Each label's class, or None where it has none of them or several.

    `classes` lists the labels to keep, or maps new names to them.
    """
    own = {label: _classes(label) for label in set(labels)}
    found = sorted(set().union(*own.values()), key=lambda label: (len(label), label))
    if isinstance(classes, Mapping):
        owners = _owners(classes, found, name)
    else:
        owners = {label: label for label in _named(classes, "class", found, name) or found}
    keys = {label: {owners[e] for e in parts if e in owners} for label, parts in own.items()}
    return [min(keys[label]) if len(keys[label]) == 1 else None for label in labels]


def _owners(classes: Mapping, found: list[str], name: str) -> dict[str, str]:
    owners: dict[str, str] = {}
    for key, members in classes.items():
        owner = _class(str(key))
        for label in _named(members, "class", found, name):
            if owners.setdefault(label, owner) != owner:
                raise SteeringError(
                    f"{name}: the label {label!r} is in two classes. Put it in one."
                )
    return owners


def _is_label(value: Any) -> bool:
    return isinstance(value, str | int | float) and value == value  # NaN is a missing label.


def _as_text(value: str | float) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _classes(label: str) -> set[str]:
    return {_class(part) for part in label.split(",") if part.strip()}


def _class(typed: str) -> str:
    """One spelling for "Yes" and "yes", and for "1" and the "1.0" that pandas writes."""
    with suppress(ValueError):
        if float(typed).is_integer():
            return str(int(float(typed)))
    return typed.strip().casefold()


def _named(option: Any, side: str, found: list[str], name: str) -> set[str]:
    if option is None:
        return set()
    values = [option] if _is_label(option) else option
    if not isinstance(values, Sequence | set) or not all(map(_is_label, values)):
        raise SteeringError(f"{side} must be a label or a list of labels; got {option!r:.60}.")
    named = set().union(*(_classes(_as_text(value)) for value in values))
    if missing := named.difference(found):
        raise SteeringError(
            f"{name}: no row has the {side} label {listing(sorted(missing))}. "
            f"Pick from {listing(found)}."
        )
    return named


def _obvious_positive(found: Collection[str]) -> str | None:
    return next((pair[0] for pair in _OBVIOUS if set(found) <= set(pair)), None)
