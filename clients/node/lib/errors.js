// The ways in which a call can fail. index.d.ts documents them.

/** @import * as api from "../index.js" */

// These characters could control a terminal, and a message may quote another program.
const CONTROLS = /[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu;

export class PresencedError extends Error {
  /**
   * @param {string} message
   * @param {ErrorOptions} [options]
   */
  constructor(message, options) {
    super(message.replace(CONTROLS, (found) => `\\u{${found.charCodeAt(0).toString(16)}}`), options);
    this.name = new.target.name;
  }
}

/** @implements {api.UnreachableError} */
export class UnreachableError extends PresencedError {
  /**
   * @param {string} why
   * @param {{ cause?: unknown, mayHaveHadEffect?: boolean }} options
   */
  constructor(why, { mayHaveHadEffect = true, ...options } = {}) {
    super(`cannot reach the monitor: ${why}`, options);
    this.mayHaveHadEffect = mayHaveHadEffect;
  }
}

/** @implements {api.RefusedError} */
export class RefusedError extends PresencedError {
  /**
   * @param {number} status
   * @param {{ error?: string, message?: string }} body
   */
  constructor(status, body) {
    super(body.message ?? `the monitor said ${status}`);
    this.status = status;
    this.code = body.error ?? "";
  }
}

/** @implements {api.HeldError} */
export class HeldError extends RefusedError {
  /**
   * @param {number} status
   * @param {{ error?: string, message?: string, holder?: api.Session }} body
   */
  constructor(status, body) {
    super(status, body);
    this.holder = body.holder;
  }
}

export class ClaimLostError extends PresencedError {
  constructor() {
    super("the claim was lost: someone else released it, or the monitor lost its state");
  }
}

export class EventsLostError extends PresencedError {
  constructor() {
    super("events were lost: the log no longer has all that came after the last one");
  }
}

/**
 * @param {unknown} error
 * @param {string} code
 */
export function hasCode(error, code) {
  return error instanceof RefusedError && error.code === code;
}

/**
 * Returns whether the same request may succeed once the monitor is back, or less busy.
 * @param {unknown} error
 */
export function isTemporary(error) {
  if (error instanceof RefusedError) {
    return error.status >= 500 || error.code === "too-many-connections";
  }
  return error instanceof UnreachableError;
}

/** @param {unknown} error */
export function mayHaveHadEffect(error) {
  return error instanceof UnreachableError && error.mayHaveHadEffect;
}
