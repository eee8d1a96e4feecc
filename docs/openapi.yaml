openapi: 3.1.0
info:
  title: presenced
  version: "1"
  summary: HTTP on a UNIX socket. api.md and fleet.md say what the fields mean.
  description: The caller is known by its uid. Ignore fields, event types and reasons that you do not know.
  license: { name: MIT OR Apache-2.0, identifier: MIT OR Apache-2.0 }
servers:
  - { url: "http://localhost", description: "At /run/presenced/presenced.sock, or /run/presenced-fleet/fleet.sock" }

paths:
  /v1/sessions:
    get:
      operationId: list
      summary: The sessions, as of one event
      parameters:
        - { name: registry, in: query, schema: { type: string } }
        - { name: state, in: query, schema: { $ref: "#/components/schemas/State" } }
        - $ref: "#/components/parameters/uid"
        - $ref: "#/components/parameters/host"
      responses:
        "200":
          description: Dead ones only with state=dead
          headers:
            Presenced-Log: { $ref: "#/components/headers/Log" }
          content: { application/json: { schema: { $ref: "#/components/schemas/Listing" } } }
        default: { $ref: "#/components/responses/Error" }

  /v1/sessions/{registry}/{id}:
    parameters:
      - $ref: "#/components/parameters/registry"
      - $ref: "#/components/parameters/id"
      - $ref: "#/components/parameters/uid"
    get:
      operationId: lookUp
      summary: Check one session, or wait for it to end
      parameters:
        - { name: generation, in: query, schema: { type: integer } }
        - { name: log, in: query, description: The id of the log that generation is from. Not in the fleet, schema: { type: string } }
        - { name: wait, in: query, schema: { enum: [ended, exited] } }
        - { name: timeout, in: query, schema: { type: string, examples: [30s] } }
        - $ref: "#/components/parameters/host"
      responses:
        "200": { $ref: "#/components/responses/Session" }
        default: { $ref: "#/components/responses/Error" }
    put:
      operationId: claim
      summary: Take a claim in the registry local, or fleet. 200 is for the same claimant again
      description: If the holder has just died, the reply waits until its exit is complete and the removal of its endpoint has been tried.
      parameters:
        - { name: wait, in: query, description: Wait in the queue. Not in the fleet, schema: { type: boolean } }
        - { name: timeout, in: query, schema: { type: string, examples: [30s] } }
        - { name: comm, in: query, description: The name to show until the owner changes its own, schema: { type: string } }
      requestBody:
        content: { application/json: { schema: { $ref: "#/components/schemas/Claim" } } }
      responses:
        "200": { $ref: "#/components/responses/Session" }
        "201": { $ref: "#/components/responses/Session" }
        default: { $ref: "#/components/responses/Error" }
    delete:
      operationId: release
      summary: Release a claim. Give exactly one of the four parameters, and to the fleet only generation
      parameters:
        - { name: generation, in: query, schema: { type: integer } }
        - { name: pid, in: query, schema: { type: integer } }
        - { name: ticket, in: query, schema: { type: string } }
        - { name: any, in: query, schema: { const: true } }
      responses:
        "204": { description: Released }
        default: { $ref: "#/components/responses/Error" }

  /v1/sessions/{registry}/{id}/reap:
    post:
      operationId: reap
      summary: The operator's removal. Not in the fleet
      parameters:
        - $ref: "#/components/parameters/registry"
        - $ref: "#/components/parameters/id"
        - $ref: "#/components/parameters/uid"
      responses:
        "200": { $ref: "#/components/responses/Session" }
        default: { $ref: "#/components/responses/Error" }

  /v1/claims:
    get:
      operationId: claims
      summary: Who holds each claim, and who waits for it. Not in the fleet
      parameters:
        - $ref: "#/components/parameters/uid"
      responses:
        "200":
          description: The oldest holder and the next waiter come first
          content: { application/json: { schema: { $ref: "#/components/schemas/Claims" } } }
        default: { $ref: "#/components/responses/Error" }

  /v1/processes:
    get:
      operationId: processes
      summary: The processes in sessions' trees, as they are now. Not in the fleet
      parameters:
        - { name: registry, in: query, schema: { type: string } }
        - { name: id, in: query, schema: { type: string } }
        - { name: generation, in: query, schema: { type: integer } }
        - { name: orphans, in: query, schema: { type: boolean } }
        - $ref: "#/components/parameters/uid"
      responses:
        "200":
          description: Each process once, under its innermost session
          content:
            application/json:
              schema:
                type: object
                required: [complete, pid_namespace, processes]
                properties:
                  complete: { type: boolean }
                  pid_namespace: { type: integer }
                  processes: { type: array, items: { $ref: "#/components/schemas/TreeProcess" } }
        default: { $ref: "#/components/responses/Error" }

  /v1/whoami:
    get:
      operationId: whoami
      summary: The session under which the caller runs. Not in the fleet
      responses:
        "200":
          description: The session of the caller or of its nearest ancestor, and its owner's pid in the caller's namespace
          content:
            application/json:
              schema:
                type: object
                required: [session, pid]
                properties:
                  session: { oneOf: [{ $ref: "#/components/schemas/Session" }, { type: "null" }] }
                  pid: { type: [integer, "null"] }
        default: { $ref: "#/components/responses/Error" }

  /v1/events:
    get:
      operationId: events
      summary: The events after one
      parameters:
        - { name: since, in: query, schema: { type: integer } }
        - { name: follow, in: query, schema: { type: boolean } }
        - { name: registry, in: query, schema: { type: string } }
        - { name: id, in: query, schema: { type: string } }
        - { name: type, in: query, schema: { type: string, examples: ["dead,exited"] } }
        - { name: outcome, in: query, schema: { type: string, examples: ["failed,crashed"] } }
        - $ref: "#/components/parameters/uid"
        - $ref: "#/components/parameters/host"
      responses:
        "200":
          description: One to a line
          headers:
            Presenced-Since: { description: Where the stream started, schema: { type: integer } }
            Presenced-Log: { $ref: "#/components/headers/Log" }
          content: { application/x-ndjson: { schema: { $ref: "#/components/schemas/Event" } } }
        default: { $ref: "#/components/responses/Error" }

  /v1/explain:
    get:
      operationId: explain
      summary: Why a file is still there. Not in the fleet
      parameters:
        - { name: path, in: query, required: true, schema: { type: string } }
      responses:
        "200":
          description: What each registry that covers it makes of it
          content: { application/json: { schema: { $ref: "#/components/schemas/Explanation" } } }
        default: { $ref: "#/components/responses/Error" }

  /v1/hosts/{host}:
    delete:
      operationId: forgetHost
      summary: Drop a lost host and its sessions. For root, and only in the fleet
      parameters:
        - { name: host, in: path, required: true, schema: { type: string } }
      responses:
        "204": { description: Forgotten }
        default: { $ref: "#/components/responses/Error" }

  /v1/status:
    get:
      operationId: status
      summary: Sources and counts
      parameters:
        - $ref: "#/components/parameters/uid"
        - $ref: "#/components/parameters/host"
      responses:
        "200":
          description: The monitor's, or the fleet's
          content: { application/json: { schema: { $ref: "#/components/schemas/Status" } } }
        default: { $ref: "#/components/responses/Error" }

  /v1/progress:
    get:
      operationId: progress
      summary: Whether it has started
      responses:
        "200":
          description: At once
          content:
            application/json:
              schema:
                type: object
                required: [ready, advancing]
                properties: { ready: { type: boolean }, advancing: { type: boolean } }
        default: { $ref: "#/components/responses/Error" }

  /v1/outline:
    get:
      operationId: outline
      summary: What a copy of the sessions needs and no event reports. For observers, and not in the fleet
      responses:
        "200":
          description: At once
          content:
            application/json:
              schema:
                type: object
                required: [registries, observers, edits]
                properties:
                  registries: { type: array, items: { type: string } }
                  observers: { type: array, items: { type: integer } }
                  edits: { type: integer }
        default: { $ref: "#/components/responses/Error" }

  /metrics:
    get:
      operationId: metrics
      summary: The metrics
      parameters:
        - $ref: "#/components/parameters/uid"
        - $ref: "#/components/parameters/host"
      responses:
        "200": { description: Prometheus text, content: { text/plain: { schema: { type: string } } } }
        default: { $ref: "#/components/responses/Error" }

