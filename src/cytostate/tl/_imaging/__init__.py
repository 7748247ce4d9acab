"""Cell classification and cell-cycle analysis of multiplexed images."""
