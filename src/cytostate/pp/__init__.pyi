from ._annotate_genes import annotate_genes as annotate_genes
from ._clr import clr as clr
from ._gating.normalize_markers import normalize_markers as normalize_markers
from ._magic.magic import magic as magic
from ._pseudobulk import pseudobulk as pseudobulk
from ._segmentation_qc import segmentation_qc as segmentation_qc
from ._split_species import split_species as split_species
