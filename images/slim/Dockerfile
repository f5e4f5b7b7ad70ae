# Python and its standard library.
ARG BASE=python:3.13-slim
FROM ${BASE}

# The official images ship no bytecode, and a container with a read-only root would compile it at every start.
RUN python3 -m compileall -qq -j0 -x '/tests?/' "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
