// The package's types and their documentation. docs/api.md says what the fields of the replies mean.

export type State = "alive" | "indeterminate" | "dead";

/** One running program that the monitor watches, or one claim. */
export interface Session {
  registry: string;
  id: string;
  generation: number;
  state: State;
  reason: string | null;
  since: string;
  uid: number;
  pid: number | null;
  comm: string | null;
  cwd: string | null;
  started: string | null;
  endpoint: string | null;
  record: string | null;
  meta: unknown;
  predecessor: number | null;
  slot?: number;
  unresponsive: string | null;
  exit: Exit | null;
  outcome: string | null;
}

/** How a process ended. */
export interface Exit {
  code: number | null;
  signal: string | null;
  core: boolean;
  oom: boolean | null;
  sender: Sender | null;
  after_signal?: { signal: string; sender: Sender | null } | null;
  peak_rss_bytes?: number | null;
}

/** A process that sent a signal. */
export interface Sender {
  pid: number | null;
  uid: number;
  comm: string | null;
  ancestors?: { pid: number; uid: number; comm: string }[];
  session?: string | null;
}

/** A place in the event log. */
export interface Cursor {
  /** The number of the last event before this place. */
  seq: number;
  /** The id of the log, since a new log counts from 1 again. */
  log?: string;
}

export interface Listing {
  sessions: Session[];
  /** Following the events from here gives exactly the changes since this listing. */
  cursor: Cursor;
}

/** One line of the event log. Which fields it has depends on its `type`. */
export interface Event {
  seq: number;
  time: string;
  type: string;
  registry?: string;
  id?: string | null;
  generation?: number | null;
  uid?: number;
  pid?: number | null;
  comm?: string | null;
  reason?: string | null;
  meta?: unknown;
  exit?: Exit | null;
  outcome?: string | null;
  /** The place after this event, from which a later run can go on. */
  cursor: Cursor;
  [field: string]: unknown;
}

/** One member of a session's tree. */
export interface Process {
  registry: string;
  id: string;
  generation: number;
  pid: number;
  ppid: number | null;
  uid: number | null;
  comm: string | null;
  command: string | null;
  rss_bytes: number | null;
  listening: string[] | null;
  orphan: boolean;
  spared: string | null;
}

export interface Processes {
  processes: Process[];
  /** This is false if a fork may have been missed. */
  complete: boolean;
}

/** How a claim's last holder ended. It has finished if `reason` is `withdrawn` or `outcome` is `clean`. */
export interface LastHolder {
  id: string;
  generation: number;
  reason: string | null;
  outcome: string | null;
  meta: unknown;
}

/** A claim that someone holds or waits for. The oldest is first in both lists. */
export interface ListedClaim {
  id: string;
  uid: number;
  slots: number;
  holders: Session[];
  waiters: { pid: number; comm: string | null; meta: unknown; since: string }[];
}

export interface SessionFilter {
  registry?: string;
  /** The default is the sessions that have not ended. */
  state?: State;
}

export interface WaitOptions {
  /** The longest wait, in milliseconds. */
  timeout?: number;
  /** Aborting this ends the wait, with the signal's reason as the error. */
  signal?: AbortSignal;
}

export interface ClaimOptions extends WaitOptions {
  /** How many may hold the name at once. All who ask for it must give the same number. */
  slots?: number;
  /** Wait in turn if it is held, also while the monitor restarts. A `timeout` implies this. */
  wait?: boolean;
  /** JSON for peers to read, at most 4 KiB. */
  meta?: unknown;
}

export interface EventOptions {
  /** Start after this place. With `follow`, the default is the moment of the first read. */
  since?: Cursor | number;
  /** Go on for ever, also across restarts of the monitor. */
  follow?: boolean;
  registry?: string;
  id?: string;
  types?: string[];
  signal?: AbortSignal;
}

/** A claim that this process holds, until it releases it or exits. */
export interface Claim {
  readonly session: Session;
  /** The fencing token, which is higher than that of any earlier holder. */
  readonly generation: number;
  /** Its slot, from 0, if it was taken with `slots`. */
  readonly slot: number | undefined;
  /** How the last holder ended, so that its work can be finished or undone. */
  readonly lastHolder: LastHolder | undefined;
  /**
   * This is aborted, with a `ClaimLostError`, when someone else releases the claim or the monitor loses
   * its state. A restart is no loss. From its first use until the release, it keeps Node running.
   */
  readonly signal: AbortSignal;
  /** This resolves when `signal` is aborted. */
  readonly lost: Promise<void>;
  /** Gives the claim up, or rejects with `ClaimLostError`. Once it is released, this does nothing. */
  release(): Promise<void>;
}

/** A client of one monitor. It connects only when it is used. */
export class Client {
  /**
   * With no `socket`, it finds the monitor as the `presenced` command does: at PRESENCED_SOCKET, or else
   * this user's own, or else the system's.
   */
  constructor(options?: { socket?: string });
  sessions(filter?: SessionFilter): Promise<Session[]>;
  /** Lists the sessions, and also gives the cursor from which to follow the changes. */
  listing(filter?: SessionFilter): Promise<Listing>;
  /** Checks one session now. If there is none, the error's code is `unknown-session`. */
  session(registry: string, id: string): Promise<Session>;
  /**
   * Gives the session once it has ended, or once the time is up. It goes on waiting while the monitor
   * restarts, and gives null if that has then forgotten the session.
   */
  wait(registry: string, id: string, options?: WaitOptions): Promise<Session | null>;
  /** Gives the session of this process, or else of its nearest ancestor. */
  whoami(): Promise<Session | null>;
  /** Lists the processes in the sessions' trees, or only the orphans among them. */
  processes(filter?: { registry?: string; id?: string; orphans?: boolean }): Promise<Processes>;
  /** Lists who holds each claim, and who waits for it. */
  claims(): Promise<ListedClaim[]>;
  /**
   * Takes a claim on a name or a path for this process, or rejects with `HeldError`. A path also covers
   * those above and below it. Two claims from one process exclude each other.
   */
  claim(target: string | { path: string }, options?: ClaimOptions): Promise<Claim>;
  /** Gives each event once and in order. It never skips one: if some were lost, it throws `EventsLostError`. */
  events(options?: EventOptions): AsyncGenerator<Event, void, undefined>;
}

/** The base of this package's errors. */
export class PresencedError extends Error {}

/** The monitor gave no answer. A restart looks like this too. */
export class UnreachableError extends PresencedError {
  /** This is false if the request was never sent. */
  readonly mayHaveHadEffect: boolean;
}

/** The monitor answered with an error. */
export class RefusedError extends PresencedError {
  readonly status: number;
  /** One of the codes in docs/api.md, such as `unknown-session`. */
  readonly code: string;
}

/** Someone else holds the claim, or is ahead in its queue. */
export class HeldError extends RefusedError {
  /** There is none while the claim is only being kept for an earlier waiter. */
  readonly holder: Session | undefined;
}

/** The claim had ended before it was released, so another may have held it since. */
export class ClaimLostError extends PresencedError {}

/** The events that were to come next are no longer kept. List the sessions again. */
export class EventsLostError extends PresencedError {}
