// Usage: node ag_ui_client.cjs URL TURNS  Prints what the client holds after each turn.
// A turn is a question, or has any of `staff` (a decision that comes first), `say` and `resume` (for each interrupt).
const { HttpAgent } = require("@ag-ui/client");

async function decide(url, verdict) {
  const headers = { "x-staff": "sam", "content-type": "application/json" };
  const { runs } = await (await fetch(new URL("/staff/runs", url), { headers })).json();
  const [{ scope, run_id, pending }] = runs;
  const body = JSON.stringify({ scope, run_id, step: pending[0].step });
  await fetch(new URL(`/staff/${verdict}`, url), { method: "POST", headers, body });
}

async function main(url, turns) {
  const agent = new HttpAgent({ url: new URL("/ag-ui", url).href });
  const held = [];
  for (const [number, turn] of JSON.parse(turns).entries()) {
    const { say, resume, staff } = typeof turn === "string" ? { say: turn } : turn;
    let error;
    if (staff) await decide(url, staff);
    if (say) agent.addMessage({ id: `question-${number}`, role: "user", content: say });
    const entries = resume && agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...resume }));
    const { result } = await agent.runAgent(
      { resume: entries },
      {
        onRunErrorEvent: ({ event }) => void (error = event.code),
        onRunFailed: (failed) => ((error = failed.error.message), { stopPropagation: true }),
      },
    );
    const { messages, state, pendingInterrupts: interrupts } = agent;
    held.push(structuredClone({ result, error, messages, state, interrupts }));
  }
  console.log(JSON.stringify(held));
}

main(...process.argv.slice(2));
