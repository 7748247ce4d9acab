def run_gseapy(top, sets, background):
    import gseapy

    tables = [
        gseapy.enrich(genes, sets, background=background, outdir=None, no_plot=True).results for genes in top.values()
    ]
    return float(min(table["P-value"].min() for table in tables))


def run_decoupler(top, sets, background):
    """Test all rows in one compiled call, which is much faster than one `query_set` per row."""
    import decoupler as dc
    import numpy as np
    import pandas as pd

    net = pd.DataFrame(
        {
            "source": np.repeat(list(sets), [len(g) for g in sets.values()]),
            "target": np.concatenate(list(sets.values())),
        }
    )
    genes = pd.Index(background)
    scores = pd.DataFrame([genes.isin(top_genes) for top_genes in top.values()], list(top), genes, dtype=float)
    return float(dc.mt.ora(scores, net, n_up=50, n_bg=len(genes), tmin=3, empty=False)[1].min(axis=None))


def run_gseapy_prerank(rankings, sets):
    """Return the ES and NES of each ranking and set, from 1,000 permutations."""
    import os

    import gseapy
    import pandas as pd

    scores = {}
    for name, metric in rankings.items():
        table = gseapy.prerank(
            pd.Series(metric), sets, min_size=3, threads=len(os.sched_getaffinity(0)), no_plot=True
        ).res2d
        scores |= {(name, row.Term): (float(row.ES), float(row.NES)) for row in table.itertuples()}
    return scores
