//! Reads the manual's own commands and settings, so that those are what is tested.

pub const GUIDE: &str = include_str!("../../../docs/guide.md");
pub const MCP_PAGE: &str = include_str!("../../../docs/mcp.md");

/// Returns the first block of code in a page that has this text.
pub fn block_with(page: &'static str, text: &str) -> &'static str {
    let mut blocks = page.split("```").skip(1).step_by(2);
    let block = blocks.find(|block| block.contains(text));
    let (_language, code) =
        block.and_then(|it| it.split_once('\n')).expect("the manual has no such block");
    code.trim_end()
}

/// Returns the line that adds `presenced-mcp` to the tool whose program has this name.
pub fn line_that_adds_server(program: &str) -> &'static str {
    let start = format!("{program} mcp add");
    block_with(MCP_PAGE, &start).lines().find(|line| line.starts_with(&start)).unwrap()
}
