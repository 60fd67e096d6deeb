"""The benchmark stage: accuracy first, then timing."""
