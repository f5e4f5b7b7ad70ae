# yaml-language-server: $schema=../../schemas/project.json
version: 1
backends:
  workstation:
    provider: compatible
    base_url: http://127.0.0.1:8080/v1
agents:
  support:
    limits: {model_calls: 8}
