# The worker's packages for a TPU job that can't reach PyPI. The SDK itself is staged with each job.
# From the repository's root: docker build --platform linux/amd64 -f docker/tpu.Dockerfile -t IMAGE_URI .
# JAX runs the step. The base image is there for torch, which builds the model.
ARG BASE=pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime@sha256:6acf597eeb8e376a96580dde4952f37cc017fef732bb40bfc73f28f25e3f64b4
FROM ${BASE}
COPY tuning_sdk/backends/vertex/requirements /tmp/pins
ENV PYTHONPATH=/opt/tuning-sdk
RUN grep -hv '^torch==' /tmp/pins/worker.txt /tmp/pins/jax.txt /tmp/pins/tpu.txt /tmp/pins/tensorboard.txt | sort -u > /tmp/pins/all.txt \
    && python3 -m pip install --no-cache-dir --no-deps --only-binary=:all: --target /opt/tuning-sdk -r /tmp/pins/all.txt
