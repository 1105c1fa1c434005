"""The store's tables at format version 1. migration.py takes a store from there to version 2.

The SQL is in SQLite's words, which postgres/schema.py translates and adds to.
"""

from __future__ import annotations

FORMAT_VERSION = 2

VERSION_1 = """
CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- The audit log. `hash` covers `body`, and `body` holds the other columns and the previous hash.
-- It has no index, so that appending to a long log costs the same as to an empty one.
CREATE TABLE records (
    position INTEGER PRIMARY KEY, chain TEXT NOT NULL, seq INTEGER NOT NULL, call TEXT,
    hash TEXT NOT NULL, body TEXT NOT NULL
);

-- What each stretch of the log holds, worked out afterwards: see blocks.py.
CREATE TABLE blocks (
    number INTEGER PRIMARY KEY, earliest TEXT NOT NULL, latest TEXT NOT NULL,
    lowest_call TEXT NOT NULL, highest_call TEXT NOT NULL, outlines TEXT NOT NULL,
    sessions TEXT NOT NULL, calls TEXT NOT NULL
);

CREATE TABLE sessions (
    policy TEXT NOT NULL, id TEXT NOT NULL, root TEXT NOT NULL, principal TEXT,
    scopes TEXT NOT NULL, context BLOB NOT NULL,
    turn INTEGER NOT NULL DEFAULT 0, steps INTEGER NOT NULL DEFAULT 0,
    repeated TEXT NOT NULL DEFAULT '', repeats INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (policy, id)
);

-- Amounts are decimal text. `used` includes what running calls hold.
CREATE TABLE counters (
    policy TEXT NOT NULL, budget TEXT NOT NULL, period TEXT NOT NULL, split TEXT NOT NULL,
    used TEXT NOT NULL, cap TEXT NOT NULL, label TEXT NOT NULL, ends REAL,
    PRIMARY KEY (policy, budget, period, split)
) WITHOUT ROWID;

-- Work that has started and not settled. Few rows, so it needs no index.
CREATE TABLE running (
    call TEXT PRIMARY KEY, owner TEXT NOT NULL, policy TEXT NOT NULL, session TEXT NOT NULL,
    tool TEXT NOT NULL, effect TEXT NOT NULL, digest TEXT NOT NULL, origin TEXT NOT NULL,
    deadline REAL NOT NULL, held TEXT NOT NULL, root TEXT NOT NULL, stale TEXT NOT NULL
) WITHOUT ROWID;

-- What became of an earlier, identical call. `session` is empty for `unknown`, which spans them.
CREATE TABLE marks (
    session TEXT NOT NULL, digest TEXT NOT NULL, state TEXT NOT NULL, note BLOB,
    PRIMARY KEY (session, digest, state)
) WITHOUT ROWID;

-- Results to hand out again. `sealed` is null until the call has its final result.
CREATE TABLE replays (key TEXT PRIMARY KEY, call TEXT NOT NULL, sealed BLOB);
CREATE INDEX replays_unfinished ON replays (call) WHERE sealed IS NULL;

CREATE TABLE requests (
    id TEXT PRIMARY KEY, policy TEXT NOT NULL, session TEXT NOT NULL, digest TEXT NOT NULL,
    state TEXT NOT NULL, expires REAL NOT NULL, answered_by TEXT, answer BLOB, sealed BLOB
);
CREATE INDEX requests_live ON requests (digest) WHERE sealed IS NOT NULL;

CREATE TABLE grants (
    id TEXT PRIMARY KEY, policy TEXT NOT NULL, tool TEXT NOT NULL, session TEXT, expires REAL,
    sealed BLOB NOT NULL
);
CREATE INDEX grants_by_tool ON grants (policy, tool);

-- A session's memory, under the id of its root: facts, counts, taint, and what it has been told.
CREATE TABLE facts (
    policy TEXT NOT NULL, session TEXT NOT NULL, name TEXT NOT NULL, key TEXT NOT NULL,
    expires REAL, sealed BLOB NOT NULL, PRIMARY KEY (policy, session, name, key)
);
CREATE TABLE texts (
    policy TEXT NOT NULL, session TEXT NOT NULL, id TEXT NOT NULL, sealed BLOB NOT NULL,
    PRIMARY KEY (policy, session, id)
);
CREATE TABLE words (
    policy TEXT NOT NULL, session TEXT NOT NULL, word TEXT NOT NULL, text TEXT NOT NULL,
    PRIMARY KEY (policy, session, word, text)
) WITHOUT ROWID;

-- Tool definitions of MCP servers, as a person last accepted them and as they are now offered.
CREATE TABLE pins (
    policy TEXT NOT NULL, source TEXT NOT NULL, tool TEXT NOT NULL, accepted TEXT, offered TEXT,
    PRIMARY KEY (policy, source, tool)
);

-- Who may use the service. `digest` is keyed, so whoever can write this table can't make a token.
CREATE TABLE tokens (
    id TEXT PRIMARY KEY, policy TEXT NOT NULL, digest TEXT NOT NULL UNIQUE, parent TEXT,
    expires REAL, sealed BLOB NOT NULL
);

-- The policies whose text is in the log.
CREATE TABLE policies (digest TEXT PRIMARY KEY)
"""

SET_META = "INSERT INTO meta VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
