# yaml-language-server: $schema=../../schemas/agent.json
# codeagent run examples/agents/reviews.yaml '{"review": "It broke in a day"}' --model ollama:NAME
version: 1
kind: proxy
protocol: shop.py:Reviews
examples:
  - method: mood
    arguments: {review: I love it}
    output: positive
