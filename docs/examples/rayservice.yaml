# Stopline under KubeRay 1.6 or later, on the image that the Dockerfile beside this file builds.
# It has not been applied to a cluster. See docs/operations.md.
#
#   kubectl create secret generic stopline --from-literal=api-key=$(openssl rand -hex 32)
#   kubectl apply -f rayservice.yaml
#
# KubeRay makes the Service `stopline-serve-svc`. Expose that one and no other.

apiVersion: ray.io/v1
kind: RayService
metadata:
  name: stopline
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: default
        import_path: app:build
        args:
          model: Qwen/Qwen3-32B
          engine: tensorrt
          tensor_parallel_size: 4
          max_seq_len: 32768
          max_batch_size: 128
          wait_for_gpus: true
          stage_cpus: 1
          min_replicas: 1
          max_replicas: 16
  rayClusterConfig:
    rayVersion: "2.55.1"  # what resolves beside TensorRT-LLM 1.2.1
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/stopline:0.1.0
              env: &env
                - name: STOPLINE_API_KEY
                  valueFrom:
                    secretKeyRef: { name: stopline, key: api-key }
                - name: RAY_USAGE_STATS_ENABLED
                  value: "0"
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                limits: { cpu: 8, memory: 32Gi }
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600  # drain_timeout_s
            containers:
              - name: ray-worker
                image: *image
                env: *env
                resources:
                  limits: { cpu: 32, memory: 256Gi, nvidia.com/gpu: 4 }
