# yaml-language-server: $schema=../../schemas/agent.json
# codeagent run examples/agents/invoices.yaml "Invoice 0042 from Acme, 12.50 EUR in all" --model ollama:NAME
version: 1
kind: parsed
prompt: Read the invoice.
output: shop.py:Invoice
sampling: {temperature: 0}
examples:
  - input: Bill 007, Fjord Ltd. To pay 99.90
    output: {number: "007", seller: Fjord Ltd, total: 99.90}
