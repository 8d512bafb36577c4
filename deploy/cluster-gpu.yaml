# A Ray cluster on Google Cloud: a head, and 2 workers of 4 L4 GPUs each. Replace PROJECT and REGISTRY, then:
#   ray up deploy/cluster-gpu.yaml
#   ray exec deploy/cluster-gpu.yaml 'python ~/train.py gs://BUCKET/runs/first --workers 2 --gpus-per-worker 4'
cluster_name: capture-gpu
max_workers: 2

provider:
  type: gcp
  project_id: PROJECT
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/tf-capture
  container_name: capture
  # Ray's key and token keep their owner from the host, and only root is sure to be able to read them.
  run_options: ["--ulimit nofile=65536:65536", "--user=root"]

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # keeps training off the head
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            # An image that has NVIDIA's driver and container toolkit.
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
  gpu:
    min_workers: 2
    max_workers: 2
    resources: { CPU: 48, GPU: 4 }
    node_config:
      machineType: g2-standard-48
      disks: *disks
      # Ray gives its service account only to the head, and the workers write to the bucket.
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      scheduling:
        - onHostMaintenance: TERMINATE

# Ray gives a container the GPUs only if Docker has NVIDIA's runtime, and the driver answers by then.
initialization_commands:
  - >-
    command -v docker ||
    (sudo apt-get update && sudo apt-get install -y -o DPkg::Lock::Timeout=600 docker.io)
  - sudo usermod -aG docker $USER
  - >-
    grep -qs nvidia-container-runtime /etc/docker/daemon.json ||
    (sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker)
  - if lspci | grep -qi nvidia; then timeout 600 bash -c 'until nvidia-smi; do sleep 10; done'; fi

# The image has everything. Left out, these would install Ray's defaults over it.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
