"""Any of transformers' causal LMs, split over the ranks and run on a paged cache."""
