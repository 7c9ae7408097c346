# production.yaml under KubeRay, on the image that the Dockerfile beside this file builds.
# It has not been applied to a cluster. See docs/guides/deploying.md.
#
#   kubectl create secret generic stopline --from-literal=api-key=$(openssl rand -hex 32) \
#       --from-literal=hf-token=$HF_TOKEN
#   kubectl apply -f rayservice.yaml
#
# KubeRay makes the Service `stopline-serve-svc`. Expose that one and no other. It needs KubeRay 1.6 or later.
# A release that puts only the port named `serve` in that Service leaves gRPC to a Service of your own.

apiVersion: ray.io/v1
kind: RayService
metadata:
  name: stopline
spec:
  serveConfigV2: |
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
          stage_cpus: 1
          stage_resources: { stages: 1 }
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    # The custom resource `stages` keeps the ingress and the text stages on pods that GPU scaling leaves alone.
    headGroupSpec:
      rayStartParams:
        num-cpus: "4"
        resources: '"{\"stages\": 4}"'
      template:
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/stopline:0.1.0
              env: &env
                - name: STOPLINE_API_KEY
                  valueFrom:
                    secretKeyRef: { name: stopline, key: api-key }
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: { name: stopline, key: hf-token, optional: true }
                - { name: HF_HOME, value: /weights }
                - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
                - { name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: stopline.proxy_middleware }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
                - { name: serve-grpc, containerPort: 8001 }
              volumeMounts: &mounts
                - { name: weights, mountPath: /weights }
              resources:
                limits: { cpu: 8, memory: 32Gi }
          volumes: &volumes
            - name: weights
              persistentVolumeClaim: { claimName: stopline-weights }
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          resources: '"{\"stages\": 8}"'
        template:
          spec:
            terminationGracePeriodSeconds: 600  # drain_timeout_s
            containers:
              - name: ray-worker
                image: *image
                env: *env
                volumeMounts: *mounts
                resources:
                  limits: { cpu: 8, memory: 16Gi }
            volumes: *volumes
      - groupName: gpu
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600
            containers:
              - name: ray-worker
                image: *image
                env: *env
                volumeMounts: *mounts
                resources:
                  limits: { cpu: 32, memory: 256Gi, nvidia.com/gpu: 4 }
            volumes: *volumes
---
# The hub's cache, so that a new pod need not download the weights again.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stopline-weights
spec:
  accessModes: [ReadWriteMany]  # if the default storage class cannot share a volume, name one that can
  resources:
    requests: { storage: 500Gi }
