//! Cuts the JSON of a list or a watch into its objects as it arrives, holding one at a time.

/// No more than this is kept of one object.
pub const MAX_OBJECT: usize = 1 << 20;
/// The most that a list or an event may hold besides its objects.
const MAX_ENVELOPE: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// `{"metadata": {…}, "items": [OBJECT, …]}`
    List,
    /// Any number of `{"type": "…", "object": OBJECT}`.
    Events,
}

#[derive(Debug, PartialEq)]
pub enum Part {
    /// A list's items begin. This is the JSON of the list so far, closed off.
    Head(Vec<u8>),
    Object(Vec<u8>),
    /// The first bytes of an object that is over `MAX_OBJECT`.
    Oversized(Vec<u8>),
    /// A list or an event has ended. This is its JSON without its objects.
    End(Vec<u8>),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it is not the JSON of a list or a watch")]
pub struct Malformed;

/// It follows only brackets and strings. Whoever parses the parts finds any other mistake.
pub struct Splitter {
    shape: Shape,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    is_in_items: bool,
    envelope: Vec<u8>,
    /// Empty between objects.
    object: Vec<u8>,
    is_oversized: bool,
}

impl Splitter {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            depth: 0,
            is_in_string: false,
            is_escaped: false,
            is_in_items: false,
            envelope: Vec::new(),
            object: Vec::new(),
            is_oversized: false,
        }
    }

    /// Takes bytes from the front of `input` until a part is complete, or none are left.
    pub fn split(&mut self, input: &mut &[u8]) -> Result<Option<Part>, Malformed> {
        while let Some(&byte) = input.split_off_first() {
            let depth_before = self.depth;
            self.follow(byte)?;
            let object_depth = if self.shape == Shape::List { 2 } else { 1 };
            let may_begin = self.is_in_items || self.shape == Shape::Events;
            let begins = may_begin && depth_before == object_depth && self.depth > object_depth;
            let part = if begins || !self.object.is_empty() {
                self.add_to_object(byte, self.depth == object_depth)
            } else {
                self.add_to_envelope(byte, depth_before)?
            };
            if part.is_some() {
                return Ok(part);
            }
        }
        Ok(None)
    }

    /// Whether the input may end here.
    pub fn is_complete(&self) -> bool {
        self.depth == 0
    }

    fn follow(&mut self, byte: u8) -> Result<(), Malformed> {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            _ if self.depth == 0 && byte != b'{' && !byte.is_ascii_whitespace() => {
                return Err(Malformed);
            }
            b'"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => self.is_escaped = byte == b'\\',
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth -= 1,
            _ => {}
        }
        Ok(())
    }

    fn add_to_object(&mut self, byte: u8, is_last: bool) -> Option<Part> {
        if self.object.len() < MAX_OBJECT {
            self.object.push(byte);
        } else {
            self.is_oversized = true;
        }
        if !is_last {
            return None;
        }
        if self.shape == Shape::Events {
            self.envelope.extend(b"null");
        }
        let part =
            if std::mem::take(&mut self.is_oversized) { Part::Oversized } else { Part::Object };
        Some(part(std::mem::take(&mut self.object)))
    }

    fn add_to_envelope(
        &mut self,
        byte: u8,
        depth_before: usize,
    ) -> Result<Option<Part>, Malformed> {
        self.is_in_items &= self.depth > 1;
        if self.is_in_items || (depth_before, self.depth) == (0, 0) {
            return Ok(None);
        }
        if self.envelope.len() >= MAX_ENVELOPE {
            return Err(Malformed);
        }
        self.envelope.push(byte);
        Ok(match (depth_before, self.depth, byte) {
            (1, 2, b'[') => {
                self.is_in_items = true;
                Some(Part::Head([&self.envelope[..], b"]}"].concat()))
            }
            (1, 0, _) => Some(Part::End(std::mem::take(&mut self.envelope))),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(shape: Shape, text: &str, chunk_size: usize) -> Result<Vec<Part>, Malformed> {
        let mut splitter = Splitter::new(shape);
        let mut parts = Vec::new();
        for mut chunk in text.as_bytes().chunks(chunk_size) {
            while let Some(part) = splitter.split(&mut chunk)? {
                parts.push(part);
            }
        }
        splitter.is_complete().then_some(parts).ok_or(Malformed)
    }

    const AWKWARD: &str = r#"{"a": "}]\"{\\", "b": [{"c": {}}]}"#;

    #[test]
    fn the_parts_are_the_same_wherever_the_chunks_end() {
        let list = format!(r#"{{"metadata":{{"x":{{}}}},"items":[{AWKWARD}, {{}}],"kind":"["}}"#);
        let events = format!("{{\"type\":\"ADDED\",\"object\":{AWKWARD}}}\n{{\"object\":{{}}}}\n");
        for size in 1..list.len() {
            assert_eq!(
                split(Shape::List, &list, size).unwrap(),
                [
                    Part::Head(r#"{"metadata":{"x":{}},"items":[]}"#.into()),
                    Part::Object(AWKWARD.into()),
                    Part::Object("{}".into()),
                    Part::End(r#"{"metadata":{"x":{}},"items":[],"kind":"["}"#.into()),
                ]
            );
            assert_eq!(
                split(Shape::Events, &events, size).unwrap(),
                [
                    Part::Object(AWKWARD.into()),
                    Part::End(r#"{"type":"ADDED","object":null}"#.into()),
                    Part::Object("{}".into()),
                    Part::End(r#"{"object":null}"#.into()),
                ]
            );
        }
    }

    #[test]
    fn only_the_start_of_a_large_object_is_kept() {
        let large = format!(r#"{{"a":"{}"}}"#, "}".repeat(3 * MAX_OBJECT));
        let parts = split(Shape::List, &format!(r#"{{"items":[{large},{{}}]}}"#), 4096).unwrap();
        let start = Part::Oversized(large[..MAX_OBJECT].into());
        assert!(parts[1..3] == [start, Part::Object("{}".into())]);
    }

    #[test]
    fn anything_else_is_refused() {
        let endless = format!(r#"{{"type":"{}"}}"#, "x".repeat(MAX_ENVELOPE));
        for text in ["<html>", "}", "[]", r#"{"object":{"#, &endless] {
            assert_eq!(split(Shape::Events, text, 7), Err(Malformed));
        }
    }
}
