"""What a runtime costs by itself: a chain of operators on one-element tensors."""
