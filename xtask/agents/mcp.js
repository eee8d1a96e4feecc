// An MCP server with no tools, for `cargo xtask agents-test`. Like many real ones, it keeps running when
// its input ends, and so outlives an agent that is killed.

const readline = require("node:readline");

/** @type {Record<string, (parameters: { protocolVersion?: string }) => object>} */
const METHODS = {
  initialize: ({ protocolVersion }) => ({
    protocolVersion,
    capabilities: { tools: {} },
    serverInfo: { name: "lingering", version: "1" },
  }),
  "tools/list": () => ({ tools: [] }),
  ping: () => ({}),
};

readline.createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  if (id === undefined) {
    return;
  }
  const reply =
    method in METHODS
      ? { result: METHODS[method](params) }
      : { error: { code: -32601, message: "no such method" } };
  console.log(JSON.stringify({ jsonrpc: "2.0", id, ...reply }));
});

// A server that has no terminal is not hung up on when the agent's terminal closes.
process.on("SIGHUP", () => {});
setInterval(() => {}, 60_000);
