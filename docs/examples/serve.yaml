# HTTP on port 8000 and Triton's gRPC on 8001, for this machine only:
#
#     serve run docs/examples/serve.yaml
#
# To serve other machines, set STOPLINE_API_KEY and change `host`, which holds for both ports, to 0.0.0.0.

http_options:
  host: 127.0.0.1
  port: 8000

grpc_options:
  port: 8001
  grpc_servicer_functions:
    - stopline.add_triton_servicer

# Triton's clients do not name an application, so there must be exactly one.
applications:
  - name: default
    import_path: stopline:build
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
