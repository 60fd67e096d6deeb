"""The export stage: a model source becomes a program, inputs and reference outputs."""
