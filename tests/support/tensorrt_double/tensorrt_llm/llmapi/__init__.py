from ..sampling_params import GuidedDecodingParams
from .result import RequestError

__all__ = ["GuidedDecodingParams", "RequestError"]
