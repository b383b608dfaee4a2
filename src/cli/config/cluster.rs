//! The settings that name this node.

use anyhow::{Result, ensure};

fn is_like_a_host_name(text: &str) -> bool {
    (1..=255).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

pub fn node_name(text: &str) -> Result<String> {
    ensure!(is_like_a_host_name(text), "a node's name has 1 to 255 letters, digits, -, _ or .");
    Ok(text.into())
}
