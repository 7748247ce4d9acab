"""Recovery of recurrent programs, and calibration of the sample-level tests under the null hypothesis."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import stats

import cytostate as cs

RECURRENT = ["all_1", "all_2", "all_3", "half_1", "half_2"]


def count_exact_recoveries(method, seeds):
    """Count the simulations whose meta-programs are exactly the five recurrent programs."""
    n_exact = 0
    for seed in seeds:
        data = cs.datasets.tumours(rng=seed)
        cs.tl.meta_programs(data, "tumour", method=method)
        top = cs.get.top_genes(data, "meta_programs", 30)
        counts = [data.var["program"][top[name].dropna()].value_counts() for name in top]
        n_exact += sorted(count.index[0] if count.iloc[0] > 15 else "none" for count in counts) == RECURRENT
    return f"{n_exact} of {len(seeds)}"


def simulate_null_cohort(rng, n_samples, n_features):
    """Simulate cells with log-normal sample effects that are independent of the outcome."""
    sample = np.repeat(np.arange(n_samples), rng.integers(10, 60, n_samples))
    values = rng.lognormal(size=(n_samples, n_features))[sample] + rng.normal(size=(len(sample), n_features))
    table = pd.DataFrame(values).add_prefix("f").rename(index=str)
    return ad.AnnData(obs=table.copy().assign(sample=sample, treated=sample % 2 == 0)), list(table)


def print_rejection_rates(rng, n_features=2000):
    """Print the fraction of tests with p < 0.05 for tl.associate, Student's test and Welch's test."""
    for sizes, std_ratio, shift, draw in [
        ((4, 20), 1, 0, rng.normal),
        ((4, 20), 4, 0, rng.normal),
        ((3, 3), 4, 0, rng.normal),
        ((5, 30), 1, 0, rng.lognormal),
        ((3, 3), 1, 2.7, rng.normal),
        ((6, 6), 1, 1.9, rng.normal),
    ]:
        small = np.repeat([True, False], sizes)
        values = draw(size=(len(small), n_features)) * np.where(small, std_ratio, 1)[:, None] + shift * small[:, None]
        table = pd.DataFrame(values).add_prefix("f").rename(index=str)
        data = ad.AnnData(obs=table.copy().assign(small=small))
        cs.tl.associate(data, list(table), "small", sample_key=None)
        classical = [stats.ttest_ind(values[small], values[~small], equal_var=same).pvalue for same in (True, False)]
        rates = [(pvalues < 0.05).mean() for pvalues in (data.uns["associate"]["table"]["pvalue"], *classical)]
        print(sizes, f"s.d. x {std_ratio}, shift {shift}", draw.__name__, np.round(rates, 3), flush=True)


def main():
    cs.settings.progress = False
    rng = np.random.default_rng(100)
    data, features = simulate_null_cohort(rng, 12, 4000)
    cs.tl.associate(data, features, "treated", sample_key="sample")
    print("fraction of null tests with p < 0.05:", (data.uns["associate"]["table"]["pvalue"] < 0.05).mean())
    tables = []
    for _ in range(600):
        data, features = simulate_null_cohort(rng, 30, 5)
        cs.tl.response(data, features, "treated", sample_key="sample", rng=rng)
        tables.append(data.uns["response"]["table"])
    areas, low, high = pd.concat(tables)[["auc", "ci_low", "ci_high"]].to_numpy().T
    print(f"null intervals above 0.5: {(low > 0.5).mean():.3f}, below: {(high < 0.5).mean():.3f}")
    print(f"null AUC: {np.mean(areas):.3f}, standard error {np.std(areas) / np.sqrt(len(areas)):.3f}", flush=True)
    print_rejection_rates(np.random.default_rng(102))
    print("titan:", count_exact_recoveries("titan", range(300, 320)), flush=True)
    print("aanet:", count_exact_recoveries("aanet", range(400, 410)))


if __name__ == "__main__":
    main()
