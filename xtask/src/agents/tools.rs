//! The six agent tools: which versions are tested, and how each is run with no account.

use serde_json::json;

/// The mock model listens at this port, in a network namespace that has only loopback.
pub const MODEL_PORT: u16 = 8080;
/// The tools and the scripts of `xtask/agents` are mounted here, where every user can reach them.
pub const INSTALLED: &str = "/run/agents";
/// Qwen Code needs a later Node than many hosts have.
pub const NODE: &str = "node@22.24.0";

pub struct Tool {
    pub preset: &'static str,
    pub package: &'static str,
    pub start: &'static str,
    /// This starts the tool with its last conversation.
    pub resume: &'static str,
    /// The screen has this text once the tool takes a prompt.
    pub ready: &'static str,
    /// This begins a new conversation in a running tool.
    pub clear: &'static str,
    /// This opens the list of earlier conversations, and those keys then choose the one before.
    pub pick: (&'static str, &'static [&'static str]),
    /// These are `find -path` patterns for its records, sockets and token files, each with how many it has.
    pub files: &'static [(&'static str, usize)],
    /// Its sessions have these fields in their `meta`.
    pub meta: &'static [&'static str],
}

pub static TOOLS: [Tool; 6] = [
    Tool {
        preset: "claude-code",
        package: "@anthropic-ai/claude-code@2.1.358",
        start: "claude --permission-mode default --allowedTools Bash,Write,mcp__presenced",
        resume: "claude --permission-mode default --continue",
        ready: "? for shortcuts",
        clear: "/clear",
        pick: ("/resume", &["Enter"]),
        files: &[("*/.claude/sessions/*", 2), ("*/cc-socks/*", 1)],
        meta: &["name", "status"],
    },
    Tool {
        preset: "qwen-code",
        package: "@qwen-code/qwen-code@0.24.4",
        start: "qwen --yolo",
        resume: "qwen --yolo --continue",
        ready: "Type your message",
        clear: "/clear",
        pick: ("/resume", &["Down", "Enter"]),
        files: &[("*/.qwen/sessions/*", 1), ("*/qwen-socks/*", 1)],
        meta: &["name"],
    },
    Tool {
        preset: "codex",
        package: "@openai/codex@0.177.3",
        start: "codex",
        resume: "codex resume --last",
        ready: "mock default",
        clear: "/clear",
        pick: ("/resume", &["Down", "Enter"]),
        files: &[],
        meta: &[],
    },
    Tool {
        preset: "copilot",
        package: "@github/copilot@1.0.102",
        start: "copilot --allow-all",
        resume: "copilot --allow-all --continue",
        ready: "/ commands",
        clear: "/clear",
        pick: ("/resume", &["Down", "Enter"]),
        files: &[("*/session-state/*inuse.*", 2), ("*/copilot/pkg/*inuse.*", 2)],
        meta: &[],
    },
    Tool {
        preset: "gemini",
        package: "@google/gemini-cli@0.72.0",
        start: "gemini --yolo --model gemini-2.5-flash",
        resume: "gemini --yolo --model gemini-2.5-flash --resume latest",
        ready: "Type your message",
        clear: "/clear",
        pick: ("/resume", &["Down", "Enter"]),
        files: &[],
        meta: &[],
    },
    Tool {
        preset: "opencode",
        package: "opencode-ai@1.19.5",
        start: "opencode",
        resume: "opencode --continue",
        ready: "ctrl+p commands",
        clear: "/new",
        pick: ("/sessions", &["Down", "Enter"]),
        files: &[],
        meta: &[],
    },
];

/// Claude Code asks whether to use a key, unless its last 20 characters are listed as approved.
const DUMMY_KEY: &str = "dummy-key-00000000000000000000";

/// Returns the variables that send every tool to the mock model.
pub fn environment() -> Vec<(&'static str, String)> {
    let url = format!("http://127.0.0.1:{MODEL_PORT}");
    let mut variables = vec![
        ("ANTHROPIC_BASE_URL", url.clone()),
        ("GOOGLE_GEMINI_BASE_URL", url.clone()),
        ("OPENAI_BASE_URL", format!("{url}/v1")),
        ("OPENAI_MODEL", "mock".to_owned()),
        ("COPILOT_PROVIDER_BASE_URL", format!("{url}/v1")),
        ("COPILOT_MODEL", "mock".to_owned()),
        ("COPILOT_OFFLINE", "true".to_owned()),
    ];
    for key in ["ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENAI_API_KEY", "COPILOT_PROVIDER_API_KEY"]
    {
        variables.push((key, DUMMY_KEY.to_owned()));
    }
    variables
}

/// Returns every tool's settings, by their paths in the home. They trust `project`, and add an MCP server.
pub fn settings(project: &str) -> Vec<(&'static str, String)> {
    let url = format!("http://127.0.0.1:{MODEL_PORT}/v1");
    let mcp = format!("{INSTALLED}/mcp.js");
    let servers = json!({ "lingering": { "command": "node", "args": [mcp] } });
    let claude = json!({
        "hasCompletedOnboarding": true,
        "customApiKeyResponses": { "approved": [DUMMY_KEY[DUMMY_KEY.len() - 20..]] },
        "projects": { project: { "hasTrustDialogAccepted": true } },
        "mcpServers": servers,
    });
    let qwen =
        json!({ "security": { "auth": { "selectedType": "openai" } }, "mcpServers": servers });
    let gemini = json!({
        "security": { "auth": { "selectedType": "gemini-api-key" }, "folderTrust": { "enabled": false } },
        "mcpServers": servers,
    });
    let copilot_server =
        json!({ "type": "local", "tools": ["*"], "command": "node", "args": [mcp] });
    let opencode = json!({
        "model": "mock/mock",
        "provider": { "mock": {
            "npm": "@ai-sdk/openai-compatible",
            "options": { "baseURL": url, "apiKey": DUMMY_KEY },
            "models": { "mock": {} },
        } },
        "mcp": { "lingering": { "type": "local", "command": ["node", mcp] } },
    });
    let codex = format!(
        "model = 'mock'
        model_provider = 'mock'
        approval_policy = 'never'
        sandbox_mode = 'danger-full-access'
        model_providers.mock = {{ name = 'mock', base_url = '{url}', wire_api = 'responses' }}
        projects.'{project}'.trust_level = 'trusted'
        mcp_servers.lingering = {{ command = 'node', args = ['{mcp}'] }}"
    );
    vec![
        (".claude.json", claude.to_string()),
        (".qwen/settings.json", qwen.to_string()),
        (".codex/config.toml", codex),
        (".copilot/config.json", json!({ "trustedFolders": [project] }).to_string()),
        (
            ".copilot/mcp-config.json",
            json!({ "mcpServers": { "lingering": copilot_server } }).to_string(),
        ),
        (".gemini/settings.json", gemini.to_string()),
        (".config/opencode/opencode.json", opencode.to_string()),
    ]
}
