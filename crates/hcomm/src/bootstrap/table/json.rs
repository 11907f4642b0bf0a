//! JSON values that know where they stand, so that a complaint can name the field and the line.
//!
//! A value stays text until it is asked for, so each byte is parsed once for each level above it.

use std::fmt::{self, Display};
use std::io;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Serializer;
use serde_json::value::RawValue;

/// What is wrong with a table, and where.
pub(super) type Flaw = String;

#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    document: &'a str,
    /// A part of `document`.
    text: &'a str,
    /// The field that holds it, or the list that it is in.
    name: &'static str,
}

impl<'a> Node<'a> {
    pub fn root(document: &'a str) -> Result<Self, Flaw> {
        // This keeps to `serde_json`'s limit on depth, which `IgnoredAny` and `RawValue` escape.
        let mut parser = serde_json::Deserializer::from_str(document);
        let parsed = serde_transcode::transcode(&mut parser, &mut Serializer::new(io::sink()));
        parsed.and_then(|()| parser.end()).map_err(|error| {
            let advice = match error.to_string().starts_with("recursion") {
                true => "it is nested too deeply to be a rank table",
                false => "it must be whole, plain JSON, without comments or trailing commas",
            };
            format!("{error}; {advice}")
        })?;
        Ok(Self { document, text: document.trim(), name: "the file" })
    }

    pub fn place(&self) -> String {
        let before = &self.document[..self.text.as_ptr().addr() - self.document.as_ptr().addr()];
        let column = before.chars().rev().take_while(|&letter| letter != '\n').count() + 1;
        format!("line {} column {column}", before.matches('\n').count() + 1)
    }

    /// Quotes the value, and goes on with `advice`.
    pub fn flaw(&self, advice: impl Display) -> Flaw {
        let value = match self.text.as_bytes().first() {
            Some(b'{') => "an object".into(),
            Some(b'[') => "a list".into(),
            _ => shorten(self.text),
        };
        format!("{} at {} is {value}; {advice}", self.name, self.place())
    }

    pub fn object(self) -> Result<Object<'a>, Flaw> {
        let fields = serde_json::Deserializer::from_str(self.text).deserialize_map(Fields);
        Ok(Object { node: self, fields: fields.map_err(|_| self.flaw("expected an object"))? })
    }

    /// The objects of a list.
    pub fn entries(self) -> Result<impl ExactSizeIterator<Item = Result<Object<'a>, Flaw>>, Flaw> {
        let items: Vec<&RawValue> =
            serde_json::from_str(self.text).map_err(|_| self.flaw("expected a list"))?;
        Ok(items.into_iter().map(move |item| Self { text: item.get(), ..self }.object()))
    }

    /// The objects of a list that must not be empty.
    pub fn objects(self) -> Result<impl Iterator<Item = Result<Object<'a>, Flaw>>, Flaw> {
        let entries = Some(self.entries()?).filter(|entries| entries.len() > 0);
        entries.ok_or_else(|| self.flaw("it must have at least one entry"))
    }

    /// A string, or a bare number as it is written.
    pub fn string(&self) -> Result<String, Flaw> {
        match self.text.starts_with(|first: char| first.is_ascii_digit()) {
            true => Ok(self.text.into()),
            false => serde_json::from_str::<String>(self.text)
                .map(|text| text.trim().into())
                .map_err(|_| self.flaw("expected a string")),
        }
    }

    /// A string in lower case.
    pub fn keyword(&self) -> Result<String, Flaw> {
        self.string().map(|text| text.to_ascii_lowercase())
    }

    pub fn number(&self) -> Result<u32, Flaw> {
        let number = self.string().ok().and_then(|text| text.parse().ok());
        number.ok_or_else(|| self.flaw(format!("expected a whole number from 0 to {}", u32::MAX)))
    }
}

pub(super) struct Object<'a> {
    node: Node<'a>,
    fields: Vec<(String, &'a RawValue)>,
}

impl<'a> Object<'a> {
    /// A key may be in any case, and a `null` counts as absent.
    pub fn optional(&self, name: &'static str) -> Result<Option<Node<'a>>, Flaw> {
        let named = self.fields.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
        let mut nodes = named.map(|(_, value)| Node { text: value.get(), name, ..self.node });
        match (nodes.next(), nodes.next()) {
            (Some(first), Some(second)) => {
                Err(second.flaw(format!("it is also given at {}, so remove one", first.place())))
            }
            (first, _) => Ok(first.filter(|node| node.text != "null")),
        }
    }

    pub fn required(&self, name: &'static str) -> Result<Node<'a>, Flaw> {
        self.optional(name)?.ok_or_else(|| self.lacks(name, "add it"))
    }

    pub fn lacks(&self, what: &str, advice: &str) -> Flaw {
        format!("the object at {} has no {what}; {advice}", self.node.place())
    }

    /// The value of each field, whatever its key. Messages give them this `name`.
    pub fn values(&self, name: &'static str) -> impl Iterator<Item = Node<'a>> {
        self.fields.iter().map(move |(_, value)| Node { text: value.get(), name, ..self.node })
    }

    /// Its text without blanks, and with the keys in order.
    pub fn canonical(&self) -> String {
        let value = serde_json::from_str::<serde_json::Value>(self.node.text);
        value.map(|it| it.to_string()).unwrap_or_default()
    }
}

/// Keeps a message short and printable, whatever the file holds.
pub(super) fn shorten(text: &str) -> String {
    let end = text.char_indices().nth(70).map_or(text.len(), |(end, _)| end);
    text[..end].replace(char::is_control, "?") + if end < text.len() { "..." } else { "" }
}

/// Collects an object's fields, the repeated ones too.
struct Fields;

impl<'a> Visitor<'a> for Fields {
    type Value = Vec<(String, &'a RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
