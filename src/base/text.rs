//! Showing other people's text: on a terminal, in a log, or in part.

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

/// The first bytes. Text is not cut within a character, so that it stays text.
pub fn cut(bytes: &[u8], max_bytes: usize) -> &[u8] {
    let Some(start) = bytes.get(..max_bytes).filter(|it| it.len() < bytes.len()) else {
        return bytes;
    };
    match str::from_utf8(start) {
        Err(error) if error.error_len().is_none() => &start[..error.valid_up_to()],
        _ => start,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_is_cut_between_characters_and_other_bytes_anywhere() {
        assert_eq!([2, 3, 9].map(|max| super::cut("aé".as_bytes(), max).len()), [1, 3, 3]);
        assert_eq!(super::cut(b"\xff\xc3\xa9", 2), b"\xff\xc3");
    }

    #[test]
    fn controls_are_escaped_and_accents_kept() {
        let shown = super::harmless("é\n\x1b[2J\u{9b}\u{202e}\"");
        assert_eq!(shown, r#"é\n\u{1b}[2J\u{9b}\u{202e}""#);
    }
}
