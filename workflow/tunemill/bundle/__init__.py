"""The formats of a bundle's files, which import and compile write and the runtime reads."""
