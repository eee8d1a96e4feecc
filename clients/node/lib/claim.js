// Takes a claim, watches it and gives it up, all across restarts of the monitor.
//
// Each claim has a *ticket*, a random text that tells it from this process's other claims. A request that
// is repeated with the same ticket keeps its place in the queue.

import { randomUUID } from "node:crypto";
import { once } from "node:events";

import { ClaimLostError, RefusedError, hasCode, isTemporary, mayHaveHadEffect } from "./errors.js";
import { resolvePath } from "./resolve-path.js";
import { REPLY_TIMEOUT, pauseBeforeRetry, sessionRoute } from "./transport.js";
import { Deadline, waitForEnding } from "./waits.js";

/** @import * as api from "../index.js" */
/** @import { Request, Transport } from "./transport.js" */

/**
 * @param {Transport} transport
 * @param {string | { path: string }} target
 * @param {api.ClaimOptions} options
 * @returns {Promise<api.Claim>}
 */
export async function takeClaim(transport, target, { slots, wait, timeout, meta, signal }) {
  // The monitor compares paths only as text, so the links are resolved here.
  const path = typeof target === "string" ? undefined : await resolvePath(target.path);
  const route = sessionRoute("local", typeof target === "string" ? target : `path:${path}`);
  const ticket = randomUUID();
  const request = { method: "PUT", route, body: { slots, meta, path, ticket }, signal };
  const deadline = wait || timeout !== undefined ? new Deadline(timeout) : undefined;
  signal?.throwIfAborted();
  try {
    const { json, log } = await askUntilAnswered(transport, request, deadline);
    return new Claim(transport, ticket, json, log);
  } catch (error) {
    // A request that was aborted or cut off may have been granted just then.
    if (signal?.aborted || mayHaveHadEffect(error)) {
      releaseTicket(transport, route, ticket, { keepsNodeRunning: false }).catch(() => {});
    }
    throw error;
  }
}

/**
 * @param {Transport} transport
 * @param {Request} request
 * @param {Deadline | undefined} deadline
 */
async function askUntilAnswered(transport, request, deadline) {
  // A request that was cut off may have been granted, so it is repeated for a while even if it is not to wait.
  const giveUp = deadline ?? new Deadline(REPLY_TIMEOUT);
  let firstError;
  for (;;) {
    try {
      const query = { wait: deadline !== undefined, timeout: deadline?.forMonitor() };
      return await transport.call({ ...request, query, timeout: deadline?.forSocket() });
    } catch (error) {
      const isWorthRepeating = error instanceof RefusedError ? deadline !== undefined : mayHaveHadEffect(error);
      if (!isTemporary(error) || (!firstError && !isWorthRepeating)) {
        throw error;
      }
      firstError ??= error;
    }
    if (giveUp.hasPassed()) {
      throw firstError;
    }
    await pauseBeforeRetry({ signal: request.signal });
  }
}

/**
 * @param {Transport} transport
 * @param {string} route
 * @param {string} ticket
 * @param {{ keepsNodeRunning?: boolean }} options
 */
async function releaseTicket(transport, route, ticket, options = {}) {
  const giveUp = new Deadline(REPLY_TIMEOUT);
  let mayHaveReleased = false;
  for (;;) {
    try {
      await transport.call({ method: "DELETE", route, query: { ticket } });
      return;
    } catch (error) {
      if (hasCode(error, "unknown-session") || hasCode(error, "held")) {
        if (mayHaveReleased) {
          return;
        }
        throw new ClaimLostError();
      }
      if (!isTemporary(error) || giveUp.hasPassed()) {
        throw error;
      }
      mayHaveReleased ||= mayHaveHadEffect(error);
    }
    await pauseBeforeRetry(options);
  }
}

/** @implements {api.Claim} */
class Claim {
  #transport;
  #ticket;
  #log;
  #loss = new AbortController();
  #isWatched = false;
  /** Aborting this ends the watch for a loss. */
  #watch = new AbortController();
  /** @type {Promise<void> | undefined} */
  #release;

  /**
   * @param {Transport} transport
   * @param {string} ticket
   * @param {api.Session & { last_holder?: api.LastHolder }} grant
   * @param {string | undefined} log
   */
  constructor(transport, ticket, { last_holder: lastHolder, ...session }, log) {
    this.#transport = transport;
    this.#ticket = ticket;
    this.#log = log;
    this.session = session;
    this.generation = session.generation;
    this.slot = session.slot;
    this.lastHolder = lastHolder;
  }

  get signal() {
    if (!this.#isWatched && !this.#release) {
      this.#startWatch();
    }
    this.#isWatched = true;
    return this.#loss.signal;
  }

  get lost() {
    const { signal } = this;
    return signal.aborted ? Promise.resolve() : once(signal, "abort").then(() => {});
  }

  #startWatch() {
    this.#watch = new AbortController();
    void this.#watchForLoss(this.#watch.signal);
  }

  /** @param {AbortSignal} released */
  async #watchForLoss(released) {
    try {
      await waitForEnding(this.#transport, { session: this.session, log: this.#log }, new Deadline(), released);
    } catch {
      // Either `release` has aborted the wait, or the monitor has refused it. A refusal counts as a loss.
    }
    if (!released.aborted) {
      this.#loss.abort(new ClaimLostError());
    }
  }

  release() {
    this.#watch.abort();
    this.#release ??= this.#releaseOnce();
    return this.#release;
  }

  async #releaseOnce() {
    try {
      await releaseTicket(this.#transport, sessionRoute("local", this.session.id), this.#ticket);
    } catch (error) {
      if (error instanceof ClaimLostError) {
        this.#loss.abort(error);
      } else {
        // The claim may still be held, so a later call tries again.
        this.#release = undefined;
        if (this.#isWatched) {
          this.#startWatch();
        }
      }
      throw error;
    }
  }
}
