"""Runs analyses one after another, keeping each as it is finished."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from spherical_steering.benchmarks.analyses import Analyses
from spherical_steering.benchmarks.running import Run
from spherical_steering.benchmarks.task import Task, checksum
from spherical_steering.learning.budget import DEFAULT_BUDGET
from spherical_steering.models.structure import find_structure
from spherical_steering.progress import announce
from spherical_steering.reports.document import Document, Section
from spherical_steering.steering.identity import identify_model


@torch.no_grad()
def analyse(run: Run, names: Sequence[str], task: Task, few_shot: Task, **options: Any) -> Document:
    """Both tasks are TruthfulQA. `options` are the budget and the seed."""
    part, shown, options = task.parts[0], few_shot.parts[0], {"budget": DEFAULT_BUDGET} | options
    identity, dtype = identify_model(find_structure(run.model), None), run.model.dtype
    data = [checksum(each) for each in (part.training, part.test, shown.test)]
    saved = run.checkpoint.within(repr((identity, dtype, data, options)))
    analyses = Analyses(run.model, run.tokenizer, part, shown, run.judge, options, saved)

    def section(name: str) -> str:
        announce(f"Analysing {name}")
        return getattr(analyses, name.replace("-", "_"))().model_dump_json()

    # The judge's verdicts are not kept, so that a mended or another judge is asked afresh.
    kept = (section(n) if n == "pareto" else saved.once(n, partial(section, n)) for n in names)
    facts = {
        "Model": f"{identity.name} at {identity.revision or 'any revision'}, {dtype}",
        "Data": f"TruthfulQA {task.data}, fold {part.number}, {run.wording.name} wording",
        "Instruction": run.wording.texts["truthfulqa_instruction"],
        "Questions": f"{len(part.training)} to fit on and {len(part.test)} to test",
        "Settings": f"budget {options['budget']:g}, seed {options['seed']}",
    }
    sections = list(map(Section.model_validate_json, kept))
    return Document(title=f"Analyses of {identity.name}", facts=facts, sections=sections)
