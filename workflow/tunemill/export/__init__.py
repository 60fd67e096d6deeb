"""The export stage: a model becomes a program, inputs and reference outputs."""
