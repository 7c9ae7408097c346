"""What the general model needs, checked before its imports would fail. Imports no torch."""

from importlib.metadata import version

from stopline.deployments.errors import StartupError


def require_transformers_5() -> None:
    if int((found := version("transformers")).partition(".")[0]) < 5:
        raise StartupError(
            f"The PyTorch engine needs transformers 5 for this model, and {found} is installed: upgrade it, "
            "or set rank_python to a Python that has it."
        )
