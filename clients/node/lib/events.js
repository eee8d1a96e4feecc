// Reads the events, and opens the stream again whenever it is cut off.

import { EventsLostError, hasCode, isTemporary } from "./errors.js";
import { connectionError, logOf, pauseBeforeRetry } from "./transport.js";

/** @import { IncomingMessage } from "node:http" */
/** @import * as api from "../index.js" */
/** @import { Transport } from "./transport.js" */

/**
 * @param {Transport} transport
 * @param {api.EventOptions} options
 * @returns {AsyncGenerator<api.Event, void, undefined>}
 */
export async function* readEvents(transport, options) {
  const { since, follow, signal } = options;
  // This first stream only lets the monitor refuse the filter, and says where to start.
  const first = await openStream(transport, options, typeof since === "number" ? { seq: since } : since);
  first.destroy();
  /** @type {api.Cursor} */
  let cursor = { seq: Number(first.headers["presenced-since"] ?? 0), log: logOf(first) };
  // A follower filters by itself, so that its cursor also moves past unwanted events. Otherwise the log
  // could rotate past it, though no wanted event was missed.
  const forMonitor = follow ? { follow, signal } : options;
  for (;;) {
    const start = cursor;
    try {
      for await (const event of eventsIn(await openStream(transport, forMonitor, cursor), signal)) {
        cursor = { seq: event.seq, log: cursor.log };
        if (isWanted(event, options)) {
          yield { ...event, cursor };
        }
      }
      if (!follow) {
        return;
      }
    } catch (error) {
      // Without `follow`, reconnect only if the last stream gave an event.
      if (!isTemporary(error) || (!follow && cursor === start)) {
        throw error;
      }
    }
    await pauseBeforeRetry({ signal });
  }
}

/**
 * Decides as the monitor would. A `gap` may concern any session.
 * @param {api.Event} event
 * @param {api.EventOptions} options
 */
function isWanted(event, { registry, id, types }) {
  if (types?.length && !types.includes(event.type)) {
    return false;
  }
  if (event.type === "gap") {
    return true;
  }
  if (registry && registry !== event.registry) {
    return false;
  }
  return !id || id === event.id || id === `${event.registry}/${event.id}`;
}

/**
 * @param {Transport} transport
 * @param {api.EventOptions} options
 * @param {api.Cursor | undefined} cursor
 */
async function openStream(transport, { follow, registry, id, types, signal }, cursor) {
  const query = { since: cursor?.seq, follow, registry, id, type: types?.toString() };
  let response;
  try {
    response = await transport.open({ route: "/v1/events", query, timeout: Infinity, signal });
  } catch (error) {
    throw hasCode(error, "gone") ? new EventsLostError() : error;
  }
  if (cursor?.log !== undefined && cursor.log !== logOf(response)) {
    response.destroy();
    throw new EventsLostError();
  }
  return response;
}

/**
 * @param {IncomingMessage} response
 * @param {AbortSignal} [signal]
 * @returns {AsyncGenerator<api.Event>}
 */
async function* eventsIn(response, signal) {
  let unfinishedLine = "";
  try {
    for await (const chunk of response.setEncoding("utf8")) {
      const lines = (unfinishedLine + chunk).split("\n");
      unfinishedLine = lines.pop() ?? "";
      for (const line of lines) {
        yield JSON.parse(line);
      }
    }
  } catch (error) {
    throw connectionError(error, signal);
  }
}
