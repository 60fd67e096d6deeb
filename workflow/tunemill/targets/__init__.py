"""Targets, and the resolve stage that describes them."""
