"""Match antibody and channel names across spellings and synonyms."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from cytostate._errors import InputError, MissingKeyError
from cytostate._messages import format_items

PROLIFERATION = ("Ki-67", "PCNA", "MCM2")

ARREST = ("p21", "p27")

CELL_CYCLE = ("cyclin D1", "cyclin E1", "cyclin A2", "cyclin B1", "CDT1", "Geminin", "phospho-RB", *ARREST)

# Markers that typically label a large compartment of the tissue.
ABUNDANT = ("E-cadherin", "pan-cytokeratin", "CD45", "aSMA", "vimentin")

T_CELL = ("CD3D", "CD8a")

# Marker -> the more general marker that its cells also express.
_PARENTS = {"CD8a": "CD3D", "FOXP3": "CD4", "CD163": "CD68"} | dict.fromkeys(
    ["CD3D", "CD4", "CD68", "CD19", "CD20", "CD14", "CD11b", "CD11c"], "CD45"
)

# Canonical marker name -> synonyms in lower case without punctuation.
_ALIASES = {
    "Ki-67": "mki67 mib1",
    "PCNA": "",
    "MCM2": "",
    "p21": "cdkn1a waf1 cip1 p21cip1 p21waf1 p21waf1cip1",
    "p27": "cdkn1b kip1 p27kip1",
    "cyclin D1": "cycd1 ccnd1 cyclind cycd",
    "cyclin E1": "cyce1 ccne1 cycline cyce",
    "cyclin A2": "cyca2 ccna2 cyclina cyca cyclina1a2",
    "cyclin B1": "cycb1 ccnb1 cyclinb cycb",
    "CDT1": "",
    "Geminin": "gmnn",
    "phospho-RB": "prb prb1 phosphorb1",
    "E-cadherin": "ecad cdh1",
    "pan-cytokeratin": "panck pck ck keratin pankeratin cytokeratin pancyto pankrt ae1ae3",
    "CD45": "ptprc",
    "CD3D": "cd3 cd3e",
    "CD4": "",
    "CD8a": "cd8",
    "CD68": "",
    "CD163": "",
    "CD20": "ms4a1",
    "CD19": "",
    "CD14": "",
    "CD11b": "itgam",
    "CD11c": "itgax",
    "FOXP3": "",
    "aSMA": "sma alphasma acta2 smactin smoothmuscleactin",
    "vimentin": "vim",
}

# Adjacent tokens that denote a different measurement: p-p27, pRB_over_RB, Keratin 14, CD45-RO.
_OTHER_BEFORE = {"p", "phospho", "cleaved", "over"}

_OTHER_WITH_NEXT = re.compile(r".*over|(ck|(cyto)?keratin)\d{1,2}|cd45r[abo]|cyc(lin)?[abde]\d")


def find_marker(query: str, available: Iterable[str]) -> int:
    """Return the index of the marker `query` in `available`, or -1. Raise `InputError` if the match is ambiguous.

    In order of precedence: the exact name, the normalized name, a synonym, and a longer name that contains one of
    these as whole tokens (``Ki67: Nucleus: Mean``). CD4 therefore never matches CD45.
    """
    normalized = normalize_marker_name(query)
    aliases = next((group for group in map(_get_aliases, _ALIASES) if normalized in group), frozenset({normalized}))
    all_names = list(map(str, available))
    candidates = _prefilter_names(all_names, aliases)
    names = [all_names[i] for i in candidates]
    tokens = [_split_tokens(name) for name in names]
    for match_flags in (
        (name == query for name in names),
        (_join_tokens(parts) == normalized for parts in tokens),
        (_join_tokens(parts) in aliases for parts in tokens),
        (_contains_alias(parts, aliases) for parts in tokens),
    ):
        matches = [i for i, is_match in enumerate(match_flags) if is_match]
        if len(matches) > 1:
            raise InputError(
                f"The marker {query!r} is ambiguous: it could be {format_items((names[i] for i in matches), 20)}. "
                "Pass the exact name from .var_names, after .var_names_make_unique() if names repeat."
            )
        if matches:
            return candidates[matches[0]]
    return -1


def find_markers(query: Iterable[str], available: Iterable[str], *, required: bool = True) -> dict[str, int]:
    """Map each name in `query` to its index. An absent marker raises `MissingKeyError` if `required`."""
    names = list(available)
    indices: dict[str, int] = {}
    for marker in query:
        index = find_marker(marker, names)
        if index in indices.values():
            raise InputError(f"The marker {names[index]!r} is named twice. Pass each marker once.")
        if index >= 0:
            indices[marker] = index
        elif required:
            raise make_marker_error([marker], names, "Pass its name as in .var_names.")
    return indices


def make_marker_error(query: Iterable[str], available: Iterable[str], hint: str) -> KeyError:
    """Build the error for markers that are absent from `available`, listing the candidates."""
    return MissingKeyError(
        f"Found no marker like {format_items(query, 12)}. Candidates: {format_items(available, 80)}. {hint}"
    )


def normalize_marker_name(name: str) -> str:
    """Return `name` in lower case without punctuation, so that Ki-67 and KI67 are equal."""
    return _join_tokens(_split_tokens(name))


def get_canonical_name(name: str) -> str | None:
    """Return the canonical name of a channel ("cyclin A2" for "cycA" or "CCNA2_nucleiMask"), or `None`."""
    tokens = _split_tokens(name)
    matches = [canonical for canonical in _ALIASES if _contains_alias(tokens, _get_aliases(canonical))]
    return matches[0] if len(matches) == 1 else None


def list_implied_markers(name: str) -> list[str]:
    """Return the canonical name of a channel and its more general markers: CD8a, CD3D and CD45 for "CD8"."""
    markers = [get_canonical_name(name) or name]
    while markers[-1] in _PARENTS:
        markers.append(_PARENTS[markers[-1]])
    return markers


def is_dna(name: str) -> bool:
    """Return whether `name` denotes a nuclear stain: DNA1, DNA_6, DAPI or HOECHST0."""
    return re.search(r"(?<![a-z])(dna|dapi|hoechst)(?![a-z]|[-_ ]?pk)", name.lower()) is not None


def is_blank(name: str) -> bool:
    """Return whether `name` denotes a channel without an antibody: BG1 or A488_0."""
    return re.fullmatch(r"(bg|blank|empty|background|af?\d{3}|af)[\W_\d]*", name.lower()) is not None


def _prefilter_names(names: Sequence[str], aliases: frozenset[str]) -> list[int]:
    """Return the indices of names that contain an alias as a substring; tokenizing a transcriptome is slow."""
    letters = re.sub(r"[^\w\0]|_", "", _to_lowercase("\0".join(names))).split("\0")
    pattern = re.compile("|".join(re.escape(alias.replace(" ", "")) for alias in aliases))
    return [i for i, name in enumerate(letters[: len(names)]) if pattern.search(name)]


def _to_lowercase(text: str) -> str:
    return text.lower().replace("\N{GREEK SMALL LETTER ALPHA}", "a")


@lru_cache(maxsize=4096)
def _split_tokens(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", _to_lowercase(name)))


@lru_cache(maxsize=4096)
def _join_tokens(tokens: tuple[str, ...]) -> str:
    """Concatenate tokens, keeping a space between digits so that the repeated channel CD3_1 differs from CD31."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(tokens))


@lru_cache(maxsize=4096)
def _get_aliases(name: str) -> frozenset[str]:
    return frozenset({normalize_marker_name(name), *_ALIASES.get(name, "").split()})


def _contains_alias(tokens: tuple[str, ...], aliases: frozenset[str]) -> bool:
    return any(
        _join_tokens(tokens[start:stop]) in aliases
        and not (start and tokens[start - 1] in _OTHER_BEFORE)
        and not (stop < len(tokens) and _OTHER_WITH_NEXT.fullmatch(_join_tokens(tokens[start : stop + 1])))
        for stop in range(1, len(tokens) + 1)
        for start in range(stop)
    )
