# yaml-language-server: $schema=../../schemas/agent.json
# codeagent run examples/agents/support.yaml "Where is order A-17?" --var company=Acme --model ollama:NAME
version: 1
kind: chat
variables:
  required: [company]
  optional: {tone: friendly}
prompt: You answer the customers of {{company}}, in a {{tone}} tone.
examples:
  - input: Thanks!
    output: You are welcome.
tools:
  - shop.py:order_status
skills:
  - skills/refunds.md
