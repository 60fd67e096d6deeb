"""Keeps a model's arithmetic away from TVM's simplifier, which treats numbers as real numbers."""
