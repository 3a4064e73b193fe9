//! Input that is nearly right gets deeper into a parser than noise does. The tests that use this
//! are named `fuzz_…`, and `./dev fuzz` runs them for longer, from a new seed.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

/// Where lengths and counts tend to go wrong.
const EDGES: &[&[u8]] = &[&[0], &[0x7f], &[0x80], &[0xff], &[0; 4], &[0xff; 4], &[0xff; 8]];

#[derive(Clone, Debug)]
enum Edit {
    Overwrite(Vec<u8>),
    Insert(Vec<u8>),
    Remove(usize),
    /// Puts so many bytes from there in a second place too.
    Repeat(usize, Index),
    Cut,
}

#[derive(Clone, Debug)]
pub struct Damage(Vec<(Index, Edit)>);

impl Damage {
    pub fn to(&self, original: &[u8]) -> Vec<u8> {
        let mut bytes = original.to_vec();
        for (place, edit) in &self.0 {
            let at = place.index(bytes.len() + 1);
            let span = |length: usize| at..bytes.len().min(at + length);
            let (replaced, new) = match edit {
                Edit::Overwrite(new) => (span(new.len()), new.clone()),
                Edit::Insert(new) => (span(0), new.clone()),
                Edit::Remove(length) => (span(*length), Vec::new()),
                Edit::Repeat(length, to) => {
                    let to = to.index(bytes.len() + 1);
                    (to..to, bytes[span(*length)].to_vec())
                }
                Edit::Cut => (at..bytes.len(), Vec::new()),
            };
            bytes.splice(replaced, new);
        }
        bytes
    }

    pub fn to_text(&self, original: &str) -> String {
        String::from_utf8_lossy(&self.to(original.as_bytes())).into()
    }
}

/// `words` mean something in the format.
pub fn damage(words: &'static [&'static str]) -> impl Strategy<Value = Damage> {
    let known = words.iter().map(|word| word.as_bytes()).chain(EDGES.iter().copied());
    let known = select(known.map(Vec::from).collect::<Vec<_>>());
    let piece = prop_oneof![3 => known, 1 => any::<u8>().prop_map(|byte| vec![byte])];
    let edit = prop_oneof![
        4 => piece.clone().prop_map(Edit::Overwrite),
        4 => piece.prop_map(Edit::Insert),
        3 => (1..12_usize).prop_map(Edit::Remove),
        2 => (1..60_usize, any::<Index>()).prop_map(|(length, to)| Edit::Repeat(length, to)),
        1 => Just(Edit::Cut),
    ];
    prop::collection::vec((any::<Index>(), edit), 1..4).prop_map(Damage)
}

pub fn config(cases: u32) -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), cases, ..Default::default() }
}
