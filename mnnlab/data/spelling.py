"""Normalization of labels: placeholders for a missing label, and variant spellings."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from mnnlab.data.groups import Design, Groups
from mnnlab.errors import format_names

_PLACEHOLDER = re.compile(r"\s*(un(known|assigned|labell?ed|annotated)|nan|<?n/?a>?)\s*", re.I)
# Notation in which case distinguishes alleles: "Aa", "AaBb" and "Db/db".
_GENOTYPE = re.compile(r"(?<![a-z])(?:([a-z]\w*)/\1|(?:([a-z])\2)+)(?![a-z])", re.I)
# Between digits, whitespace separates two numbers.
_OPTIONAL_WHITESPACE = re.compile(r"(?<!\d) | (?!\d)")
# A name with fewer letters is a code, such as "A" or "p1", unless it is one of the abbreviations.
_MIN_WORD_LETTERS = 3
_LEVEL_ABBREVIATIONS = frozenset({"wt", "ko", "kd", "hc", "no", "m", "f"})
_CELL_TYPE_ABBREVIATIONS = _LEVEL_ABBREVIATIONS | {"b", "t", "nk", "dc", "ec"}


def normalize_spelling(name: str, abbreviations: Collection[str] = _LEVEL_ABBREVIATIONS) -> str:
    """Reduce `name` to a key that its variants share. Only genotypes and codes keep their case."""
    is_code = sum(map(str.isalpha, name)) < _MIN_WORD_LETTERS
    if is_code and name.strip().casefold() not in abbreviations:
        return _remove_whitespace(name)
    characters = [character.casefold() for character in name]
    for match in _GENOTYPE.finditer(name):
        characters[match.start() : match.end()] = match.group()
    return _remove_whitespace("".join(characters))


def merge_level_spellings(levels: Groups) -> Groups:
    """Merge the levels of a condition or covariate that are spellings of one word.

    If that would leave one level, case is what distinguishes them, and only spacing is ignored.
    """
    keys = [normalize_spelling(name) for name in levels.names]
    if len(set(keys)) == 1:
        keys = [_remove_whitespace(name) for name in levels.names]
    return levels.rename_groups([levels.names[keys.index(key)].strip() for key in keys])


def find_ambiguous_spellings(names: Iterable[str]) -> list[str]:
    """List the distinct `names` that differ only in case from another, and are not genotypes."""
    candidates = [name for name in dict.fromkeys(names) if not _GENOTYPE.search(name)]
    counts = Counter(name.casefold() for name in candidates)
    return [name for name in candidates if counts[name.casefold()] > 1]


def drop_placeholders(labels: Groups) -> Groups:
    """Treat labels such as "unknown" and "NA" as missing."""
    names = ["" if _PLACEHOLDER.fullmatch(name) else name for name in labels.names]
    return labels.rename_groups(names)


def normalize_labels(raw_labels: Groups, batches: Groups) -> tuple[Groups, tuple[str, ...]]:
    """Drop placeholders and merge variant spellings. Return the labels, and notes on both steps."""
    labels = drop_placeholders(raw_labels)
    notes = []
    placeholders = [name for name in raw_labels.names if name not in labels.names]
    if placeholders:
        n_cells = raw_labels.sizes.sum() - labels.sizes.sum()
        notes.append(
            f"{n_cells:,} cells called {format_names(placeholders)} were taken as unlabelled."
        )
    labels, spelling_notes = merge_label_spellings(labels, batches)
    return labels, (*notes, *spelling_notes)


def merge_label_spellings(labels: Groups, batches: Groups) -> tuple[Groups, tuple[str, ...]]:
    """Merge spellings of one label. Those that differ in case must not share a batch."""
    is_present = Design(batches, labels).count_cells().to_numpy()[: len(labels)] > 0
    codes_by_key: dict[str, list[int]] = {}
    for code, name in enumerate(labels.names):
        codes_by_key.setdefault(normalize_spelling(name, _CELL_TYPE_ABBREVIATIONS), []).append(code)

    names = list(labels.names)
    notes = []
    for codes in codes_by_key.values():
        spellings = [labels.names[code] for code in codes]
        differs_in_spacing_only = len({_remove_whitespace(name) for name in spellings}) == 1
        is_one_per_batch = is_present[codes].sum(axis=0).max() == 1
        if len(codes) > 1 and (differs_in_spacing_only or is_one_per_batch):
            for code in codes:
                names[code] = spellings[0].strip()
            notes.append(f"The labels {format_names(spellings)} were taken as one type.")
    return labels.rename_groups(names), tuple(notes)


def _remove_whitespace(name: str) -> str:
    return _OPTIONAL_WHITESPACE.sub("", " ".join(name.split()))
