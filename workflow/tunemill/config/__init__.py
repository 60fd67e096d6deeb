"""The typed config: the one source of its validation, its JSON Schema and its reference."""
