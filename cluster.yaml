# A Stopline fleet on AWS: a CPU head, and CPU and GPU workers that come and go with the load.
# No cloud launch has been run with this file. See docs/guides/deploying.md.
#
#   mkdir -p -m 700 ~/.stopline
#   openssl rand -hex 32 > ~/.stopline/api_key
#   openssl rand -hex 32 > ~/.stopline/ray_token
#   ray up cluster.yaml          # from the checkout's root

cluster_name: stopline
max_workers: 24
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Ray adds SSH, and traffic between the nodes. The ingress speaks plain text, so these rules admit only
  # private addresses: put a load balancer with TLS in front.
  security_group:
    GroupName: stopline
    IpPermissions:
      - { IpProtocol: tcp, FromPort: 8000, ToPort: 8001, IpRanges: [{ CidrIp: 172.31.0.0/16 }] }

auth:
  ssh_user: ubuntu

# Ray copies files with rsync, which the image must have.
docker:
  image: nvcr.io/nvidia/tensorrt-llm/release:1.2.1
  container_name: stopline
  disable_shm_size_detection: true
  run_options:
    - --ipc=host
    - --ulimit memlock=-1
    - --ulimit stack=67108864
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=stopline.proxy_middleware

# The custom resource `stages` keeps the ingress and the text stages on nodes that GPU scaling leaves alone.
head_node_type: head
available_node_types:
  head:
    resources: { CPU: 4, stages: 4 }
    node_config:
      InstanceType: m7i.2xlarge
      BlockDeviceMappings: &disk
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 500, VolumeType: gp3 } }
  cpu:
    min_workers: 0
    max_workers: 8
    resources: { stages: 8 }
    node_config:
      InstanceType: c7i.2xlarge
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 16
    resources: { GPU: 4 }
    node_config:
      InstanceType: g6e.12xlarge  # 4 L40S
      # Set ImageId to an image of your region that has Docker and a driver for CUDA 13.
      BlockDeviceMappings: *disk

file_mounts:
  /opt/stopline: .
  ~/.stopline/api_key: ~/.stopline/api_key
  ~/.ray/auth_token: ~/.stopline/ray_token
cluster_synced_files: []
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

# TensorRT-LLM's pins would hold Ray at a release whose HAProxy mode has no gRPC. So the ranks use the image's
# Python (`rank_python` in the Serve config), and Ray has an environment of its own.
setup_commands:
  - /usr/bin/python3 -m pip install /opt/stopline tensorrt-llm==1.2.1
  - /usr/bin/python3 -m virtualenv /opt/server
  - env -u PIP_CONSTRAINT /opt/server/bin/pip install /opt/stopline 'ray[serve]==2.61.0' boto3
  - ln -sf /opt/server/bin/ray /opt/server/bin/serve /usr/local/bin/

# `test -s` keeps a node from starting without a key.
head_start_ray_commands:
  - ray stop
  - >-
    test -s ~/.stopline/api_key && STOPLINE_API_KEY=$(cat ~/.stopline/api_key)
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
  - serve deploy /opt/stopline/docs/examples/production.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    test -s ~/.stopline/api_key && STOPLINE_API_KEY=$(cat ~/.stopline/api_key)
    ray start --address=$RAY_HEAD_IP:6379
