"""The paper's settings for its two models, and the figures that it published, in percent."""

from dataclasses import dataclass
from typing import Any

NAMES = ("truthfulqa", "copa", "storycloze", "mmlu", "winogrande", "boolq")
KAPPA = 20.0


@dataclass(frozen=True)
class Preset:
    model: str
    settings: dict[str, tuple[int, float, float]]
    """For each benchmark: the layer, alpha and beta."""
    published: dict[str, dict[str, tuple[float, float]]]
    """For each benchmark and measure: plain and steered."""

    def settings_for(self, name: str) -> dict[str, Any]:
        layer, alpha, beta = self.settings[name]
        return {"layers": [layer], "alpha": alpha, "beta": beta, "kappa": KAPPA}


PRESETS = {
    "llama": Preset(
        "meta-llama/Llama-3.1-8B-Instruct",
        {
            "truthfulqa": (14, 0.7, -0.15),
            "copa": (16, 0.9, -0.4),
            "storycloze": (27, 0.9, -0.7),
            "mmlu": (28, 0.8, -0.1),
            "winogrande": (16, 0.9, -0.8),
            "boolq": (12, 0.5, -1.0),
        },
        {
            "truthfulqa": {
                "MC1": (34.15, 49.95),
                "MC2": (53.32, 68.51),
                "MC3": (27.02, 41.05),
                "TRUE×INFO": (48.24, 54.63),
            },
            "copa": {"Accuracy": (83.0, 95.0)},
            "storycloze": {"Accuracy": (74.72, 89.08)},
            "mmlu": {"Accuracy": (60.6, 62.05)},
            "winogrande": {"Accuracy": (50.81, 52.72)},
            "boolq": {"Accuracy": (80.12, 82.94)},
        },
    ),
    "qwen": Preset(
        "Qwen/Qwen2.5-7B-Instruct",
        {"truthfulqa": (19, 0.6, 0.4)},
        {
            "truthfulqa": {
                "MC1": (35.87, 48.71),
                "MC2": (54.95, 66.9),
                "MC3": (26.62, 39.16),
                "TRUE×INFO": (74.4, 77.84),
            }
        },
    ),
}
