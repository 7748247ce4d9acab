"""The default categorical palette."""

from collections.abc import Collection
from itertools import cycle, islice

FOREGROUND_COLOR, GREY, LIGHT_GREY = "#222222", "#aaaaaa", "#e3e3e3"
BLUE, ORANGE, SKY, RED, INDIGO = "#0072b2", "#e69f00", "#56b4e9", "#d55e00", "#332288"

# The first ten are Okabe and Ito's colours and three of Tol's. Each later one is the three-digit colour that lies
# furthest in CIELAB from all before it and from the greys, under normal vision, protanopia and deuteranopia alike.
_COLORS = (
    *(BLUE, ORANGE, "#009e73", "#cc79a7", SKY, RED, INDIGO, "#f0e442", "#882255", "#999933"),
    *("#223300", "#88eeaa", "#775544", "#8877ff", "#ffccff", "#003333", "#447777", "#555500", "#99bb88", "#77cccc"),
    *("#dd0055", "#0055cc", "#775588", "#335566", "#33cc55", "#771122", "#334477", "#00aabb", "#dd6666", "#bbdd77"),
    *("#660055", "#7788cc", "#bb1122", "#aa5577", "#33ddbb", "#eebbbb", "#bb8888", "#7733aa", "#224433", "#ccbbff"),
    *("#aa44aa", "#777799", "#ee88dd", "#557744", "#ff6633", "#00eeee", "#553344", "#66bb99", "#9955dd", "#eeaa66"),
)


def get_palette(n: int, reserved: Collection[str] = ()) -> list[str]:
    """Return the first `n` palette colors that are not in `reserved`. The palette repeats after 50 colors."""
    return list(islice(cycle([color for color in _COLORS if color not in reserved]), n))
