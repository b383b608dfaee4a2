//! Showing other people's text on a terminal or in a log.

use std::borrow::Cow;

/// Escapes what could begin a line, command a terminal or reorder the text around it.
pub fn harmless(text: &str) -> Cow<'_, str> {
    let is_harmful =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_harmful) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        if is_harmful(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn controls_are_escaped_and_accents_kept() {
        let shown = super::harmless("é\n\x1b[2J\u{9b}\u{202e}\"");
        assert_eq!(shown, r#"é\n\u{1b}[2J\u{9b}\u{202e}""#);
    }
}
