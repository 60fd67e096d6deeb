"""Turns one program with symbolic dimensions into the static programs that serve its range."""
