//! Feeds a parser damaged copies of good input.
//!
//! A plain test run tries the same cases every time. `cargo xtask fuzz` links the same tests with
//! libFuzzer, which then chooses the cases. It finds them by the word `fuzz` in their paths.

mod guided;
mod mutator;

use self::mutator::Mutator;

/// Calls `parse` with the `samples`, and with as many `cases` made from them.
///
/// `parse` panics if something is wrong, and tells whether it accepted the input. It must accept
/// some cases and refuse others, or the test would only be scratching at its first check.
pub fn fuzz(cases: usize, samples: &[impl AsRef<[u8]>], mut parse: impl FnMut(&[u8]) -> bool) {
    let samples: Vec<_> = samples.iter().map(AsRef::as_ref).collect();
    guided::take_over_if_linked(&samples, &mut parse);
    let mut parse = |input: &[u8]| {
        let _witness = Witness(input);
        parse(input)
    };
    samples.iter().for_each(|sample| _ = parse(sample));
    let mut mutator = Mutator::new(&samples);
    let accepted = (0..cases).filter(|_| parse(&mutator.case())).count();
    println!("{accepted} of {cases} cases were accepted");
    assert!((cases / 100..cases - cases / 100).contains(&accepted), "the cases are too alike");
}

/// Shows the input that a panic was about.
struct Witness<'a>(&'a [u8]);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the input was b\"{}\"", self.0.escape_ascii());
        }
    }
}
