# yaml-language-server: $schema=../../schemas/agent.json
# codeagent run examples/agents/desk.yaml "What does a ride cost on average?" --var company=Acme --model ollama:NAME
version: 1
kind: team
strategy: handoff
members:
  - support.yaml
  - rides.yaml
