# Stopline on NVIDIA's TensorRT-LLM image. It has never been built: see docs/guides/gpus.md.
#
#   docker build -f docs/examples/Dockerfile -t stopline .
#   docker run --gpus all --ipc host --ulimit memlock=-1 --ulimit stack=67108864 \
#       -p 127.0.0.1:8000:8000 -v ~/.cache/huggingface:/root/.cache/huggingface \
#       -v stopline:/root/.local/share/stopline \
#       stopline model=Qwen/Qwen3-32B tensor_parallel_size=4
#
# To serve other machines, add `-e STOPLINE_API_KEY` and publish the port with `-p 8000:8000`.

ARG TENSORRT_LLM_VERSION=1.2.1
FROM nvcr.io/nvidia/tensorrt-llm/release:${TENSORRT_LLM_VERSION}
ARG TENSORRT_LLM_VERSION

WORKDIR /opt/stopline
COPY pyproject.toml README.md ./
COPY stopline stopline
COPY app app
COPY deployments deployments

# Naming the installed version makes pip respect its pins, and keep the image's torch and Open MPI.
RUN pip install --no-cache-dir . "tensorrt-llm==${TENSORRT_LLM_VERSION}"

# Those pins would hold Ray at a release whose HAProxy mode has no gRPC. So the ranks use the image's Python,
# and the server has an environment of its own.
RUN /usr/bin/python3 -m virtualenv /opt/server \
    && env -u PIP_CONSTRAINT /opt/server/bin/pip install --no-cache-dir . 'ray[serve]==2.61.0' \
    && ln -sf /opt/server/bin/ray /opt/server/bin/serve /usr/local/bin/

# Docker can only publish a port that listens on the container's own address.
ENV RAY_SERVE_DEFAULT_HTTP_HOST=0.0.0.0
ENV RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=stopline.proxy_middleware
EXPOSE 8000

# NVIDIA's script sets up the driver's libraries, then runs the rest.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "serve", "run", "stopline:build", "engine=tensorrt", \
            "rank_python=/usr/bin/python3"]
