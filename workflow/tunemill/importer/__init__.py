"""The import stage: an exported program becomes Relax, checked against PyTorch."""
