# A Ray cluster on Google Cloud: a head, and one TPU VM of 4 chips. Replace PROJECT, then from the repository's root:
#   python -m build --sdist
#   ray up deploy/cluster-tpu.yaml
#   ray exec deploy/cluster-tpu.yaml 'python ~/train.py gs://BUCKET/runs/first --tpu-chips 4'
cluster_name: capture-tpu
max_workers: 1

provider:
  type: gcp
  project_id: PROJECT
  region: us-west4
  availability_zone: us-west4-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 4 }
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  tpu:
    min_workers: 1
    max_workers: 1
    resources: { TPU: 4 }
    node_config:
      acceleratorType: v5litepod-4
      runtimeVersion: v2-alpha-tpuv5-lite
      # Ray gives its service account only to the head, and the workers write to the bucket.
      serviceAccounts:
        - email: ray-autoscaler-sa-v1@PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]

file_mounts:
  ~/dist: dist
  ~/no-tensorflow.txt: deploy/no-tensorflow.txt
  ~/train.py: deploy/train.py

# Ray needs the same Python on every node, and neither image comes with 3.11.
# `ray up` runs these again whenever a file has changed. None installs plain TensorFlow, whose files would replace
# those of the TPU build.
setup_commands:
  - sudo apt-get update && sudo apt-get install -y gcc libc6-dev python3-pip
  - python3 -m pip install --user uv
  - test -d ~/env || python3 -m uv venv --python 3.11 ~/env
  - >-
    python3 -m uv pip install --python ~/env --excludes ~/no-tensorflow.txt --reinstall-package tf-capture
    "$(ls -v ~/dist/tf_capture-*.tar.gz | tail -1)" 'ray[default,train]==2.61.0'
  - grep -q env/bin ~/.bashrc || echo 'export PATH=~/env/bin:$PATH' >> ~/.bashrc

head_setup_commands:
  - python3 -m uv pip install --python ~/env tensorflow-cpu==2.20.0 google-api-python-client cryptography

# This TensorFlow accepts any libtpu from 0.0.14 on, and would get the newest, which it was not built for.
worker_setup_commands:
  - >-
    python3 -m uv pip install --python ~/env tensorflow-tpu==2.20.0 libtpu==0.0.14
    --find-links https://storage.googleapis.com/libtpu-tf-releases/index.html
  - >-
    grep -q TPU_NAME ~/.bashrc ||
    echo 'export TPU_NAME=local NEXT_PLUGGABLE_DEVICE_USE_C_API=true
    TF_PLUGGABLE_DEVICE_LIBRARY_PATH=$(echo ~/env/lib/python3.11/site-packages/libtpu/libtpu.so)' >> ~/.bashrc
