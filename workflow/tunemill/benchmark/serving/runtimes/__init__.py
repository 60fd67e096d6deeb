"""How each runtime loads a deployed model for several callers."""
