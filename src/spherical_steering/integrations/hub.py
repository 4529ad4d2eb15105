"""Publishes a steering on the Hub, with a card made from its verdict."""

import re
from pathlib import PurePath, PureWindowsPath

from huggingface_hub import CommitOperationAdd, HfApi, ModelCardData

from spherical_steering.errors import SteeringError
from spherical_steering.files import hub_errors
from spherical_steering.reports import tables
from spherical_steering.reports.document import Table
from spherical_steering.steering.steering import Steering

FILE, CARD = "steering.safetensors", "README.md"
MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$:@!]")


def push(steering: Steering, repository: str, private: bool, token: str | None) -> str:
    hub = HfApi(token=token)
    with hub_errors(f"Cannot push to {repository}"):
        url = hub.create_repo(repository, private=private, exist_ok=True)
        found = hub.model_info(url.repo_id)
        names = {each.rfilename for each in found.siblings or ()} - {".gitattributes"}
        if names and FILE not in names:
            raise SteeringError(
                f"{url.repo_id} holds something else, whose card would be lost. Use a new name."
            )
        if private and not found.private:
            raise SteeringError(
                f"{url.repo_id} is public, and a steering's file quotes some of its prompts. To "
                "publish them, give private=False or --public."
            )
        files = {FILE: steering.to_bytes(), CARD: card(steering, url.repo_id).encode()}
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        hub.create_commit(url.repo_id, additions, commit_message="Upload the steering")
    return str(url)


def card(steering: Steering, repository: str) -> str:
    report, name = steering.report, steering.origin.model.name
    is_local = PurePath(name).is_absolute() or PureWindowsPath(name).is_absolute()
    model = PureWindowsPath(name).name if is_local else name
    metadata = ModelCardData(
        base_model=None if is_local else name or None,
        library_name="spherical-steering",
        tags=["activation-steering", steering.method],
    )
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# A steering for {_literal(model or 'an unnamed model')}",
        f"Fitted with {_literal(steering.method)} on {steering.origin.examples} examples, at "
        f"layers {', '.join(map(str, steering.layers))}.",
        "```python\nimport spherical_steering as ss\n\n"
        f'with ss.steer(model, ss.load("{repository}"){_target(steering)}):\n'
        "    model.generate(**inputs)\n```",
    ]
    if report is None:
        parts.append("## Not judged\n\nNothing here shows that it works, or that it does no harm.")
    else:
        low, high = report.sound_strengths
        facts = tables.report_facts(report) | {"Sound strengths": f"{low:g} to {high:g}"}
        lines = [*(f"{key}: {value}" for key, value in facts.items()), *report.notes]
        parts += [f"## Verdict: {report.verdict}", _literal(report.reason)]
        parts.append("\n".join(f"- {_literal(line)}" for line in lines))
        shown = (tables.figures_table, tables.controls_table, tables.strengths_table)
        parts += [_table(make(report)) for make in (*shown, tables.samples_table)]
    return "\n\n".join(parts) + "\n"


def _target(steering: Steering) -> str:
    return f", target={steering.classes[0]!r}" if steering.needs_target else ""


def _table(table: Table) -> str:
    rows = [table.headings, ["---"] * len(table.headings), *table.rows]
    return "\n".join(f"| {' | '.join(map(_literal, row))} |" for row in rows)


def _literal(text: str) -> str:
    """Text from examples and from the model is never read as Markdown or HTML."""
    return MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
