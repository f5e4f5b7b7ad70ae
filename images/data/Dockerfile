# Python with the libraries for tables, statistics and plots.
ARG BASE=python:3.13-slim
FROM ${BASE}

ARG PIP_INDEX_URL
COPY requirements.txt /opt/codeagent/requirements.txt

# A container with a read-only root cannot keep bytecode, so it is compiled here, the standard library's too.
RUN python3 -m pip install --no-cache-dir --no-compile --only-binary :all: --requirement /opt/codeagent/requirements.txt \
    && python3 -m compileall -qq -j0 -x '/tests?/' \
        $(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))')
