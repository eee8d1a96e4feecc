#!/usr/bin/env node
// @ts-check
// A stand-in for a gentle-pi session. It knows nothing of presenced.
//
//   node agent.js RECORD_DIR SOCKET_DIR ID
//
// SIGUSR2 makes it close its socket and keep running.
'use strict';

const crypto = require('node:crypto');
const fs = require('node:fs');
const net = require('node:net');
const path = require('node:path');

const [recordDir, socketDir, sessionId] = process.argv.slice(2);
const token = crypto.randomBytes(16).toString('base64url');
const endpoint = path.resolve(socketDir, `${token}.sock`);

for (const dir of [recordDir, socketDir]) fs.mkdirSync(dir, { recursive: true, mode: 0o700 });

const server = net.createServer((connection) => connection.end(`${sessionId}\n`));
server.listen(endpoint, () => {
  const draft = path.join(recordDir, `.${token}.tmp`);
  const record = { version: 1, sessionId, endpoint, createdAt: Date.now() };
  fs.writeFileSync(draft, JSON.stringify(record), { mode: 0o600 });
  fs.linkSync(draft, path.join(recordDir, `${sessionId}.${token}.json`));
  fs.unlinkSync(draft);
});

process.on('SIGUSR2', () => {
  server.close();
  setInterval(() => {}, 60_000);
});
