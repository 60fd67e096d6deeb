"""The `kernels`, `overhead` and `subgraphs` commands."""
