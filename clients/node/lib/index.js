// The client, with one method for each thing that can be asked of the monitor. index.d.ts documents it.

import { takeClaim } from "./claim.js";
import { readEvents } from "./events.js";
import { Transport, defaultSockets, sessionRoute } from "./transport.js";
import { Deadline, waitForEnding } from "./waits.js";

/** @import * as api from "../index.js" */

export {
  ClaimLostError,
  EventsLostError,
  HeldError,
  PresencedError,
  RefusedError,
  UnreachableError,
} from "./errors.js";

/** @implements {api.Client} */
export class Client {
  #transport;

  /** @param {{ socket?: string }} options */
  constructor({ socket } = {}) {
    this.#transport = new Transport(socket === undefined ? defaultSockets() : [socket]);
  }

  /** @type {api.Client["sessions"]} */
  async sessions(filter) {
    return (await this.listing(filter)).sessions;
  }

  /** @type {api.Client["listing"]} */
  async listing({ registry, state } = {}) {
    const { json, log } = await this.#transport.call({ route: "/v1/sessions", query: { registry, state } });
    return { sessions: json.sessions, cursor: { seq: json.seq, log } };
  }

  /** @type {api.Client["session"]} */
  async session(registry, id) {
    return (await this.#transport.call({ route: sessionRoute(registry, id) })).json;
  }

  /** @type {api.Client["wait"]} */
  async wait(registry, id, { timeout, signal } = {}) {
    const deadline = new Deadline(timeout);
    const { json, log } = await this.#transport.call({ route: sessionRoute(registry, id), signal });
    return waitForEnding(this.#transport, { session: json, log }, deadline, signal);
  }

  /** @type {api.Client["whoami"]} */
  async whoami() {
    return (await this.#transport.call({ route: "/v1/whoami" })).json.session;
  }

  /** @type {api.Client["processes"]} */
  async processes({ registry, id, orphans } = {}) {
    return (await this.#transport.call({ route: "/v1/processes", query: { registry, id, orphans } })).json;
  }

  /** @type {api.Client["claims"]} */
  async claims() {
    return (await this.#transport.call({ route: "/v1/claims" })).json.claims;
  }

  /** @type {api.Client["claim"]} */
  claim(target, options = {}) {
    return takeClaim(this.#transport, target, options);
  }

  /** @type {api.Client["events"]} */
  events(options = {}) {
    return readEvents(this.#transport, options);
  }
}
