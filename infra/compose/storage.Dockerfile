# conda-forge's build of MinIO, which is the one that the tests run.
FROM mambaorg/micromamba:2
USER root
RUN micromamba install --yes --name base --override-channels --channel conda-forge minio-server curl \
    && micromamba clean --all --yes \
    && install --directory --owner "$MAMBA_USER" /data
USER $MAMBA_USER
ENV PATH=/opt/conda/bin:$PATH
