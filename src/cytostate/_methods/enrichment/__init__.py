"""Gene set enrichment: over-representation analysis and GSEA."""
