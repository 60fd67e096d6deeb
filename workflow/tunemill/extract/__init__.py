"""The extract stage: a Relax graph becomes calls to fused kernels, and those become tasks."""
