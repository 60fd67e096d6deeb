"""A released import path, kept for programs that use it."""
