"""The named formats of single-cell imaging tables."""

import re
from dataclasses import dataclass
from functools import cached_property

from cytostate._domain.marker_names import normalize_marker_name
from cytostate._errors import InputError
from cytostate._messages import format_items

# The spellings of each compartment, in order of precedence.
COMPARTMENTS = {
    "nucleus": "nucleus|nuclei|nuclear|nucleiring",
    "cell": "cell|cellring|entire ?cell",
    "cytoplasm": "cytoplasm|cyto|cytoring",
    "membrane": "membrane",
}
_COMPARTMENT = rf"(?P<compartment>{'|'.join(COMPARTMENTS.values())})"
_STATISTIC = r"(?P<statistic>mean|median|min|max|sum|total|integrated|range|variance|std(\.? ?dev\.?)?)"
_MCMICRO_STATISTIC = r"(?P<statistic>mean|median|min|max|sum|std|gini_index)"  # ERK_total is a marker
_QUPATH_MARKER = r"(?P<marker>((?!: ).)+)"
MASK_SUFFIX = re.compile(rf"(?i)(?P<image>.+)_{_COMPARTMENT}(mask)?\.\w+(\.gz)?$")
GROUP_COLUMN = re.compile(r"(image|sample|library|patient|donor|subject|case|slide|core|region|roi|batch)s?(id)?")
# The region properties of scikit-image, and common labels, as normalized names.
_NON_MARKER = re.compile(
    rf"|index|unnamed\d*|id|label|(cell|object)(id)?|{GROUP_COLUMN.pattern}|phenotype"
    r"|(cluster(?!in)|leiden|louvain|kmeans|umap|tsne|dist(ance)?to).*|(x|y|z|row|column)(centroid|position)?|numpixels"
    r"|area(filled|convex|bbox)?|(convex|filled|bbox)area|(major|minor)axislength|axis(major|minor)length|eccentricity"
    r"|solidity|extent|orientation|perimeter(crofton)?|circularity|equivalentdiameter(area)?|feretdiametermax"
    r"|eulernumber|bbox\d|(local|weighted)*(centroid|moments|inertiatensor).*"
)


@dataclass(frozen=True)
class Channel:
    """A column of intensities. `compartment` is "" if neither the column name nor the file name states it."""

    index: int
    marker: str
    compartment: str
    statistic: str

    @cached_property
    def key(self) -> str:
        """The marker name without case and punctuation."""
        return normalize_marker_name(self.marker)


@dataclass(frozen=True)
class CellFormat:
    """The columns that one tool writes. Case and punctuation are ignored, and earlier names take precedence."""

    signature: str  # a regular expression for one column name, or for consecutive names joined by newlines
    x: tuple[str, ...]
    y: tuple[str, ...]
    intensities: tuple[str, ...] = ()  # regular expressions with the groups marker, compartment and statistic
    cell_id: tuple[str, ...] = ("CellID", "Object ID")
    sample: tuple[str, ...] = ("sample", "Image", "imageid", "sample_id", "library_id")
    non_cells: tuple[tuple[str, str], ...] = ()  # columns, each with the values that mark a row as not a cell
    has_bounding_box: bool = False  # the coordinates are the means of the x and of the y columns
    has_image_prefix: bool = False  # all marker names start with the name of the image
    micrometre_suffixes: tuple[str, ...] = ()  # a column with this suffix shows that the coordinates are in µm

    def parse_channel(self, index: int, name: str, compartment: str) -> Channel | None:
        """Parse a column name, with `compartment` as the default. Return `None` if it is not an intensity."""
        match = next(filter(None, (re.fullmatch(f"(?i){pattern}", name) for pattern in self.intensities)), None)
        if match is None or _NON_MARKER.fullmatch(normalize_marker_name(name)):
            return None
        groups = {"compartment": compartment, "statistic": "mean"} | {k: v for k, v in match.groupdict().items() if v}
        compartment = groups["compartment"] and normalize_compartment(groups["compartment"])
        return Channel(index, groups["marker"].strip(), compartment, normalize_marker_name(groups["statistic"]))


