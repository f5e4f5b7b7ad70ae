# yaml-language-server: $schema=../../schemas/agent.json
# codeagent run examples/agents/rides.yaml "What is the average price?" --model ollama:NAME
version: 1
kind: code
files: [../rides.csv]
output: float
runtime: {seconds: 20, memory_mb: 1024}
