"""The registry of component methods: what the generic tools and plots need to know about each one."""

from collections.abc import Callable
from dataclasses import dataclass

from cytostate._data.container import Data
from cytostate._errors import InputError
from cytostate._results.components import Components
from cytostate._results.projection import Projection, Query
from cytostate.tl._archetypes.aanet import aanet
from cytostate.tl._archetypes.projection import project_archetypes
from cytostate.tl._deconvolution.projection import project_proportions
from cytostate.tl._deconvolution.xdec import xdec
from cytostate.tl._programs.from_loadings import project_loadings
from cytostate.tl._programs.gmdf import gmdf
from cytostate.tl._programs.meta_programs import meta_programs
from cytostate.tl._programs.projection import project_programs
from cytostate.tl._topics.projection import project_topics
from cytostate.tl._topics.titan import titan

from .merge import merge_projection, restore_source


@dataclass(frozen=True, kw_only=True)
class ComponentMethod:
    """One method that stores a component result. The defaults describe a result that is not registered."""

    fit: Callable[..., "Data | None"] | None = None  # the public function that `tl.stability` calls again
    project: Callable[..., Projection] | None = None  # (query, components, **options), for `tl.project`
    n_components_argument: str | None = None  # the argument of `fit` that fixes the number of components
    display_name: str | None = None  # in figure titles; by default the result's key
    component_noun: str = "components"
    is_deconvolution: bool = False  # `pl.overview` then shows composition and fit
    weight_label: str | None = None  # axis label; by default that of the result's `weights_kind`
    inherited_fields: tuple[str, ...] = ("selection",)  # entries of `.uns[key]` that a projection copies


def _project_merged(query: Query, merged: Components) -> Projection:
    name, source = restore_source(merged)
    if (project := get_component_method(name).project) is None:
        raise InputError(f"A result of {name} has no model to project. Run that call on the new data, and merge again.")
    return merge_projection(query, merged, source, project(query, source))


COMPONENT_METHODS = {
    "aanet": ComponentMethod(
        fit=aanet,
        project=project_archetypes,
        n_components_argument="n_archetypes",
        display_name="AAnet",
        component_noun="archetypes",
        weight_label="Affinity",
        inherited_fields=("archetypes", "selection"),
    ),
    "xdec": ComponentMethod(
        fit=xdec,
        project=project_proportions,
        n_components_argument="n_components",
        display_name="XDec",
        is_deconvolution=True,
    ),
    "titan": ComponentMethod(
        fit=titan,
        project=project_topics,
        n_components_argument="n_topics",
        display_name="TITAN",
        component_noun="topics",
    ),
    "gmdf": ComponentMethod(
        fit=gmdf,
        project=project_programs,
        display_name="GMDF",
        component_noun="programs",
        inherited_fields=("programs", "context_keys", "presence", "selection"),
    ),
    "meta_programs": ComponentMethod(fit=meta_programs, project=project_loadings),
    "from_loadings": ComponentMethod(project=project_loadings),
    "merge_components": ComponentMethod(project=_project_merged, inherited_fields=("programs", "presence")),
    "delta_control": ComponentMethod(weight_label="Change from control"),
}


def get_component_method(name: str) -> ComponentMethod:
    """Return the registry entry of a method, or the defaults if it has none."""
    return COMPONENT_METHODS.get(name, ComponentMethod())
