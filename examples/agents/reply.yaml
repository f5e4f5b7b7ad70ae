# yaml-language-server: $schema=../../schemas/agent.json
# codeagent run examples/agents/reply.yaml "Invoice 0042 from Acme, total 12.50" --var company=Acme --model ollama:NAME
version: 1
kind: plan
tasks:
  - name: invoice
    agent: invoices.yaml
  - name: reply
    agent: support.yaml
    after: [invoice]
    instructions: Tell the sender in a sentence that this invoice has arrived.
