"""MMLU's four categories, as its authors group the subjects."""

CATEGORIES = ("stem", "humanities", "social sciences", "other")

# A subject belongs to the first category with a word that its name holds.
_WORDS = {
    "stem": (
        *("algebra", "astronomy", "biology", "chemistry", "computer", "mathematics", "physics"),
        *("engineering", "statistics", "machine"),
    ),
    "humanities": ("logic", "history", "law", "jurisprudence", "moral", "philosophy", "religions"),
    "social sciences": (
        *("econom", "geography", "politics", "psychology", "sexuality", "relations"),
        *("security_studies", "sociology", "policy"),
    ),
}


def category(subject: str) -> str:
    return next(
        (name for name, words in _WORDS.items() if any(w in subject for w in words)), "other"
    )
