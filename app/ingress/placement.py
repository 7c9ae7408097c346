"""The names that the graph's builder still imports."""

from typing import Any

from stopline.app.ingress import connect


def Split(preprocessor: Any, postprocessor: Any) -> dict[str, Any]:
    return {"preprocessor": preprocessor, "postprocessor": postprocessor}


def Colocated(vocabulary: Any) -> dict[str, Any]:
    return {"vocabulary": vocabulary}


def Subgraph(settings: Any, info: Any, engine: Any, stages: dict[str, Any]) -> Any:
    return connect.Subgraph(settings, info, engine, **stages)