_QUPATH_UNITS = ("\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "um", "px")
CELL_FORMATS = {
    "qupath": CellFormat(
        r"Centroid.X.(.m|px)",
        tuple(f"Centroid X {unit}" for unit in _QUPATH_UNITS),
        tuple(f"Centroid Y {unit}" for unit in _QUPATH_UNITS),
        (
            rf"({_COMPARTMENT}|ROI): [\d.,]+ (.m|px) per pixel: {_QUPATH_MARKER}: +{_STATISTIC}",
            rf"{_QUPATH_MARKER}: {_COMPARTMENT}: {_STATISTIC}",
            rf"{_COMPARTMENT}: {_QUPATH_MARKER}:? {_STATISTIC}",
            rf"{_QUPATH_MARKER}: {_STATISTIC}",
        ),
        non_cells=(
            ("Object type", "Annotation|TMA core|Tile|Image"),
            *((name, "Subcellular (spot|cluster).*") for name in ("Classification", "Class", "Name")),
        ),
    ),
    "histocat": CellFormat(
        r"(?-i:CellId\nCell_.+)", ("X_position",), ("Y_position",), ("Cell_(?P<marker>.+)",), has_image_prefix=True
    ),
    "mcmicro": CellFormat(
        r"((?-i:X)|CellID\n(.*\n)*x).?(centroid|position)",  # Xenium has cell_id and x_centroid
        ("X_centroid", "X_position"),
        ("Y_centroid", "Y_position"),
        (
            r"(?P<statistic>mean|median|quantile\d+)_(?P<marker>.+)",
            rf"(?P<marker>.+?)(_{_COMPARTMENT}(mask)?)?(_(intensity_)?{_MCMICRO_STATISTIC}(_intensity)?)?",
        ),
    ),
    "halo": CellFormat(
        r"XMin\nXMax",
        ("XMin", "XMax"),
        ("YMin", "YMax"),
        (rf"(?P<marker>.+) {_COMPARTMENT} (Intensity|OD)",),
        sample=("sample", "Image Location", "Image File Name"),
        has_bounding_box=True,
    ),
    "inform": CellFormat(
        "Cell X Position",
        ("Cell X Position",),
        ("Cell Y Position",),
        (rf"{_COMPARTMENT} (?P<marker>.+?)( \([^()]*\))? {_STATISTIC}( \(.*\))?",),
        sample=("Sample Name",),
        micrometre_suffixes=("Area (square microns)",),
    ),
    "cellprofiler": CellFormat(
        "(Location|AreaShape)_Center_X",
        ("Location_Center_X", "AreaShape_Center_X"),
        ("Location_Center_Y", "AreaShape_Center_Y"),
        (rf"Intensity_{_STATISTIC}Intensity_(?P<marker>.+)",),
        cell_id=("ObjectNumber",),
        sample=("sample", "ImageNumber"),
    ),
    "codex": CellFormat(
        r"cyc\d+_ch\d+:.+|.+:Cyc_\d+_ch_\d+",
        ("x:x", "X"),
        ("y:y", "Y"),
        (r"cyc\d+_ch\d+:(?P<marker>.+)", r"(?P<marker>.+?)( - .*)?:Cyc_\d+_ch_\d+"),
        cell_id=("CellID", "cell_id:cell_id"),
        sample=("sample", "File Name", "region:region"),
    ),
    "steinbock": CellFormat("centroid-0", ("centroid-1",), ("centroid-0",), ("(?P<marker>.+)",), cell_id=("Object",)),
}
_UNKNOWN_FORMAT = CellFormat("", ("x_centroid", "centroid_x", "x"), ("y_centroid", "centroid_y", "y"))


def detect_cell_format(names: list[str]) -> CellFormat:
    """Return the first format whose signature matches the column `names`."""
    header = "\n".join(names)
    return next((f for f in CELL_FORMATS.values() if re.search(f"(?im)^({f.signature})$", header)), _UNKNOWN_FORMAT)


def normalize_compartment(name: str) -> str:
    """Return the key of `COMPARTMENTS` for one of its spellings."""
    for compartment, pattern in COMPARTMENTS.items():
        if re.fullmatch(f"({pattern})(mask)?", normalize_marker_name(str(name))):
            return compartment
    raise InputError(f"A compartment must be one of {format_items(COMPARTMENTS)}; got {name!r}.")
