// Usage: node ag_ui_client.cjs URL QUESTION...  Prints what the client holds after each turn.
const { HttpAgent } = require("@ag-ui/client");

async function main(url, ...questions) {
  const agent = new HttpAgent({ url });
  const turns = [];
  for (const [number, content] of questions.entries()) {
    let error;
    agent.addMessage({ id: `question-${number}`, role: "user", content });
    const { result } = await agent.runAgent({}, { onRunErrorEvent: ({ event }) => void (error = event.code) });
    turns.push(structuredClone({ result, error, messages: agent.messages, state: agent.state }));
  }
  console.log(JSON.stringify(turns));
}

main(...process.argv.slice(2));
