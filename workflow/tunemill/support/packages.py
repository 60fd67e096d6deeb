"""What is installed here, and which extra brings what is not."""

from importlib import metadata

EXTRAS = {
    "transformers": "huggingface",
    "timm": "timm",
    "openvino": "peers",
    "nncf": "peers",
    "snakemake-executor-plugin-slurm": "cluster",
}


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def how_to_install(package: str) -> str:
    extra = f", or install tunemill with its `{EXTRAS[package]}` extra" if package in EXTRAS else ""
    return f"run `pip install {package}`{extra}"
