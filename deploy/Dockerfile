# One image for the head, the workers and the job. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t REGISTRY/tf-capture .
FROM python:3.11-slim-bookworm

# KubeRay's health probes call wget; Ray's autoscaler sets up the workers from the head's container,
# with ssh and rsync. capture has one file of C.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# The CUDA libraries come as wheels, so a node needs only NVIDIA's driver. For CPUs, pass TENSORFLOW=tensorflow-cpu.
ARG TENSORFLOW="tensorflow[and-cuda]"
ARG RAY_VERSION=2.61.0
# The last two packages let the autoscaler make nodes on Google Cloud.
RUN pip install --no-cache-dir uv "${TENSORFLOW}" "ray[default,train]==${RAY_VERSION}" \
    google-api-python-client cryptography

COPY pyproject.toml README.md LICENSE deploy/no-tensorflow.txt /src/
COPY capture /src/capture
COPY strategies /src/strategies
COPY analysis /src/analysis
RUN uv pip install --system --no-cache --compile-bytecode --excludes /src/no-tensorflow.txt /src && rm -rf /src

RUN useradd --create-home --uid 1000 ray
USER 1000
# Ray's launcher mounts the cluster's token under the HOME that the image declares, or else under /root.
ENV HOME=/home/ray
WORKDIR /home/ray
COPY deploy/train.py /home/ray/train.py

# GKE mounts NVIDIA's driver here and doesn't tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0
