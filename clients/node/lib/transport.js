// Finds the monitor's socket, and sends it HTTP requests.

import { once } from "node:events";
import http from "node:http";
import net from "node:net";
import { homedir } from "node:os";
import path from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

import { HeldError, PresencedError, RefusedError, UnreachableError } from "./errors.js";

const SYSTEM_SOCKET = "/run/presenced/presenced.sock";

/** A reply may take this many milliseconds, unless the request is one that waits. */
export const REPLY_TIMEOUT = 30_000;
/** This many milliseconds pass between attempts to reach a monitor that is restarting. */
const RETRY_INTERVAL = 100;
/** Node's timers cannot count any further. */
const LONGEST_TIMER = 2 ** 31 - 1;

/**
 * @typedef {object} Request
 * @property {string} route
 * @property {string} [method]
 * @property {Record<string, string | number | boolean | undefined>} [query]
 * @property {object} [body]
 * @property {number} [timeout] For how long the monitor may be silent.
 * @property {AbortSignal} [signal]
 */

/** Returns the sockets that the `presenced` command tries, in its order. */
export function defaultSockets() {
  if (process.env.PRESENCED_SOCKET) {
    return [process.env.PRESENCED_SOCKET];
  }
  if (process.geteuid?.() === 0) {
    return [SYSTEM_SOCKET];
  }
  const own = xdgDirectory("XDG_RUNTIME_DIR") ?? xdgDirectory("XDG_STATE_HOME") ?? stateInHome();
  return own ? [path.join(own, "presenced/presenced.sock"), SYSTEM_SOCKET] : [SYSTEM_SOCKET];
}

/** @param {string} variable */
function xdgDirectory(variable) {
  // The XDG specification says to ignore a relative path.
  const directory = process.env[variable] ?? "";
  return path.isAbsolute(directory) ? directory : undefined;
}

function stateInHome() {
  try {
    return path.join(homedir(), ".local/state");
  } catch {
    // A user with no HOME and no account can still ask the system's monitor.
    return undefined;
  }
}

/**
 * @param {string} registry
 * @param {string} id
 */
export function sessionRoute(registry, id) {
  if (!registry || !id) {
    throw new TypeError("a name cannot be empty");
  }
  return `/v1/sessions/${encodeURIComponent(registry)}/${encodeURIComponent(id)}`;
}

/** @param {{ signal?: AbortSignal, keepsNodeRunning?: boolean }} options */
export async function pauseBeforeRetry({ signal, keepsNodeRunning = true }) {
  await sleep(RETRY_INTERVAL, undefined, { ref: keepsNodeRunning });
  signal?.throwIfAborted();
}

/** @param {http.IncomingMessage} response */
export function logOf(response) {
  return response.headers["presenced-log"]?.toString();
}

/**
 * Returns the error to report for whatever has gone wrong on an open connection.
 * @param {unknown} error
 * @param {AbortSignal} [signal]
 * @returns {unknown}
 */
export function connectionError(error, signal) {
  if (signal?.aborted) {
    return signal.reason;
  }
  if (error instanceof PresencedError) {
    return error;
  }
  const why =
    error instanceof SyntaxError ? "its reply is not JSON" : "it closed the connection before it had answered";
  return new UnreachableError(why, { cause: error });
}

export class Transport {
  #sockets;

  /** @param {string[]} sockets */
  constructor(sockets) {
    this.#sockets = sockets;
  }

  /**
   * Returns the reply's JSON, and the id of the event log that it belongs to.
   * @param {Request} request
   * @returns {Promise<{ json: any, log: string | undefined }>}
   */
  async call(request) {
    const response = await this.open(request);
    try {
      return { json: JSON.parse((await text(response)) || "null"), log: logOf(response) };
    } catch (error) {
      throw connectionError(error, request.signal);
    }
  }

  /**
   * Returns a successful response, whose body is still to be read.
   * @param {Request} request
   * @returns {Promise<http.IncomingMessage>}
   */
  async open({ route, method = "GET", query = {}, body, timeout = REPLY_TIMEOUT, signal }) {
    signal?.throwIfAborted();
    const parameters = new URLSearchParams();
    for (const [name, value] of Object.entries(query)) {
      if (value !== undefined) {
        parameters.set(name, String(value));
      }
    }
    const content = JSON.stringify(body);
    const socket = await this.#connect();
    const request = http.request({ method, path: `${route}?${parameters}`, signal, createConnection: () => socket });
    if (timeout <= LONGEST_TIMER) {
      request.setTimeout(timeout, () => request.destroy(new UnreachableError("it has not answered")));
    }
    try {
      /** @type {http.IncomingMessage} */
      const response = await new Promise((resolve, reject) => {
        request.on("response", resolve).on("error", reject).end(content);
      });
      const status = response.statusCode ?? 0;
      if (status >= 300) {
        throw refusal(status, JSON.parse((await text(response)) || "{}"));
      }
      return response;
    } catch (error) {
      socket.destroy();
      throw connectionError(error, signal);
    }
  }

  async #connect() {
    /** @type {Map<string, NodeJS.ErrnoException>} */
    const failures = new Map();
    for (const candidate of this.#sockets) {
      const socket = net.connect({ path: candidate });
      try {
        await once(socket, "connect");
      } catch (error) {
        failures.set(candidate, /** @type {NodeJS.ErrnoException} */ (error));
        continue;
      }
      // Another monitor would know nothing of this one's sessions and claims.
      this.#sockets = [candidate];
      return socket;
    }
    throw cannotConnect(failures);
  }
}

/** @param {Map<string, NodeJS.ErrnoException>} failures */
function cannotConnect(failures) {
  const codes = [...failures.values()].map((error) => error.code);
  let why = [...failures].map(([socket, error]) => `${socket}: ${error.code}`).join("; ");
  if (codes.includes("EACCES") || codes.includes("EPERM")) {
    why += ". A sandbox or the socket's permissions forbid this process to connect";
  } else if (codes.every((code) => code === "ENOENT" || code === "ECONNREFUSED")) {
    why += ". Is `presenced run` running?";
  }
  return new UnreachableError(why, { mayHaveHadEffect: false });
}

/**
 * @param {number} status
 * @param {{ error?: string, message?: string }} body
 */
function refusal(status, body) {
  if (body.error === "stopping") {
    return new UnreachableError("it is stopping");
  }
  if (body.error === "held" || body.error === "reserved") {
    return new HeldError(status, body);
  }
  return new RefusedError(status, body);
}
