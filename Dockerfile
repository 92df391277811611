# docker build -t dlexp .
# docker run --shm-size=8g -v /data:/data:ro -v "$PWD:/results" dlexp dlexp dataset.path=/data/val
FROM python:3.12-slim
ARG EXTRAS=s3,gcs,alluxio,parquet,ray,profile

# Triton compiles a launcher for the graph kernels when they first run.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY conf /source/conf
COPY dlexp /source/dlexp
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode \
        --constraint /source/constraints.txt "/source[$EXTRAS]" \
    && python -c "from dlexp.fields.images.turbo import compile_kernels; compile_kernels()"

WORKDIR /results
CMD ["dlexp", "--help"]
