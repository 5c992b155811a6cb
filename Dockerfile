# fp8-lm for H100 clusters. NGC's image supplies PyTorch, NCCL and nvcc, and Transformer Engine and Apex for baselines.
# Images before 26.04 are too old: their PyTorch is at most a pre-release of 2.11.
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE_IMAGE}

ARG MEGATRON_CORE=0.21.0
WORKDIR /opt/fp8-lm
COPY . .

# Pinning torch to the image's own build makes pip fail rather than replace it. The last lines fail a build that
# found no nvcc, which would otherwise install without its CUDA kernels, or a megatron-core that cannot be imported
# beside the image's packages.
RUN torch="$(python -c 'import importlib.metadata as m; print(m.version("torch"))')" \
    && PIP_CONSTRAINT='' python -m pip install --no-cache-dir "torch==${torch}" "megatron-core==${MEGATRON_CORE}" . \
    && rm -rf build \
    && python -I -c 'import sys; from fp8 import _native; hasattr(_native, "cuda") or sys.exit(_native.cuda_obstacle())' \
    && python -I -c 'from megatron.fp8lm.mcore_compat import import_core; import_core(); import megatron.fp8lm.training.loop' \
    && fp8lm --version

# Away from the sources, which would otherwise hide the installed package and its kernels.
WORKDIR /workspace
CMD ["fp8lm", "--help"]
