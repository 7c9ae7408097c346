"""What the stages send each other about a request.

    ingress -- Request --> preprocessor -- Job --> postprocessor -- EngineCall --> engine -- Submit --> rank 0
    ingress <------------- Delta ----------------- postprocessor <-- Output ------ engine <-- Step ---- rank 0

Where one message passes fields on to the next, both have them from one base, and `carry` copies them.
A request to embed or rerank is a `Request` with `pooling`, and its one `Delta` holds the vectors.
They travel over the `channel`, in the calls that `methods` declares.
"""

from stopline.deployments.messages.answer import *  # noqa: F403
from stopline.deployments.messages.engine import *  # noqa: F403
from stopline.deployments.messages.job import *  # noqa: F403
from stopline.deployments.messages.request import *  # noqa: F403
