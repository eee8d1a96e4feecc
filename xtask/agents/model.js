// A mock model on loopback, for `cargo xtask agents-test`. It speaks just enough of the four APIs that the
// agent tools use to have an agent run one shell command, or call one tool.
//
//     node model.js PORT COMMAND
//
// The first request that mentions a new `serve-N` and offers a shell is answered with a call of COMMAND.
// The first that mentions a new `call-N` is answered with the call that the file `N.json` describes. The
// call's result is then written to `N.result`, and the turn stays open for as long as `N.pause` exists.
// Every other request is answered with `finished-N`, for the last of those or of `chat-N` that it mentions.

const fs = require("node:fs");
const http = require("node:http");
const { setTimeout: sleep } = require("node:timers/promises");

/** @typedef {{ name: string, namespace?: string, input: object }} Call */
/** @typedef {{ call?: Call, text?: string }} Answer */
/** @typedef {{ type?: string, [field: string]: unknown }} StreamEvent */

const [port, command] = process.argv.slice(2);

/** @type {Record<string, object>} The arguments that each tool's shell takes, by the shell's name. */
const SHELLS = {
  Bash: { command, description: "Start a server" },
  bash: { command, description: "Start a server" },
  run_shell_command: { command, description: "Start a server", is_background: false },
  exec_command: { cmd: command },
};

/** @type {Set<string>} */
const served = new Set();

/**
 * Returns the name under which an agent offers this tool. Each gives an MCP server's tools its own prefix.
 * @param {string} body The request, which may list the tool among its `tools` or only in its text.
 * @param {string} tool
 */
function findTool(body, tool) {
  const namespace = body.match(/"type":"namespace","name":"(\w*presenced\w*)"/)?.[1];
  const name = body.match(new RegExp(`(mcp_+)?presenced[-_]+${tool}\\b`))?.[0] ?? tool;
  return { name, namespace: tool in SHELLS ? undefined : namespace };
}

/**
 * Returns the last message of a request, which after a call has the result, with no spaces or escapes.
 * @param {{ messages?: object[], input?: object[], contents?: object[] }} request
 */
function lastMessage({ messages, input, contents }) {
  return JSON.stringify((messages ?? input ?? contents)?.at(-1)).replaceAll(/\\+n|\\|\s/g, "");
}

/**
 * @param {string} body
 * @returns {Promise<Answer>}
 */
async function decide(body) {
  const [prompt, kind, number] = [...body.matchAll(/(serve|chat|call)-(\d\d)\b/g)].at(-1) ?? [];
  const request = JSON.parse(body);
  const tools = JSON.stringify(request.tools ?? []);
  const shell = Object.keys(SHELLS).find((name) => tools.includes(`"name":"${name}"`));
  if (prompt && kind !== "chat" && shell && !served.has(prompt)) {
    served.add(prompt);
    if (kind === "serve") {
      return { call: { name: shell, input: SHELLS[shell] } };
    }
    const { tool, input } = JSON.parse(fs.readFileSync(`${number}.json`, "utf8"));
    return { call: { ...findTool(body, tool), input } };
  }
  if (kind === "call" && shell) {
    fs.appendFileSync(`${number}.result`, lastMessage(request));
    while (fs.existsSync(`${number}.pause`)) {
      await sleep(50);
    }
  }
  // A request with no tools only asks for a title, which must not be taken for the end of the turn.
  return { text: shell ? `finished-${number}` : "A title" };
}

/**
 * @param {Answer} answer
 * @param {string} id
 * @returns {StreamEvent[]}
 */
function anthropicMessages({ call, text }, id) {
  const usage = { input_tokens: 1, output_tokens: 1 };
  const message = { id, type: "message", role: "assistant", model: "mock", content: [], usage };
  const block = call ? { type: "tool_use", id, name: call.name, input: {} } : { type: "text", text: "" };
  const delta = call
    ? { type: "input_json_delta", partial_json: JSON.stringify(call.input) }
    : { type: "text_delta", text };
  return [
    { type: "message_start", message },
    { type: "content_block_start", index: 0, content_block: block },
    { type: "content_block_delta", index: 0, delta },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: call ? "tool_use" : "end_turn" }, usage },
    { type: "message_stop" },
  ];
}

/**
 * @param {Answer} answer
 * @param {string} id
 * @returns {StreamEvent[]}
 */
function openAiChat({ call, text }, id) {
  const chunk = { id, object: "chat.completion.chunk", created: 1, model: "mock" };
  const invocation = { name: call?.name, arguments: JSON.stringify(call?.input) };
  const delta = call
    ? { role: "assistant", tool_calls: [{ index: 0, id, type: "function", function: invocation }] }
    : { role: "assistant", content: text };
  const end = { index: 0, delta: {}, finish_reason: call ? "tool_calls" : "stop" };
  return [
    { ...chunk, choices: [{ index: 0, delta }] },
    { ...chunk, choices: [end], usage: { prompt_tokens: 1, completion_tokens: 1, total_tokens: 2 } },
  ];
}

/**
 * @param {Answer} answer
 * @param {string} id
 * @returns {StreamEvent[]}
 */
function openAiResponses({ call, text }, id) {
  const item = call
    ? { type: "function_call", call_id: id, name: call.name, namespace: call.namespace, arguments: JSON.stringify(call.input) }
    : { type: "message", id, role: "assistant", content: [{ type: "output_text", text }] };
  return [
    { type: "response.created", response: { id } },
    { type: "response.output_item.done", item },
    { type: "response.completed", response: { id } },
  ];
}

/**
 * @param {Answer} answer
 * @returns {StreamEvent[]}
 */
function geminiContent({ call, text }) {
  const part = call ? { functionCall: { name: call.name, args: call.input } } : { text };
  return [{ candidates: [{ content: { role: "model", parts: [part] }, finishReason: "STOP" }] }];
}

/** @type {[RegExp, (answer: Answer, id: string) => StreamEvent[]][]} */
const APIS = [
  [/\/messages(\?|$)/, anthropicMessages],
  [/\/chat\/completions$/, openAiChat],
  [/\/responses$/, openAiResponses],
  [/:streamGenerateContent/, geminiContent],
];

let requests = 0;

const server = http.createServer(async (request, response) => {
  const body = Buffer.concat(await request.toArray()).toString();
  const api = APIS.find(([route]) => route.test(request.url ?? ""))?.[1];
  if (!api || request.method !== "POST") {
    console.log(request.method, request.url, "is not served");
    response.writeHead(404).end("{}");
    return;
  }
  const answer = await decide(body);
  console.log(request.url, JSON.stringify(answer));
  requests += 1;
  response.writeHead(200, { "content-type": "text/event-stream" });
  for (const event of api(answer, `mock_${requests}`)) {
    if (event.type) {
      response.write(`event: ${event.type}\n`);
    }
    response.write(`data: ${JSON.stringify(event)}\n\n`);
  }
  response.end(api === openAiChat ? "data: [DONE]\n\n" : "");
});
server.listen(Number(port), "127.0.0.1");
