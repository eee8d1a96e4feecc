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
  /** @type {IncomingMessage | undefined} */
  let response = await openStream(transport, options, typeof since === "number" ? { seq: since } : since);
  /** @type {api.Cursor} */
  let cursor = { seq: Number(response.headers["presenced-since"] ?? 0), log: logOf(response) };
  for (;;) {
    const start = cursor;
    try {
      response ??= await openStream(transport, options, cursor);
      for await (const event of eventsIn(response, signal)) {
        cursor = { seq: event.seq, log: cursor.log };
        yield { ...event, cursor };
      }
      if (!follow) {
        return;
      }
    } catch (error) {
      // Without `follow`, only a stream that has given something is worth another.
      if (!isTemporary(error) || (!follow && cursor === start)) {
        throw error;
      }
    }
    response = undefined;
    await pauseBeforeRetry({ signal });
  }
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
