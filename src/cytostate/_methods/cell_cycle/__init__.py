"""Cell-cycle ordering and coherence by classical multidimensional scaling (ccD-CMD; Gaglia et al. 2022)."""
