// Makes the calls that ../driver.rs asks for, through the Node library.

import { createInterface } from "node:readline";

import { Client } from "presenced";

/** @typedef {Record<string, any>} Call */

/** @type {Record<string, string>} */
const ERROR_KINDS = {
  UnreachableError: "unreachable",
  RefusedError: "refused",
  HeldError: "held",
  ClaimLostError: "claim-lost",
  EventsLostError: "events-lost",
  AbortError: "cancelled",
};

const client = new Client();
/** @type {Record<number, import("presenced").Claim>} */
const claims = {};

/** @type {Record<string, (call: Call, send: (value: unknown) => void) => Promise<unknown>>} */
const OPS = {
  sessions: async () => (await client.sessions()).map((session) => session.id),
  async session({ registry, id }) {
    const { state, pid } = await client.session(registry, id);
    return { state, pid };
  },
  wait: async ({ id }) => (await client.wait("reg", id))?.state,
  whoami: async () => (await client.whoami())?.id,
  processes: async ({ id }) => (await client.processes({ registry: "reg", id })).processes.map((it) => it.pid),
  claims: async () => Object.fromEntries((await client.claims()).map((it) => [it.id, it.holders.map((one) => one.pid)])),
  async claim({ number, name, path, slots, wait, timeout_ms: timeout, meta, cancellable }) {
    const canceller = new AbortController();
    if (cancellable) {
      process.once("SIGINT", () => canceller.abort());
    }
    const claim = await client.claim(name ?? { path }, { slots, wait, timeout, meta, signal: canceller.signal });
    claims[number] = claim;
    return { generation: claim.generation, slot: claim.slot, last_holder: claim.lastHolder?.reason };
  },
  release: ({ claim }) => claims[claim].release(),
  async lost({ claim }) {
    await claims[claim].lost;
    return claims[claim].signal.aborted && "lost";
  },
  async history({ type }) {
    const ids = [];
    for await (const event of client.events({ types: [type] })) {
      ids.push(event.id);
    }
    return ids;
  },
  async follow({ since, type, from_listing: fromListing }, send) {
    if (fromListing) {
      since = (await client.listing()).cursor;
      send(since.seq);
    }
    for await (const event of client.events({ since, follow: true, types: type?.split(",") })) {
      send({ seq: event.seq, type: event.type, id: event.id ?? null });
    }
  },
};

createInterface({ input: process.stdin }).on("line", (line) => {
  const call = JSON.parse(line);
  /** @param {unknown} value */
  const send = (value) => console.log(JSON.stringify({ number: call.number, value }));
  OPS[call.op](call, send).then(send, ({ name, message, code, holder }) => {
    const error = { kind: ERROR_KINDS[name] ?? name, message, code, holder: holder?.generation };
    console.log(JSON.stringify({ number: call.number, error }));
  });
});
