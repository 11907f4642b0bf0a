//! Choices on the command line, in any case and with any separators.

use std::ffi::OsStr;

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};

/// Hands its parser the listed spelling of what was typed.
#[derive(Clone)]
pub struct AnySpelling<P>(pub P);

pub fn any_variant<E: ValueEnum + Send + Sync + 'static>() -> impl TypedValueParser<Value = E> {
    AnySpelling(EnumValueParser::<E>::new())
}

fn letters(word: &str) -> String {
    word.replace(['-', '_', '.', ' '], "").to_ascii_lowercase()
}

impl<P: TypedValueParser> TypedValueParser for AnySpelling<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &Command,
        argument: Option<&Arg>,
        typed: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        let wanted = letters(&typed.to_string_lossy());
        let mut listed = self.possible_values().into_iter().flatten();
        let meant = listed.find(|value| letters(value.get_name()) == wanted);
        self.0.parse_ref(
            command,
            argument,
            meant.as_ref().map_or(typed, |it| it.get_name().as_ref()),
        )
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        self.0.possible_values()
    }
}
