// Waits for a session's ending, and goes on waiting while the monitor restarts.

import { hasCode, isTemporary } from "./errors.js";
import { REPLY_TIMEOUT, pauseBeforeRetry, sessionRoute } from "./transport.js";

/** @import * as api from "../index.js" */
/** @import { Transport } from "./transport.js" */

/**
 * A session, with the id of the event log that its generation belongs to.
 * @typedef {{ session: api.Session, log: string | undefined }} SessionInLog
 */

export class Deadline {
  #end;

  /** @param {number} milliseconds With none, it never passes. */
  constructor(milliseconds = Infinity) {
    this.#end = performance.now() + milliseconds;
  }

  #left() {
    return Math.max(this.#end - performance.now(), 0);
  }

  hasPassed() {
    return this.#left() === 0;
  }

  /** Returns the `timeout` of a request that is to wait until then. */
  forMonitor() {
    return this.#end === Infinity ? undefined : `${Math.ceil(this.#left())}ms`;
  }

  /** The monitor enforces the timeout. This longer one catches a monitor that hangs. */
  forSocket() {
    return this.#left() + REPLY_TIMEOUT;
  }
}

/**
 * Returns this very session once it has ended or the time is up, or null if the monitor has forgotten it.
 * @param {Transport} transport
 * @param {SessionInLog} wanted
 * @param {Deadline} deadline
 * @param {AbortSignal} [signal]
 * @returns {Promise<api.Session | null>}
 */
export async function waitForEnding(transport, { session, log }, deadline, signal) {
  const route = sessionRoute(session.registry, session.id);
  for (;;) {
    try {
      const query = { generation: session.generation, log, wait: "ended", timeout: deadline.forMonitor() };
      const { json } = await transport.call({ route, query, timeout: deadline.forSocket(), signal });
      if (json.state === "dead" || deadline.hasPassed()) {
        return json;
      }
    } catch (error) {
      if (hasCode(error, "unknown-session")) {
        return null;
      }
      if (!isTemporary(error) || deadline.hasPassed()) {
        throw error;
      }
    }
    await pauseBeforeRetry({ signal });
  }
}
