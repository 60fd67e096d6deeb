"""Our TIR passes."""
