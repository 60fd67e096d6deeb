"""The calibrate stage: it chooses each layer's number type, and the scales of int8 tensors."""
