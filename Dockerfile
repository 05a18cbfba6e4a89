# Any image with Python 3.14 or later and its venv module will do.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS build
# cpu, or a CUDA build such as cu130.
ARG TORCH=cpu
# Empty for pip's own index.
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH}
WORKDIR /source
COPY constraints.txt .
# hadolint ignore=DL3013
RUN python3 -m venv /opt/verdictmri \
    && /opt/verdictmri/bin/pip install --no-cache-dir ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} \
        --constraint constraints.txt torch
COPY pyproject.toml README.md LICENSE ./
COPY verdictmri verdictmri
RUN /opt/verdictmri/bin/pip install --no-cache-dir --constraint constraints.txt '.[cluster,denoise,dicom]'

FROM ${BASE}
COPY --from=build /opt/verdictmri /opt/verdictmri
# Libraries look up the user's name and keep caches; neither may depend on the user id or on a home.
ENV PATH=/opt/verdictmri/bin:${PATH} \
    PYTHONNOUSERSITE=1 \
    USER=verdictmri \
    MPLCONFIGDIR=/tmp/matplotlib
USER 1000:1000
ENTRYPOINT ["verdictmri"]
CMD ["--help"]
