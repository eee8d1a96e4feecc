// Resolves the links in a path that need not exist, as `realpath -m` does. Node's own function cannot.

import { readlink } from "node:fs/promises";
import path from "node:path";

/** The kernel follows at most this many links in one path. */
const LINK_LIMIT = 40;

/** @param {string} given */
export async function resolvePath(given) {
  if (!given) {
    throw new TypeError("a path cannot be empty");
  }
  let resolved = path.isAbsolute(given) ? "/" : process.cwd();
  const names = given.split("/");
  let links = 0;
  while (names.length > 0) {
    // `resolved` has no links in it, so `..` simply drops its last name.
    const next = path.join(resolved, names.shift() ?? "");
    const target = await linkTarget(next);
    if (target === undefined) {
      resolved = next;
      continue;
    }
    links += 1;
    if (links > LINK_LIMIT) {
      throw new Error(`${given}: too many levels of symbolic links`);
    }
    if (path.isAbsolute(target)) {
      resolved = "/";
    }
    names.unshift(...target.split("/"));
  }
  return resolved;
}

/**
 * Returns undefined if the file is no link, or does not exist.
 * @param {string} file
 */
async function linkTarget(file) {
  try {
    return await readlink(file);
  } catch (error) {
    const { code } = /** @type {NodeJS.ErrnoException} */ (error);
    if (code === "EINVAL" || code === "ENOENT" || code === "ENOTDIR") {
      return undefined;
    }
    throw error;
  }
}
