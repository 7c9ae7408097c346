from ..disaggregated_params import DisaggregatedParams
from ..sampling_params import GuidedDecodingParams
from .result import RequestError

__all__ = ["DisaggregatedParams", "GuidedDecodingParams", "RequestError"]
