// The background server that an agent starts in `cargo xtask agents-test`.

require("node:net").createServer().listen(0, "127.0.0.1");
