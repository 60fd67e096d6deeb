"""Tune PyTorch models with TVM's MetaSchedule, check them, and compare them with their peers."""
