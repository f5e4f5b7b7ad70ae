# From the top of the checkout: docker build --file examples/service/Dockerfile --tag rides .
ARG BASE=python:3.13-slim
FROM ${BASE}

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY codeagent /src/codeagent
COPY runtimes /src/runtimes
COPY images /src/images
# The sandbox can import what is installed here, and cannot read /app.
RUN python3 -m pip install --no-cache-dir --constraint /src/constraints.txt "/src[data,postgres,serve]"

WORKDIR /app
COPY examples/service/app.py examples/rides.csv ./
USER 10001:10001

ENV UVICORN_HOST=0.0.0.0 UVICORN_PORT=8000 WEB_CONCURRENCY=2
EXPOSE 8000
CMD ["python3", "-m", "uvicorn", "app:app", "--http", "codeagent.serve.connections:Connection", \
     "--timeout-graceful-shutdown", "125"]
