"""Kernel families: what each computes, and so what identifies a task."""
