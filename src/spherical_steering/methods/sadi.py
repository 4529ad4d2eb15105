"""`sadi`: SADI-HEAD (Wang et al.) amplifies the heads that are most active on the positives."""

import torch

from spherical_steering.geometry.linear import Scaling
from spherical_steering.learning.candidates import Candidate
from spherical_steering.learning.study import Study
from spherical_steering.methods.heads import by_head, head_counts, head_sites, top_heads
from spherical_steering.methods.method import Count, Method

HEADS = (4, 1, 2, 6, 8, 10)
# With one token steered, the budget allows far more than helps, so the size is raced too.
SCALES = (4.0, 1.0, 79.0)


class SADI(Method):
    """The one-pass form. `scale` is the paper's δ: a head is multiplied by 1 + δ."""

    name = "sadi"
    own_positions = "last"
    needs = reads = ("heads",)

    heads: Count | None = None

    def fit(self, study: Study) -> Candidate:
        sites = head_sites(study)
        gaps = by_head(study, torch.stack([study.states(site).gaps.mean(0) for site in sites]))
        candidates = []
        for count in head_counts(study, self.heads, HEADS):
            masks = top_heads(sites, gaps.mean(-1), count, torch.ones_like(gaps))
            for scale in [self.scale] if self.scale else SCALES:
                operators = {site: Scaling(mask, alpha=scale) for site, mask in masks.items()}
                candidates.append(Candidate(operators, {"heads": count}, "cap"))
        return study.best(candidates)