components:
  parameters:
    registry: { name: registry, in: path, required: true, schema: { type: string } }
    id: { name: id, in: path, required: true, schema: { type: string } }
    uid: { name: uid, in: query, description: "For root and observers: only this user's", schema: { type: integer } }
    host: { name: host, in: query, description: "In the fleet: only this host's", schema: { type: string } }

  headers:
    Log: { description: "The id of the log that seq belongs to. Every route gives it", schema: { type: string } }

  responses:
    Session:
      description: The session
      content: { application/json: { schema: { $ref: "#/components/schemas/Session" } } }
    Error:
      description: A refusal. With 503 the server cannot tell, or with the code stopping is shutting down
      content:
        application/json:
          schema:
            type: object
            required: [error, message]
            properties:
              error: { type: string }
              message: { type: string }
              holder: { $ref: "#/components/schemas/Session" }

  schemas:
    Time: { type: string, format: date-time }
    State: { enum: [alive, indeterminate, dead] }
    Outcome: { enum: [clean, failed, crashed, killed, oom, null] }
    FileKind: { enum: [record, socket, companion, directory] }

    Process:
      type: [object, "null"]
      required: [pid, uid, comm]
      properties:
        pid: { type: [integer, "null"] }
        uid: { type: integer }
        comm: { type: [string, "null"] }

    Sender:
      type: [object, "null"]
      required: [pid, uid, comm]
      properties:
        pid: { type: [integer, "null"] }
        uid: { type: integer }
        comm: { type: [string, "null"] }
        ancestors: { type: array, items: { $ref: "#/components/schemas/Process" } }
        session: { type: [string, "null"] }
        session_uid: { type: [integer, "null"] }

    TreeProcess:
      type: object
      required: [registry, id, generation, pid, ppid, uid, comm, start_ticks, rss_bytes, listening, orphan, spared]
      properties:
        registry: { type: string }
        id: { type: string }
        generation: { type: integer }
        pid: { type: integer }
        ppid: { type: [integer, "null"] }
        uid: { type: [integer, "null"] }
        comm: { type: [string, "null"] }
        command: { type: [string, "null"], description: Never in an event }
        cpu_ms: { type: [integer, "null"], description: Never in an event }
        children_cpu_ms: { type: [integer, "null"], description: Never in an event }
        start_ticks: { type: [integer, "null"] }
        rss_bytes: { type: [integer, "null"] }
        listening: { type: [array, "null"], items: { type: string } }
        orphan: { type: boolean }
        spared: { type: [string, "null"], examples: [living-session, shared-server, unverifiable, in-use] }

    Exit:
      type: [object, "null"]
      required: [code, signal, core, oom, sender]
      properties:
        code: { type: [integer, "null"] }
        signal: { type: [string, "null"] }
        core: { type: boolean }
        oom: { type: [boolean, "null"] }
        sender: { $ref: "#/components/schemas/Sender" }
        after_signal:
          type: [object, "null"]
          required: [signal, sender]
          properties:
            signal: { type: string }
            sender: { $ref: "#/components/schemas/Sender" }
        peak_rss_bytes: { type: [integer, "null"] }

    Session:
      type: object
      required: [registry, id, generation, predecessor, state, reason, uid, pid, comm, endpoint, record, since, meta,
        unresponsive, exit, outcome]
      properties:
        host: { type: string, description: In the fleet }
        held_for_ms: { type: integer, description: "Of a fleet claim, on its holder's host" }
        registry: { type: string }
        id: { type: string }
        generation: { type: integer }
        predecessor: { type: [integer, "null"] }
        state: { $ref: "#/components/schemas/State" }
        reason: { type: [string, "null"] }
        uid: { type: integer }
        pid: { type: [integer, "null"] }
        comm: { type: [string, "null"] }
        cwd: { type: [string, "null"] }
        started: { type: [string, "null"], format: date-time }
        endpoint: { type: [string, "null"] }
        record: { type: [string, "null"] }
        since: { $ref: "#/components/schemas/Time" }
        meta: {}
        slot: { type: integer, description: Of a claim that was taken with slots }
        last_holder:
          description: In the reply to a PUT, if there has been one
          type: object
          required: [id, generation, reason, outcome, meta]
          properties:
            id: { type: string }
            generation: { type: integer }
            reason: { type: [string, "null"] }
            outcome: { $ref: "#/components/schemas/Outcome" }
            meta: {}
        unresponsive: { type: [string, "null"] }
        exit: { $ref: "#/components/schemas/Exit" }
        outcome: { $ref: "#/components/schemas/Outcome" }

    Listing:
      type: object
      required: [seq, sessions]
      properties:
        seq: { type: integer }
        sessions: { type: array, items: { $ref: "#/components/schemas/Session" } }

    Claims:
      type: object
      required: [claims]
      properties:
        claims:
          type: array
          items:
            type: object
            required: [id, uid, slots, holders, waiters]
            properties:
              id: { type: string }
              uid: { type: integer }
              slots: { type: integer }
              holders: { type: array, items: { $ref: "#/components/schemas/Session" } }
              waiters: { type: array, items: { $ref: "#/components/schemas/Waiter" } }

    Waiter:
      type: object
      required: [pid, comm, meta, since]
      properties:
        pid: { type: integer }
        comm: { type: [string, "null"] }
        meta: {}
        since: { $ref: "#/components/schemas/Time" }

    Claim:
      type: object
      properties:
        pid: { type: [integer, string] }
        endpoint: { type: string }
        meta: {}
        heartbeat: { type: [string, number] }
        inherit: { type: integer }
        tree: { type: boolean }
        slots: { type: integer, minimum: 1, maximum: 1024, description: Not in the fleet }
        path: { type: string, description: "It gives the claim its id, in place of the route's. Not in the fleet" }
        ticket: { type: string }
        proxy:
          type: object
          required: [uid, pid]
          properties: { uid: { type: integer }, pid: { type: integer } }

    Event:
      description: Which of the optional fields it has depends on its type.
      type: object
      required: [v, seq, time, type]
      properties:
        v: { const: 1 }
        seq: { type: integer }
        time: { $ref: "#/components/schemas/Time" }
        type:
          type: string
          examples: [alive, indeterminate, dead, withdrawn, exited, orphans, unresponsive, responsive, removed, kept,
            stuck, started, stopped, gap, unreachable, reachable, forgotten]
        host: { type: string }
        registry: { type: string }
        id: { type: [string, "null"] }
        generation: { type: [integer, "null"] }
        predecessor: { type: [integer, "null"] }
        uid: { type: integer }
        pid: { type: [integer, "null"] }
        comm: { type: [string, "null"] }
        reason: { type: [string, "null"] }
        detail: { type: [string, "null"] }
        meta: {}
        record: { type: [string, "null"] }
        endpoint: { type: [string, "null"] }
        cwd: { type: [string, "null"] }
        started: { type: [string, "null"], format: date-time }
        slot: { type: integer }
        count: { type: integer }
        rss_bytes: { type: integer }
        other_users_rss_bytes: { type: integer }
        complete: { type: boolean }
        processes: { type: array, items: { $ref: "#/components/schemas/TreeProcess" } }
        source: { type: string }
        exit: { $ref: "#/components/schemas/Exit" }
        outcome: { $ref: "#/components/schemas/Outcome" }
        lifetime_ms: { type: [integer, "null"] }
        cgroup: { type: [string, "null"] }
        by: { $ref: "#/components/schemas/Process" }
        path: { type: string }
        kind: { $ref: "#/components/schemas/FileKind" }
        origin: { enum: [autonomous, operator] }
        since: { $ref: "#/components/schemas/Time" }
        version: { type: string }
        boot_id: { type: string }
        sources: { type: array, items: { type: string } }
        dry_run: { type: boolean }
        lost: { type: [integer, "null"] }

    Explanation:
      type: object
      required: [path, stalled, registries]
      properties:
        path: { type: string }
        stalled: { type: array, items: { type: string } }
        registries:
          type: array
          items:
            type: object
            required: [registry, kind, session, evidence, kept, why]
            properties:
              registry: { type: string }
              kind: { $ref: "#/components/schemas/FileKind" }
              session: { oneOf: [{ $ref: "#/components/schemas/Session" }, { type: "null" }] }
              evidence: { type: array, items: { type: string } }
              kept: { type: [string, "null"] }
              why: { type: string }

    Counts:
      type: object
      required: [alive, indeterminate, dead, unresponsive, oldest_indeterminate]
      properties:
        alive: { type: integer }
        indeterminate: { type: integer }
        dead: { type: integer }
        unresponsive: { type: object, additionalProperties: { type: integer } }
        oldest_indeterminate: { type: [string, "null"], format: date-time }
        stalled: { type: boolean, description: Of a monitor's registry }
        reap: { type: boolean, description: Of a monitor's registry }
        last_scan: { type: [string, "null"], format: date-time, description: Of a monitor's registry }
        errors: { type: array, items: { type: string }, description: Of a monitor's registry }
        warnings: { type: array, items: { type: string }, description: Signs that a monitor's registry does not fit its program }
        reachable: { type: boolean, description: Of a host }
        lost: { type: [string, "null"], format: date-time, description: Of a host }

    Status:
      type: object
      required: [version, pid, started, seq, registries]
      oneOf: [{ required: [dry_run, sources, drops] }, { required: [host, etcd, obstacle, hosts] }]
      properties:
        version: { type: string }
        pid: { type: integer }
        started: { $ref: "#/components/schemas/Time" }
        seq: { type: integer }
        registries: { type: object, additionalProperties: { $ref: "#/components/schemas/Counts" } }
        dry_run: { type: boolean }
        drops: { type: object, additionalProperties: { type: integer } }
        sources:
          type: object
          additionalProperties:
            type: object
            required: [active, detail]
            properties: { active: { type: boolean }, detail: { type: string } }
        host: { type: string }
        etcd: { type: string }
        etcd_version: { type: [string, "null"] }
        etcd_revision: { type: [integer, "null"] }
        etcd_reachable: { type: boolean, description: "If false, the counts and hosts are what was last known" }
        etcd_full: { type: boolean }
        obstacle: { type: [string, "null"] }
        warnings: { type: array, items: { type: string } }
        hosts: { type: object, additionalProperties: { $ref: "#/components/schemas/Counts" } }
