# The Serve config that cluster.yaml deploys. A change to `args` replaces every replica; docs/guides/upgrading.md
# shows how to change a running fleet without that.

proxy_location: EveryNode

http_options:
  host: 0.0.0.0
  port: 8000

grpc_options:
  port: 8001
  grpc_servicer_functions:
    - stopline.add_triton_servicer

applications:
  - name: default
    import_path: stopline:build
    args:
      model: Qwen/Qwen3-32B
      engine: tensorrt
      rank_python: /usr/bin/python3
      tensor_parallel_size: 4
      max_seq_len: 32768
      max_batch_size: 128
      wait_for_gpus: true
      cpus_per_rank: 4
      min_replicas: 1
      max_replicas: 16
      min_stage_replicas: 1
      max_stage_replicas: 20
      # Each replica of the ingress and the text stages is one event loop, and so can use one core.
      stage_cpus: 1
      stage_resources: { stages: 1 }
