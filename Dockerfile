FROM nvcr.io/nvidia/nemo:25.11

# The image's packages live in a uv environment. Resolving ours would replace NVIDIA's builds of torch and the rest.
COPY pyproject.toml README.md /opt/nemo_kd/
COPY conf /opt/nemo_kd/conf
COPY nemo_kd /opt/nemo_kd/nemo_kd
RUN uv pip install --python "$(command -v python)" --no-deps /opt/nemo_kd platformdirs psutil xxhash \
        "compressed-tensors<0.16" loguru \
    && python -c "from nemo_kd.portable.versions import check_versions; check_versions()"
