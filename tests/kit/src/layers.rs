//! Checks that the modules in a folder form layers, so that no two import each other. It reads the
//! source files as text.

use std::{fs, path::Path};

/// Asserts that each module in `dir` imports only those before it in `order`. `root` is how their paths
/// to each other start, which is `crate::` or `super::`.
#[track_caller]
pub fn assert_layered(dir: &Path, root: &str, order: &[&str]) {
    for (index, module) in order.iter().enumerate() {
        for imported in source_of(&dir.join(module)).split(root).skip(1).flat_map(modules_in) {
            assert!(order[..=index].contains(&imported), "`{module}` imports `{imported}`");
        }
    }
}

/// Returns the text of a module, which is one file or all the files in a folder.
fn source_of(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source_of(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

/// Returns the top-level modules in the text that follows the root. For `{a::{x, y}, b}`, those
/// are `a` and `b`.
fn modules_in(path: &str) -> Vec<&str> {
    let first_word =
        |text| str::split(text, |c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
    let Some(list) = path.strip_prefix('{') else { return vec![first_word(path)] };
    let mut depth = 0;
    // Only a comma outside any inner braces separates two modules.
    let items = list.split(';').next().unwrap().split(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == ',' && depth == 0
    });
    items.map(|item| first_word(item.trim_start())).filter(|name| !name.is_empty()).collect()
}
